"""A sparse matrix, compressed both by rows and by columns, and centered only implicitly."""

import math
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._arrays.indexing import Start
from jaxpca._arrays.products import matmul
from jaxpca._backends.default import Layout, Pair
from jaxpca._backends.dispatch import call_tuned, get_backend
from jaxpca._operators.dense import ColumnFunction, Matrix

# A sparse product adds its terms one by one, so long rows and columns are summed in runs of this
# many.
_RUN_LENGTH = 512


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CompressedAxis:
    """Entries sorted by their major index (the row, or the column), without duplicates.

    They are followed by at least one entry of padding: a zero at the major index `count`.
    """

    values: Array
    major_index: Array
    minor_index: Array
    starts: Array  # of each major index, and of the padding
    length: int = field(metadata={"static": True})  # of the minor axis

    @property
    def count(self) -> int:
        return len(self.starts) - 1

    def matmat(self, right: Array) -> Array:
        """`(length, b) -> (count, b)`."""
        cuts = jnp.arange(0, len(self.values), _RUN_LENGTH, dtype=self.starts.dtype)
        # Both are sorted, so each one's position in their merge is known without a sort.
        cut_positions = self.major_index[cuts] + 1 + jnp.arange(len(cuts), dtype=cuts.dtype)
        own_index = jnp.arange(self.count + 1, dtype=cuts.dtype)
        start_positions = own_index + (self.starts + _RUN_LENGTH - 1) // _RUN_LENGTH
        edges = jnp.full(len(own_index) + len(cuts) + 1, len(self.values), cuts.dtype)
        edges = edges.at[start_positions].set(self.starts).at[cut_positions].set(cuts)

        segments = (
            self.major_index
            + 1
            + jnp.arange(len(self.major_index), dtype=self.major_index.dtype) // _RUN_LENGTH
        )
        sums = call_tuned(_multiply_sparse, self.values, self.minor_index, segments, edges, right)
        return (
            sums[start_positions[:-1]]
            .at[self.major_index[cuts]]
            .add(sums[cut_positions], mode="drop")
        )

    def expand_block(self, start: Start, size: int) -> Array:
        """`size` rows or columns from `start`, dense."""
        window = min(get_backend().sparse_window or len(self.values), len(self.values))
        fields = self.values, self.major_index, self.minor_index

        def fill(block: Array, values: Array, major_index: Array, minor_index: Array) -> Array:
            return block.at[major_index - start, minor_index].set(
                values, mode="drop", wrap_negative_indices=False
            )

        def fill_window(index: Array, block: Array) -> Array:
            offset = self.starts[start] + index * window
            return fill(block, *(lax.dynamic_slice_in_dim(f, offset, window) for f in fields))

        zeros = jnp.zeros_like(self.values, shape=(size, self.length))
        if size == self.count or window == len(self.values):
            return fill(zeros, *fields)
        entry_count = self.starts[start + size] - self.starts[start]
        return lax.fori_loop(
            0 * entry_count, (entry_count + window - 1) // window, fill_window, zeros
        )


def _multiply_sparse(*args: Array) -> Array:
    return get_backend().multiply_sparse(*args)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseMatrix(Matrix):
    """Rows of weight zero must hold no NaN: products cannot skip them."""

    by_row: CompressedAxis
    by_column: CompressedAxis

    @property
    def layout(self) -> Layout:
        return Layout(
            (self.by_row.count, self.by_column.count), len(self.by_row.values), is_sparse=True
        )

    def get_rows(self, start: Start, size: int) -> Array:
        return self.by_row.expand_block(start, size)

    def get_columns(self, start: Start, size: int) -> Array:
        return self.by_column.expand_block(start, size).T

    def shift_and_scale(
        self, shift: Array, scale: Array, weights: Array | None
    ) -> "ShiftedSparseMatrix":
        return ShiftedSparseMatrix(self, shift, scale)

    def sum_columns(
        self, function: ColumnFunction, shift: Array, scale: Array | None, weights: Array | None
    ) -> Pair:
        columns = replace(self.by_column, values=self.by_column.values.astype(shift.dtype))
        scale = jnp.ones_like(shift) if scale is None else scale
        entry_shift, entry_scale = (
            vector.at[columns.major_index].get(mode="clip", wrap_negative_indices=False)
            for vector in (shift, scale)
        )
        stored, zero = (columns.values - entry_shift) * entry_scale, -shift * scale
        entry_weights = 1 if weights is None else weights[columns.minor_index]
        terms = function(stored, stored * entry_weights)
        if stored.dtype != self.by_column.values.dtype:  # a wider sum needs no runs
            first, second = (
                jax.ops.segment_sum(
                    term, columns.major_index, columns.count, indices_are_sorted=True
                )
                for term in terms
            )
        else:
            ones = jnp.ones((columns.length, 1), stored.dtype)
            first, second = (replace(columns, values=term).matmat(ones)[:, 0] for term in terms)
        unstored_weights = replace(self, by_column=columns).sum_unstored_weights(weights)
        unstored = function(zero, zero * unstored_weights)
        return first + unstored[0], second + unstored[1]

    def sum_unstored_weights(self, weights: Array | None) -> Array:
        """The summed weight of each column's implicit zeros, exactly 0 if it has none."""
        n, columns = self.shape[0], self.by_column
        if weights is None:
            return (n - jnp.diff(columns.starts)).astype(columns.values.dtype)
        # Coarse weights sum exactly, and what they leave is small, so no digits cancel.
        grid = 2.0 ** max(22 - math.ceil(math.log2(n)), 0)
        coarse = jnp.round(weights * grid) / grid
        parts = jnp.stack([(weights > 0).astype(weights.dtype), coarse, weights - coarse], axis=1)
        pattern = replace(columns, values=jnp.ones_like(columns.values))
        count, coarse, fine = (parts.sum(0)[None, :] - pattern.matmat(parts)).T
        return jnp.where(count > 0, coarse + fine, 0)


@dataclass(frozen=True)
class ShiftedSparseMatrix:
    """`(matrix - shift) * scale`."""

    matrix: SparseMatrix
    shift: Array
    scale: Array

    def matmat(self, right: Array) -> Array:
        right = right * self.scale[:, None]
        return self.matrix.by_row.matmat(right) - matmul(self.shift, right)[None, :]

    def rmatmat(self, left: Array) -> Array:
        products = self.matrix.by_column.matmat(left).T
        return (products - left.sum(0)[:, None] * self.shift[None, :]) * self.scale[None, :]
