"""Whitening, and its inverse."""

from typing import Any

from jax import Array

from jaxpca._arrays.control_flow import is_traced
from jaxpca._arrays.namespace import xp
from jaxpca._arrays.products import matmul
from jaxpca._arrays.safe_math import floor_to_power_of_two, safe_sqrt
from jaxpca._core.matrix_functions import (
    apply_coupling,
    compute_matrix_sqrt,
    differentiate_past_rank,
    get_score_covariance,
    whiten_scores,
)
from jaxpca._core.result import PCA
from jaxpca._inputs.validation import check_number
from jaxpca._operators.centered import CenteredMatrix
from jaxpca._transforms.application import apply_to_rows, apply_to_scores, compute_scores
from jaxpca._transforms.projection import compute_points


def whiten(pca: PCA, x: Any, *, eps: float | Array = 0.0) -> Array:
    """Scores with identity covariance: `(..., d) -> (..., k)`.

    Each is divided by `sqrt(variance + eps)`. Beyond the numerical rank the result is 0.

    >>> x = jax.random.normal(jax.random.key(0), (100, 3)) * jnp.array([[9.0, 3.0, 1.0]])
    >>> jaxpca.whiten(jaxpca.fit(x), x).std(0, ddof=1).round(3).tolist()
    [1.0, 1.0, 1.0]
    """
    return apply_to_rows(compute_whitened_scores, pca, x, _check_eps(eps))


def unwhiten(pca: PCA, white: Any, *, eps: float | Array = 0.0) -> Array:
    """The points that `whiten` maps to `white`: `(..., k) -> (..., d)`.

    >>> pca = jaxpca.fit([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]], 1)
    >>> jaxpca.unwhiten(pca, [1.0]).round().tolist()
    [6.0, 8.0]
    """
    return apply_to_scores(_unwhiten, pca, white, "white", _check_eps(eps))


def zca(pca: PCA, x: Any, *, eps: float | Array = 0.0) -> Array:
    """`whiten`, rotated back to the feature axes: `(..., d) -> (..., d)`.

    The result does not depend on the signs or order of the components.

    >>> x = jax.random.normal(jax.random.key(0), (100, 3)) * jnp.array([[9.0, 3.0, 1.0]])
    >>> bool(jnp.allclose(jnp.cov(jaxpca.zca(jaxpca.fit(x), x).T), jnp.eye(3), atol=1e-4))
    True
    """
    return apply_to_rows(_zca, pca, x, _check_eps(eps))


def compute_whitened_scores(pca: PCA, rows: CenteredMatrix, eps: Array | None) -> Array:
    scores = compute_scores(pca, rows)
    if eps is None:
        return whiten_scores(get_score_covariance(pca), None, scores)
    return differentiate_past_rank(
        whiten_scores, get_score_covariance(pca), _compute_ridge(eps), scores
    )


def _unwhiten(pca: PCA, white: Array, eps: Array | None) -> Array:
    sqrt_diagonal, coupling = compute_matrix_sqrt(get_score_covariance(pca), _compute_ridge(eps))
    return compute_points(pca, apply_coupling(white, coupling) * sqrt_diagonal[None, :])


def _zca(pca: PCA, rows: CenteredMatrix, eps: Array | None) -> Array:
    return matmul(compute_whitened_scores(pca, rows, eps), pca.components)


def _check_eps(eps: Any) -> Any:
    """`None` for a static 0, which then compiles to nothing."""
    eps = check_number(eps, "eps", 0)
    return eps if is_traced(eps) or eps > 0 else None


def _compute_ridge(eps: Array | None) -> Array | None:
    """The square root of `eps`, which is NaN if a traced one is negative."""
    if eps is None:
        return None
    scale = floor_to_power_of_two(eps)
    return safe_sqrt(eps / scale) * xp.sqrt(scale) + xp.where(eps >= 0, 0, xp.nan)
