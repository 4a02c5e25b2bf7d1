"""A square matrix with the same cross-product as a tall one."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._arrays.namespace import is_numpy_active
from jaxpca._arrays.products import matmul, matmul_tn
from jaxpca._arrays.safe_math import floor_to_power_of_two, get_machine_epsilon, safe_norm
from jaxpca._backends import lapack
from jaxpca._backends.dispatch import get_backend
from jaxpca._backends.qr_tree import MAX_FLOAT32_ROWS, add_dither


def compute_r_factor(rows: Array, shard_count: int = 1) -> Array:
    """A triangular `r` with `r.T @ r == rows.T @ rows`, by Householder QR.

    With rows in several shards, each device reduces its own, and then receives the others' factors
    one at a time. Derivatives are right for anything that depends on `r.T @ r` alone, at any rank.
    """
    if is_numpy_active():
        return lapack.qr(rows, "r")
    if shard_count == 1:
        return _compute_triangle(rows)
    n, d = rows.shape
    factors = _compute_triangle(
        jnp.pad(rows, ((0, -n % shard_count), (0, 0))).reshape(shard_count, -1, d)
    )

    def get_factor(index: Array) -> Array:
        # Indexing would gather all of them.
        return jnp.where(jnp.arange(shard_count)[:, None, None] == index, factors, 0).sum(0)

    return merge_r_factors(get_factor, shard_count)[:n]


def compute_precise_r_factor(rows: Array, shard_count: int = 1) -> Array:
    """`compute_r_factor` of many rows, inside `call_on_platform`.

    Over thousands of equal terms, the rounding of a float32 reflection does not cancel. So it runs
    in float64, or else as a tree of short factorizations.
    """
    backend, (n, d) = get_backend(), rows.shape
    if rows.dtype != np.float32 or (backend.has_float64 and n <= MAX_FLOAT32_ROWS):
        return compute_r_factor(rows, shard_count)
    if backend.has_float64:
        return compute_r_factor(backend.widen(rows), shard_count).astype(rows.dtype)
    rows = add_dither(rows)
    while shard_count == 1 and len(rows) > (length := max(MAX_FLOAT32_ROWS, 2 * d)):
        blocks = jnp.pad(rows, ((0, -len(rows) % length), (0, 0))).reshape(-1, length, d)
        rows = jax.vmap(_compute_triangle)(blocks).reshape(-1, d)
    return compute_r_factor(rows, shard_count)


def merge_r_factors(get_factor: Callable[[Array], Array], count: int) -> Array:
    """The `(d, d)` triangular factor of the rows of `count` matrices, which are read in turn."""

    def merge(total: Array, index: Array) -> tuple[Array, None]:
        return _compute_triangle(jnp.concat([total, get_factor(index)])), None

    first = get_factor(jnp.asarray(0))  # only its type is used
    zeros = jnp.zeros_like(first, shape=(first.shape[1], first.shape[1]))
    return lax.scan(merge, zeros, jnp.arange(count))[0]


@jax.custom_jvp
def _compute_triangle(rows: Array) -> Array:
    return lapack.qr(rows, "r")


@_compute_triangle.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # QR's own derivative keeps `r` triangular, and for that must invert it.
    q, r = _compute_qr(*primals)
    return r, matmul_tn(q, *tangents)


@jax.custom_jvp
def _compute_qr(rows: Array) -> tuple[Array, Array]:
    q, r = lapack.qr(rows, "reduced")
    return q, r


@_compute_qr.defjvp
def _(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Reached by second derivatives only."""
    q, r = _compute_qr(*primals)
    differentiate = _differentiate_qr if q.ndim == 2 else jax.vmap(_differentiate_qr)
    return (q, r), differentiate(q, r, *tangents)


def _differentiate_qr(q: Array, r: Array, rows_dot: Array) -> tuple[Array, Array]:
    r_dot = matmul_tn(q, rows_dot)
    if q.shape[0] == q.shape[1]:
        return jnp.zeros_like(q), r_dot
    scale = floor_to_power_of_two(safe_norm(r, axis=0))[None, :]
    is_dependent = abs(jnp.diag(r / scale)) <= 16 * get_machine_epsilon(r)
    invertible = jnp.triu(
        jnp.where(is_dependent[None, :], jnp.eye(len(r), dtype=r.dtype), r / scale)
    )
    outside = jnp.where(is_dependent[None, :], 0, (rows_dot - matmul(q, r_dot)) / scale)
    return lapack.solve_lower(invertible.T, outside.T).T, r_dot
