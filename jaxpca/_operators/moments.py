"""Column means and standard deviations, accurate at any offset, scale and number of rows."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxpca._arrays.control_flow import define_custom_jvp
from jaxpca._arrays.namespace import xp
from jaxpca._arrays.safe_math import (
    floor_to_power_of_two,
    safe_divide,
    safe_sqrt,
    split_rounded,
)
from jaxpca._backends.default import Pair
from jaxpca._backends.dispatch import call_on_platform, get_backend
from jaxpca._operators.dense import ColumnFunction, Matrix, get_powers
from jaxpca._operators.summary import SummarizedMatrix


class Moments(NamedTuple):
    """The mean is `shift + offset`, which are separate because their sum would round.

    `shift` is a constant, and `offset` carries the mean's derivative. `deviation` divides by the
    sum of the weights.
    """

    shift: Array
    offset: Array
    deviation: Array


def compute_moments(matrix: Matrix, weights: Array | None, dtype: DTypeLike) -> Moments:
    """The moments of each column, for weights of at most 1. NaN if the data is not finite."""
    if isinstance(matrix, SummarizedMatrix):
        return Moments(matrix.shift, matrix.offset, matrix.deviation)
    return _call_differentiably(np.dtype(dtype), matrix, weights)


def _call_backend(dtype: np.dtype, matrix: Matrix, weights: Array | None) -> Moments:
    def compute(matrix: Matrix, weights: Array | None) -> Moments:
        return get_backend().tile_batch(partial(_compute_moments, dtype), matrix.layout)(
            matrix, weights
        )

    vector: Any = jax.ShapeDtypeStruct(matrix.shape[1:], dtype)
    return call_on_platform(compute, Moments(vector, vector, vector), matrix, weights)


def _compute_moments(dtype: np.dtype, matrix: Matrix, weights: Array | None) -> Moments:
    """One pass in a wider dtype, or else a first pass for the shift and the scale of a second."""
    backend = get_backend()
    n, d = matrix.shape
    # Differences from the heaviest row are exactly zero in a constant column, and their mean
    # square is at most n times the variance. Most of a sparse column is zero.
    anchor = xp.zeros(d, dtype)
    if not matrix.layout.is_sparse:
        anchor = matrix.get_row(0 if weights is None else weights.argmax()).astype(dtype)
    if weights is not None:
        anchor = xp.where(weights.max() > 0, anchor, 0)
    if backend.can_widen(dtype):
        anchor, weights = backend.widen((anchor, weights))
        mean, square = _average(matrix, get_powers, anchor, None, weights)
        shift = split_rounded(anchor + mean, dtype)[0]
        return Moments(shift, (anchor - shift) + mean, safe_sqrt(square - mean**2))
    headroom = 2.0 ** n.bit_length()  # so that the sums cannot overflow
    mean, magnitude = _average(
        matrix,
        lambda _, weighted: (weighted, abs(weighted)),
        anchor,
        xp.full(d, 1 / headroom, dtype),
        weights,
    )
    scale = floor_to_power_of_two(xp.maximum(magnitude, np.finfo(dtype).tiny) * headroom)
    return _compute_scaled_moments(matrix, anchor + mean * headroom, scale, weights)


def _compute_scaled_moments(
    matrix: Matrix, shift: Array, scale: Array, weights: Array | None
) -> Moments:
    mean, square = _average(matrix, get_powers, shift, 1 / scale, weights)
    return Moments(shift, mean * scale, safe_sqrt(square - mean**2) * scale)


def _average(
    matrix: Matrix,
    function: ColumnFunction,
    shift: Array,
    scale: Array | None,
    weights: Array | None,
) -> Pair:
    first, second = matrix.sum_columns(function, shift, scale, weights)
    total = float(matrix.shape[0]) if weights is None else xp.maximum(weights.sum(), 0.5)
    return first / total, second / total


_call_differentiably = define_custom_jvp(_call_backend, nondiff_argnums=(0,))


@_call_differentiably.defjvp
def _(
    dtype: np.dtype,
    primals: tuple[Matrix, Array | None],
    tangents: tuple[Matrix, Array | None],
) -> tuple[Moments, Moments]:
    moments = _call_differentiably(dtype, *primals)
    shift = lax.stop_gradient(moments.shift)
    deviation = lax.stop_gradient(moments.deviation)
    scale = floor_to_power_of_two(jnp.where(deviation > 0, deviation, deviation.max()))

    def compute_averages(matrix: Matrix, weights: Array | None) -> Pair:
        return _average(matrix, get_powers, shift, 1 / scale, weights)

    mean_dot, square_dot = jax.jvp(compute_averages, primals, tangents)[1]
    variance_dot = square_dot - 2 * (moments.offset / scale) * mean_dot
    deviation_dot = safe_divide(variance_dot, 2 * moments.deviation / scale) * scale
    return moments, Moments(jnp.zeros_like(shift), mean_dot * scale, deviation_dot)
