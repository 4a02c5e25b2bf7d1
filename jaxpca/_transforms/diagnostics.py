"""Outlier statistics of rows under a fit: Hotelling's T² and the log-likelihood."""

import math
from typing import Any

from jax import Array

from jaxpca._arrays.namespace import stop_gradient, xp
from jaxpca._arrays.products import matmul, matmul_nt
from jaxpca._arrays.safe_math import (
    get_machine_epsilon,
    safe_divide,
    safe_hypot,
    safe_norm,
    safe_sqrt,
    sum_along,
)
from jaxpca._core.matrix_functions import get_score_covariance, whiten_scores
from jaxpca._core.result import PCA
from jaxpca._operators.centered import CenteredMatrix
from jaxpca._transforms.application import apply_to_rows
from jaxpca._transforms.whitening import compute_whitened_scores

# In eps of the deviations of its columns, the residual that counts as rounding error, as for
# `noise_floor`. Empirical; guarded by tests/test_diagnostics.py.
_RESIDUAL_ROUNDING = 16


def hotelling_t2(pca: PCA, x: Any) -> Array:
    """The squared norm of each row's whitened scores: `(..., d) -> (...)`.

    It measures distance within the fitted subspace, and `reconstruction_error` distance from it.

    >>> pca = jaxpca.fit([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]], 1)
    >>> round(float(jaxpca.hotelling_t2(pca, [9.0, 12.0])), 3)
    4.0
    """
    return apply_to_rows(_compute_hotelling_t2, pca, x)


def log_likelihood(pca: PCA, x: Any) -> Array:
    """The log density of each row under probabilistic PCA: `(..., d) -> (...)`.

    The model is a Gaussian with the fitted variances along the components, and `noise_variance`
    in every other direction. The density is per unit of `x`, also with `scale=True`. If no
    variance is left for the noise, it is the density within the data's span, and `-inf` off it.

    >>> pca = jaxpca.fit([[-1.0], [0.0], [1.0]])
    >>> round(float(jnp.exp(jaxpca.log_likelihood(pca, [0.0]))), 4)
    0.3989
    """
    return apply_to_rows(_compute_log_likelihood, pca, x)


def _compute_hotelling_t2(pca: PCA, rows: CenteredMatrix) -> Array:
    return (compute_whitened_scores(pca, rows, None) ** 2).sum(1)


def _compute_log_likelihood(pca: PCA, rows: CenteredMatrix) -> Array:
    resolved = pca.resolved
    complement_dimension = pca.n_features - resolved.sum(dtype=pca.deviations.dtype)
    has_noise, span_tolerance = _estimate_support(stop_gradient(pca), resolved)

    def compute_log_normalizer(deviation: Array, mask: Array) -> Array:
        return xp.log(xp.where(mask, deviation * math.sqrt(2 * math.pi), 1)).sum()

    log_normalizer = compute_log_normalizer(pca.deviations, resolved) + xp.log(pca.scale).sum()
    log_normalizer += complement_dimension * compute_log_normalizer(pca.noise_deviation, has_noise)
    basis = xp.where(resolved[:, None], pca.components, 0)
    noise_deviation = xp.where(has_noise, pca.noise_deviation, stop_gradient(span_tolerance))
    return (
        -rows.map_rows(_compute_squared_mahalanobis, pca, basis, noise_deviation, has_noise) / 2
        - log_normalizer
    )


def _compute_squared_mahalanobis(
    rows: Array, pca: PCA, basis: Array, noise_deviation: Array, has_noise: Array
) -> Array:
    """Unless `has_noise`, `noise_deviation` is the tolerance on a row's distance from the span."""
    rows = safe_divide(rows, pca.scale[None, :])
    scores = matmul_nt(rows, basis)
    subspace_term = (whiten_scores(get_score_covariance(pca), None, scores) ** 2).sum(1)
    residual_term = sum_along(safe_divide(rows - matmul(scores, basis), noise_deviation) ** 2, 1)
    return subspace_term + xp.where(
        has_noise,
        residual_term,
        xp.where(residual_term > 1 + subspace_term, xp.inf, 0 * residual_term),
    )


def _estimate_support(pca: PCA, resolved: Array) -> tuple[Array, Array]:
    """Whether the noise exceeds rounding error, and the tolerance on distance from the span."""
    eps = get_machine_epsilon(pca.deviations)
    complement_norms = safe_sqrt(1 - (pca.components**2).sum(0))
    rounding_error = (
        _RESIDUAL_ROUNDING
        * eps
        * safe_norm(complement_norms * safe_norm(pca.components * pca.deviations[:, None], axis=0))
    )
    null_mask = (pca.components != 0).any(1) & ~resolved
    has_noise = (pca.residual_deviation > rounding_error) & ~null_mask.any()
    null_deviation_bound = (
        pca.noise_floor.max(where=null_mask, initial=0)
        * (_RESIDUAL_ROUNDING * pca.n_features) ** 0.5
    )
    # The accuracy tolerance of the components, and so of their span, is about `sqrt(eps)`.
    span_tolerance = safe_hypot(eps**0.5 * pca.total_deviation, null_deviation_bound)
    return has_noise, xp.where(span_tolerance > 0, span_tolerance, eps)
