"""Pooling of rows that are distributed over named axes."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._arrays.named_axes import (
    broadcast_from,
    count_rows,
    gather_over_vmap_axes,
    gather_replicated,
    is_device_axis,
)
from jaxpca._core.fit import standardize_input
from jaxpca._core.mean import stack_mean_parts
from jaxpca._inputs.conversion import PreparedInput
from jaxpca._linalg.qr import compute_r_factor, merge_r_factors
from jaxpca._operators.standardization import ColumnStatistics
from jaxpca._operators.standardized import StandardizedOperator
from jaxpca._statistics.sufficient_statistics import (
    SufficientStatistics,
    build_operator_from_statistics,
    compute_batch_statistics,
    merge_moments,
)


def standardize_pooled_input(
    data: PreparedInput, axis_names: tuple[Hashable, ...], *, center: bool, scale: bool
) -> tuple[StandardizedOperator, ColumnStatistics, Array, Array]:
    """The standardized operator of all rows, its column statistics, mean parts and status.

    The devices send the R factors of their rows in turn, or all the rows if those are at most `d`.
    """
    device_axes = tuple(filter(is_device_axis, axis_names))
    if device_axes != axis_names:
        values, weights = gather_over_vmap_axes((data.matrix.to_dense(), data.weights), axis_names)
        data = replace(data, values=values, weights=weights)
    if not device_axes:
        operator, column_statistics, status = standardize_input(data, center=center, scale=scale)
        return (
            operator,
            column_statistics,
            stack_mean_parts(data.origin, *column_statistics.moments[:2]),
            status,
        )

    batch = compute_batch_statistics(data)
    factor, device_count = batch.statistics.factor, count_rows(1, device_axes)
    if device_count * len(factor) <= factor.shape[1]:
        factor = gather_replicated(factor, device_axes).reshape(-1, factor.shape[1])
    else:
        get_factor = partial(broadcast_from, compute_r_factor(factor), device_axes)
        factor = merge_r_factors(get_factor, device_count)
    moments = batch.statistics._replace(factor=batch.statistics.factor[:1])
    statistics = _merge_stacked_moments(
        jax.tree.map(partial(gather_replicated, axis_names=device_axes), moments)
    )
    statistics = statistics._replace(factor=jnp.concat([factor, statistics.factor]))
    operator, column_statistics, status = build_operator_from_statistics(
        statistics, center=center, scale=scale
    )
    local_status = lax.pmax(batch.status, device_axes)
    status = jnp.where(local_status == 0, status, local_status)
    return (
        operator,
        column_statistics,
        statistics.mean if center else jnp.zeros_like(statistics.mean),
        status,
    )


def _merge_stacked_moments(moments: SufficientStatistics) -> SufficientStatistics:
    """Merge along the leading axis. The factor holds only the rows between the means."""

    def merge_next(
        total: SufficientStatistics, statistics: SufficientStatistics
    ) -> tuple[SufficientStatistics, Array]:
        total = merge_moments(total, statistics)
        return total, total.factor[0]

    zeros = jax.tree.map(lambda leaf: jnp.zeros_like(leaf[0]), moments)
    total, mean_difference_rows = lax.scan(merge_next, zeros, moments)
    return total._replace(factor=mean_difference_rows)
