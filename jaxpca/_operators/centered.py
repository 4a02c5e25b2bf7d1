"""Rows less a given mean, for the functions that apply a fit."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array

from jaxpca._arrays.indexing import Start
from jaxpca._arrays.namespace import is_numpy_active, xp
from jaxpca._arrays.products import matmul
from jaxpca._backends.dispatch import call_tuned, get_backend
from jaxpca._operators.blocks import concatenate_blocks
from jaxpca._operators.dense import Matrix, shift_block


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CenteredMatrix:
    """The rows `matrix - shift - offset`, which are read in blocks."""

    matrix: Matrix
    shift: Array
    offset: Array
    # Whether rows that are not finite are padding, and count as zeros.
    is_padded: bool = field(default=False, metadata={"static": True})

    def get_rows(self, start: Start, size: int) -> Array:
        block = self.matrix.get_rows(start, size).astype(self.shift.dtype, copy=False)
        if is_numpy_active():
            block = get_backend().subtract_row(block, self.shift)
            block -= self.offset
            return self._zero_padding(block)
        # Without the halving, XLA would add a constant shift and offset, and round the offset away.
        return self._zero_padding(
            ((block - self.shift[None, :]) / 2 - self.offset[None, :] / 2) * 2
        )

    def to_dense(self) -> Array:
        return self.get_rows(0, self.matrix.shape[0])

    def _zero_padding(self, rows: Array) -> Array:
        if not self.is_padded:
            return rows
        is_padding = ~xp.isfinite(rows).all(1, keepdims=True) & xp.isfinite(self.offset).all()
        return xp.where(is_padding, 0, rows)

    def map_rows(self, function: Callable[..., Array], *args: Any) -> Array:
        """`function(rows, *args)`, which must treat each row by itself."""

        def map_blocks(rows: CenteredMatrix, *args: Any) -> Array:
            return concatenate_blocks(
                rows.matrix.layout, lambda *span: function(rows.get_rows(*span), *args)
            )

        if jax.export.is_symbolic_dim(self.matrix.shape[0]):
            return function(self.to_dense(), *args)
        return call_tuned(map_blocks, self, *args)

    def matmat(self, right: Array) -> Array:
        """`rows @ right`."""
        if is_numpy_active() and not self.is_padded:
            return self._multiply_in_numpy(right)
        if not self.matrix.layout.is_sparse:
            return self.map_rows(
                lambda rows, right: get_backend().multiply_rows(rows, right), right
            )
        shifted = self.matrix.shift_and_scale(self.shift, xp.ones_like(self.shift), None)
        return self._zero_padding(shifted.matmat(right) - matmul(self.offset, right)[None, :])

    def _multiply_in_numpy(self, right: Array) -> Array:
        """NumPy cannot fuse the offset, so it is subtracted from the smaller result."""
        mean_scores = matmul(self.offset, right)

        def multiply_block(start: Start, size: int) -> Array:
            scores = shift_block(self.matrix.get_rows(start, size), self.shift, None, None) @ right
            scores -= mean_scores
            return scores

        return concatenate_blocks(self.matrix.layout, multiply_block)
