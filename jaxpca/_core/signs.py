"""Choosing among the bases of a subspace: signs, and rotations."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._arrays.namespace import stop_gradient, xp
from jaxpca._arrays.products import matmul, matmul_nt, matmul_tn
from jaxpca._arrays.safe_math import get_machine_epsilon, safe_divide
from jaxpca._backends.compilation import ProgramSize, jit_within_budget
from jaxpca._inputs import conversion, validation
from jaxpca._linalg.decompositions import compute_svd

# The relative difference below which magnitudes count as equal. It exceeds the differences between
# solvers and devices. Empirical; guarded by tests/test_accuracy.py.
_SIGN_TIE_TOLERANCE = 2e-4
# In eps of the largest singular value, the sum of two singular values that counts as zero.
# Empirical; tests/test_derivatives.py checks the derivative that uses it.
_SINGULAR_SUM_TOLERANCE = 16


def fix_signs(components: Any) -> Array:
    """Flip each row of `(..., k, d)` so that its entry of largest magnitude is positive.

    Of entries that tie in magnitude, the first decides.

    >>> jaxpca.fix_signs([[1.0, -2.0], [-3.0, 3.0]]).tolist()
    [[-1.0, 2.0], [3.0, -3.0]]
    """
    return _fix_signs(_validate_basis(components, "components"))


@jit_within_budget(ProgramSize.SMALL)
def _fix_signs(components: Array) -> Array:
    return components * compute_signs(components)


def compute_signs(components: Array) -> Array:
    """`(..., k, 1)`, the factor that `fix_signs` gives each row."""
    magnitude = abs(stop_gradient(components))
    near_largest = magnitude >= (1 - _SIGN_TIE_TOLERANCE) * magnitude.max(-1, keepdims=True)
    # `2 * index`, plus 1 if the entry is negative: the minimum is odd if the row must be flipped.
    index = xp.broadcast_to(xp.arange(components.shape[-1], dtype=xp.int32), components.shape)
    code = xp.where(near_largest, 2 * index + (components < 0).astype(xp.int32), 2**30)
    return xp.where(code.min(-1, keepdims=True) & 1 == 1, -1, 1).astype(components.dtype)


def align(components: Any, reference: Any) -> Array:
    """The basis of the row space of `components` that is nearest to `reference`, both `(k, d)`.

    Use it to compare fits, whose components may flip, swap or rotate among themselves.

    >>> swapped = jnp.array([[0.0, 1.0, 0.0], [-1.0, 0.0, 0.0]])
    >>> bool(jnp.allclose(jaxpca.align(swapped, jnp.eye(2, 3)), jnp.eye(2, 3), atol=1e-6))
    True
    """
    table = conversion.validate_dense_input(components, "components")
    reference = conversion.validate_dense_input(reference, "reference", table.feature_names)
    components = _validate_basis(table, "components")
    reference = _validate_basis(reference, "reference")
    validation.check_table(components, "components")
    if reference.shape != components.shape:
        raise ValueError(
            f"reference has shape {reference.shape}, but must match components, {components.shape}."
        )
    return _align(components, reference.astype(components.dtype))


def _validate_basis(x: Any, name: str) -> Array:
    x = conversion.validate_dense_input(x, name).values
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"{name} has shape {x.shape}, but must hold vectors along its last axis.")
    validation.check_finite(x, name=name)
    return x.astype(conversion.get_working_dtype(x.dtype))


@jit_within_budget(ProgramSize.SMALL)
def _align(components: Array, reference: Array) -> Array:
    overlap = matmul_nt(reference, components)
    # `0 * overlap` propagates NaN, which the SVD would not.
    return matmul(compute_polar_factor(overlap) + 0 * overlap, components)


def compute_polar_factor(matrix: Array) -> Array:
    """The orthogonal matrix nearest to a square one."""
    return _compute_polar_decomposition(matrix)[0]


@jax.custom_jvp
def _compute_polar_decomposition(matrix: Array) -> tuple[Array, Array, Array]:
    """`q` of the polar decomposition `q @ h`, and, as constants, the eigenpairs of `h`."""
    u, s, vt = compute_svd(matrix)
    return matmul(u, vt), s, vt


@_compute_polar_decomposition.defjvp
def _(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array, Array], tuple[Array, Array, Array]]:
    # The SVD's own derivative divides by differences of `s`, which is all ones for two bases
    # of one subspace. `dq = q w`, where `h w + w h = qᵀ dm - dmᵀ q`, divides by sums.
    q, s, vt = _compute_polar_decomposition(*primals)
    h, rotated_tangent = matmul_tn(q, primals[0]), matmul_tn(q, tangents[0])
    sums = s[:, None] + s[None, :]
    sums = jnp.where(sums > _SINGULAR_SUM_TOLERANCE * get_machine_epsilon(s) * s[0], sums, 0)

    def solve(_: object, right_hand_side: Array) -> Array:
        return matmul_tn(
            vt, matmul(safe_divide(matmul_nt(matmul(vt, right_hand_side), vt), sums), vt)
        )

    w = lax.custom_linear_solve(
        lambda w: matmul(h, w) + matmul(w, h),
        rotated_tangent - rotated_tangent.T,
        solve,
        symmetric=True,
    )
    return (q, s, vt), (matmul(q, w), jnp.zeros_like(s), jnp.zeros_like(vt))
