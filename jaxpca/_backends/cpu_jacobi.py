"""One-sided Jacobi eigensolver for many small matrices, with the batch along the vector registers.

LAPACK processes them sequentially, dominated by per-call overhead. Jacobi also computes small
values to high relative accuracy, whatever the order of the columns (Demmel and Veselić).
"""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._arrays.control_flow import run_while_loop
from jaxpca._arrays.safe_math import floor_to_power_of_two, get_machine_epsilon
from jaxpca._backends.batched_cholesky import compute_batched_cholesky
from jaxpca._backends.cpu_fusion import materialize
from jaxpca._backends.default import Eigenpairs

# Beyond this size LAPACK is faster.
MAX_SIZE = 32
_MAX_SWEEPS = 24
# In eps of the diagonal, the shift and the backward error of the Cholesky factorization. This and
# the next two constants are empirical; guarded by tests/test_backends.py.
_CHOLESKY_ERROR = 3
# In eps, the estimated perturbation by a sweep at which the iteration stops.
_SWEEP_TOLERANCE = 8
# In eps, the cosine between two rows below which they are not rotated.
_ORTHOGONALITY_TOLERANCE = 2


class _JacobiState(NamedTuple):
    p: Array  # (pairs, entries, batch), the first row of each pair
    q: Array  # the second, after the unpaired row, if their number is odd
    cosine: Array  # (pairs, batch), the largest of this sweep
    tangent: Array
    sweep_count: Array


def compute_eigenpairs(matrices: Array, count: int) -> Eigenpairs:
    """Eigenpairs of semidefinite `(batch, d, d)` by the SVD of a Cholesky factor, else NaN."""
    eps, diagonals = get_machine_epsilon(matrices), jnp.diagonal(matrices, axis1=1, axis2=2)
    diagonals = jnp.maximum(diagonals, eps**3 * floor_to_power_of_two(diagonals.max(1))[:, None])
    scale = jnp.sqrt(diagonals).T
    shift = eps / 4 * jnp.eye(len(scale), dtype=scale.dtype)[..., None]
    scaled = jnp.moveaxis(matrices, 0, -1) / scale[:, None] / scale[None, :]
    norms, rows = _orthogonalize(compute_batched_cholesky(scaled + shift) * scale[None, :])
    vectors = jnp.moveaxis(rows[:count] / norms[:count, None], -1, 0)
    error_bound = _CHOLESKY_ERROR * eps * (vectors**2 * diagonals[:, None]).sum(2)
    return Eigenpairs(norms[:count].T ** 2, vectors, error_bound)


def _orthogonalize(rows: Array) -> tuple[Array, Array]:
    """Rotate `(count, entries, batch)` until the rows are orthogonal, and sort them by norm."""
    count = len(rows)
    pair_count, is_odd = divmod(count, 2)

    def compute_dot(p: Array, q: Array) -> Array:
        # Unrolled, these sums fuse with the rest of the step.
        return sum((p[:, i] * q[:, i] for i in range(1, rows.shape[1])), p[:, 0] * q[:, 0])

    def rotate_pairs(_: Array, state: _JacobiState) -> _JacobiState:
        p, unpaired, q = state.p, state.q[:is_odd], state.q[is_odd:]
        cosine, tangent = _compute_rotation(compute_dot(p, p), compute_dot(q, q), compute_dot(p, q))
        c, t = lax.rsqrt(1 + tangent**2)[:, None], tangent[:, None]
        p, q = c * (p - t * q), c * (q + t * p)
        # Round robin: each row moves one position, except the first of an even number.
        if is_odd:
            p, q = jnp.concat([unpaired, p[:-1]]), jnp.concat([q, p[-1:]])
        elif pair_count > 1:
            p, q = jnp.concat([p[:1], q[:1], p[1:-1]]), jnp.concat([q[1:], p[-1:]])
        maxima = jnp.maximum(state.cosine, cosine), jnp.maximum(state.tangent, abs(tangent))
        return _JacobiState(p, q, *maxima, state.sweep_count)

    def run_sweep(state: _JacobiState) -> _JacobiState:
        state = _JacobiState(
            state.p, state.q, 0 * state.cosine, 0 * state.tangent, state.sweep_count + 1
        )
        # With `unroll=2` the rounds alternate between buffers, which avoids copying the rows.
        return lax.fori_loop(0, count - 1 + is_odd, rotate_pairs, state, unroll=2)

    def should_continue(state: _JacobiState) -> Array:
        # A rotation perturbs converged pairs by at most its angle times their cosines.
        perturbation = reduce(jnp.maximum, state.cosine) * reduce(jnp.maximum, state.tangent)
        return (perturbation > _SWEEP_TOLERANCE * get_machine_epsilon(perturbation)).any() & (
            state.sweep_count < _MAX_SWEEPS
        )

    if count == 1:
        return jnp.sqrt(compute_dot(rows, rows)), rows
    ones = 1 + 0 * rows[:pair_count, 0]
    p, q, *_ = run_while_loop(
        should_continue,
        run_sweep,
        _JacobiState(rows[:pair_count], rows[pair_count:], ones, ones, jnp.asarray(0)),
    )
    rows = jnp.concat([p, q])
    # Otherwise XLA fuses the sort into the following transpose, and does not vectorize it.
    return materialize(_sort_by_norm(jnp.sqrt(compute_dot(rows, rows)), rows))


def _compute_rotation(pp: Array, qq: Array, pq: Array) -> tuple[Array, Array]:
    """The cosine between two rows, and the tangent of the rotation that makes it zero."""
    # Each result ends in a division, which XLA computes once and does not copy into its users.
    tiny = float(jnp.finfo(pp.dtype).tiny) ** 0.875
    p, q = jnp.sqrt(pp + tiny), jnp.sqrt(qq + tiny)
    cosine = pq / (p * q)
    asymmetry = (q - p) * (q + p) / (2 * p * q)
    hypotenuse = jnp.where(abs(asymmetry) > 1e6, abs(asymmetry), jnp.sqrt(asymmetry**2 + cosine**2))
    denominator = jnp.copysign(hypotenuse + abs(asymmetry) + tiny, asymmetry)
    return abs(cosine), jnp.where(
        abs(cosine) > _ORTHOGONALITY_TOLERANCE * get_machine_epsilon(pp), cosine, 0
    ) / denominator


def _sort_by_norm(norms: Array, rows: Array) -> tuple[Array, Array]:
    """Rank sort, since XLA's sort is not vectorized over the batch."""
    index = jnp.arange(len(rows))[:, None]
    precedes = (
        jnp.where(j < index, other_norm >= norms, other_norm > norms)
        for j, other_norm in enumerate(norms[:, None])
    )
    sorted_index = sum(flag.astype(index.dtype) for flag in precedes)
    sorted_norms, sorted_rows = norms, rows
    for j in range(len(rows)):
        is_target = jnp.asarray(sorted_index)[j][None, :] == index
        sorted_norms = jnp.where(is_target, norms[j][None], sorted_norms)
        sorted_rows = jnp.where(is_target[:, None], rows[j][None], sorted_rows)
    return sorted_norms, sorted_rows
