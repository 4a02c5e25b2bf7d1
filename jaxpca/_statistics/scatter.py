"""The part of a stream's scatter that is summed as a cross-product, at a third of QR's cost.

Float32 rows are summed in float64, which preserves every variance. Without a wider dtype, the
cross-product is accurate while it far exceeds its rounding error in every direction. A Cholesky
factorization checks that, and the check stays valid until the rounding error has doubled.
"""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxpca._arrays.control_flow import recompute_where
from jaxpca._arrays.namespace import stop_gradient, xp
from jaxpca._arrays.products import matmul_tn
from jaxpca._arrays.safe_math import (
    floor_to_power_of_two,
    get_machine_epsilon,
    safe_divide,
    safe_hypot,
    safe_norm,
    safe_sqrt,
    split_rounded,
    two_sum,
)
from jaxpca._backends import lapack
from jaxpca._backends.dispatch import call_on_platform, get_backend
from jaxpca._linalg.cholesky import compute_shifted_cholesky
from jaxpca._linalg.qr import compute_r_factor
from jaxpca._operators.standardized import StandardizedOperator

# With fewer features, the cross-product is no faster than QR.
MIN_FEATURES = 32
# In eps, the relative error that the cross-product may add to a variance. In float32 this is
# 1e-4, half the tolerance of exact streams (docs/accuracy.md: 1e-4 of a standard deviation).
_MAX_RELATIVE_VARIANCE_ERROR = 800


class ScatterAccumulator(NamedTuple):
    """The scatter `unit[:, None] * (high + low) * unit`. Only `unit` is differentiable.

    The field names are keys of saved streams.
    """

    unit: Array  # (d,), zero for a column that has not varied
    high: Array  # (d, d)
    low: Array  # (d, d), the compensation term of the sum
    noise: Array  # (d,), a diagonal that bounds the rounding of the terms
    allowance: Array  # (d,), the largest `noise` for which the last conditioning check is valid
    refusals: Array  # consecutive updates that fell back to QR

    @classmethod
    def create_empty(cls, d: int, dtype: np.dtype) -> "ScatterAccumulator":
        return cls(*(xp.zeros(shape, dtype) for shape in [d, (d, d), (d, d), d, d, ()]))

    def decay(self, decay: Array) -> "ScatterAccumulator":
        return self._replace(unit=self.unit * safe_sqrt(decay))

    def compute_factor(self) -> Array:
        """A `(d, d)` matrix whose cross-product is this scatter."""

        def factorize(high: Array, low: Array) -> Array:
            high, low = get_backend().widen((high, low))
            norms = xp.sqrt(xp.diag(high))
            correlations = safe_divide(high + low, _compute_outer(norms))
            return (
                compute_shifted_cholesky(correlations, get_machine_epsilon(self.high) ** 2)[0]
                * norms[None, :]
            )

        shape = jax.ShapeDtypeStruct(self.high.shape, self.high.dtype)
        return (
            call_on_platform(factorize, shape, *stop_gradient((self.high, self.low)))
            * self.unit[None, :]
        )

    def add_product(self, product: Array, norms: Array) -> "ScatterAccumulator":
        """Add a cross-product whose diagonal, up to rounding, is 1 in units of `norms`."""
        # Column scales grow by powers of two, so rescaling the accumulated sum is exact.
        growth = floor_to_power_of_two(xp.maximum(safe_divide(norms, self.unit), 1))
        column_scale = xp.where(self.unit > 0, self.unit * growth, norms).astype(self.unit.dtype)
        old_scale = xp.where(self.unit > 0, 1 / growth, 0).astype(product.dtype)
        new_scale = safe_divide(norms.astype(product.dtype), column_scale.astype(product.dtype))
        high, low = self.high * _compute_outer(old_scale), self.low * _compute_outer(old_scale)
        if product.dtype != self.high.dtype:
            high, low = split_rounded(
                high + low + product * _compute_outer(new_scale), self.high.dtype
            )
            return self._replace(unit=column_scale, high=high, low=low)
        high, error = two_sum(high, product * _compute_outer(new_scale))
        rounding = xp.where(
            norms > 0, abs(xp.diag(product) - 1), 0
        ).max() + 2 * get_machine_epsilon(norms)
        noise, allowance = (
            self.noise * old_scale**2 + rounding * new_scale**2,
            self.allowance * old_scale**2,
        )
        return self._replace(
            unit=column_scale, high=high, low=low + error, noise=noise, allowance=allowance
        )


def accumulate_batch(
    scatter: ScatterAccumulator,
    factor: Array,
    operator: StandardizedOperator,
    scale_factor: Array,
    mean_row: Array,
) -> tuple[ScatterAccumulator, Array]:
    """Add the rows `scale_factor * z` and `mean_row` to `scatter`, or else by QR to `factor`."""
    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), (scatter, factor)
    )
    return call_on_platform(
        _accumulate_batch, shapes, scatter, factor, operator, scale_factor, mean_row
    )


def _accumulate_batch(
    scatter: ScatterAccumulator,
    factor: Array,
    operator: StandardizedOperator,
    scale_factor: Array,
    mean_row: Array,
) -> tuple[ScatterAccumulator, Array]:
    def add_cross_product() -> ScatterAccumulator:
        norms = safe_hypot(operator.column_norms * scale_factor, mean_row)
        wide_norms, scale, row = get_backend().widen((norms, scale_factor, mean_row))
        product = operator.widen().compute_cross_product(0) * _compute_outer(
            safe_divide(scale, wide_norms)
        )
        return scatter.add_product(product + _compute_outer(safe_divide(row, wide_norms)), norms)

    if get_backend().can_widen(operator.dtype):
        return add_cross_product(), factor

    def try_cross_product() -> tuple[ScatterAccumulator, Array, Array]:
        total = add_cross_product()
        is_within_allowance = (total.noise <= total.allowance).all()
        return recompute_where(
            ~is_within_allowance,
            lambda: _check_conditioning(total, factor),
            (total, factor, is_within_allowance),
        )

    def add_by_qr() -> tuple[ScatterAccumulator, Array]:
        (n, d), shard_count = operator.shape, operator.layout.shard_count
        # Added to a large factor, the contributions of single rows would be lost to rounding.
        is_short = n < d * (4 if shard_count == 1 else shard_count)
        rows = operator.get_block(0, n) if is_short else operator.compute_factor()
        stacked = xp.concat([factor, rows * scale_factor, mean_row[None, :]])
        return scatter._replace(refusals=scatter.refusals + 1), compute_r_factor(stacked)

    # An ill-conditioned stream backs off exponentially.
    should_attempt = (scatter.refusals == 0) | (
        scatter.refusals == floor_to_power_of_two(scatter.refusals)
    )
    total, remaining_factor, is_accepted = recompute_where(
        should_attempt, try_cross_product, (scatter, factor, should_attempt)
    )
    return recompute_where(
        ~is_accepted, add_by_qr, (total._replace(refusals=0 * total.refusals), remaining_factor)
    )


def _check_conditioning(
    scatter: ScatterAccumulator, factor: Array
) -> tuple[ScatterAccumulator, Array, Array]:
    """Check by Cholesky after adding `factor`, since small batches reach full rank only jointly."""
    norms = safe_norm(factor, axis=0)

    def add_factor() -> ScatterAccumulator:
        columns = safe_divide(factor, norms[None, :])
        return scatter.add_product(matmul_tn(columns, columns), norms)

    scatter = recompute_where((norms != 0).any(), add_factor, scatter)
    scatter = scatter._replace(allowance=2 * scatter.noise)
    # A Cholesky factor exists only if every eigenvalue is above the margin.
    margin = scatter.allowance / (_MAX_RELATIVE_VARIANCE_ERROR * get_machine_epsilon(norms))
    lower = lapack.cholesky(
        scatter.high + scatter.low + xp.diag(xp.where(scatter.unit > 0, -margin, 1))
    )
    return scatter, xp.zeros_like(factor), lower[-1, -1] > 0


def _compute_outer(vector: Array) -> Array:
    return vector[:, None] * vector[None, :]
