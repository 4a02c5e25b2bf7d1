"""What a solver is asked, and what it returns."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxpca._arrays.control_flow import recompute_where
from jaxpca._arrays.namespace import xp
from jaxpca._backends.default import Backend, Layout, Problem
from jaxpca._operators.base import Operator

# LAPACK's 32-bit workspace sizes end here, and the matrix alone takes 4 GB.
MAX_SIDE = 32_000
# An iteration needs room for this many blocks of vectors.
MIN_BLOCK_COUNT = 4
# Up to these sides of a cross-product, a derivative takes all eigenvectors, and needs no
# iteration. Those of wide data are long, and cost a pass of their own.
_MAX_COMPLETE_TALL_SIDE, _MAX_COMPLETE_WIDE_SIDE = 128, 64
# Below this fraction of the total, subtracting the kept variances leaves under four digits.
_MIN_SUBTRACTED_FRACTION = 3e-3
_MAX_DENSIFIED_ENTRIES = 2**28


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Request:
    """What to solve for. The first `k` eigenpairs meet the tolerances."""

    k: int = field(metadata={"static": True})
    # How many to return. Those past `k` may be rough, and speed up a derivative.
    vector_count: int = field(metadata={"static": True})
    for_derivative: bool = field(default=False, metadata={"static": True})
    key: Array | None = None
    initial_vectors: Array | None = None  # (m, d), for a warm start

    def count_targets(self, operator: Operator) -> Array:
        """How many of the `k` eigenvalues can be positive."""
        return xp.minimum(self.k, operator.max_rank)

    def describe_problem(self, layout: Layout, dtype: np.dtype) -> Problem:
        is_complete = self.vector_count == min(layout.shape)
        return Problem(
            layout,
            dtype,
            self.k,
            get_block_size(self.k),
            is_complete,
            self.initial_vectors is not None,
        )


class CrossProduct(NamedTuple):
    """A matrix that a solver has formed, which a derivative can use in place of the data."""

    matrix: Array  # `z.T @ z`, or for wide data `z @ z.T`
    left_vectors: Array | None  # (p, n), its eigenvectors, for wide data
    is_accurate: Array  # whether the spectrum is this matrix's own


class Spectrum(NamedTuple):
    """The leading `p` singular values and right singular vectors of an operator's `z`."""

    deviations: Array  # (p,), descending
    low_parts: Array  # (p,), what rounding took from deviations that were computed in float64
    eigenvectors: Array  # (p, d), orthonormal
    error_bound: Array  # (p,), estimated, of each deviation
    rank_tolerance: Array  # (p,), below which the solver cannot tell a deviation from zero
    discarded_variance: Array  # beyond the first `k`
    converged: Array
    cross_product: CrossProduct | None = None


class Solver(ABC):
    """Computes the spectrum of an operator. It knows nothing of gradients or signs."""

    # Whether float32 results are exact to rounding, so that close pairs need no refinement.
    is_exact: ClassVar[bool] = False

    @abstractmethod
    def solve(self, operator: Operator, request: Request) -> Spectrum:
        """`request.vector_count` eigenpairs. It is called inside `call_on_platform`."""

    def check_request(self, shape: tuple[int, int], request: Request) -> None:
        """Raise for what `solve` cannot do, since that is traced only when it is compiled."""
        return None

    def count_derivative_vectors(self, shape: tuple[int, int], request: Request) -> int:
        """The `vector_count` that a derivative asks for."""
        (n, d), k = shape, request.k
        is_small = d <= min(n, _MAX_COMPLETE_TALL_SIDE) or n <= _MAX_COMPLETE_WIDE_SIDE
        return min(shape) if is_small or not can_iterate(shape, k) else get_block_size(k)

    def forms_cross_product(self, problem: Problem, backend: Backend) -> bool:
        """Whether `solve` returns the cross-product of the shorter side."""
        return False

    def refines_small_gaps(self, problem: Problem, backend: Backend) -> bool:
        return problem.dtype == np.float32 and not self.is_exact


def get_block_size(k: int) -> int:
    """How many vectors an iteration carries for `k`: some oversampling, rounded up."""
    minimum = k + max(8, k // 5)
    multiple = 16 if minimum <= 32 else 8
    return -(-minimum // multiple) * multiple


def can_iterate(shape: tuple[int, int], k: int) -> bool:
    """Whether a useful search space is smaller than the data's own."""
    return MIN_BLOCK_COUNT * get_block_size(k) <= min(shape)


def check_side(solver: Solver, side: int, hint: str) -> None:
    if side > MAX_SIDE:
        raise ValueError(
            f"solver={solver} needs a {side} x {side} matrix here, at least "
            f"{4 * side**2 / 1e9:,.0f} GB of memory, and the limit is {MAX_SIDE} a side. {hint}"
        )


def sum_discarded_variances(operator: Operator, deviations: Array, k: int) -> Array:
    """The variance beyond the first `k`, from all the deviations."""
    is_possible = np.arange(k, len(deviations)) < operator.max_rank
    return xp.where(is_possible, deviations[k:] ** 2, 0).sum()


def build_spectrum(
    operator: Operator,
    request: Request,
    deviations: Array,
    eigenvectors: Array,
    error_bound: Array,
    rank_tolerance: Array,
    converged: Array,
) -> Spectrum:
    """The spectrum of a solver that may not know the discarded variances one by one."""
    k, layout, p = request.k, operator.layout, request.vector_count
    total = (operator.column_norms**2).sum()
    has_remainder = k < operator.max_rank
    discarded = xp.where(has_remainder, xp.maximum(total - (deviations[:k] ** 2).sum(), 0), 0)
    is_too_large = layout.is_sparse and math.prod(layout.shape) > _MAX_DENSIFIED_ENTRIES
    if k < min(layout.shape) and not is_too_large:
        has_cancelled = (discarded < _MIN_SUBTRACTED_FRACTION * total) & has_remainder & converged
        discarded = recompute_where(
            has_cancelled, lambda: operator.compute_residual_variance(eigenvectors[:k]), discarded
        )
    return Spectrum(
        deviations[:p],
        xp.zeros_like(deviations[:p]),
        eigenvectors[:p],
        error_bound[:p],
        rank_tolerance[:p],
        discarded,
        converged,
    )
