"""Imputation of missing entries by their conditional mean under probabilistic PCA."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._arrays.control_flow import fetch_value, is_concrete, is_traced
from jaxpca._arrays.namespace import stop_gradient, xp
from jaxpca._arrays.products import matmul, matmul_tn
from jaxpca._arrays.safe_math import (
    floor_to_power_of_two,
    get_machine_epsilon,
    safe_divide,
    safe_sqrt,
)
from jaxpca._backends.compilation import ProgramSize, jit_within_budget
from jaxpca._core.mean import add_mean
from jaxpca._core.result import PCA, check_pca
from jaxpca._inputs import conversion, validation
from jaxpca._linalg.ridge import solve_ridge_rows
from jaxpca._operators.centered import CenteredMatrix
from jaxpca._transforms.application import apply_to_rows

# In eps of the smallest retained variance. With zero noise, a row with few observed entries would
# fit their rounding errors. Empirical; guarded by tests/test_missing.py.
_MIN_NOISE_VARIANCE = 4


def impute(pca: PCA, x: Any) -> Array | np.ndarray:
    """`x` with each NaN replaced by its expected value, given the rest of its row.

    `x` is `(..., d)`. The model is a Gaussian with the fit's variance along each component and
    `noise_variance` elsewhere, so a row with few entries stays near the mean, and an empty row
    is the mean. Observed entries are kept exactly: with x64 off, input from the host with
    more digits than float32 comes back as a float64 NumPy array.

    >>> pca = jaxpca.fit([[0.0, 0.0], [1.0, 2.0], [2.0, 4.0]], 1)
    >>> jaxpca.impute(pca, [[3.0, np.nan], [np.nan, np.nan]]).round(3).tolist()
    [[3.0, 6.0], [1.0, 2.0]]
    """
    check_pca(pca)
    table = conversion.validate_dense_input(x, feature_names=pca.feature_names)
    validation.check_last_axis(table.values, pca.n_features, "x", "features of the fit")
    x, observed = split_missing(table.values)
    expected = apply_to_rows(_compute_conditional_mean, pca, table._replace(values=x), observed)
    if isinstance(x, np.ndarray) and is_concrete(expected):
        mean = np.asarray(pca.mean_parts, np.float64).sum(0)
        merged = np.where(observed, x, fetch_value(expected) + mean)
        is_exact = np.can_cast(x.dtype, expected.dtype)
        return jax.device_put(merged.astype(expected.dtype)) if is_exact else merged
    return _merge_imputed(x.astype(expected.dtype), observed, expected, pca.mean_parts)


def split_missing(x: Any, weights: Any = None) -> tuple[Any, Any]:
    """`x` with finite placeholders for NaN, which pass validation, and the observed mask."""
    if isinstance(x, Array):
        return _replace_nan_with_zero(x)
    observed = ~np.isnan(x)
    if x.itemsize <= 4 or observed.all():
        return np.where(observed, x, np.zeros((), x.dtype)), observed
    # The pre-cast shift comes from these rows, so placeholders must be near the column mean.
    valid_mask = np.isfinite(x)
    if weights is not None and not is_traced(weights):
        valid_mask &= np.asarray(weights)[:, None] > 0
    leading_axes = tuple(range(x.ndim - 1))
    mean = np.sum(x / np.maximum(valid_mask.sum(leading_axes), 1), leading_axes, where=valid_mask)
    return np.where(observed, x, mean), observed


@jit_within_budget(ProgramSize.SMALL)
def _replace_nan_with_zero(x: Array) -> tuple[Array, Array]:
    observed = ~jnp.isnan(x)
    return jnp.where(observed, x, jnp.zeros_like(x)), observed


@jit_within_budget(ProgramSize.SMALL)
def _merge_imputed(x: Array, observed: Array, centered: Array, mean_parts: Array) -> Array:
    return jnp.where(observed, x, add_mean(centered, mean_parts.astype(x.dtype)))


def _compute_conditional_mean(pca: PCA, rows: CenteredMatrix, observed: Array) -> Array:
    """The expected value of every entry, minus the mean."""
    power_of_two_scale = floor_to_power_of_two(pca.deviations[0])
    loadings, noise_variance = _build_gaussian_model(pca, power_of_two_scale)
    observed = observed.reshape(rows.matrix.shape)
    scale = pca.scale[None, :] * power_of_two_scale
    z = safe_divide(xp.where(observed > 0, rows.to_dense(), 0), scale)
    prior = safe_sqrt(xp.where(noise_variance > 0, noise_variance, 1)) * xp.eye(
        pca.n_components, dtype=z.dtype
    )
    return matmul(solve_ridge_rows(z, observed, loadings, prior), loadings) * scale


def _build_gaussian_model(pca: PCA, power_of_two_scale: Array) -> tuple[Array, Array]:
    """The model covariance `w.T @ w + noise_variance * I`, in units of `power_of_two_scale²`."""
    resolved = pca.resolved
    s = pca.deviations / power_of_two_scale * resolved.astype(power_of_two_scale.dtype)
    min_variance = xp.where(resolved, s, s[0]).min() ** 2
    # At full rank, any `noise_variance` below `min_variance` gives the same covariance.
    noise_variance = xp.where(
        resolved.sum() == pca.n_features,
        stop_gradient(min_variance) / 2,
        xp.maximum(
            (pca.noise_deviation / power_of_two_scale) ** 2,
            _MIN_NOISE_VARIANCE * get_machine_epsilon(s) * min_variance,
        ),
    )
    signal = safe_sqrt(s**2 - noise_variance)
    # A square root of the scores' covariance minus the noise, exact to first order within ties.
    factor = xp.diag(signal) + pca.coupling * s[:, None] * safe_divide(s, 2 * signal)[None, :]
    return matmul_tn(factor, pca.components), noise_variance
