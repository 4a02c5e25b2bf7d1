"""Restarted block Lanczos, which runs until its residuals meet the accuracy tolerances."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from jax import Array

from jaxpca._arrays.control_flow import recompute_where, run_while_loop
from jaxpca._arrays.hashing import generate_hashed_uniform
from jaxpca._arrays.namespace import xp
from jaxpca._arrays.safe_math import get_machine_epsilon, safe_divide
from jaxpca._inputs.validation import check_integer, check_number
from jaxpca._operators.base import Operator
from jaxpca.solvers.base import (
    MIN_BLOCK_COUNT,
    Request,
    Solver,
    Spectrum,
    can_iterate,
    check_side,
    get_block_size,
)
from jaxpca.solvers.krylov_basis import KrylovBasis, extend_krylov_basis, update_ritz_vectors
from jaxpca.solvers.ritz import RitzEstimate, examine_ritz_vectors
from jaxpca.solvers.svd import SVD
from jaxpca.solvers.tolerances import (
    compute_derivative_tolerance,
    compute_deviation_tolerance,
    compute_error_scale,
    compute_residual_tolerance,
    find_close_neighbors,
)

# The basis grows by a block a step, and restarts from the Ritz vectors when it is full.
_MAX_BLOCK_COUNT = 8
# Fewer steps cannot tell a flat spectrum from one with a low peak.
_MIN_STEP_COUNT = 3
# If this many restarts fail to resolve small columns further, rounding is the limit.
_MAX_STALL_COUNT = 5
# Gradients need the vectors of small components more exactly than the tolerances do. For this many
# steps, their absolute part is divided by this factor. Both are empirical.
_STRICT_STEP_COUNT, _STRICT_FACTOR = 12, 8
# The part of each tolerance that the iteration may take. The rest is for the operator's rounding.
_TOLERANCE_FRACTION = 2 / 3
# Residuals stop falling at about this multiple of their estimated rounding (empirical).
_RESIDUAL_FLOOR = 8


@dataclass(frozen=True)
class Krylov(Solver):
    """A few components of large or sparse data, at one `O(n d k)` pass a step.

    Attributes:
        tolerance: relative accuracy of the deviations. `None` is full accuracy.
        max_iterations: a fit that needs more passes fails, and says so.
    """

    tolerance: float | None = None
    max_iterations: int = 1000

    def __post_init__(self) -> None:
        if self.tolerance is not None:
            check_number(self.tolerance, "tolerance", 0, 1)
        check_integer(self.max_iterations, "max_iterations", 1)

    def check_request(self, shape: tuple[int, int], request: Request) -> None:
        side = min(_MAX_BLOCK_COUNT * get_block_size(request.k), *shape)
        check_side(self, side, "Ask for fewer components.")

    def count_derivative_vectors(self, shape: tuple[int, int], request: Request) -> int:
        return get_block_size(request.k) if can_iterate(shape, request.k) else min(shape)

    def solve(self, operator: Operator, request: Request) -> Spectrum:
        if not can_iterate(operator.shape, request.k):
            return SVD().solve(operator, request)
        return run_block_lanczos(operator, request, self, _choose_initial_block(operator, request))


@dataclass(frozen=True)
class BudgetedKrylov(Solver):
    """`Krylov`, which stops once it expects to need over `step_budget` further steps."""

    step_budget: float

    def solve(self, operator: Operator, request: Request) -> Spectrum:
        block = _choose_initial_block(operator, request)
        return run_block_lanczos(operator, request, Krylov(), block, self.step_budget)


class _State(NamedTuple):
    basis: KrylovBasis
    vectors: Array  # (b, d), the Ritz vectors when they were last formed
    estimate: RitzEstimate
    residual_ratio: Array  # the largest error over its tolerance
    step_count: Array
    stall_count: Array
    is_running: Array


def _choose_initial_block(operator: Operator, request: Request) -> Array:
    """The first block.

    It is wider than `k`, since a narrower block converges and still misses copies of a repeated
    eigenvalue. Its trailing rows are always pseudorandom, and reach what a warm start lacks.
    """
    b, k, norms = get_block_size(request.k), request.k, operator.column_norms
    # The first `k` rows favor the larger columns, as eigenvectors do.
    block = generate_hashed_uniform((b, len(norms)), operator.dtype)
    block *= xp.where(xp.arange(b)[:, None] < k, norms[None, :], 1)
    if request.initial_vectors is not None:
        block = xp.concat(
            [request.initial_vectors[:k], block[min(len(request.initial_vectors), k) :]]
        )
    return block


def run_block_lanczos(
    operator: Operator,
    request: Request,
    settings: Krylov,
    initial_block: Array,
    step_budget: float | None = None,
) -> Spectrum:
    b, d = initial_block.shape
    m, target_count = b * min(_MAX_BLOCK_COUNT, d // b), request.count_targets(operator)
    check_convergence = partial(_check_convergence, operator, request, settings)

    def step(state: _State) -> _State:
        basis = extend_krylov_basis(state.basis, operator.apply_covariance)
        basis, estimate = update_ritz_vectors(basis, target_count)
        step_count, is_full = state.step_count + 1, basis.row_count == m
        ratio, can_improve = check_convergence(estimate, estimate.deviations[0], step_count)

        def examine_explicitly() -> tuple[Array, RitzEstimate, tuple[Array, Array]]:
            estimate, vectors = examine_ritz_vectors(
                basis.subspace.combine(basis.ritz_coefficients), is_gap_known=True
            )
            error_scale = compute_error_scale(operator, estimate.deviations, vectors)
            error_scale = xp.where(
                state.stall_count < _MAX_STALL_COUNT, error_scale, estimate.deviations.max()
            )
            return vectors, estimate, check_convergence(estimate, error_scale, step_count)

        is_examined = ~can_improve | is_full
        vectors, estimate, (ratio, can_improve) = recompute_where(
            is_examined, examine_explicitly, (state.vectors, estimate, (ratio, can_improve))
        )
        # Small variances are lost in the rounding of products that large ones dominate. Products
        # of the Ritz vectors themselves, which a restart computes, are free of that.
        has_stalled = (ratio > 1) & ~can_improve
        is_running = ((ratio > 1) | (step_count < _MIN_STEP_COUNT)) & (
            step_count < settings.max_iterations
        )
        if step_budget is not None:
            # Early steps understate the rate of convergence.
            is_slow = xp.log(ratio) > 1.5 * step_budget * xp.log(state.residual_ratio / ratio)
            is_running &= ~(is_slow & ~is_examined & (basis.row_count >= MIN_BLOCK_COUNT * b))
            is_running &= step_count < int(2 * step_budget) + _MIN_STEP_COUNT
        should_restart = has_stalled | is_full
        basis = basis._replace(
            row_count=xp.where(should_restart, 0, basis.row_count),
            residual_block=xp.where(should_restart, vectors, basis.residual_block),
        )
        return _State(
            basis, vectors, estimate, ratio, step_count, state.stall_count + has_stalled, is_running
        )

    zeros, zero = xp.zeros(b, operator.dtype), xp.asarray(0)
    basis, estimate = KrylovBasis.from_vectors(initial_block, m), RitzEstimate(*[zeros] * 4)
    is_finite = xp.isfinite(operator.column_norms).all()
    initial_state = _State(basis, initial_block, estimate, zeros[0], zero, zero, is_finite)
    state = run_while_loop(lambda state: state.is_running, step, initial_state)
    return state.estimate.build_spectrum(
        operator, request, state.vectors, state.residual_ratio <= 1
    )


def _check_convergence(
    operator: Operator,
    request: Request,
    settings: Krylov,
    estimate: RitzEstimate,
    error_scale: Array,
    step_count: Array,
) -> tuple[Array, Array]:
    """The largest error over its tolerance, and whether more steps can lower it."""
    deviations, residuals, rounding, error_bound = estimate
    target_count = request.count_targets(operator)
    is_target, last_target = (
        xp.arange(len(deviations)) < target_count,
        deviations[target_count - 1],
    )
    requested = (settings.tolerance or 0) * deviations
    deviation_tolerance = _TOLERANCE_FRACTION * compute_deviation_tolerance(deviations, error_scale)
    is_strict = (step_count <= _STRICT_STEP_COUNT) & (
        deviations > 1e3 * get_machine_epsilon(deviations) * error_scale
    )
    residual_tolerance = _TOLERANCE_FRACTION * compute_residual_tolerance(
        deviations, xp.where(is_strict, error_scale / _STRICT_FACTOR, error_scale)
    )
    ratios = xp.maximum(
        safe_divide(error_bound, xp.maximum(deviation_tolerance, requested)),
        safe_divide(
            estimate.compute_effective_residuals() + rounding,
            xp.maximum(residual_tolerance, 10 * requested * deviations),
        ),
    )
    if request.initial_vectors is None:
        ratios = xp.where(is_target, ratios, 0)
    else:
        # A warm start converges before the pseudorandom rows have found an eigenvector that it
        # lacks. So each of those must converge too, or have its residual interval below the
        # targets.
        interval_ratios = safe_divide(
            residuals, xp.maximum(last_target**2 - deviations**2, residuals / 1e6)
        )
        ratios = xp.where(is_target, ratios, xp.minimum(ratios, interval_ratios))
    if request.for_derivative and settings.tolerance is None:
        # A fit that meets its own tolerances must not fail for its derivative's sake.
        applies = (is_target | find_close_neighbors(last_target[None], deviations)[0]) & (
            step_count <= settings.max_iterations // 4
        )
        tolerance = xp.maximum(compute_derivative_tolerance(deviations), _RESIDUAL_FLOOR * rounding)
        ratios = xp.where(applies, xp.maximum(ratios, safe_divide(residuals, tolerance)), ratios)
    if (product_error := operator.get_product_error()) is not None:
        ratios = xp.minimum(ratios, residuals / product_error)
    return ratios.max(), ((ratios > 1) & (residuals > rounding)).any()
