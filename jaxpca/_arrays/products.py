"""Matrix products at full precision, for JAX and NumPy arrays."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._arrays.indexing import allocate_aligned
from jaxpca._arrays.namespace import is_numpy_active, xp

# The default is TF32 on a GPU and bfloat16 on a TPU, and JAX's context manager does not reach
# derivative rules. So every product names its precision, here or in a back end.
_PRECISION = lax.Precision.HIGHEST
_RUN_LENGTH, _MIN_BLOCKED_WIDTH = 256, 16
# A NumPy product of this size may be a call's result, which JAX copies unless it is aligned.
_MIN_ALIGNED_ENTRIES = 2**18


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`."""
    if not is_numpy_active():
        return jnp.matmul(a, b, precision=_PRECISION)
    if a.ndim == b.ndim == 2 and len(a) * b.shape[1] >= _MIN_ALIGNED_ENTRIES:
        return np.matmul(a, b, out=allocate_aligned((len(a), b.shape[1]), np.result_type(a, b)))
    return a @ b


def matmul_tn(a: Array, b: Array) -> Array:
    """`a.T @ b`, without a transposed copy."""
    if is_numpy_active():
        return a.mT @ b
    return jnp.einsum("...ni,...nj->...ij", a, b, precision=_PRECISION)


def matmul_nt(a: Array, b: Array) -> Array:
    """`a @ b.T`: the inner product of each row of `a` with each row of `b`."""
    if is_numpy_active():
        return a @ b.mT
    return jnp.einsum("...in,...jn->...ij", a, b, precision=_PRECISION)


def matmul_tn_in_runs(a: Array, b: Array) -> Array:
    """`matmul_tn` with blocked summation, which XLA does not use for a narrow product."""
    if b.shape[1] >= _MIN_BLOCKED_WIDTH or len(a) <= 2 * _RUN_LENGTH or is_numpy_active():
        return matmul_tn(a, b)
    padding = (0, -len(a) % _RUN_LENGTH), (0, 0)
    a, b = (jnp.pad(m, padding).reshape(-1, _RUN_LENGTH, m.shape[1]) for m in (a, b))
    return matmul_tn(a, b).sum(0)


def compute_squared_norm(matrix: Array) -> Array:
    """`(matrix**2).sum()` of a small matrix, which as a sum can take XLA 2 s to compile."""
    return matmul(matrix.ravel(), matrix.ravel())


def project_out(rows: Array, basis: Array) -> Array:
    """The part of each row that is orthogonal to the orthonormal rows of `basis`."""
    return rows - matmul(matmul_nt(rows, basis), basis)


def mirror_lower(matrix: Array) -> Array:
    """The symmetric matrix with this lower triangle."""
    # A `where` between the matrix and its transpose miscompiles at size 1024.
    return xp.tril(matrix) + xp.tril(matrix, -1).T


def get_diagonal(matrix: Array) -> Array:
    """That of a square matrix, as a strided slice, which fuses where `jnp.diag` gathers."""
    flat = matrix.reshape(-1)
    return (
        flat[:: len(matrix) + 1]
        if is_numpy_active()
        else lax.slice(flat, (0,), flat.shape, (len(matrix) + 1,))
    )
