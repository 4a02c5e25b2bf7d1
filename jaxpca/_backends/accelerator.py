"""What GPUs and TPUs share: few large blocks, matrix units, and decompositions that are checked."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxpca._arrays.products import matmul
from jaxpca._backends.default import Backend, Costs, Eigenpairs, Layout, Problem
from jaxpca._backends.qr_tree import compute_tree_svd
from jaxpca._backends.refinement import measure_residuals, refine_eigh, refine_svd

# Six bfloat16 products hold the 24 bits of float32 operands.
SPLIT_PRECISION = lax.DotAlgorithmPreset.BF16_BF16_F32_X6
# A block is large enough to fill the device, and its centered copy a small part of the data.
_MIN_BLOCK_ENTRIES, _MAX_BLOCK_COUNT = 2**25, 16
# Matrix units truncate their sums, which biases a long one. Partial sums are added by rounding.
_MAX_SUM_LENGTH = 4096
# A product with fewer columns is limited by memory, and gains nothing from matrix units.
_MIN_COMPUTE_BOUND_WIDTH = 64
# The rest of the device's free memory is for blocks, results and the solver.
_RESIDENT_FRACTION = 0.6


class Rates(NamedTuple):
    """Seconds for one unit of each kind of work."""

    byte: float
    product: float  # a multiply-add of `compute_tiles`
    exact_product: float  # the same of the exact method
    narrow_product: float  # the same with a block of vectors
    eigh_row: float  # `eigh` takes this times its side, plus `eigh_cube` times the cube
    eigh_cube: float
    iteration_step: float  # the small factorizations and waits of one step


@dataclass(frozen=True)
class AcceleratorBackend(Backend):
    has_inexact_products: ClassVar[bool] = True
    kernel_tile_side: ClassVar[int] = 4096
    rates: ClassVar[Rates]

    def get_precision(self, dtype: DTypeLike) -> Any:
        """That of a large product."""
        return SPLIT_PRECISION if dtype == jnp.float32 else lax.Precision.HIGHEST

    def estimate_costs(self, problem: Problem) -> Costs:
        layout, rates, b = problem.layout, self.rates, problem.block_size
        short, long = sorted(layout.shape)
        iterates = self.should_iterate(short, b) and not problem.is_complete
        eigh, read = self._estimate_eigh(short), 4 * short * long * rates.byte
        cross_product = 3 * read + long * short**2 * rates.product
        cross_product += self._estimate_iteration(short, b) if iterates else eigh
        exact = 5 * read + long * short**2 * rates.exact_product + eigh
        exact *= 1 if self.can_widen(problem.dtype) else 3  # QR and SVD
        passes = layout.entry_count * (16 * rates.byte + 2 * b * rates.narrow_product)
        step = passes * (10 if layout.is_sparse else 1) + self._estimate_step(b)
        return Costs(exact, cross_product, step, max(rates.iteration_step, cross_product / 4))

    def should_iterate(self, side: int, block_size: int) -> bool:
        is_faster = self._estimate_iteration(side, block_size) < self._estimate_eigh(side)
        return is_faster and side >= 4 * block_size

    def _estimate_eigh(self, side: int) -> float:
        return side * self.rates.eigh_row + side**3 * self.rates.eigh_cube

    def _estimate_step(self, block_size: int) -> float:
        return self.rates.iteration_step + self._estimate_eigh(block_size)

    def _estimate_iteration(self, side: int, block_size: int) -> float:
        products = 16 * side**2 * block_size * self.rates.narrow_product
        return products + 3 * self._estimate_step(block_size)

    def get_max_resident_bytes(self) -> float:
        memory = jax.local_devices()[0].memory_stats() or {}
        free_bytes = memory.get("bytes_limit", math.inf) - memory.get("bytes_in_use", 0)
        return _RESIDENT_FRACTION * free_bytes

    def get_block_length(self, layout: Layout, axis: int, is_compute_bound: bool) -> int | None:
        length = _MIN_BLOCK_ENTRIES // layout.shape[1 - axis]
        if layout.is_out_of_core or layout.is_sparse:
            return length
        return max(length, layout.shape[axis] // _MAX_BLOCK_COUNT)

    def compute_tiles(self, block: Array, axis: int, layout: Layout, use_symmetry: bool) -> Any:
        rows = block.T if axis else block
        length, size = rows.shape
        # The partial sums take no more memory than the block.
        count = max(length // max(_MAX_SUM_LENGTH, size), 1)
        count = 1 if layout.shard_count > 1 else count
        runs = jnp.pad(rows, ((0, -length % count), (0, 0))).reshape(count, -1, size)
        precision = self.get_precision(block.dtype)
        return [[jnp.einsum("rni,rnj->rij", runs, runs, precision=precision).sum(0)]]

    def multiply_rows(self, rows: Array, right: Array) -> Array:
        if right.shape[1] < _MIN_COMPUTE_BOUND_WIDTH or len(right) > _MAX_SUM_LENGTH:
            return matmul(rows, right)
        return jnp.matmul(rows, right, precision=self.get_precision(rows.dtype))

    def eigh(self, matrix: Array, is_widened: bool) -> Eigenpairs:
        values, vectors, _ = super().eigh(matrix, is_widened)
        if is_widened:
            return measure_residuals(matrix, values, vectors)
        return refine_eigh(matrix, vectors)

    def svd(self, matrix: Array) -> Any:
        if self.can_widen(matrix.dtype):
            return [factor.astype(matrix.dtype) for factor in super().svd(self.widen(matrix))]
        svd = super().svd
        u, s, vt = compute_tree_svd(svd, matrix) if matrix.dtype == jnp.float32 else svd(matrix)
        for _ in range(3 if self.stops_early(matrix.dtype) else 1):
            u, s, vt = refine_svd(matrix, u, vt)
        return u, s, vt
