"""The back end's decompositions, guarded so that they neither hang nor overflow.

They have no derivative.
"""

import jax
from jax import Array

from jaxpca._arrays.namespace import xp
from jaxpca._arrays.safe_math import floor_to_power_of_two
from jaxpca._backends.default import Eigenpairs
from jaxpca._backends.dispatch import call_on_platform, get_backend


def compute_eigh(
    matrix: Array, *, is_widened: bool = False, is_between_passes: bool = False
) -> Eigenpairs:
    """Of a symmetric matrix. Call it inside `call_on_platform`."""
    backend = get_backend()
    decompose = backend.eigh_between_passes if is_between_passes else backend.eigh
    if is_widened:  # float64 has the range for any float32 matrix
        return decompose(xp.where(xp.isfinite(matrix), matrix, 0), is_widened)
    matrix, scale = _sanitize(matrix)
    values, vectors, error_bound = decompose(matrix, is_widened)
    return Eigenpairs(values * scale, vectors, error_bound * scale)


def compute_widened_eigh(matrix: Array) -> Eigenpairs:
    """`compute_eigh` in float64 if the back end has it, with results in the dtype of `matrix`."""
    backend = get_backend()
    eigenpairs = compute_eigh(
        backend.widen(matrix), is_widened=backend.can_widen(matrix.dtype), is_between_passes=True
    )
    return Eigenpairs(*(leaf.astype(matrix.dtype) for leaf in eigenpairs))


def compute_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """The thin SVD `u, s, vt`."""
    n, d = matrix.shape
    if n < d:
        # It is faster and more accurate on the transpose.
        v, s, ut = compute_svd(matrix.T)
        return ut.T, s, v.T
    matrix, scale = _sanitize(matrix)
    shapes = tuple(jax.ShapeDtypeStruct(shape, matrix.dtype) for shape in [(n, d), (d,), (d, d)])
    u, s, vt = call_on_platform(lambda matrix: tuple(get_backend().svd(matrix)), shapes, matrix)
    return u, s * scale, vt


def _sanitize(matrix: Array) -> tuple[Array, Array]:
    """Decompositions can hang on NaN or inf, and can be wrong far from unit scale."""
    matrix = xp.where(xp.isfinite(matrix), matrix, 0)
    scale = floor_to_power_of_two(abs(matrix).max())
    return matrix / scale, scale
