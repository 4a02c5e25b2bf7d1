"""The reference back end: whole arrays and plain `jax.numpy`. The others override parts of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxpca._arrays.indexing import Start
from jaxpca._arrays.namespace import xp
from jaxpca._arrays.products import matmul, matmul_nt, matmul_tn_in_runs, mirror_lower
from jaxpca._arrays.safe_math import cast_to_float64, get_machine_epsilon
from jaxpca._backends import lapack

T = TypeVar("T")
Pair = tuple[Array, Array]

# In eps of the largest eigenvalue, the error of LAPACK's `eigh` (empirical; guarded by
# tests/test_backends.py).
EIGH_ERROR = 4


class Layout(NamedTuple):
    """What a back end needs to know of an `(n, d)` matrix."""

    shape: tuple[int, int]
    entry_count: int  # the stored entries
    is_sparse: bool = False
    shard_count: int = 1
    is_out_of_core: bool = False


class Problem(NamedTuple):
    """The static description of a fit."""

    layout: Layout
    dtype: np.dtype
    k: int
    block_size: int  # the vectors that an iteration carries
    is_complete: bool  # whether all `min(n, d)` eigenvectors are required
    is_warm: bool  # whether there are initial vectors


class Costs(NamedTuple):
    """Estimated run times in any one unit. `Auto` starts with the cheapest method."""

    exact: float
    cross_product: float
    lanczos_step: float
    # What a method must save to be worth its compilation, and the risk of a fallback.
    min_saving: float = 0


class Eigenpairs(NamedTuple):
    values: Array  # (p,), descending
    vectors: Array  # (p, side)
    error_bound: Array  # (p,), estimated, of the values

    def take_leading(self, count: int) -> "Eigenpairs":
        return Eigenpairs(*(leaf[:count] for leaf in self))


@dataclass(frozen=True)
class Backend:
    """Kernels and sizes for one kind of hardware. Only this class's own are differentiable."""

    has_float64: ClassVar[bool] = False
    # Whether each step of a compiled loop waits for the host.
    has_costly_loops: ClassVar[bool] = False
    # Whether `compute_tiles` may round in a way that the trace of its result does not reveal.
    has_inexact_products: ClassVar[bool] = False
    shares_host_memory: ClassVar[bool] = False
    # How many stored entries a sparse matrix expands at a time. `None` is all of them.
    sparse_window: ClassVar[int | None] = None
    # That of the part of a kernel matrix that is evaluated at once, and stays in cache.
    kernel_tile_side: ClassVar[int] = 512

    def can_widen(self, dtype: DTypeLike) -> bool:
        return self.has_float64 and dtype == np.float32

    def stops_early(self, dtype: DTypeLike) -> bool:
        """Whether its decompositions iterate only to a tolerance far above the eps of `dtype`."""
        return False

    def widen(self, tree: T) -> T:
        """`tree` with its float32 leaves in float64, if the hardware has that."""
        return cast_to_float64(tree) if self.has_float64 else tree

    def estimate_costs(self, problem: Problem) -> Costs:
        return Costs(exact=0, cross_product=1, lanczos_step=1)

    def should_iterate(self, side: int, block_size: int) -> bool:
        """Whether subspace iteration on a formed matrix is faster than its `eigh`."""
        return False

    def get_max_resident_bytes(self) -> float:
        """The size from which host data is sent a block at a time."""
        return math.inf

    def get_block_length(self, layout: Layout, axis: int, is_compute_bound: bool) -> int | None:
        """The least number of rows (`axis=0`) or columns in a block. `None` is all of them."""
        return None

    def tile_batch(self, function: Callable[..., T], layout: Layout) -> Callable[..., T]:
        """A pass over a matrix, arranged for a `vmap` over many such matrices."""
        return function

    def subtract_row(self, block: Array, row: Array) -> Array:
        return block - row[None, :]

    def sum_columns(self, get_terms: Callable[[Start, int], Pair], layout: Layout) -> Pair:
        """The column sums of two functions of the entries, given for `(start, row_count)`."""
        first, second = get_terms(0, layout.shape[0])
        return first.sum(0), second.sum(0)

    def compute_tiles(self, block: Array, axis: int, layout: Layout, use_symmetry: bool) -> Any:
        """Upper tiles, by rows, of `block.T @ block` (`axis=0`) or of `block @ block.T`."""
        return [[matmul_nt(block, block) if axis else matmul_tn_in_runs(block, block)]]

    def multiply_rows(self, rows: Array, right: Array) -> Array:
        """`rows @ right`, for many rows."""
        return matmul(rows, right)

    def multiply_sparse(
        self, values: Array, indices: Array, segments: Array, starts: Array, right: Array
    ) -> Array:
        """A CSR matrix times `right`. `segments` is the row of each entry."""
        terms = values[:, None] * right[indices]
        return jax.ops.segment_sum(terms, segments, len(starts) - 1, indices_are_sorted=True)

    def eigh(self, matrix: Array, is_widened: bool) -> Eigenpairs:
        """Of a finite symmetric matrix. `is_widened` says that the results are for float32."""
        # Negating gives descending values, and transposing gives LAPACK's layout, without a copy.
        negated, vectors = lapack.eigh(-matrix.T)
        error_bound = EIGH_ERROR * get_machine_epsilon(negated) * abs(negated[0])
        return Eigenpairs(-negated, vectors.T, error_bound + 0 * negated)

    def eigh_between_passes(self, matrix: Array, is_widened: bool) -> Eigenpairs:
        """`eigh`, where it must not slow the passes over the data that follow it."""
        return self.eigh(matrix, is_widened)

    def svd(self, matrix: Array) -> Any:
        """The thin `u, s, vt` of a finite matrix of norm near 1 that is not wide."""
        return lapack.svd(matrix)

    def invert_cholesky_factor(self, matrix: Array) -> Array:
        """The inverse of the lower factor, which ends in NaN if there is none."""
        return lapack.substitute(lapack.cholesky(matrix), xp.eye(len(matrix), dtype=matrix.dtype))

    def get_batched_eigensolver(
        self, side: int, count: int
    ) -> Callable[[Array], Eigenpairs] | None:
        """A faster solver for `count` eigenpairs of semidefinite `(batch, side, side)`, if any."""
        return None

    def vectorize(self, batched: Callable[..., T], unbatched: Callable[..., T], side: int) -> Any:
        """`unbatched`, which a `vmap` may replace by the result of `get_batched_eigensolver`."""
        return unbatched


def assemble_tiles(tiles: list[list[Array]]) -> Array:
    """The symmetric matrix with the upper tiles of `compute_tiles`."""
    if len(tiles) == 1:
        return tiles[0][0]
    size, rows = sum(len(row[0]) for row in tiles), [jnp.concat(row, axis=1) for row in tiles]
    return mirror_lower(
        jnp.concat([jnp.pad(row, ((0, 0), (size - row.shape[1], 0))) for row in rows]).T
    )


def multiply_strips(strips: list[Array], multiply: Callable[..., Array]) -> list[list[Array]]:
    """The product of each strip with itself and with those after it."""
    return [[multiply(a, b) for b in strips[i:]] for i, a in enumerate(strips)]
