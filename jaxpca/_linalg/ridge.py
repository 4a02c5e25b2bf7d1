"""Batched ridge regressions with a shared basis and per-row entry weights."""

from collections.abc import Callable
from functools import partial

import jax
from jax import Array, lax

from jaxpca._arrays.control_flow import (
    define_custom_jvp,
    map_sequentially,
    recompute_where,
    run_for_loop,
    run_scan,
)
from jaxpca._arrays.namespace import is_numpy_active, stop_gradient, xp
from jaxpca._arrays.products import matmul, matmul_nt, matmul_tn
from jaxpca._arrays.safe_math import get_machine_epsilon, safe_divide, safe_sqrt
from jaxpca._backends import lapack
from jaxpca._backends.batched_cholesky import compute_batched_cholesky
from jaxpca._backends.host import invert_lower_factors

# Diagonal shift, in eps of the diagonal, that keeps the rounded normal equations positive definite.
# Empirical; guarded by tests/test_missing.py.
_DAMPING = 32
# Each solve multiplies the error by about `damping / pivot`, so one step of iterative refinement
# leaves about 1 / 300² = 1e-5.
_MIN_PIVOT_TO_DAMPING_RATIO = 300
_MAX_SCRATCH_ENTRIES = 2**24


def solve_ridge_rows(rows: Array, weights: Array, basis: Array, prior: Array) -> Array:
    """For each row, the `c` that minimizes `Σ weights * (row - c @ basis)² + |prior @ c|²`.

    `rows` and `weights` are `(n, d)`, and `basis` is `(k, d)`. `prior` has full rank, and is
    `(k, k)` or `(n, k, k)`. The result is `(n, k)`, and should be scaled to at most order 1.
    """
    compute_grams = _build_gram_function(basis)

    def solve(rows: Array, weights: Array, priors: Array = prior[None]) -> Array:
        penalties = matmul_tn(priors, priors)
        grams = compute_grams(weights) + penalties
        pivots, solve_damped = _factorize(_add_damping(grams))
        solutions = solve_damped(matmul_nt(weights * rows, basis))
        # Iterative refinement corrects the damping and the rounding of the normal equations.
        residuals = matmul_nt(weights * (rows - matmul(solutions, basis)), basis)
        corrections = solve_damped(residuals - _multiply_each(penalties, solutions))
        eps = get_machine_epsilon(grams)
        damping = _DAMPING * eps * xp.diagonal(grams, 0, 1, 2)
        is_accurate = (pivots**2 > _MIN_PIVOT_TO_DAMPING_RATIO * damping).all(1)
        is_accurate &= (corrections**2).sum(1) <= eps * (1 + (solutions**2).sum(1))
        solutions += corrections

        def solve_accurately() -> Array:
            accurate = _solve_by_gram_schmidt(rows, weights, basis, priors)
            return xp.where(is_accurate[:, None], solutions, accurate)

        return recompute_where(~is_accurate.all(), solve_accurately, solutions)

    arguments = (rows, weights, prior) if prior.ndim == 3 else (rows, weights)
    batches = [_split_into_batches(argument, basis, "edge") for argument in arguments]
    solutions = map_sequentially(solve, *batches)
    return solutions.reshape(-1, len(basis))[: len(rows)]


def _factorize(grams: Array) -> tuple[Array, Callable[[Array], Array]]:
    """The diagonals of the Cholesky factors of `(m, k, k)`, and a solver for `(m, k)`."""
    if is_numpy_active():
        lower = lapack.cholesky(grams)
        inverses = invert_lower_factors(lower)
        return xp.diagonal(lower, 0, 1, 2), lambda right: _multiply_each(
            inverses.mT, _multiply_each(inverses, right)
        )

    @jax.vmap
    def substitute(lower: Array, right: Array) -> Array:
        half_solved = lapack.substitute(lower, right[:, None])
        return lapack.substitute(lower, half_solved, transpose=True)[:, 0]

    def solve(right: Array) -> Array:
        multiply = partial(_multiply_each, grams)
        return lax.custom_linear_solve(
            multiply, right, lambda _, b: substitute(lower, b), symmetric=True
        )

    lower = jax.vmap(lapack.cholesky)(stop_gradient(grams))
    return xp.diagonal(lower, 0, 1, 2), solve


def _multiply_each(matrices: Array, vectors: Array) -> Array:
    return matmul(matrices, vectors[:, :, None])[:, :, 0]


def sum_posterior_covariances(
    weights: Array, basis: Array, noise: Array, sum_weights: Array
) -> Array:
    """The posterior covariances of `solve_ridge_rows` with the prior `noise * I`, `(m, k, k)`.

    Each is a sum over the rows, weighted by a column of `sum_weights`, `(n, m)`.
    """
    k, compute_grams = len(basis), _build_gram_function(basis)
    penalty = noise**2 * xp.eye(k, dtype=basis.dtype)

    def sum_batch(weights: Array, sum_weights: Array) -> Array:
        covariances = _compute_scaled_inverses(
            _add_damping(compute_grams(weights) + penalty[None]), noise
        )
        return matmul_tn(sum_weights, covariances.reshape(-1, k * k))

    weights, sum_weights = (
        _split_into_batches(a, basis, "constant") for a in (weights, sum_weights)
    )
    # Inside `shard_map`, the carry has to vary with the data from the start.
    zeros = xp.zeros((sum_weights.shape[2], k * k), basis.dtype) + 0 * (
        noise + weights[0, 0, 0] + sum_weights[0, 0, 0] + basis[0, 0]
    )
    total, _ = run_scan(
        lambda total, batch: (total + sum_batch(*batch), None), zeros, (weights, sum_weights)
    )
    return total.reshape(-1, k, k)


def compute_upper_factors(covariances: Array) -> Array:
    """Cholesky factors of `(m, k, k)`."""
    return xp.moveaxis(
        compute_batched_cholesky(xp.moveaxis(_add_damping(covariances), 0, -1)), -1, 0
    )


@define_custom_jvp
def _compute_scaled_inverses(grams: Array, noise: Array) -> Array:
    """`noise²` times the inverse of each of `(m, k, k)`."""
    if is_numpy_active():
        half_solved = noise * invert_lower_factors(lapack.cholesky(grams))
        return matmul_tn(half_solved, half_solved)
    k = grams.shape[1]
    rhs = xp.broadcast_to(noise * xp.eye(k, dtype=grams.dtype), grams.shape)
    augmented = xp.moveaxis(xp.concat([grams, rhs], axis=2), 0, -1)
    half_solved = xp.moveaxis(compute_batched_cholesky(augmented)[:, k:], -1, 0)
    return matmul_tn(half_solved, half_solved)


@_compute_scaled_inverses.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    inverses, noise = _compute_scaled_inverses(*primals), primals[1]
    scaled = inverses / noise
    return inverses, 2 * scaled * tangents[1] - matmul(scaled, matmul(tangents[0], scaled))


def _add_damping(gram: Array) -> Array:
    identity = xp.broadcast_to(xp.eye(gram.shape[-1], dtype=gram.dtype), gram.shape)
    return gram * (1 + _DAMPING * get_machine_epsilon(gram) * identity)


def _build_gram_function(basis: Array) -> Callable[[Array], Array]:
    """Return the function from `(m, d)` weights to each `basis * weight @ basis.T`."""
    k, d = basis.shape
    if k * k * d > _MAX_SCRATCH_ENTRIES:
        return lambda weights: matmul_nt(basis[None] * weights[:, None, :], basis[None])
    # With precomputed outer products, one matrix product forms the Gram matrices of all rows.
    outer_products = (basis.T[:, :, None] * basis.T[:, None, :]).reshape(d, k * k)
    return lambda weights: matmul(weights, outer_products).reshape(-1, k, k)


def _split_into_batches(rows: Array, basis: Array, pad_mode: str) -> Array:
    """Equal batches within `_MAX_SCRATCH_ENTRIES`. A remainder would compile separately."""
    k, d = basis.shape
    batch_count = max(-(-len(rows) // max(_MAX_SCRATCH_ENTRIES // (k * (k + d)), 1)), 1)
    pad_widths = [(0, -len(rows) % batch_count)] + [(0, 0)] * (rows.ndim - 1)
    return xp.pad(rows, pad_widths, pad_mode).reshape(
        batch_count, -(-len(rows) // batch_count), *rows.shape[1:]
    )


def _solve_by_gram_schmidt(rows: Array, weights: Array, basis: Array, priors: Array) -> Array:
    """The regressions by modified Gram-Schmidt, which does not square the condition number.

    LAPACK's QR takes many times longer on matrices this small.
    """
    (k, d), m = basis.shape, len(rows)
    data = xp.concat([xp.broadcast_to(basis, (m, k, d)), rows[:, None, :]], axis=1)
    # The last k columns accumulate each vector's coefficients in `basis`.
    parts = [xp.broadcast_to(part, (m, k, k)) for part in (priors.mT, xp.eye(k, dtype=rows.dtype))]
    augmentation = xp.pad(xp.concat(parts, axis=2), ((0, 0), (0, 1), (0, 0)))
    vectors = xp.concat([data * safe_sqrt(weights)[:, None, :], augmentation], axis=2)

    def project_out_vector(j: Array, vectors: Array) -> Array:
        pivot = vectors[:, j][:, None, :]
        inner_products = (vectors * pivot)[:, :, : d + k].sum(2)
        return (
            vectors - safe_divide(inner_products, inner_products[:, j][:, None])[:, :, None] * pivot
        )

    return -run_for_loop(k, project_out_vector, vectors)[:, k, d + k :]
