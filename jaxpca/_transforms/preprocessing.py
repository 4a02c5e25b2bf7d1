"""Centering and scaling, as a fit does them."""

from typing import Any

from jax import Array

from jaxpca._arrays.namespace import stop_gradient, xp
from jaxpca._arrays.safe_math import safe_divide
from jaxpca._arrays.sharding import REPLICATED, get_row_spec, with_automatic_axes
from jaxpca._backends.compilation import ProgramSize, jit_within_budget
from jaxpca._core.fit import (
    raise_if_failed,
    standardize_input,
)
from jaxpca._core.mean import round_mean, stack_mean_parts
from jaxpca._core.status import fill_with_nan
from jaxpca._inputs import conversion, validation
from jaxpca._inputs.conversion import PreparedInput
from jaxpca._operators.centered import CenteredMatrix


def center(x: Any, *, weights: Any = None) -> tuple[Array, Array]:
    """`x` minus its column means, and the means. Rows of weight 0 become zeros.

    >>> centered, mean = jaxpca.center([[1.0, 10.0], [3.0, 30.0]])
    >>> centered.tolist(), mean.tolist()
    ([[-1.0, -10.0], [1.0, 10.0]], [2.0, 20.0])
    """
    return _validate_and_standardize(x, weights, scale=False)[:2]


def standardize(x: Any, *, weights: Any = None) -> tuple[Array, Array, Array]:
    """`x` with columns of mean 0 and variance 1, the means, and the scales.

    A column that is constant, up to rounding error, has scale 1 and becomes zeros. So do rows of
    weight 0.

    >>> standardized, mean, scale = jaxpca.standardize([[0.0, 5.0], [2.0, 5.0], [4.0, 5.0]])
    >>> scale.round(3).tolist()
    [2.0, 1.0]
    """
    return _validate_and_standardize(x, weights, scale=True)


def _validate_and_standardize(x: Any, weights: Any, *, scale: bool) -> tuple[Array, Array, Array]:
    table = conversion.validate_dense_input(x)
    validation.check_table(table.values)
    weights = validation.check_weights(weights, table)
    if scale:
        conversion.check_scalable(table)
    result, status = _standardize(
        conversion.prepare_input(table.values, weights, allow_numpy=True), scale
    )
    raise_if_failed(status, table, weights)
    return result


@jit_within_budget(ProgramSize.SMALL, static_argnums=1)
def _standardize(data: PreparedInput, scale: bool) -> tuple[tuple[Array, Array, Array], Array]:
    def compute_standardized(data: PreparedInput) -> tuple[tuple[Array, Array, Array], Array]:
        operator, statistics, status = standardize_input(data, center=True, scale=scale)
        shift, offset, deviation = statistics.moments
        centered = CenteredMatrix(operator.matrix, shift, offset).to_dense()
        if operator.weights is not None:
            centered = xp.where(operator.weights[:, None] > 0, centered, 0)
        if scale:
            centered -= stop_gradient(xp.where(deviation[None, :] == 0, centered, 0))
            centered = safe_divide(centered, statistics.scale[None, :])
        mean = round_mean(stack_mean_parts(data.origin, shift, offset))
        return fill_with_nan((centered, mean, statistics.scale), status != 0), status

    out_specs = (get_row_spec(data.values), REPLICATED, REPLICATED)
    return with_automatic_axes(compute_standardized, data, out=(out_specs, REPLICATED))
