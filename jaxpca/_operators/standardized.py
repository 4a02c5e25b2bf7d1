"""The centered, scaled and weighted data, as an implicit operator."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
from jax import Array, lax

from jaxpca._arrays.indexing import Start, slice_rows
from jaxpca._arrays.namespace import is_numpy_active, xp
from jaxpca._arrays.products import matmul, matmul_nt, matmul_tn, project_out
from jaxpca._arrays.safe_math import sum_along
from jaxpca._backends.default import Layout, Pair, assemble_tiles
from jaxpca._backends.dispatch import get_backend
from jaxpca._linalg.orthogonalization import compute_gram
from jaxpca._linalg.qr import compute_precise_r_factor
from jaxpca._operators.base import Operator
from jaxpca._operators.blocks import concatenate_blocks, reduce_blocks, sum_blocks
from jaxpca._operators.dense import DenseMatrix, LinearMap, Matrix, shift_block
from jaxpca._operators.summary import SummarizedMatrix

# Beyond this many rows, the terms of single rows would round away next to the running R factor.
_MAX_UNREDUCED_ROWS = 10**6
# Beyond this many multiply-adds the scores stay in float32. Their rounding errors are independent
# and average out over the rows, to about those of a float32 SVD.
_MAX_FLOAT64_WORK = 2**25
# Up to this many columns, the derivative takes fewer operations through a d × d matrix.
_MAX_NARROW_WIDTH = 32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StandardizedOperator(Operator):
    """`z = sqrt(weights) * ((matrix - shift) * power_of_two_scale - offset) * column_scale`."""

    matrix: Matrix
    weights: Array | None  # (n,)
    shift: Array  # (d,), a constant near the mean
    power_of_two_scale: Array  # (d,), constant
    offset: Array  # (d,), what the shift leaves of the mean
    column_scale: Array  # (d,)

    @property
    def layout(self) -> Layout:
        return self.matrix.layout

    def widen(self) -> Self:
        """The operator in float64, if the back end has that. Dense rows are cast when read."""
        names = [name for name in vars(self) if name != "matrix" or self.layout.is_sparse]
        return replace(self, **get_backend().widen({name: getattr(self, name) for name in names}))

    def get_block(self, start: Start, size: int, *, axis: int = 0) -> Array:
        """Rows of `z`, or with `axis=1` columns."""
        if axis:
            block, weights = self.matrix.get_columns(start, size), self.weights
        else:
            block = self.matrix.get_rows(start, size)
            weights = None if self.weights is None else slice_rows(self.weights, start, size)
        block = self._standardize(block, weights, (start, size) if axis else (0, self.shape[1]))
        return block if weights is None else block * xp.sqrt(weights)[:, None]

    def _standardize(self, block: Array, weights: Array | None, span: tuple[Start, int]) -> Array:
        vectors = self.shift, self.power_of_two_scale, self.offset, self.column_scale
        shift, scale, offset, column_scale = (slice_rows(vector, *span) for vector in vectors)
        block = shift_block(block, shift, scale, weights)
        block -= offset[None, :]
        block *= column_scale[None, :]
        return block

    def apply_covariance(self, vectors: Array) -> Array:
        return self._run_pass(StandardizedOperator._apply_covariance, vectors)

    def _apply_covariance(self, vectors: Array) -> Array:
        # The offset and the column scale act on the vectors, which are much smaller than the data.
        vectors, (shift, scale) = (
            vectors * self.column_scale[None, :],
            (self.shift, self.power_of_two_scale),
        )
        right, mean_scores = vectors.T, matmul(vectors, self.offset)[None, :]

        def multiply(data: LinearMap, weights: Array | None) -> Pair:
            scores = data.matmat(right) - mean_scores
            scores = scores if weights is None else scores * weights[:, None]
            return data.rmatmat(scores), scores.sum(0)

        def multiply_block(start: Start, size: int) -> Pair:
            weights = None if self.weights is None else slice_rows(self.weights, start, size)
            block = shift_block(self.matrix.get_rows(start, size), shift, scale, weights)
            return multiply(DenseMatrix(block), weights)

        if self.layout.is_sparse:
            products, sums = multiply(
                self.matrix.shift_and_scale(shift, scale, self.weights), self.weights
            )
        else:
            products, sums = sum_blocks(self.layout, multiply_block)
        return (products - sums[:, None] * self.offset[None, :]) * self.column_scale[None, :]

    def compute_covariance_tangent(self, tangent: Self, vectors: Array) -> Array:
        def differentiate(function: Callable[[Self], Array]) -> tuple[Array, Array]:
            # The covariance is least about the mean, so the mean's own tangent adds nothing.
            return jax.jvp(
                lambda op: function(replace(op, offset=self.offset)), (self,), (tangent,)
            )

        d = self.shape[1]
        if self.layout.is_sparse:
            return differentiate(lambda operator: operator.apply_covariance(vectors))[1]
        rows, rows_dot = differentiate(
            lambda op: op._standardize(op.matrix.to_dense(), op.weights, (0, d))
        )
        if self.weights is not None and tangent.weights is not None:
            rows_dot = rows_dot * self.weights[:, None] + rows * (tangent.weights[:, None] / 2)
        if d <= _MAX_NARROW_WIDTH:
            half = matmul_tn(rows, rows_dot)
            return matmul(vectors, half + half.T)
        return matmul_tn(matmul_nt(rows, vectors), rows_dot) + matmul_tn(
            matmul_nt(rows_dot, vectors), rows
        )

    def compute_covariance(self, *, widen: bool = False) -> Array:
        scatter = self.matrix.scatter if isinstance(self.matrix, SummarizedMatrix) else None
        if scatter is None or widen:
            return (self.widen() if widen else self).compute_cross_product(
                0, use_symmetry=not widen
            )
        scale = self.power_of_two_scale * self.column_scale
        total = self.shape[0] if self.weights is None else self.weights.sum()
        return scatter * (total * scale)[:, None] * scale[None, :]

    def compute_cross_product(
        self, axis: int, *, use_symmetry: bool = True, basis: Array | None = None
    ) -> Array:
        """`z.T @ z`, or with `axis=1` the Gram matrix `z @ z.T`, or that of `basis @ z`.

        `use_symmetry` saves operations, and takes longer to compile.
        """

        def compute(operator: StandardizedOperator, basis: Array | None) -> Array:
            def compute_tiles(start: Start, size: int) -> Any:
                block = operator.get_block(start, size, axis=axis)
                block = block if basis is None else matmul(basis, block)
                return get_backend().compute_tiles(block, axis, self.layout, use_symmetry)

            return assemble_tiles(
                sum_blocks(self.layout, compute_tiles, axis=axis, is_compute_bound=True)
            )

        return self._run_pass(compute, basis)

    def compute_squared_row_norms(self) -> Array:
        return sum_blocks(
            self.layout, lambda *span: sum_along(self.get_block(*span, axis=1) ** 2, 1), axis=1
        )

    def project_covariance(self, vectors: Array) -> Array:
        is_small = self.layout.entry_count * len(vectors) <= _MAX_FLOAT64_WORK
        operator = self.widen() if is_small else self
        scores = get_backend().widen(operator.matmat(vectors.astype(operator.dtype)))
        return matmul_tn(scores, scores) if scores.dtype != self.dtype else compute_gram(scores.T)

    def matmat(self, vectors: Array) -> Array:
        """`z @ vectors.T`: `(b, d) -> (n, b)`."""
        if self.layout.is_sparse:
            vectors = vectors * self.column_scale[None, :]
            shifted = self.matrix.shift_and_scale(self.shift, self.power_of_two_scale, self.weights)
            scores = shifted.matmat(vectors.T) - matmul(vectors, self.offset)[None, :]
            return scores if self.weights is None else scores * xp.sqrt(self.weights)[:, None]
        if self.shape[0] >= self.shape[1] or self.layout.shard_count > 1:
            return concatenate_blocks(
                self.layout, lambda *span: matmul_nt(self.get_block(*span), vectors)
            )

        def multiply_columns(start: Start, size: int) -> Array:
            return matmul_nt(
                self.get_block(start, size, axis=1), slice_rows(vectors, start, size, 1)
            )

        return sum_blocks(self.layout, multiply_columns, axis=1)

    def rmatmat(self, coefficients: Array) -> Array:
        """`coefficients @ z`: `(b, n) -> (b, d)`."""

        def multiply(operator: StandardizedOperator, coefficients: Array) -> Array:
            return concatenate_blocks(
                self.layout,
                lambda *span: matmul(coefficients, operator.get_block(*span, axis=1)),
                axis=1,
            )

        return self._run_pass(multiply, coefficients)

    def compute_factor(self) -> Array:
        n, d = self.shape
        if n <= d:
            return self.get_block(0, n)

        reduce_rows = partial(compute_precise_r_factor, shard_count=self.layout.shard_count)

        def add_block(factor: Array | None, start: Start, size: int) -> Array:
            block = self.get_block(start, size)
            if size < n and not is_numpy_active():
                # Otherwise XLA propagates QR's column-major layout out of the loop, and copies the
                # data.
                block = lax.optimization_barrier(block.reshape(-1)).reshape(block.shape)
            if factor is None or size >= 8 * d or n > _MAX_UNREDUCED_ROWS:
                block = reduce_rows(block)
            return block if factor is None else reduce_rows(xp.concat([factor, block]))

        return reduce_blocks(self.layout, add_block, is_compute_bound=True, min_length=2 * d)

    def compute_residual_variance(self, vectors: Array) -> Array:
        if 8 * self.shape[0] > self.shape[1]:
            return sum_blocks(
                self.layout, lambda *span: (project_out(self.get_block(*span), vectors) ** 2).sum()
            )
        scores = self.matmat(vectors)

        def sum_squares(start: Start, size: int) -> Array:
            explained = matmul(scores, slice_rows(vectors, start, size, 1))
            return ((self.get_block(start, size, axis=1) - explained) ** 2).sum()

        return sum_blocks(self.layout, sum_squares, axis=1)

    def _run_pass(self, function: Callable[..., Array], *args: Any) -> Array:
        return get_backend().tile_batch(function, self.layout)(self, *args)
