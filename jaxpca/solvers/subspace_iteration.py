"""Chebyshev-filtered subspace iteration on a formed matrix (Saad, 2011, chapter 7).

Block Lanczos uses the same step for its projected matrix.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxpca._arrays.control_flow import run_while_loop
from jaxpca._arrays.hashing import generate_hashed_uniform
from jaxpca._arrays.indexing import slice_rows
from jaxpca._arrays.namespace import xp
from jaxpca._arrays.products import get_diagonal, matmul, matmul_nt, project_out
from jaxpca._arrays.safe_math import get_machine_epsilon, safe_divide, safe_sqrt
from jaxpca._backends.default import Eigenpairs
from jaxpca._linalg.decompositions import compute_widened_eigh
from jaxpca._linalg.orthogonalization import orthonormalize_within
from jaxpca.solvers.base import get_block_size
from jaxpca.solvers.tolerances import compute_deviation_tolerance

# Decompositions up to this size are cheap next to the products, so a block is padded toward it.
_MAX_PADDED_BLOCK_SIZE = 64
# In powers of 1 / eps, how far a filter may amplify the leading eigenvector before the rows are
# orthonormalized. Rounding along it then stays within 100 times the other rows' own size.
_MAX_AMPLIFICATION = 1.3
# The filter's interval ends this far below the last target, also in a cluster wider than the block.
_MIN_RELATIVE_GAP = 1e-3
_INITIAL_DEGREE, _MAX_DEGREE, _MAX_ROUND_COUNT, _MAX_STEP_COUNT = 3, 64, 8, 12
# The part of each tolerance that the residuals may take. The rest is for the matrix's rounding.
_TOLERANCE_FRACTION = 1 / 4
# A step that leaves more than this fraction of the residual has reached the rounding level.
_MIN_PROGRESS = 0.7


class _State(NamedTuple):
    eigenpairs: Eigenpairs
    cutoff: Array
    degree: Array
    residual_ratio: Array  # the largest residual over its tolerance
    step_count: Array
    is_running: Array


class _Recurrence(NamedTuple):
    rows: Array
    previous_rows: Array
    remaining_degree: Array
    size: Array  # the largest entry of `rows`, or 0 at the start
    growth: Array  # of `size`, in the last step


def get_iteration_block_size(k: int) -> int:
    return max(min(get_block_size(3 * k // 2 - 4), _MAX_PADDED_BLOCK_SIZE), get_block_size(k))


def iterate_subspace(matrix: Array, target_count: Array, block_size: int) -> Eigenpairs:
    """The leading eigenpairs of a semidefinite matrix, with their residuals as the error."""
    is_target, diagonal = xp.arange(block_size) < target_count, get_diagonal(matrix)

    def step(state: _State) -> _State:
        basis = filter_subspace(
            matrix, state.eigenpairs.vectors, state.cutoff, state.degree, _MAX_ROUND_COUNT
        )
        (values, vectors, error_bound), products = compute_ritz_pairs(
            matrix, basis, _diagonalize_projection
        )
        residuals = xp.sqrt((project_out(products, vectors) ** 2).sum(1))
        deviations = safe_sqrt(values)
        tolerance = (
            _TOLERANCE_FRACTION
            * deviations
            * compute_deviation_tolerance(deviations, deviations[0])
        )
        ratio = xp.where(is_target, safe_divide(residuals, tolerance), 0).max()
        cutoff, degree = choose_filter(
            values, target_count, xp.log(xp.maximum(ratio, 1)) + 1, _MAX_DEGREE
        )
        step_count = state.step_count + 1
        is_improving = (ratio < _MIN_PROGRESS * state.residual_ratio) | (step_count < 4)
        is_running = (step_count < 2) | (ratio > 1) & is_improving & (step_count < _MAX_STEP_COUNT)
        return _State(
            Eigenpairs(values, vectors, error_bound + residuals),
            cutoff,
            degree,
            ratio,
            step_count,
            is_running,
        )

    vectors = generate_hashed_uniform((block_size, len(matrix)), matrix.dtype) * len(matrix) ** -0.5
    mean, zeros = diagonal.mean(), xp.zeros(block_size, matrix.dtype)
    initial_state = _State(
        Eigenpairs(zeros, vectors, zeros),
        mean,
        xp.asarray(_INITIAL_DEGREE, matrix.dtype),
        mean,
        xp.asarray(0),
        mean >= 0,
    )
    return run_while_loop(lambda state: state.is_running, step, initial_state).eigenpairs


def get_last_target(values: Array, target_count: Array) -> Array:
    return slice_rows(values, xp.maximum(target_count - 1, 0), 1)[0]


def choose_filter(
    values: Array, target_count: Array, log_gain: Any, max_degree: int
) -> tuple[Array, Array]:
    """The cutoff, and the degree that amplifies the last target by `exp(log_gain)`."""
    target = get_last_target(values, target_count)
    cutoff = xp.minimum(values[-1], (1 - _MIN_RELATIVE_GAP) * target)
    cutoff = xp.maximum(cutoff, get_machine_epsilon(values) ** 2 * values[0])
    argument = xp.maximum(2 * safe_divide(target, cutoff) - 1, 1)
    rate = xp.log(argument + xp.sqrt(argument - 1) * xp.sqrt(argument + 1))
    return cutoff, xp.clip(log_gain / rate, 2, max_degree)


def filter_subspace(
    matrix: Array,
    vectors: Array,
    cutoff: Array,
    degree: Array,
    max_round_count: int,
    project: Callable[[Array], Array] | None = None,
) -> Array:
    """An orthonormal basis of `vectors` times polynomials that are small on `[0, cutoff]`.

    Their degrees add up to `degree`. Each round ends before its amplification loses the trailing
    rows.
    """
    eps = get_machine_epsilon(matrix)
    # The matrices here have a norm near 1 or above, so this prevents overflow only.
    slope = 2 / xp.maximum(cutoff, eps**4)

    def raise_degree(state: _Recurrence) -> _Recurrence:
        factor = xp.where(state.size == 0, 1, 2).astype(slope.dtype)  # T₁ = x T₀
        rows = factor * (slope * matmul(state.rows, matrix) - state.rows) - state.previous_rows
        size = abs(rows).max() + eps
        return _Recurrence(
            rows, state.rows, state.remaining_degree - 1, size, size / xp.maximum(state.size, 1)
        )

    def can_raise_degree(state: _Recurrence) -> Array:
        return (state.remaining_degree > 0) & (state.size * state.growth < eps**-_MAX_AMPLIFICATION)

    def run_round(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rows, degree, round_count = state
        final_state = run_while_loop(
            can_raise_degree,
            raise_degree,
            _Recurrence(rows, 0 * rows, degree, 0 * degree, 0 * degree),
        )
        return (
            orthonormalize_within(final_state.rows, project),
            final_state.remaining_degree,
            round_count + 1,
        )

    initial_state = vectors, xp.where(cutoff >= 0, degree, 1), xp.asarray(0)
    return run_while_loop(
        lambda state: (state[1] > 0) & (state[2] < max_round_count), run_round, initial_state
    )[0]


def compute_ritz_pairs(
    matrix: Array, basis: Array, diagonalize: Callable[[Array, Array], Eigenpairs]
) -> tuple[Eigenpairs, Array]:
    """Rayleigh-Ritz in the span of an orthonormal basis. Also the products with `matrix`."""
    products = matmul(basis, matrix)
    values, rotation, error_bound = diagonalize(basis, products)
    return Eigenpairs(values, matmul(rotation, basis), error_bound), matmul(rotation, products)


def _diagonalize_projection(basis: Array, products: Array) -> Eigenpairs:
    return compute_widened_eigh(matmul_nt(basis, products))
