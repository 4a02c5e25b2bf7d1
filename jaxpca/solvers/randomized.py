"""Subspace iteration from a random sketch (Halko, Martinsson and Tropp, 2011)."""

from dataclasses import dataclass

import jax
from jax import Array

from jaxpca._arrays.control_flow import run_for_loop
from jaxpca._arrays.hashing import generate_hashed_uniform
from jaxpca._arrays.indexing import find_largest
from jaxpca._arrays.namespace import xp
from jaxpca._arrays.products import matmul_nt, project_out
from jaxpca._arrays.safe_math import safe_divide, safe_norm, safe_sqrt
from jaxpca._backends.dispatch import call_tuned
from jaxpca._inputs.validation import check_integer
from jaxpca._linalg.decompositions import compute_eigh
from jaxpca._linalg.orthogonalization import orthonormalize
from jaxpca._operators.base import Operator
from jaxpca.solvers.base import Request, Solver, Spectrum, build_spectrum, check_side
from jaxpca.solvers.ritz import Subspace, diagonalize_graded_projection, examine_ritz_vectors
from jaxpca.solvers.tolerances import convert_variance_error

POWER_ITERATIONS = 6
# Pseudorandom rows beside a warm start, which measure what it lacks.
_WARM_OVERSAMPLING = 8


@dataclass(frozen=True)
class Randomized(Solver):
    """An approximation at a fixed cost, `power_iterations + 1` passes. It needs a `key`.

    On a flat spectrum it is far off, and `pca.error` says how far. From `initial` components it
    needs no key, and takes `power_iterations` passes.

    Attributes:
        oversampling: how many vectors to sketch beyond `k`. `None` is `k + 10`, or 8 if warm.
        power_iterations: each one sharpens the sketch by the squared spectrum.
    """

    oversampling: int | None = None
    power_iterations: int = POWER_ITERATIONS

    def __post_init__(self) -> None:
        if self.oversampling is not None:
            check_integer(self.oversampling, "oversampling", 0)
        check_integer(self.power_iterations, "power_iterations", 0)

    def check_request(self, shape: tuple[int, int], request: Request) -> None:
        if request.key is None and request.initial_vectors is None:
            raise ValueError("solver=Randomized() needs a key: pass key=jax.random.key(0).")
        check_side(self, self.count_derivative_vectors(shape, request), "Ask for fewer components.")

    def count_derivative_vectors(self, shape: tuple[int, int], request: Request) -> int:
        default = request.k + 10 if request.initial_vectors is None else _WARM_OVERSAMPLING
        return min(
            request.k + (default if self.oversampling is None else self.oversampling), *shape
        )

    def solve(self, operator: Operator, request: Request) -> Spectrum:
        size = self.count_derivative_vectors(operator.shape, request)
        # Random vectors lie outside the data's row space, so one product is always made.
        pass_count = max(self.power_iterations, 1)
        if request.initial_vectors is not None:
            return _solve_from_initial_vectors(operator, request, size, pass_count)
        assert request.key is not None
        basis = compute_leading_basis(operator, size, request.key, pass_count)
        ritz = _compute_ritz_subspace(operator, request, basis, operator.apply_covariance(basis))
        estimate, vectors = examine_ritz_vectors(ritz, is_gap_known=False)
        return estimate.build_spectrum(operator, request, vectors, xp.array(True))


def _compute_ritz_subspace(
    operator: Operator, request: Request, basis: Array, products: Array
) -> Subspace:
    rotation = diagonalize_graded_projection(
        basis, products, request.count_targets(operator)
    ).vectors
    return Subspace.from_products(basis, products).combine(rotation)


def _solve_from_initial_vectors(
    operator: Operator, request: Request, size: int, pass_count: int
) -> Spectrum:
    """The last pass gives both the Ritz pairs, and a power step beyond them."""
    assert request.initial_vectors is not None
    initial, d = request.initial_vectors[: request.k], operator.shape[1]
    random_rows = generate_hashed_uniform((size - len(initial), d), operator.dtype)
    basis = run_power_steps(
        operator, orthonormalize(xp.concat([initial, random_rows])), pass_count - 1
    )
    products = operator.apply_covariance(basis)
    ritz = _compute_ritz_subspace(operator, request, basis, products)
    estimate = examine_ritz_vectors(ritz, is_gap_known=False)[0]
    # `|C v|² / (v · C v)` lies between the Rayleigh quotients before and after the power step.
    is_resolved = estimate.deviations**2 > 2 * estimate.rounding
    deviations = xp.where(
        is_resolved, safe_divide(safe_norm(ritz.products), estimate.deviations), estimate.deviations
    )
    order = find_largest(deviations, request.vector_count)
    deviations = deviations[order]
    error_bound = convert_variance_error(
        deviations, (estimate.residuals + estimate.rounding)[order]
    )
    if pass_count == 1 and len(random_rows):
        # An eigenvalue that the start lacks shows in the random rows' products, by their overlap.
        outside = project_out(products[len(initial) :], basis[: len(initial)])
        largest = (
            compute_eigh(matmul_nt(outside, outside)).values[0] * (d - len(initial)) / len(outside)
        )
        error_bound = xp.maximum(error_bound, safe_sqrt(safe_sqrt(largest)) - deviations)
    vectors, rank_tolerance = (
        orthonormalize(ritz.products[order]),
        safe_sqrt(2 * estimate.rounding[order]),
    )
    return build_spectrum(
        operator, request, deviations, vectors, error_bound, rank_tolerance, xp.array(True)
    )


def compute_leading_basis(
    operator: Operator, size: int, key: Array, power_iterations: int
) -> Array:
    """Random rows after `power_iterations` products with the covariance, `(size, d)`."""
    rows = xp.asarray(jax.random.normal(key, (size, operator.shape[1]), operator.dtype))
    return run_power_steps(operator, rows, power_iterations)


def run_power_steps(operator: Operator, rows: Array, count: int) -> Array:
    """An orthonormal basis of `rows` after `count` products with the covariance."""

    def run_power_step(_: Array, basis: Array) -> Array:
        # Without orthonormalization, every row would converge to the first eigenvector.
        return orthonormalize(
            call_tuned(lambda op, rows: op.apply_covariance(rows), operator, basis)
        )

    # Inside `shard_map`, the carry has to vary with the data from the start.
    rows = xp.where(operator.max_rank < 0, rows, rows)
    return run_for_loop(count, run_power_step, rows) if count else rows
