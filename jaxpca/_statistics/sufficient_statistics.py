"""Sufficient statistics of a set of rows, and their pairwise merge (Chan, Golub and LeVeque)."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxpca._arrays.control_flow import select_tree
from jaxpca._arrays.namespace import stop_gradient, xp
from jaxpca._arrays.products import matmul
from jaxpca._arrays.safe_math import safe_divide, safe_hypot, safe_norm, safe_sqrt, two_sum
from jaxpca._core.fit import Settings, fit_data, standardize_input
from jaxpca._core.matrix_functions import compute_matrix_sqrt, get_score_covariance
from jaxpca._core.mean import round_mean, stack_mean_parts
from jaxpca._core.status import Status
from jaxpca._inputs.conversion import PreparedInput
from jaxpca._linalg.qr import compute_r_factor
from jaxpca._operators.centered import CenteredMatrix
from jaxpca._operators.standardization import (
    ColumnStatistics,
    compute_degrees_of_freedom,
    is_rounding_noise,
)
from jaxpca._operators.standardized import StandardizedOperator
from jaxpca.solvers import Auto

# In eps of a column's deviation, the rounding that accumulating its statistics adds to that of its
# stored values. Empirical; guarded by tests/test_stream.py.
_ACCUMULATED_ROUNDING = 48


class SufficientStatistics(NamedTuple):
    """Unbounded sums are compensated: they are stored in parts, so small terms are not lost.

    The field names are keys of saved streams and checkpoints.
    """

    factor: Array  # (r, d); `factor.T @ factor` is the weighted scatter about the mean
    discarded: Array  # the Frobenius norm of the part that a bounded rank truncated from `factor`
    mean: Array  # (3, d)
    # (2,), Σw. If one weight dominates, its parts are `typical_weight` and `degrees_of_freedom`.
    weight: Array
    n_samples: Array  # (2,), rows of positive weight
    typical_weight: Array  # Σw² / Σw
    magnitude: Array  # (d,), of the values as they were stored, which bounds their rounding

    @property
    def degrees_of_freedom(self) -> Array:
        """`Σw - Σw² / Σw`, the divisor from the scatter matrix to the covariance."""
        high, low = self.weight[..., 0], self.weight[..., 1]
        return xp.where(high == self.typical_weight, low, (high - self.typical_weight) + low)


def _split_weight(parts: Array, typical_weight: Array, degrees_of_freedom: Array) -> Array:
    """The parts of Σw, chosen so that subtracting `typical_weight` cancels no digits."""
    return xp.where(
        degrees_of_freedom < typical_weight, xp.stack([typical_weight, degrees_of_freedom]), parts
    )


def create_empty_statistics(rank: int, d: int, dtype: np.dtype) -> SufficientStatistics:
    shapes = (rank, d), (), (3, d), (2,), (2,), (), (d,)
    return SufficientStatistics(*(xp.zeros(shape, dtype) for shape in shapes))


class Batch(NamedTuple):
    """A batch as statistics and as an operator. XLA eliminates whichever is unused."""

    statistics: SufficientStatistics  # whose factor is the centered rows, or their R factor
    operator: StandardizedOperator
    scale_factor: Array  # `operator` times this equals the centered rows
    status: Array


def compute_batch_statistics(data: PreparedInput, *, needs_factor: bool = True) -> Batch:
    """Without `needs_factor`, the factor has no rows."""
    operator, column_statistics, status = standardize_input(data, center=True, scale=False)
    n, d = operator.shape
    shift, offset, _ = column_statistics.moments
    row_count = n if needs_factor else 0
    rows = CenteredMatrix(operator.matrix, shift, offset).get_rows(0, row_count)
    weights = xp.ones(n, data.dtype)
    if data.weights is not None:
        weights = xp.where(data.weights.astype(data.dtype) > 0, data.weights.astype(data.dtype), 0)
        roots = safe_sqrt(weights)[:row_count, None]
        rows = xp.where(roots > 0, rows, 0) * roots
    shard_count = operator.layout.shard_count
    if row_count >= d * (16 if shard_count == 1 else shard_count):
        # Added to a large R factor, the contributions of single rows would be lost to rounding.
        rows = compute_r_factor(rows, shard_count)
    total, zero = weights.sum(), xp.zeros((), data.dtype)
    weight_fractions = safe_divide(weights, total)
    typical_weight, degrees_of_freedom_fraction = (
        (weights * weight_fractions).sum(),
        compute_degrees_of_freedom(weight_fractions, zero + 1),
    )
    statistics = SufficientStatistics(
        factor=rows,
        discarded=zero,
        mean=stack_mean_parts(data.origin, shift, offset),
        weight=_split_weight(
            xp.stack([total, zero]), typical_weight, total * degrees_of_freedom_fraction
        ),
        n_samples=xp.stack([column_statistics.n_samples, zero]),
        typical_weight=typical_weight,
        magnitude=stop_gradient(abs(shift) + data.origin_magnitude),
    )
    scale_factor = (
        column_statistics.scale_factor * safe_sqrt(total) * safe_sqrt(degrees_of_freedom_fraction)
    )
    return Batch(
        statistics, operator, scale_factor, xp.where(status == int(Status.NO_ROWS), 0, status)
    )


def build_operator_from_statistics(
    statistics: SufficientStatistics, *, center: bool = True, scale: bool = False
) -> tuple[StandardizedOperator, ColumnStatistics, Array]:
    """`standardize_input`, for the rows that `statistics` summarizes."""
    n_samples, factor = (
        statistics.n_samples.sum(),
        safe_divide(statistics.factor, safe_sqrt(statistics.degrees_of_freedom)),
    )
    deviation = safe_norm(factor, axis=0)
    divisor = xp.ones_like(deviation)
    if scale:
        is_noise = is_rounding_noise(deviation, statistics.magnitude)
        factor = xp.where(is_noise[None, :], 0, factor)
        divisor = xp.where(is_noise | (deviation == 0), 1, deviation)
    if not center:
        mean_scale = safe_sqrt(safe_divide(statistics.weight.sum(), statistics.degrees_of_freedom))
        mean = round_mean(statistics.mean) * xp.where(
            statistics.degrees_of_freedom > 0, mean_scale, 1
        )
        factor = xp.concat([factor, mean[None, :]])
    # `StandardizedOperator` divides the cross-product by its row count minus 1.
    rows = safe_divide(factor, divisor[None, :]) * max(len(factor) - 1, 1) ** 0.5
    operator, column_statistics, status = standardize_input(
        PreparedInput(rows, None, None, rows.dtype), center=False, scale=False
    )
    storage_magnitude = (
        statistics.magnitude / divisor / column_statistics.scale_factor
        + _ACCUMULATED_ROUNDING * operator.column_norms
    )
    rank = xp.minimum(operator.max_rank.astype(rows.dtype), n_samples - int(center))
    operator = replace(
        operator,
        max_rank=rank.astype(operator.max_rank.dtype),
        storage_rounding=stop_gradient(
            xp.where(operator.column_norms > 0, storage_magnitude / 2, 0)
        ),
    )
    status = xp.where(n_samples > 0, status, int(Status.NO_ROWS))
    effective_n_samples = stop_gradient(
        safe_divide(statistics.weight.sum(), statistics.typical_weight)
    )
    column_statistics = column_statistics._replace(
        scale=divisor, n_samples=n_samples, effective_n_samples=effective_n_samples
    )
    return operator, column_statistics, status


def decay_statistics(statistics: SufficientStatistics, decay: Array) -> SufficientStatistics:
    return statistics._replace(
        factor=statistics.factor * safe_sqrt(decay),
        discarded=statistics.discarded * safe_sqrt(decay),
        weight=statistics.weight * decay,
        n_samples=xp.where(decay > 0, statistics.n_samples, 0),
        typical_weight=statistics.typical_weight * decay,
        magnitude=statistics.magnitude * stop_gradient(safe_sqrt(decay)),
    )


def merge_statistics(a: SufficientStatistics, b: SufficientStatistics) -> SufficientStatistics:
    """The statistics of both sets of rows, with a factor as large as `a`'s."""
    merged = stack_statistics(a, b)
    factor, discarded_norm = _truncate_factor(merged.factor, len(a.factor))
    return merged._replace(factor=factor, discarded=safe_hypot(merged.discarded, discarded_norm))


def stack_statistics(a: SufficientStatistics, b: SufficientStatistics) -> SufficientStatistics:
    """Like `merge_statistics`, but the factors are concatenated and not reduced."""
    merged = merge_moments(a, b)
    return merged._replace(factor=xp.concat([a.factor, b.factor, merged.factor]))


def merge_moments(a: SufficientStatistics, b: SufficientStatistics) -> SufficientStatistics:
    """Merge the moments only. The factor is one row, for the scatter between the two means."""
    weight_a, weight_b = a.weight.sum(), b.weight.sum()
    # Updating the side of larger weight is more accurate, and exact if the other side is empty.
    moments_a = weight_a, a.mean, a.typical_weight, a.degrees_of_freedom
    moments_b = weight_b, b.mean, b.typical_weight, b.degrees_of_freedom
    larger_moments, smaller_moments = select_tree(
        weight_b > weight_a, (moments_b, moments_a), (moments_a, moments_b)
    )
    larger_weight, mean, typical_weight, degrees_of_freedom = larger_moments
    smaller_weight, other_mean, other_typical_weight, other_degrees_of_freedom = smaller_moments
    fraction = safe_divide(smaller_weight, larger_weight + smaller_weight)
    mean_difference = other_mean - mean
    mean_difference = xp.where(
        smaller_weight > 0, (mean_difference[0] + mean_difference[1]) + mean_difference[2], 0
    )
    typical_weight = typical_weight + fraction * (other_typical_weight - typical_weight)
    degrees_of_freedom = degrees_of_freedom + (
        fraction * (other_degrees_of_freedom - degrees_of_freedom) + 2 * larger_weight * fraction
    )
    return SufficientStatistics(
        factor=(safe_sqrt(larger_weight * fraction) * mean_difference)[None, :],
        discarded=safe_hypot(a.discarded, b.discarded),
        mean=_renormalize(_add_compensated(mean, fraction * mean_difference)),
        weight=_split_weight(
            _add_compensated(_add_compensated(a.weight, b.weight[0]), b.weight[1]),
            typical_weight,
            degrees_of_freedom,
        ),
        n_samples=_add_compensated(_add_compensated(a.n_samples, b.n_samples[0]), b.n_samples[1]),
        typical_weight=typical_weight,
        magnitude=xp.maximum(a.magnitude, b.magnitude),
    )


def _add_compensated(parts: Array, term: Array) -> Array:
    """Compensated addition: the rounding error of each part is carried into the next."""
    new_parts = []
    for part in parts[:-1]:
        total, term = two_sum(part, term)
        new_parts.append(total)
    return xp.stack([*new_parts, parts[-1] + term])


def _renormalize(parts: Array) -> Array:
    """The same sum of three, with the largest first. Parts that cancel would waste their digits."""
    tail, low = two_sum(parts[1], parts[2])
    high, middle = two_sum(parts[0], tail)
    return xp.stack([high, *two_sum(middle, low)])


def _truncate_factor(rows: Array, rank: int) -> tuple[Array, Array]:
    """The `rank` rows whose cross-product is nearest to that of `rows`, and the residual norm."""
    n, d = rows.shape
    if rank == d:
        return compute_r_factor(rows), xp.zeros((), rows.dtype)
    pca = fit_data(
        PreparedInput(rows, None, None, rows.dtype), Settings(rank, False, False, Auto())
    )
    sqrt_diagonal, coupling = compute_matrix_sqrt(get_score_covariance(pca), None)
    scaled = sqrt_diagonal[:, None] * pca.components
    discarded_deviation = safe_hypot(
        pca.residual_deviation, safe_norm(pca.deviations - sqrt_diagonal)
    )
    return (scaled + matmul(coupling, scaled)) * (n - 1) ** 0.5, discarded_deviation * (
        n - 1
    ) ** 0.5
