"""One step of Newton's method on a decomposition whose error constants are not LAPACK's.

It follows Ogita and Aishima (2018): restore orthonormality, then rotate each pair of vectors that
is well separated. It takes only products.
"""

import jax.numpy as jnp
from jax import Array

from jaxpca._arrays.products import matmul, matmul_nt, matmul_tn, matmul_tn_in_runs
from jaxpca._arrays.safe_math import get_machine_epsilon, safe_norm
from jaxpca._backends.default import Eigenpairs

# A larger first-order rotation means that the two values are a cluster, which is left as it is.
_MAX_ANGLE = 0.01


def refine_eigh(matrix: Array, vectors: Array) -> Eigenpairs:
    """The eigenpairs near the rows of `vectors`, with their measured residuals as the error."""
    vectors = _orthonormalize(vectors)
    projected = matmul_nt(matmul(vectors, matrix), vectors)
    values = jnp.diag(projected)
    gaps = values[:, None] - values[None, :]
    vectors = _rotate(vectors, compute_rotation_angles((projected + projected.T) / 2, gaps))
    order = jnp.argsort(-values)
    return measure_residuals(matrix, values[order], vectors[order])


def measure_residuals(matrix: Array, values: Array, vectors: Array) -> Eigenpairs:
    """The eigenpairs with the norm of each residual, and its own rounding, as the error."""
    residuals = matmul(vectors, matrix) - values[:, None] * vectors
    rounding = get_machine_epsilon(values) * abs(values[0])
    return Eigenpairs(values, vectors, jnp.sqrt((residuals**2).sum(1)) + rounding)


def refine_svd(matrix: Array, u: Array, vt: Array) -> tuple[Array, Array, Array]:
    """The thin SVD near `u` and `vt`, of a matrix that is not wide."""
    ut, vt = _orthonormalize(u.T), _orthonormalize(vt)
    products = matmul_nt(vt, matrix)
    projected = matmul_tn_in_runs(ut.T, products.T)
    s = jnp.diag(projected)
    row, column = s[:, None], s[None, :]
    gaps = (row - column) * (row + column)
    outside = products - matmul_tn(projected, ut)
    is_small = safe_norm(outside)[:, None] < _MAX_ANGLE * row
    ut += jnp.where(is_small, outside / jnp.where(is_small, row, 1), 0)
    ut = _rotate(ut, compute_rotation_angles(column * projected + row * projected.T, gaps))
    vt = _rotate(vt, compute_rotation_angles(row * projected + column * projected.T, gaps))
    order = jnp.argsort(-abs(s))
    return (ut * jnp.where(row < 0, -1, 1))[order].T, abs(s)[order], vt[order]


def compute_rotation_angles(couplings: Array, gaps: Array, max_angle: float = _MAX_ANGLE) -> Array:
    """`couplings / gaps`, and 0 where that exceeds `max_angle`."""
    is_separated = abs(couplings) < max_angle * abs(gaps)
    return jnp.where(is_separated, couplings / jnp.where(is_separated, gaps, 1), 0)


def _rotate(rows: Array, angles: Array) -> Array:
    return _orthonormalize(_orthonormalize(rows + matmul(angles, rows)))


def _orthonormalize(rows: Array) -> Array:
    """One Newton-Schulz step, which squares the distance from orthonormality."""
    gram_error = matmul_tn_in_runs(rows.T, rows.T) - jnp.eye(len(rows), dtype=rows.dtype)
    return rows - matmul(gram_error, rows) / 2
