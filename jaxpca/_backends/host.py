"""NumPy, for eager calls on data in host memory. Nothing is compiled, and BLAS has a `syrk`.

Its elementwise operations have one thread and no fusion, so blocks are sized to stay in cache.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from jax import Array

from jaxpca._arrays.indexing import Start
from jaxpca._backends.cpu import CpuBackend
from jaxpca._backends.default import Backend, Costs, Eigenpairs, Layout, Pair, Problem

_SUM_BLOCK_ENTRIES, _BLOCK_ENTRIES = 2**17, 2**20
_MIN_PRODUCT_BLOCK_LENGTH, _MAX_BLOCK_LENGTH = 4096, 8192
# NumPy adds rows one by one, so longer sums are divided into runs.
_RUN_LENGTH = 16
# In the units of `estimate_costs`, the interpreter's time for an acceptance test and a step.
_TEST_OVERHEAD, _STEP_OVERHEAD = 2e7, 2e8

# Once it has freed a block this large, glibc reuses smaller ones. Until then it maps new pages for
# each, which makes a pass several times slower.
np.empty(31 * 2**20, np.uint8)


@dataclass(frozen=True)
class NumpyBackend(CpuBackend):
    min_iterated_side: ClassVar[int] = 300

    def estimate_costs(self, problem: Problem) -> Costs:
        costs = super().estimate_costs(problem)
        # Float64's exact method is QR, which is slower than the acceptance test even when small.
        is_small = problem.layout.entry_count * min(problem.layout.shape) < 2**17
        return costs._replace(
            exact=0 if is_small else costs.exact,
            lanczos_step=1.3 * costs.lanczos_step + _STEP_OVERHEAD,
            min_saving=_TEST_OVERHEAD * self.can_widen(problem.dtype),
        )

    def get_block_length(self, layout: Layout, axis: int, is_compute_bound: bool) -> int | None:
        length = _BLOCK_ENTRIES // layout.shape[1 - axis]
        return min(max(length, is_compute_bound * _MIN_PRODUCT_BLOCK_LENGTH), _MAX_BLOCK_LENGTH)

    def subtract_row(self, block: Any, row: Any) -> Array:
        """NumPy's loop is slow along short rows, so it takes many at a time."""
        n, d = block.shape
        if n % _RUN_LENGTH or n <= _RUN_LENGTH * d or not block.flags.c_contiguous:
            return block - row
        return (block.reshape(-1, _RUN_LENGTH * d) - np.tile(row, _RUN_LENGTH)).reshape(n, d)

    def sum_columns(self, get_terms: Callable[[Start, int], Pair], layout: Layout) -> Pair:
        def sum_pairwise(start: int, size: int) -> Any:
            if size <= max(_SUM_BLOCK_ENTRIES // layout.shape[1], _RUN_LENGTH):
                return tuple(map(sum_rows, get_terms(start, size)))
            half = _RUN_LENGTH * math.ceil(size / _RUN_LENGTH / 2)
            parts = sum_pairwise(start, half), sum_pairwise(start + half, size - half)
            return tuple(map(np.add, *parts))

        return sum_pairwise(0, layout.shape[0])

    def compute_tiles(self, block: Array, axis: int, layout: Layout, use_symmetry: bool) -> Any:
        return [[block @ block.T if axis else block.T @ block]]

    def multiply_rows(self, rows: Array, right: Array) -> Array:
        return rows @ right

    def eigh_between_passes(self, matrix: Array, is_widened: bool) -> Eigenpairs:
        return self.eigh(matrix, is_widened)

    def svd(self, matrix: Array) -> Any:
        return np.linalg.svd(matrix, full_matrices=False)

    def invert_cholesky_factor(self, matrix: Array) -> Any:
        return Backend.invert_cholesky_factor(self, matrix)


def sum_rows(rows: Any) -> Any:
    """`rows.sum(0)`, in runs."""
    if len(rows) <= 2 * _RUN_LENGTH:
        return rows.sum(0)
    remainder = len(rows) % _RUN_LENGTH
    total = sum_rows(rows[remainder:].reshape(_RUN_LENGTH, -1, rows.shape[1]).sum(0))
    return total + rows[:remainder].sum(0) if remainder else total


def sum_squares(rows: Any) -> Any:
    """`sum_rows(rows**2)`, without an array of the squares."""
    remainder = len(rows) % _RUN_LENGTH
    runs = rows[remainder:].reshape(_RUN_LENGTH, -1, rows.shape[1])
    return sum_rows(np.einsum("rij,rij->ij", runs, runs)) + sum_rows(rows[:remainder] ** 2)


def invert_lower_factors(lower: Any) -> Any:
    """Forward substitution along the batch, since NumPy has no triangular solver."""
    inverses, reciprocals = np.zeros_like(lower), 1 / np.diagonal(lower, 0, 1, 2)
    for j in range(lower.shape[1]):
        products = np.einsum("mi,mij->mj", lower[:, j, :j], inverses[:, :j, :j])
        inverses[:, j, :j], inverses[:, j, j] = (
            -products * reciprocals[:, j, None],
            reciprocals[:, j],
        )
    return inverses
