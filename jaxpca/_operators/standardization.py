"""From a matrix and its weights to the standardized operator, by way of the column statistics."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxpca._arrays.namespace import is_numpy_active, stop_gradient, xp
from jaxpca._arrays.safe_math import (
    floor_to_power_of_two,
    get_machine_epsilon,
    safe_divide,
    safe_hypot,
    safe_sqrt,
    sum_along,
)
from jaxpca._operators.dense import Matrix
from jaxpca._operators.moments import Moments, compute_moments
from jaxpca._operators.standardized import StandardizedOperator

# In eps of its mean, the deviation up to which `scale` takes a column for constant. A sum of m
# rounded terms has a deviation of about 0.15 sqrt(m) eps if added in sequence, and under 0.7 eps
# pairwise. This is 1 to 2 units in the last place, which leaves real data no digit.
_CONSTANT_ROUNDING = 1
# Data within this power of two of unit scale leaves room for sums of squares, also of its rounding.
_MAX_DEFERRED_EXPONENT = 20


class ColumnStatistics(NamedTuple):
    """What standardization removed from the data."""

    moments: Moments
    scale: Array  # (d,)
    scale_factor: Array  # deviations of the scaled data are those of the operator times this
    n_samples: Array
    effective_n_samples: Array


def build_standardized_operator(
    matrix: Matrix,
    weights: Array | None,
    dtype: DTypeLike,
    *,
    center: bool,
    scale: bool,
    origin_magnitude: Array | float = 0.0,
) -> tuple[StandardizedOperator, ColumnStatistics]:
    """Compute the column statistics and the operator. `weights` must not be negative.

    `origin_magnitude` is that of `PreparedInput`.
    """
    if weights is None:
        total = n_samples = effective_n_samples = xp.asarray(float(matrix.shape[0]), dtype)
        degrees_of_freedom = total - 1
    else:
        weights = xp.where(weights > 0, weights / floor_to_power_of_two(weights.max()) / 2, 0)
        n_samples = (weights > 0).sum().astype(dtype)
        total = xp.maximum(weights.sum(), 0.5)
        degrees_of_freedom = compute_degrees_of_freedom(weights, total)
        effective_n_samples = stop_gradient(safe_divide(total**2, (weights**2).sum()))
    degrees_of_freedom = xp.where(degrees_of_freedom > 0, degrees_of_freedom, total)
    correction = xp.sqrt(total / degrees_of_freedom)  # Bessel's, as a factor on deviations

    shift, offset, deviation = compute_moments(matrix, weights, dtype)
    divisor, is_noise = xp.ones_like(shift), xp.zeros(shift.shape, bool)
    if scale:
        is_noise = is_rounding_noise(deviation, abs(shift) + origin_magnitude)
        deviation = xp.where(is_noise, 0, deviation)
        divisor = xp.where(deviation == 0, 1, deviation * correction)
    magnitude = deviation
    if not center:
        magnitude = safe_hypot(shift + offset, magnitude)
        shift = offset = xp.zeros_like(shift)
    column_norms = safe_divide(magnitude * correction, divisor)
    scale_factor = floor_to_power_of_two(column_norms.max())
    rounded_divisor = floor_to_power_of_two(divisor)
    power_of_two_scale = 1 / (rounded_divisor * scale_factor)
    column_scale = 1 / (divisor / rounded_divisor * safe_sqrt(degrees_of_freedom))
    if is_numpy_active() and (abs(np.log2(power_of_two_scale)) <= _MAX_DEFERRED_EXPONENT).all():
        # The passes then skip a multiplication, which NumPy cannot fuse.
        column_scale, power_of_two_scale = column_scale * power_of_two_scale, xp.ones_like(shift)
    storage_rounding = estimate_storage_rounding(
        (abs(shift) + origin_magnitude) / divisor / scale_factor, matrix.shape
    )
    operator = StandardizedOperator(
        matrix=matrix,
        weights=weights,
        shift=stop_gradient(shift),
        power_of_two_scale=power_of_two_scale,
        offset=offset * power_of_two_scale,
        column_scale=xp.where(is_noise & center, 0, column_scale),
        column_norms=column_norms / scale_factor,
        storage_rounding=stop_gradient(xp.where(column_norms > 0, storage_rounding, 0)),
        max_rank=xp.minimum(
            xp.minimum(n_samples - int(center), min(matrix.shape)).astype(int),
            (column_norms > 0).sum(),
        ),
    )
    moments = Moments(shift, offset, deviation)
    return operator, ColumnStatistics(
        moments, divisor, scale_factor, n_samples, effective_n_samples
    )


def is_rounding_noise(deviation: Array, magnitude: Array) -> Array:
    """Whether a column varies, but only by the rounding of values of this magnitude."""
    return (deviation > 0) & (
        deviation <= _CONSTANT_ROUNDING * get_machine_epsilon(deviation) * magnitude
    )


def estimate_storage_rounding(magnitude: Array, shape: tuple[int, int]) -> Array:
    """In eps, the noise that storing values of this magnitude leaves in a spectrum."""
    # Rounding has a deviation of up to 0.3 eps, and its largest singular value is this much larger.
    return magnitude * ((1 + (shape[1] / shape[0]) ** 0.5) / 3)


def compute_degrees_of_freedom(weights: Array, total: Array) -> Array:
    """`Σw - Σw² / Σw` down the first axis, written so that one dominant weight does not cancel."""
    is_dominant = weights > 0.75 * total[None]
    others = xp.where(
        is_dominant, sum_along(xp.where(is_dominant, 0, weights), 0)[None], total[None] - weights
    )
    return sum_along(weights * others, 0) / total
