"""Products with a kernel matrix, which is evaluated a block of rows at a time."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._arrays.indexing import slice_rows
from jaxpca._arrays.products import matmul, matmul_nt
from jaxpca._backends.compilation import jit_even_in_numpy
from jaxpca._backends.cpu_fusion import materialize
from jaxpca._backends.dispatch import get_backend
from jaxpca.kernel._kernels import MAX_DIFFERENCED_FEATURES, Kernel

_TILE_ALIGNMENT = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KernelMatrix:
    """The `(n, m)` kernel of `mean + rows` and `mean + basis`, less `column_means`.

    It is defined up to terms that are constant in a row, so coefficients must sum to zero.
    """

    kernel: Kernel
    mean: Array  # (d,)
    rows: Array  # (n, d)
    basis: Array  # (m, d)
    column_means: Array  # (m,)

    def evaluate(self, rows: Array) -> Array:
        """The transposed block, `(m, b)`, for `(b, d)` rows. It multiplies faster."""
        if rows.shape[1] <= MAX_DIFFERENCED_FEATURES:
            # An elementwise kernel is vectorized only over columns that are contiguous in memory.
            rows = materialize(rows.T).T
        return self.kernel.evaluate_about(self.mean, self.basis, rows) - self.column_means[:, None]

    def apply(self, coefficients: Array) -> Array:
        """`coefficients @ matrix.T`: `(b, m) -> (b, n)`."""
        # Without the checkpoint, reverse mode would store every block.
        step = jax.checkpoint(
            lambda rows: matmul(coefficients, self.evaluate(rows)), prevent_cse=False
        )
        blocks = lax.map(step, _split_rows(self.rows, self._get_block_length()))
        return blocks.swapaxes(0, 1).reshape(len(coefficients), -1)[:, : len(self.rows)]

    @jit_even_in_numpy
    def apply_symmetric(self, coefficients: Array) -> Array:
        """`apply` if the rows are the basis. It evaluates only the upper tiles."""
        n = len(self.rows)
        count = -(-n // get_backend().kernel_tile_side)
        size = n if count == 1 else -(-n // (count * _TILE_ALIGNMENT)) * _TILE_ALIGNMENT

        def split(array: Array) -> Array:
            return _split_rows(array, size)

        # Subtracting the means along both axes keeps the matrix symmetric, and its entries small.
        rows, means = split(self.rows), split(self.column_means - self.column_means.mean() / 2)
        parts = split(coefficients.T).mT

        @partial(jax.checkpoint, prevent_cse=False)
        def multiply_tile(i: Array, j: Array) -> tuple[Array, Array]:
            tile = replace(self, basis=rows[i], column_means=means[i]).evaluate(rows[j])
            tile -= means[j][None, :]
            return matmul(parts[i], tile), jnp.where(i == j, 0, matmul_nt(parts[j], tile))

        def add_tile(total: Array, indices: Any) -> tuple[Array, None]:
            right, left = multiply_tile(*indices)
            return total.at[indices[1]].add(right).at[indices[0]].add(left), None

        indices = tuple(index.astype(np.int32) for index in np.triu_indices(len(rows)))
        first = multiply_tile(indices[0][0], indices[1][0])[0]  # only its type is used
        total = lax.scan(add_tile, jnp.zeros_like(first, shape=parts.shape), indices)[0]
        return total.swapaxes(0, 1).reshape(len(coefficients), -1)[:, :n]

    @jit_even_in_numpy
    def apply_cross_product(self, coefficients: Array, weights: Array, constants: Array) -> Array:
        """`(coefficients @ matrix.T + constants) * weights @ matrix`: `(b, m) -> (b, m)`.

        `constants` is `(b, 1)`. Zero coefficients with a constant of 1 give `weights @ matrix`.
        """
        n, size = len(self.rows), self._get_block_length()

        # The last block overlaps the one before, where padding would copy the rows.
        @partial(jax.checkpoint, prevent_cse=False)
        def compute_term(start: Array) -> Array:
            clamped = jnp.minimum(start, n - size)
            block = self.evaluate(slice_rows(self.rows, clamped, size))
            part = jnp.where(
                clamped + jnp.arange(size, dtype=start.dtype) >= start,
                slice_rows(weights, clamped, size),
                0,
            )
            return matmul_nt((matmul(coefficients, block) + constants) * part[None, :], block)

        starts = jnp.arange(0, n, size, dtype=np.int32)
        zeros = jnp.zeros_like(compute_term(starts[0]))  # only its type is used
        return lax.scan(lambda total, start: (total + compute_term(start), None), zeros, starts)[0]

    def _get_block_length(self) -> int:
        length = max(get_backend().kernel_tile_side ** 2 // len(self.basis) // _TILE_ALIGNMENT, 2)
        return max(min(length * _TILE_ALIGNMENT, len(self.rows)), 1)


def _split_rows(array: Array, size: int) -> Array:
    """Equal blocks along the first axis, padded with zeros."""
    padded = jnp.pad(array, [(0, -len(array) % size)] + [(0, 0)] * (array.ndim - 1))
    return padded.reshape(-(-len(array) // size), size, *array.shape[1:])
