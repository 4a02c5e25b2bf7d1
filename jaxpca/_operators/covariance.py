"""The operator of a batch whose covariance is formed, perhaps from rows on several devices."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._arrays.named_axes import broadcast_from, count_rows
from jaxpca._arrays.products import matmul, matmul_nt, matmul_tn, project_out
from jaxpca._arrays.safe_math import safe_sqrt
from jaxpca._arrays.sharding import count_shards
from jaxpca._backends.default import Layout
from jaxpca._backends.dispatch import get_backend
from jaxpca._linalg.qr import compute_r_factor, merge_r_factors
from jaxpca._operators.base import Operator


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CovarianceOperator(Operator):
    """Derivatives go through `covariance`, which takes fewer products than the rows do."""

    covariance: Array  # (d, d)
    local_rows: Array  # this device's rows of z, as constants
    device_axes: tuple[Hashable, ...] = field(metadata={"static": True})
    row_count: int = field(metadata={"static": True})  # on all devices

    @classmethod
    def from_rows(
        cls,
        centered: Array,
        degrees_of_freedom: Array,
        device_axes: tuple[Hashable, ...],
        storage_rounding: Array,
    ) -> Self:
        """`device_axes` hold the other rows, which `degrees_of_freedom` counts too."""
        divisor = jnp.maximum(degrees_of_freedom, 1)
        column_norms = safe_sqrt(lax.psum((centered**2).sum(0), device_axes) / divisor)
        return cls(
            column_norms=column_norms,
            storage_rounding=jnp.where(column_norms > 0, storage_rounding, 0),
            max_rank=jnp.minimum(divisor, (column_norms > 0).sum(dtype=divisor.dtype)).astype(int),
            covariance=lax.psum(matmul_tn(centered, centered), device_axes) / divisor,
            local_rows=lax.stop_gradient(centered) / jnp.sqrt(divisor),
            device_axes=device_axes,
            row_count=count_rows(len(centered), device_axes),
        )

    @property
    def layout(self) -> Layout:
        d = len(self.covariance)
        n = max(self.row_count, d)
        return Layout((n, d), n * d)

    @property
    def reduced_axes(self) -> tuple[Hashable, ...]:
        return self.device_axes

    def apply_covariance(self, vectors: Array) -> Array:
        return matmul(vectors, self.covariance)

    def compute_covariance_tangent(self, tangent: Self, vectors: Array) -> Array:
        return tangent.apply_covariance(vectors)

    def compute_covariance(self, *, widen: bool = False) -> Array:
        return (
            self._sum_cross_products(get_backend().widen(self.local_rows))
            if widen
            else self.covariance
        )

    def project_covariance(self, vectors: Array) -> Array:
        return self._sum_cross_products(get_backend().widen(matmul_nt(self.local_rows, vectors)))

    def compute_residual_variance(self, vectors: Array) -> Array:
        return lax.psum((project_out(self.local_rows, vectors) ** 2).sum(), self.device_axes)

    def compute_factor(self) -> Array:
        factor = compute_r_factor(self.local_rows, count_shards(self.local_rows))
        if not self.device_axes:
            return jnp.pad(factor, ((0, self.shape[1] - len(factor)), (0, 0)))
        return merge_r_factors(
            partial(broadcast_from, factor, self.device_axes), count_rows(1, self.device_axes)
        )

    def _sum_cross_products(self, rows: Array) -> Array:
        return lax.psum(matmul_tn(rows, rows), self.device_axes)
