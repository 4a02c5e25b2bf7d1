"""Orthonormal bases, from products and small Cholesky factors alone."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxpca._arrays.control_flow import define_custom_jvp, recompute_where, run_while_loop
from jaxpca._arrays.hashing import generate_hashed_uniform
from jaxpca._arrays.namespace import xp
from jaxpca._arrays.products import (
    compute_squared_norm,
    matmul,
    matmul_nt,
    matmul_tn_in_runs,
    project_out,
)
from jaxpca._arrays.safe_math import floor_to_power_of_two, get_machine_epsilon, sum_along
from jaxpca._backends import lapack
from jaxpca._backends.dispatch import get_backend

_MAX_PASSES = 10


class _State(NamedTuple):
    rows: Array
    needs_pass: Array
    pass_count: Array
    rounding: Array  # the assumed relative error of the Gram matrix


@define_custom_jvp
def orthonormalize(rows: Array) -> Array:
    """Gram-Schmidt on the rows, in order, as repeated Cholesky QR.

    A row that is zero, or depends on earlier ones, is replaced by a pseudorandom one. Only products
    touch the long axis, so it may be sharded.
    """
    return orthonormalize_within(rows, None)


def orthonormalize_within(rows: Array, project: Callable[[Array], Array] | None) -> Array:
    """The same within the subspace that `project` maps rows onto. It has no derivative."""
    identity = np.eye(len(rows), dtype=rows.dtype)
    eps = get_machine_epsilon(rows)

    def run_pass(state: _State) -> _State:
        rows, _, count, rounding = state
        norms = xp.sqrt(sum_along(rows**2, 1))[:, None]
        # The shift below shortens a dependent row, until mostly its rounding is left. That is
        # usually independent, but copies of a column round alike, and such a row stays short.
        is_dependent = norms <= xp.where(count == 0, 0, xp.where(count < 3, eps**0.5, 0.1))
        random_rows = (
            generate_hashed_uniform(rows.shape, rows.dtype, count + 1) * (3 / rows.shape[1]) ** 0.5
        )
        rows = xp.where(is_dependent, random_rows, rows / xp.where(is_dependent, 1, norms))
        if project is not None:
            # The first pass may amplify what lies outside the subspace, so it goes after that.
            rows = recompute_where(count > 0, partial(project, rows), rows)
        gram = compute_gram(rows)
        # From this near to orthonormal, one unshifted pass is exact to rounding.
        needs_pass = compute_squared_norm(gram - identity) > 0.64
        needs_pass |= (count == 0) & (project is not None)
        shift = xp.where(needs_pass, rounding * (abs(gram).sum(0).max() + 1), 0)
        inverse = get_backend().invert_cholesky_factor(gram + shift * identity)
        # Long sums of equal terms can round by more than the shift.
        has_failed = xp.isnan(inverse[-1, -1])
        rows = matmul(xp.where(has_failed, identity, inverse), rows)
        return _State(rows, needs_pass, count + 1, xp.where(has_failed, 32 * rounding, rounding))

    rows = rows / floor_to_power_of_two(abs(rows).max(1, keepdims=True))
    initial_state = _State(
        rows, ~xp.isnan(rows[0, 0]), xp.asarray(0), xp.asarray(16 * eps, rows.dtype)
    )
    return run_while_loop(
        lambda s: s.needs_pass & (s.pass_count < _MAX_PASSES), run_pass, initial_state
    ).rows


def reorthonormalize_rows(rows: Array) -> Array:
    """`orthonormalize` to first order, for rows that are within 1e-3 of it already."""
    error = compute_gram(rows) - xp.eye(len(rows), dtype=rows.dtype)
    return rows - matmul(xp.tril(error, -1) + xp.diag(xp.diag(error)) / 2, rows)


def orthonormalize_by_reflections(rows: Array) -> Array:
    """`orthonormalize` up to signs, by Householder QR. It is slower, and has no loop."""
    return lapack.qr(rows.T, "reduced")[0].T


def compute_gram(rows: Array) -> Array:
    """`rows @ rows.T`, with an accurate diagonal."""
    gram = matmul_tn_in_runs(rows.T, rows.T) if len(rows) < 16 else matmul_nt(rows, rows)
    # A product adds term by term, and over many equal squares its rounding does not cancel.
    return xp.where(np.eye(len(rows), dtype=bool), sum_along(rows**2, 1)[:, None], gram)


@orthonormalize.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The derivative of `rows = lower @ q`, in which a replaced row of `q` is constant."""
    rows, q = primals[0], orthonormalize(*primals)
    scale = floor_to_power_of_two(abs(rows).max(1, keepdims=True))
    lower = xp.tril(matmul_nt(rows / scale, q))
    is_replaced = xp.diag(lower)[:, None] <= 64 * get_machine_epsilon(rows) * abs(lower).sum(
        1, keepdims=True
    )
    lower = xp.where(is_replaced, xp.eye(len(q), dtype=q.dtype), lower)
    change = xp.where(is_replaced, 0, tangents[0] / scale)
    change = lapack.solve_lower(lower, change)
    rotation = xp.triu(matmul_nt(change, q), 1)
    return q, project_out(change, q) + matmul(rotation - rotation.T, q)
