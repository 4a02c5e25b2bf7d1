"""The stored data, as a matrix that is read in blocks, and its dense form."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._arrays.indexing import Start, slice_rows
from jaxpca._arrays.namespace import is_numpy_active, xp
from jaxpca._arrays.products import matmul, matmul_tn
from jaxpca._arrays.sharding import count_shards
from jaxpca._backends.default import Layout, Pair
from jaxpca._backends.dispatch import get_backend
from jaxpca._operators.blocks import sum_blocks

# From entries, and the same times their rows' weights, to two weighted terms.
ColumnFunction = Callable[[Array, Array], Pair]


class LinearMap(Protocol):
    """Differentiable products with a whole `(n, d)` matrix."""

    def matmat(self, right: Array) -> Array:
        """`matrix @ right`: `(d, b) -> (n, b)`."""
        ...

    def rmatmat(self, left: Array) -> Array:
        """`left.T @ matrix`: `(n, b) -> (b, d)`."""
        ...


class Matrix(ABC):
    """An `(n, d)` pytree of data. Dense, host and sparse input differ only here."""

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.shape

    @abstractmethod
    def get_rows(self, start: Start, size: int) -> Array:
        """`size` rows from `start`, in the stored dtype."""

    def get_columns(self, start: Start, size: int) -> Array:
        """`size` columns from `start`, in the stored dtype."""
        return slice_rows(self.to_dense(), start, size, axis=1)

    def get_row(self, index: Start) -> Array:
        """One row, at any index."""
        return self.get_rows(index, 1)[0]

    def to_dense(self) -> Array:
        return self.get_rows(0, self.shape[0])

    def shift_and_scale(self, shift: Array, scale: Array, weights: Array | None) -> LinearMap:
        """`(x - shift) * scale`, with the rows of weight zero set to zero."""
        return DenseMatrix(shift_block(self.to_dense(), shift, scale, weights))

    def sum_columns(
        self, function: ColumnFunction, shift: Array, scale: Array | None, weights: Array | None
    ) -> Pair:
        """The weighted column sums of two functions of `(x - shift) * scale`."""

        def get_terms(start: Start, size: int) -> Pair:
            part = None if weights is None else slice_rows(weights, start, size)
            block = shift_block(self.get_rows(start, size), shift, scale, part)
            return function(block, block if part is None else block * part[:, None])

        if is_numpy_active() or not self.layout.is_out_of_core:
            return get_backend().sum_columns(get_terms, self.layout)
        return sum_blocks(
            self.layout, lambda *span: jax.tree.map(partial(jnp.sum, axis=0), get_terms(*span))
        )


def get_powers(block: Array, weighted: Array) -> Pair:
    """The `ColumnFunction` of the first two moments."""
    return weighted, weighted * block


def choose_sample_rows(row_count: int, weights: Any, sample_size: int) -> np.ndarray:
    """The indices of a few rows, spread evenly by concrete weights."""
    quantiles = (np.arange(sample_size) + 0.5) / sample_size
    if weights is None:
        return (quantiles * row_count).astype(int)
    cumulative = np.cumsum(np.asarray(weights), dtype=np.float64)
    return np.searchsorted(cumulative, quantiles * cumulative[-1]).clip(max=row_count - 1)


def shift_block(block: Array, shift: Array, scale: Array | None, weights: Array | None) -> Array:
    """`(block - shift) * scale`, with the rows of weight zero set to zero."""
    block = get_backend().subtract_row(block.astype(shift.dtype, copy=False), shift)
    if weights is not None and not (is_numpy_active() and weights.all()):
        block = xp.where(weights[:, None] > 0, block, 0)
    if scale is not None and not (is_numpy_active() and (scale == 1).all()):
        block *= scale[None, :]
    return block


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DenseMatrix(Matrix):
    """An array on one device or many, or on the host."""

    array: Array

    @property
    def layout(self) -> Layout:
        n, d = self.array.shape
        return Layout((n, d), n * d, shard_count=count_shards(self.array))

    def get_rows(self, start: Start, size: int) -> Array:
        return slice_rows(self.array, start, size)

    def get_row(self, index: Start) -> Array:
        if self.layout.shard_count == 1:
            return super().get_row(index)
        # Indexing would gather the rows.
        is_selected = jnp.arange(len(self.array))[:, None] == index
        return jnp.where(is_selected, self.array, 0).sum(0, dtype=self.array.dtype)

    def matmat(self, right: Array) -> Array:
        return matmul(self.array, right)

    def rmatmat(self, left: Array) -> Array:
        return matmul_tn(left, self.array)
