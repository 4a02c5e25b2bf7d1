"""Varimax rotation (Kaiser, 1958), by repeated polar decomposition of the criterion's gradient."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._arrays.control_flow import fetch_value, is_traced
from jaxpca._arrays.hashing import generate_hashed_uniform
from jaxpca._arrays.products import matmul, matmul_tn
from jaxpca._arrays.safe_math import get_machine_epsilon, safe_divide, safe_norm
from jaxpca._backends.compilation import ProgramSize, jit_within_budget
from jaxpca._core.result import PCA, check_pca, with_feature_names
from jaxpca._core.signs import compute_polar_factor
from jaxpca._core.status import raise_for_status
from jaxpca._linalg.fixed_point import attach_fixed_point_derivative, find_fixed_point

_MAX_ITERATIONS = 10_000
# In eps, the change of an entry of the rotation at which the iteration stops. This and the next
# two constants are empirical; guarded by tests/test_rotation.py.
_TOLERANCE = 16
# In units of d / k, the minimum damping, which defines the step where the gradient is singular.
_MIN_DAMPING = 0.05
# For symmetric loadings the identity is a stationary minimum, so the initial rotation is perturbed.
_INITIAL_ANGLE = 0.01


def rotate_varimax(pca: PCA) -> tuple[Array, Array]:
    """Loadings with few large entries in each column, `(d, k)`, and the `(k, k)` rotation.

    The first is `pca.loadings @ rotation`, and its scores are `whiten(pca, x) @ rotation`. Each
    feature counts equally (Kaiser's normalization), as in R's `varimax`.

    >>> x = jax.random.normal(jax.random.key(0), (200, 2)).repeat(2, axis=1)
    >>> loadings, rotation = jaxpca.rotate_varimax(jaxpca.fit(x, 2, scale=True))
    >>> sorted((abs(loadings) > 0.5).T.tolist())
    [[False, False, True, True], [True, True, False, False]]
    """
    check_pca(pca)
    loadings, rotation = _rotate_varimax(with_feature_names(pca, None))
    if not is_traced(rotation) and not np.isfinite(fetch_value(rotation)).all():
        raise_for_status(pca.status)
        raise ValueError(
            f"varimax did not converge in {_MAX_ITERATIONS} iterations. Rotate fewer components."
        )
    return loadings, rotation


@jit_within_budget(ProgramSize.MEDIUM)
def _rotate_varimax(pca: PCA) -> tuple[Array, Array]:
    loadings, k = pca.loadings, pca.n_components
    normalized = safe_divide(loadings, safe_norm(loadings)[:, None])
    detached = lax.stop_gradient(normalized)
    skew = jnp.triu(generate_hashed_uniform((k, k), loadings.dtype), 1) * (_INITIAL_ANGLE / k**0.5)
    initial_rotation = jnp.eye(k, dtype=loadings.dtype) + skew - skew.T + 0 * detached[:1]

    def exceeds_tolerance(previous: Array, current: Array) -> Array:
        return abs(current - previous).max() > _TOLERANCE * get_machine_epsilon(current) * k**0.5

    step = partial(_update_rotation, detached)
    rotation, has_converged = find_fixed_point(
        step, initial_rotation.ravel(), exceeds_tolerance, _MAX_ITERATIONS
    )
    rotation = attach_fixed_point_derivative(
        _update_rotation, normalized, rotation, _MAX_ITERATIONS
    )
    rotation = jnp.where(has_converged & (pca.status == 0), rotation.reshape(k, k), jnp.nan)
    return matmul(loadings, rotation), rotation


def _update_rotation(normalized: Array, flat_rotation: Array) -> Array:
    d, k = normalized.shape
    rotation = flat_rotation.reshape(k, k)
    rotated = matmul(normalized, rotation)
    gradient = matmul_tn(normalized, rotated * (rotated**2 - (rotated**2).mean(0, keepdims=True)))
    # The undamped step overshoots a simple structure by up to its full angle. Damping halves it.
    damping = abs(matmul_tn(rotation, gradient)).max() + _MIN_DAMPING * d / k
    return compute_polar_factor(gradient + lax.stop_gradient(damping) * rotation).ravel()
