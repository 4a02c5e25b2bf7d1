"""Square roots of the covariance of the scores.

That covariance is diagonal, but at a repeated eigenvalue its derivative is not. `coupling` carries
the off-diagonal part, and is weighted here by the divided difference of the square root.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxpca._arrays.control_flow import differentiate_as
from jaxpca._arrays.namespace import stop_gradient, xp
from jaxpca._arrays.products import matmul
from jaxpca._arrays.safe_math import safe_divide, safe_hypot
from jaxpca._core.result import PCA


class ScoreCovariance(NamedTuple):
    """The fields of a decomposition that whitening uses."""

    deviations: Array  # (k,)
    noise_floor: Array  # (k,)
    coupling: Array  # (k, k)


def get_score_covariance(pca: PCA) -> ScoreCovariance:
    return ScoreCovariance(pca.deviations, pca.noise_floor, pca.coupling)


def whiten_scores(covariance: ScoreCovariance, ridge: Array | None, scores: Array) -> Array:
    """`scores @ (T + ridge²)^(-1/2)`, where `T` is the covariance of the fit's own scores."""
    sqrt_diagonal, coupling = compute_matrix_sqrt(covariance, ridge)
    return apply_coupling(safe_divide(scores, sqrt_diagonal[None, :]), -coupling)


def differentiate_past_rank(
    function: Callable[..., Array], covariance: ScoreCovariance, ridge: Array | None, *args: Any
) -> Array:
    """`function(covariance, ridge, *args)`, differentiated as if null variances were exactly 0.

    If `ridge` is below a null component's noise floor, its scores are rounding error and whiten to
    0. A perturbation of the data along it is not rounding error, and is divided by `ridge`.
    """

    def call_without_noise_floor(covariance: ScoreCovariance, ridge: Array, *args: Any) -> Array:
        deviations, noise_floor, coupling = covariance
        deviations = jnp.where(safe_hypot(deviations, ridge) <= noise_floor, 0, deviations)
        return function(
            ScoreCovariance(deviations, jnp.zeros_like(noise_floor), coupling), ridge, *args
        )

    return differentiate_as(call_without_noise_floor, function, covariance, ridge, *args)


def compute_matrix_sqrt(covariance: ScoreCovariance, ridge: Array | None) -> tuple[Array, Array]:
    """`g` and `e` with `(T + ridge²)^(1/2) = (I + e) diag(g)` to first order. Null `g` is 0."""
    sqrt_diagonal = (
        covariance.deviations if ridge is None else safe_hypot(covariance.deviations, ridge)
    )
    sqrt_diagonal = xp.where(sqrt_diagonal <= covariance.noise_floor, 0, sqrt_diagonal)
    s, g = stop_gradient((covariance.deviations, sqrt_diagonal))
    weight = safe_divide(s[:, None], g[:, None] + g[None, :]) * safe_divide(s, g)[None, :]
    return sqrt_diagonal, covariance.coupling * weight


def apply_coupling(rows: Array, coupling: Array) -> Array:
    """`rows @ (I + coupling)` for a zero `coupling`. Only the derivative computes a product."""
    return differentiate_as(lambda r, z: r + matmul(r, z), lambda r, z: r, rows, coupling)
