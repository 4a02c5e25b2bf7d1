"""A training batch, pooled over the named axes of `vmap`, `pmap` and `shard_map`."""

from collections.abc import Hashable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._arrays.named_axes import (
    count_rows,
    gather_over_vmap_axes,
    get_axis_names,
    is_device_axis,
)
from jaxpca._arrays.namespace import prevent_constant_folding
from jaxpca._arrays.safe_math import floor_to_power_of_two, safe_divide
from jaxpca._core.mean import stack_mean_parts
from jaxpca._inputs.conversion import PreparedInput
from jaxpca._operators.base import Operator
from jaxpca._operators.centered import CenteredMatrix
from jaxpca._operators.covariance import CovarianceOperator
from jaxpca._operators.dense import DenseMatrix
from jaxpca._operators.standardization import build_standardized_operator, estimate_storage_rounding

# With this many features per row, an SVD of the rows is faster than `eigh` of their covariance.
_MIN_FEATURES_PER_ROW_FOR_SVD = 2


class Batch(NamedTuple):
    centered: Array  # (n, d), the local rows minus the pooled mean
    operator: Operator  # of all the rows
    scale_factor: Array  # deviations are those of `operator` times this
    mean_parts: Array
    magnitude: Array  # (d,), of the values as they were stored
    row_count: Array  # of all the rows that are not masked


def compute_pooled_batch(data: PreparedInput, axis_name: Hashable | None) -> Batch:
    """Center the rows, and build the operator of all rows along `axis_name`.

    `data.weights` is `None` or a mask.
    """
    local_data, axis_names = (data.matrix.to_dense(), data.weights), get_axis_names(axis_name)
    device_axes = tuple(filter(is_device_axis, axis_names))
    n, d = count_rows(data.matrix.shape[0], axis_names), data.matrix.shape[1]
    rows, mask = gather_over_vmap_axes(local_data, axis_names)

    weights = None if mask is None else prevent_constant_folding(mask).astype(data.dtype)
    operator: Operator
    operator, column_statistics = build_standardized_operator(
        DenseMatrix(rows), weights, data.dtype, center=True, scale=False
    )
    (shift, offset, deviation), scale_factor, row_count = (
        column_statistics.moments,
        column_statistics.scale_factor,
        column_statistics.n_samples,
    )
    if device_axes:
        local_shift = lax.stop_gradient(shift)
        has_rows, row_count = row_count > 0, lax.psum(row_count, device_axes)
        common_shift = lax.pmax(jnp.where(has_rows, local_shift, -jnp.inf), device_axes)
        shift = jnp.where(row_count > 0, common_shift, 0)
        local_offset = jnp.where(has_rows, (local_shift - shift) + offset, 0)
        offset = lax.psum(
            local_offset * safe_divide(column_statistics.n_samples, row_count), device_axes
        )
        local_scale = jnp.where(
            has_rows, jnp.maximum(deviation, abs(local_offset - offset)).max(), 0
        )
        scale_factor = floor_to_power_of_two(lax.pmax(lax.stop_gradient(local_scale), device_axes))

    def center_rows(rows: Array, mask: Array | None) -> Array:
        centered = CenteredMatrix(DenseMatrix(rows), shift, offset).to_dense()
        return centered if mask is None else jnp.where(mask[:, None], centered, 0)

    magnitude = abs(lax.stop_gradient(shift))
    if device_axes or _MIN_FEATURES_PER_ROW_FOR_SVD * n > d:
        rounding = estimate_storage_rounding(magnitude / scale_factor, (n, d))
        operator = CovarianceOperator.from_rows(
            center_rows(rows, mask) / scale_factor, row_count - 1, device_axes, rounding
        )
    mean = stack_mean_parts(data.origin, shift, offset)
    return Batch(center_rows(*local_data), operator, scale_factor, mean, magnitude, row_count)
