"""For NumPy, which fuses nothing: the moments and the scatter of large data from one pass."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxpca._arrays.indexing import Start, slice_rows
from jaxpca._arrays.safe_math import safe_sqrt, two_sum
from jaxpca._backends.default import Layout
from jaxpca._backends.host import sum_rows, sum_squares
from jaxpca._operators.blocks import sum_blocks
from jaxpca._operators.dense import Matrix, choose_sample_rows, get_powers, shift_block

# On fewer entries, a cast to float64 takes less time than a sample.
_MIN_ENTRIES = 2**16
# The mean square that the mean may take. The variance then cancels about two bits at most.
_MAX_MEAN_FRACTION = 0.8
# One row as a reference, and three groups of ten.
SAMPLE_SIZE = 31


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SummarizedMatrix(Matrix):
    """A matrix with its `Moments` under the weights of a fit."""

    matrix: Matrix
    shift: Array
    offset: Array
    deviation: Array
    scatter: Array | None  # (d, d), about the mean, and divided by the sum of the weights

    @property
    def layout(self) -> Layout:
        return self.matrix.layout

    def get_rows(self, start: Start, size: int) -> Array:
        return self.matrix.get_rows(start, size)

    def get_columns(self, start: Start, size: int) -> Array:
        return self.matrix.get_columns(start, size)


def summarize(
    matrix: Matrix, weights: Array | None, dtype: np.dtype, *, with_scatter: bool
) -> Matrix:
    """`matrix` with its moments about a sample's mean, or as it is if those are not accurate."""
    layout, (n, d) = matrix.layout, matrix.shape
    if n * d <= _MIN_ENTRIES:
        return matrix
    anchor = _estimate_mean(matrix, weights, dtype)

    def sum_block(start: Start, size: int) -> tuple[Array, ...]:
        part = None if weights is None else slice_rows(weights, start, size)
        block = weighted = shift_block(matrix.get_rows(start, size), anchor, None, part)
        if part is not None:
            weighted = block * part[:, None]
            block *= np.sqrt(part)[:, None]
        return sum_rows(weighted), sum_squares(block), block.T @ block

    if with_scatter:
        sums, squares, scatter = sum_blocks(layout, sum_block, is_compute_bound=True)
    else:
        sums, squares = matrix.sum_columns(get_powers, anchor, None, weights)
        scatter = None
    total = n if weights is None else weights.sum()
    mean, square = sums / total, squares / total
    limit = np.finfo(dtype).max ** 0.5
    is_accurate = (mean**2 <= _MAX_MEAN_FRACTION * square) & (1 / limit < square) & (square < limit)
    # Either the squares underflow, or the column is constant.
    suspects = np.flatnonzero(square == 0)

    def count_changes(start: Start, size: int) -> Any:
        return (matrix.get_rows(start, size)[:, suspects] != anchor[suspects]).sum()

    is_accurate[suspects] = len(suspects) and sum_blocks(layout, count_changes) == 0
    if not is_accurate.all():
        return matrix
    scatter = None if scatter is None else scatter / total - np.outer(mean, mean)
    return SummarizedMatrix(matrix, *two_sum(anchor, mean), safe_sqrt(square - mean**2), scatter)


def _estimate_mean(matrix: Matrix, weights: Array | None, dtype: np.dtype) -> Any:
    """The median of three means of a sample, which one outlier cannot move. Constants are exact."""
    first, *rows = (
        matrix.get_row(index).astype(dtype, copy=False)
        for index in choose_sample_rows(matrix.shape[0], weights, SAMPLE_SIZE)
    )
    a, b, c = (np.mean(np.array(rows[i::3]) - first, axis=0) for i in range(3))
    return first + np.clip(a, np.minimum(b, c), np.maximum(b, c))
