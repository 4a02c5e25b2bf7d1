"""A few eigenpairs of many small matrices: tridiagonalize, bisect, then inverse iteration.

It is LAPACK's `syevx`, with the batch on the last axis and so along the vector registers.
The errors are those of `eigh`: a few eps of the largest eigenvalue.
"""

from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._arrays.control_flow import run_while_loop
from jaxpca._arrays.hashing import generate_hashed_uniform
from jaxpca._arrays.safe_math import floor_to_power_of_two, get_machine_epsilon
from jaxpca._backends import lapack
from jaxpca._backends.default import EIGH_ERROR, Eigenpairs, Pair

# Jacobi's method is as fast for smaller sizes, and subspace iteration for larger ones.
SIZES = range(8, 81)
# Beyond this size LAPACK reduces a matrix faster.
_MAX_VECTORIZED_REDUCTION_SIZE = 32
_MIN_STEPS, _MAX_STEPS = 2, 6
# In eps of its eigenvalue, the residual that counts as rounding error. Empirical; guarded by
# tests/test_backends.py.
_RESIDUAL_ROUNDING = 16

_get_row = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_set_row = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


class _Tridiagonal(NamedTuple):
    diagonal: Array  # (d, batch)
    subdiagonal: Array  # (d, batch), the subdiagonal, after a zero
    reflectors: Array  # (d - 1, d, batch), each of norm sqrt(2) or 0


class _InverseIterationState(NamedTuple):
    vectors: Array
    excess_residual: Array
    step_count: Array


def compute_eigenpairs(matrices: Array, count: int) -> Eigenpairs:
    """The `count` leading eigenpairs of semidefinite `(batch, d, d)`."""
    scale = floor_to_power_of_two(jnp.diagonal(matrices, axis1=1, axis2=2).max(1))[:, None]
    tridiagonalize = (
        _tridiagonalize
        if matrices.shape[1] <= _MAX_VECTORIZED_REDUCTION_SIZE
        else _tridiagonalize_by_lapack
    )
    diagonal, subdiagonal, reflectors = tridiagonalize(matrices / scale[:, None])
    values = _bisect(diagonal, subdiagonal, count)
    vectors, excess_residual = _run_inverse_iteration(diagonal, subdiagonal, values)
    error_bound = EIGH_ERROR * get_machine_epsilon(values) * values[:1] + excess_residual
    return Eigenpairs(
        values.T * scale, _apply_reflectors(vectors, reflectors).T, error_bound.T * scale
    )


def _compute_dot(a: Array, b: Array) -> Array:
    """Along the first axis. XLA's own sums are several times slower here."""
    return _compute_once(reduce(jnp.add, map(jnp.multiply, a, b)))


def _compute_once(x: Array) -> Array:
    """`x` as a quotient, which XLA computes once and does not duplicate into its consumers."""
    return x / (1 + 0 * x)


def _tridiagonalize(matrices: Array) -> _Tridiagonal:
    """Householder's reduction."""
    index = jnp.arange(matrices.shape[1])[:, None]

    def reduce_column(j: Array, state: Pair) -> Pair:
        a, reflectors = state
        row = _get_row(a, j)
        tail, head = jnp.where(index > j, row, 0), _get_row(row, j + 1)
        signed_norm = jnp.copysign(jnp.sqrt(_compute_dot(tail, tail)), head)
        squared_norm = signed_norm * (signed_norm + head)
        # The squares of a negligible tail may underflow.
        inverse_norm = jnp.where(
            squared_norm > get_machine_epsilon(a) ** 4, lax.rsqrt(squared_norm), 0
        )
        v = _compute_once(
            jnp.where(index == j + 1, tail + signed_norm[None], tail) * inverse_norm[None]
        )
        p = _compute_dot(a, v[:, None])
        w = _compute_once(p - _compute_dot(p, v)[None] / 2 * v)
        return a - (v[:, None] * w[None] + w[:, None] * v[None]), _set_row(reflectors, v, j)

    a = jnp.moveaxis(matrices, 0, -1)
    a, reflectors = lax.fori_loop(0, len(a) - 2, reduce_column, (a, 0 * a[1:]))
    subdiagonal = jnp.pad(jnp.diagonal(a, 1).T, ((1, 0), (0, 0)))
    return _Tridiagonal(jnp.diagonal(a).T, subdiagonal, reflectors)


def _tridiagonalize_by_lapack(matrices: Array) -> _Tridiagonal:
    packed, diagonal, subdiagonal, weights = jax.vmap(lapack.tridiagonalize)(matrices)
    shape = matrices.shape[1] - 1, matrices.shape[1]
    ones = jnp.eye(*shape, 1, dtype=matrices.dtype)[None]
    reflectors = (jnp.triu(packed.mT[:, :-1], 2) + ones) * jnp.sqrt(weights)[..., None]
    subdiagonal = jnp.pad(subdiagonal.T, ((1, 0), (0, 0)))
    return _Tridiagonal(diagonal.T, subdiagonal, jnp.moveaxis(reflectors, 0, -1))


def _bisect(diagonal: Array, subdiagonal: Array, count: int) -> Array:
    """`(count, batch)`, by Sturm counts: positive pivots count the eigenvalues above a shift."""
    squares = subdiagonal**2 + get_machine_epsilon(subdiagonal) ** 4
    eigenvalue_index = jnp.arange(count, dtype=subdiagonal.dtype)[:, None]

    def halve_interval(_: Array, state: Pair) -> Pair:
        lower_bound, width = state
        midpoint = lower_bound + width[None]
        pivot, count_above = jnp.ones_like(lower_bound), jnp.zeros_like(lower_bound)
        for entry, squared_subdiagonal in zip(diagonal[:, None], squares[:, None], strict=True):
            pivot = (entry - midpoint) - squared_subdiagonal / pivot
            count_above += jnp.where(pivot >= 0, 1, 0)
        return jnp.where(count_above > eigenvalue_index, midpoint, lower_bound), width / 2

    # Gershgorin's bound. As a power of two it is halved and added without rounding.
    width = floor_to_power_of_two(
        (diagonal + abs(subdiagonal) + abs(jnp.roll(subdiagonal, -1, 0))).max(0)
    )
    initial_state = jnp.zeros((count, 1), width.dtype) * width[None], width
    return lax.fori_loop(0, jnp.finfo(width.dtype).nmant + 4, halve_interval, initial_state)[0]


def _run_inverse_iteration(diagonal: Array, subdiagonal: Array, values: Array) -> Pair:
    """Orthonormal eigenvectors, `(d, count, batch)`, and their residuals above rounding error."""
    shifted, subdiagonal = diagonal[:, None] - values[None], subdiagonal[:, None]
    superdiagonal = jnp.roll(subdiagonal, -1, 0)
    min_pivot = get_machine_epsilon(values) * jnp.maximum(values[:1], 1)

    def eliminate(previous: Pair, row: tuple[Array, Array, Array]) -> tuple[Pair, Pair]:
        entry, off_diagonal, right_hand_side = row
        ratio = off_diagonal / previous[0]
        pivot = entry - ratio * off_diagonal
        reduced = (
            jnp.where(abs(pivot) < min_pivot, min_pivot, pivot),
            right_hand_side - ratio * previous[1],
        )
        return reduced, reduced

    def substitute(x: Array, row: tuple[Array, Array, Array]) -> Pair:
        pivot, right_hand_side, off_diagonal = row
        x = (right_hand_side - off_diagonal * x) / pivot
        return x, x

    def refine_vectors(state: _InverseIterationState) -> _InverseIterationState:
        # Elimination without pivoting. Any loss of accuracy appears in the residual.
        rows = shifted, subdiagonal, state.vectors * min_pivot[None]
        reduced = lax.scan(eliminate, (1 + 0 * values, 0 * values), rows)[1]
        x = _orthonormalize(
            lax.scan(substitute, 0 * values, (*reduced, superdiagonal), reverse=True)[1]
        )
        residual = (
            shifted * x + subdiagonal * jnp.roll(x, 1, 0) + superdiagonal * jnp.roll(x, -1, 0)
        )
        excess_residual = (
            jnp.sqrt(_compute_dot(residual, residual))
            - min_pivot
            - _RESIDUAL_ROUNDING * get_machine_epsilon(values) * values
        )
        return _InverseIterationState(x, jnp.maximum(excess_residual, 0), state.step_count + 1)

    def should_continue(state: _InverseIterationState) -> Array:
        return (state.step_count < _MIN_STEPS) | (
            (state.excess_residual > 0).any() & (state.step_count < _MAX_STEPS)
        )

    initial_vectors = (
        generate_hashed_uniform(shifted.shape[:2], values.dtype)[..., None] + 0 * shifted
    )
    return run_while_loop(
        should_continue,
        refine_vectors,
        _InverseIterationState(initial_vectors, values, jnp.asarray(0)),
    )[:2]


def _orthonormalize(x: Array) -> Array:
    """Gram-Schmidt on `(d, count, batch)`, twice: vectors of a cluster may be nearly parallel."""
    count = x.shape[1]
    index = jnp.arange(count)[:, None]

    def project_out_vector(x: Array, j: Array) -> tuple[Array, None]:
        v = _get_row(x, j, axis=1)[:, None]
        inner_products = _compute_dot(x, v)
        squared_norm = _get_row(inner_products, j)[None]
        x -= jnp.where(index > j, inner_products / squared_norm, 0)[None] * v
        return x * jnp.where(index == j, lax.rsqrt(squared_norm), 1)[None], None

    return lax.scan(project_out_vector, x, jnp.arange(2 * count) % count)[0]


def _apply_reflectors(vectors: Array, reflectors: Array) -> Array:
    def apply_reflector(x: Array, v: Array) -> tuple[Array, None]:
        return x - v[:, None] * _compute_dot(x, v[:, None])[None], None

    return lax.scan(apply_reflector, vectors, reflectors, reverse=True)[0]
