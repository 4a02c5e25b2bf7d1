"""The CPU: blocks that stay in cache, and LAPACK calls that start no threads inside loops.

After a threaded call, OpenBLAS's workers busy-wait for 0.1 s, and halve the speed of XLA's.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._arrays.indexing import Start
from jaxpca._arrays.products import matmul, matmul_nt, matmul_tn_in_runs
from jaxpca._arrays.safe_math import MAX_SEQUENTIAL_TERMS, get_machine_epsilon
from jaxpca._backends import cpu_tiling, lapack
from jaxpca._backends.cpu_fusion import materialize, sum_in_one_loop
from jaxpca._backends.default import (
    EIGH_ERROR,
    Backend,
    Costs,
    Eigenpairs,
    Layout,
    Pair,
    Problem,
    multiply_strips,
)

# A block stays in cache between its centering and its products, yet is large enough for threads.
_BLOCK_ENTRIES, _MAX_BLOCK_LENGTH = 2**21, 8192
# A symmetric product needs longer blocks, to amortize the accumulation of its tiles.
_PRODUCT_BLOCK_ENTRIES, _MIN_PRODUCT_BLOCK_LENGTH = 2**19, 2048
# `sum_columns` adds this many slices to its accumulator at a time.
_SLICE_COUNT, _ACCUMULATOR_ENTRIES, _MAX_ACCUMULATIONS = 8, 2**16, 1024
# At these sizes LAPACK's default SVD starts threads, and its QR iteration does not.
_UNTHREADED_QR_SIZES = range(33, 65)
# Of those, the sizes at which its `eigh` starts threads too.
_THREADED_EIGH_SIZES = range(49, 65)
# The sparse kernel takes three times as long for fewer columns.
_MIN_SPARSE_COLUMNS = 8


@dataclass(frozen=True)
class CpuBackend(Backend):
    has_float64: ClassVar[bool] = True
    shares_host_memory: ClassVar[bool] = True
    sparse_window: ClassVar[int | None] = 2**14
    # Below these sizes, `eigh` is faster than iterating, and a plain sum compiles sooner.
    min_iterated_side: ClassVar[int] = 200
    min_accumulated_entries: ClassVar[int] = 2**18

    def estimate_costs(self, problem: Problem) -> Costs:
        """In multiply-adds of a large product, fitted to timings."""
        layout, k, b = problem.layout, problem.k, problem.block_size
        short, long = sorted(layout.shape)
        is_wide = layout.shape[0] < layout.shape[1]
        product, eigh = long * short * (0.65 * short + 40), short**2 * (12 * short + 3000)
        iterates = self.should_iterate(short, b) and not problem.is_complete
        cross_product = product + (short**2 * (50 * b + short) if iterates else eigh)
        cross_product += is_wide * long * k * (short + 4 * k)
        if self.can_widen(problem.dtype):
            exact = 3 * product + eigh + is_wide * long * k * (2 * short + 20 * k)
        else:
            exact = (1 + 2 * is_wide) * long * short * (3 * short + 1000) + 2 * eigh
        step = layout.entry_count * (2 * b + 35) * (12 if layout.is_sparse else 1)
        step += layout.shape[1] * b * (40 * b + 1500) + 4000 * b**3 + 100_000 * b**2
        return Costs(exact, cross_product, step, min_saving=max(3e7, cross_product / 4))

    def should_iterate(self, side: int, block_size: int) -> bool:
        # For each entry, the iteration takes about 75 multiply-adds a vector.
        is_faster = 75 * block_size < 8 * side + 3000
        return is_faster and side >= max(self.min_iterated_side, 4 * block_size)

    def get_max_resident_bytes(self) -> float:
        """A converted copy of a larger array is not worth its memory."""
        return 2**29

    def get_block_length(self, layout: Layout, axis: int, is_compute_bound: bool) -> int | None:
        breadth = layout.shape[1 - axis]
        if is_compute_bound:
            length = max(_PRODUCT_BLOCK_ENTRIES // breadth, _MIN_PRODUCT_BLOCK_LENGTH)
            return min(length, _MAX_BLOCK_LENGTH)
        return min(_BLOCK_ENTRIES // breadth, _MAX_BLOCK_LENGTH)

    def sum_columns(self, get_terms: Callable[[Start, int], Pair], layout: Layout) -> Pair:
        """XLA writes out whatever it reduces, so slices are first added entry by entry.

        As the parts of one complex number, both sums share a loop, which halves the time.
        """
        n, d = layout.shape
        interior = n - 1  # the head has at least one row
        if (
            interior < _SLICE_COUNT
            or n * d < self.min_accumulated_entries
            or layout.shard_count > 1
        ):
            return _sum_rows(get_terms(0, n))
        count = min(-(-interior * d // (_SLICE_COUNT * _ACCUMULATOR_ENTRIES)), _MAX_ACCUMULATIONS)
        length = max(interior // _SLICE_COUNT // max(count, 4), 1)
        count = interior // (_SLICE_COUNT * length)
        head_length = n - count * _SLICE_COUNT * length

        def accumulate(index: Array, total: Array) -> Array:
            start = head_length + index * (_SLICE_COUNT * length)
            terms = (get_terms(start + i * length, length) for i in range(_SLICE_COUNT))
            return total + reduce(jnp.add, (lax.complex(*pair) for pair in terms))

        head = lax.complex(*get_terms(0, head_length))
        total = lax.fori_loop(0, count, accumulate, jnp.zeros_like(head, shape=(length, d)))
        rows = jnp.concat([head, total])
        return _sum_rows((rows.real, rows.imag))

    def compute_tiles(self, block: Array, axis: int, layout: Layout, use_symmetry: bool) -> Any:
        if not use_symmetry:
            return super().compute_tiles(block, axis, layout, use_symmetry)
        size = block.shape[1 - axis]
        transposes = not axis and layout.shard_count == 1
        transposes &= cpu_tiling.should_transpose(layout.shape, block.dtype)
        ranges = cpu_tiling.choose_strips(size, block.dtype, is_transposed=bool(axis) or transposes)
        if math.prod(layout.shape) * size * (1 + 7 * axis) < cpu_tiling.MIN_TILED_WORK:
            ranges = [(0, size)]
        strips = [lax.slice_in_dim(block, start, stop, axis=1 - axis) for start, stop in ranges]
        if transposes:
            strips = materialize([strip.T for strip in strips])
        return multiply_strips(strips, matmul_nt if axis or transposes else matmul_tn_in_runs)

    def multiply_rows(self, rows: Array, right: Array) -> Array:
        width = right.shape[1]
        if len(rows) < 256 or width < 8:
            return matmul(rows, right)
        # 64 columns take less time than 50.
        padding = -width % (16 if width <= 32 else 64)
        return matmul(rows, jnp.pad(right, ((0, 0), (0, padding))))[:, :width]

    def multiply_sparse(
        self, values: Array, indices: Array, segments: Array, starts: Array, right: Array
    ) -> Array:
        from jax.experimental.sparse import BCSR

        width = right.shape[1]
        matrix = BCSR((values, indices, starts), shape=(len(starts) - 1, len(right)))
        padded = jnp.pad(right, ((0, 0), (0, max(_MIN_SPARSE_COLUMNS - width, 0))))
        return (matrix @ padded)[:, :width]

    def eigh_between_passes(self, matrix: Array, is_widened: bool) -> Eigenpairs:
        if not (is_widened and len(matrix) in _THREADED_EIGH_SIZES):
            return self.eigh(matrix, is_widened)
        # The SVD of a positive definite matrix is its eigendecomposition.
        shift = jnp.sqrt((matrix**2).sum())
        _, values, vectors = self.svd(matrix + shift * np.eye(len(matrix)))
        return Eigenpairs(
            values - shift,
            vectors,
            EIGH_ERROR * get_machine_epsilon(values) * values[0] + 0 * values,
        )

    def svd(self, matrix: Array) -> Any:
        is_unthreaded = matrix.shape[1] in _UNTHREADED_QR_SIZES
        return lapack.svd(matrix, lax.linalg.SvdAlgorithm.QR if is_unthreaded else None)

    def invert_cholesky_factor(self, matrix: Array) -> Array:
        """From the factor of a bordered matrix, since a triangular solve would start threads."""
        size = len(matrix)
        border = np.kron([[0, 1], [1, get_machine_epsilon(matrix) ** -2]], np.eye(size))
        bordered = jnp.pad(matrix, (0, size)) + border.astype(matrix.dtype)
        return lapack.cholesky(bordered.T)[size:, :size].T


def _sum_rows(terms: Pair) -> Pair:
    # XLA's own kernel is slow to sum down an array that is very wide.
    row_count, width = terms[0].shape
    is_short = row_count <= MAX_SEQUENTIAL_TERMS and row_count < width
    first, second = sum_in_one_loop(list(terms)) if is_short else (term.sum(0) for term in terms)
    return first, second
