"""Outlier-robust PCA, based on ROBPCA (Hubert, Rousseeuw and Vanden Branden, 2005).

Projection pursuit selects an initial subset of rows, and concentration steps refine it. Reweighting
then includes every row whose score distance and orthogonal distance are within their cutoffs.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jax import Array

from jaxpca._arrays.control_flow import fetch_values, run_while_loop
from jaxpca._arrays.hashing import derive_seed
from jaxpca._arrays.namespace import stop_gradient, xp
from jaxpca._arrays.products import matmul, matmul_nt
from jaxpca._arrays.safe_math import get_machine_epsilon, safe_divide, safe_norm, safe_sqrt
from jaxpca._arrays.sharding import REPLICATED, get_row_spec, with_automatic_axes
from jaxpca._backends.compilation import ProgramSize, jit_within_budget
from jaxpca._core.fit import Settings, fit_data, raise_if_failed, standardize_input
from jaxpca._core.result import PCA, with_feature_names, with_status
from jaxpca._core.status import fill_with_nan
from jaxpca._estimators.imputation import impute, split_missing
from jaxpca._estimators.missing_values import check_observed_columns, fit_missing
from jaxpca._estimators.outlyingness import (
    SUBSPACE_ROUNDING_ERROR,
    compute_median,
    compute_outlyingness,
)
from jaxpca._inputs import conversion, validation
from jaxpca._inputs.conversion import PreparedInput
from jaxpca._inputs.tables import Table
from jaxpca.solvers import Auto

_CONCENTRATION_STEPS = 2
_MAX_STEPS = 8
_IMPUTATION_ROUNDS = 2
# Each of the two distances rejects about one Gaussian row in 2,000: P(Z > 3.3) = 4.8e-4.
_CUTOFF_Z_SCORE = 3.3
_MAD_OF_GAUSSIAN = 0.6745  # the 0.75 quantile of the standard normal distribution
# In high dimension distances concentrate, and a row this near the median barely affects the fit.
# Empirical; guarded by tests/test_robust.py.
_MIN_CUTOFF_TO_MEDIAN_RATIO = 1.1


def fit_robust(
    x: Any,
    n_components: int,
    *,
    key: Array,
    scale: bool = False,
    weights: Any = None,
    max_outliers: float = 0.25,
    missing: bool = False,
) -> tuple[PCA, Array]:
    """The principal components of the rows that are not outliers, and each row's weight.

    The `(n,)` weights are 0 for the rejected rows, and the fit is `fit` with these weights.
    Derivatives hold the choice of rows fixed.

    Args:
        x: `(n, d)`, a dense array or table.
        n_components: a static integer.
        key: a PRNG key, for the random projections of the initial outlier search.
        scale: divide each column by its standard deviation over the rows that are kept.
        weights: `(n,)` weights or a mask. In the search, each row that has weight counts once.
        max_outliers: the largest fraction of the rows to reject, up to 0.5.
        missing: let NaN mark missing entries. The fit is then `fit_missing` with the weights.

    >>> x = jax.random.normal(jax.random.key(0), (100, 3)).at[7].set(1000.0)
    >>> pca, weights = jaxpca.fit_robust(x, 2, key=jax.random.key(1))
    >>> float(weights[7]), bool(pca.explained_variance[0] < 2)
    (0.0, True)
    """
    table = conversion.validate_dense_input(conversion.view_on_host(x))
    k = validation.check_n_components(n_components, validation.check_table(table.values))
    settings = Settings(k, True, validation.check_flag(scale, "scale"), Auto())
    key = validation.check_key(key)
    weights = validation.check_weights(weights, table)
    max_outliers = validation.check_number(max_outliers, "max_outliers", 0, 0.5)
    if scale:
        conversion.check_scalable(table)
    if validation.check_flag(missing, "missing"):
        fit_complete_data = partial(fit_robust, key=key, max_outliers=max_outliers)
        return _fit_robust_with_missing(fit_complete_data, table, k, scale, weights)
    data = conversion.prepare_input(table.values, weights, allow_numpy=True).load_whole()
    pca, inlier_weights = _fit_robust(data, derive_seed(key), max_outliers, settings)
    raise_if_failed(pca.status, table, weights)
    return with_feature_names(pca, table.feature_names), inlier_weights


def _fit_robust_with_missing(
    fit_complete_data: Callable[..., tuple[PCA, Array]],
    table: Table,
    k: int,
    scale: bool,
    weights: Any,
) -> tuple[PCA, Array]:
    """Alternate imputation and outlier detection, since outliers also bias the imputed values."""
    with_placeholders, observed = split_missing(table.values, weights)
    check_observed_columns(observed, weights, table.feature_names)
    if isinstance(with_placeholders, np.ndarray):  # before a cast can hide the cause
        conversion.check_finite(table._replace(values=with_placeholders), weights)
    row_mask = observed.any(1)
    weights = row_mask if weights is None else weights * row_mask.astype(weights.dtype)
    # Outlier detection is shift invariant, so the pre-cast shift of float64 input is not restored.
    data = conversion.prepare_input(with_placeholders, weights, allow_numpy=True)
    observed_values, imputed = _impute_medians(data, observed)
    # NumPy input stays so, and is not compiled for.
    restore_type: Any = fetch_values if data.uses_numpy else lambda array: array
    observed_values, imputed = restore_type((observed_values, imputed))
    for _ in range(_IMPUTATION_ROUNDS):
        inlier_weights = fit_complete_data(imputed, k, scale=scale, weights=weights)[1]
        pca = fit_missing(observed_values, k, scale=scale, weights=stop_gradient(inlier_weights))
        imputed = restore_type(impute(pca, observed_values))
    inlier_weights = fit_complete_data(imputed, k, scale=scale, weights=weights)[1]
    return fit_missing(table, k, scale=scale, weights=inlier_weights), inlier_weights


@jit_within_budget(ProgramSize.SMALL)
def _impute_medians(data: PreparedInput, observed: Array) -> tuple[Array, Array]:
    """The data with NaN for its missing entries, and with its column medians for them."""
    assert data.weights is not None
    values = stop_gradient(data.matrix.to_dense().astype(data.dtype))
    is_used = observed & (data.weights > 0)[:, None]
    observed_values = xp.where(is_used, values, np.nan)
    # NaN sorts last.
    medians = xp.take_along_axis(xp.sort(observed_values, 0), is_used.sum(0)[None, :] // 2, 0)
    return observed_values, xp.where(observed, values, xp.nan_to_num(medians))


@jit_within_budget(ProgramSize.LARGE, static_argnums=3)
def _fit_robust(
    data: PreparedInput, seed: Array, max_outliers: Array, settings: Settings
) -> tuple[PCA, Array]:
    def run(data: PreparedInput, seed: Array, max_outliers: Array) -> tuple[PCA, Array]:
        input_weights = xp.ones(data.matrix.shape[0]) if data.weights is None else data.weights
        data = replace(data, weights=input_weights.astype(data.dtype))
        outlier_fraction = xp.clip(xp.asarray(max_outliers, data.dtype), 0, 0.5)
        constant_data, outlier_fraction = stop_gradient((data, outlier_fraction))
        weights = xp.where(
            _find_inliers(constant_data, seed, outlier_fraction, settings),
            input_weights.astype(data.dtype),
            0,
        )
        pca = fit_data(replace(data, weights=weights), settings)
        # NaN and inf are errors, not outliers.
        status = standardize_input(constant_data, center=True, scale=False)[2]
        status = xp.where(status != 0, status.astype(data.dtype), pca.status)
        return with_status(pca, status), fill_with_nan(weights, status != 0)

    output_specs = (REPLICATED, get_row_spec(data.values))
    return with_automatic_axes(run, data, seed, max_outliers, out=output_specs)


def _find_inliers(
    data: PreparedInput, seed: Array, max_outliers: Array, settings: Settings
) -> Array:
    """The `(n,)` mask of the rows to keep."""
    assert data.weights is not None
    weights, row_mask = data.weights, data.weights > 0
    n = row_mask.sum().astype(data.dtype)
    min_inlier_count = (n - xp.floor(max_outliers * n)).astype(int)

    def select_rows_within(limit: Array | float, distances: Array) -> Array:
        """The rows within `limit`, and at least the `min_inlier_count` nearest."""
        distances = xp.where(row_mask & ~xp.isnan(distances), distances, xp.inf)
        return row_mask & (distances <= xp.maximum(limit, xp.sort(distances)[min_inlier_count - 1]))

    def refit(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        inlier_mask, _, step_count = state
        subset = replace(data, weights=xp.where(inlier_mask, weights, 0))
        distances = _compute_relative_distances(fit_data(subset, settings), subset, row_mask)
        next_inlier_mask = select_rows_within(
            xp.where(step_count < _CONCENTRATION_STEPS, 0, 1).astype(data.dtype), distances
        )
        return (
            next_inlier_mask,
            (step_count <= _CONCENTRATION_STEPS) | (next_inlier_mask != inlier_mask).any(),
            step_count + 1,
        )

    initial_mask = select_rows_within(
        0.0, compute_outlyingness(data, row_mask, seed, max_outliers, settings)
    )
    initial_state = (initial_mask, initial_mask.any(), xp.asarray(0))
    return run_while_loop(lambda state: state[1] & (state[2] < _MAX_STEPS), refit, initial_state)[0]


def _compute_relative_distances(pca: PCA, subset: PreparedInput, row_mask: Array) -> Array:
    """The larger of each row's score and orthogonal distances, each divided by its cutoff."""
    assert subset.weights is not None
    rows = subset.center(pca.mean_parts)
    z = safe_divide(rows.to_dense(), pca.scale[None, :])
    basis = xp.where(pca.resolved[:, None], pca.components, 0)
    scores = matmul_nt(z, basis)
    score_distances = safe_norm(safe_divide(scores, pca.deviations[None, :]))
    orthogonal_distances = safe_norm(z - matmul(scores, basis))

    # In-sample residuals are biased low. Without this correction for leverage, which is large in
    # wide data, an inlier that was excluded once would stay excluded.
    is_in_subset = subset.weights > 0
    weight_fractions = xp.where(
        is_in_subset, safe_divide(subset.weights, subset.weights.sum()), 1 / pca.n_samples
    )
    leverage = weight_fractions * (
        1 + score_distances**2 * safe_divide(pca.n_samples, pca.n_samples - 1)
    )
    leverage_factor = safe_sqrt(xp.maximum(1 - leverage, get_machine_epsilon(z) ** 0.5))
    score_distances = xp.where(is_in_subset, score_distances / leverage_factor, score_distances)
    correction = xp.where(is_in_subset, leverage_factor, safe_sqrt(1 + leverage))

    shift_norm = safe_norm(safe_divide(rows.shift, pca.scale))
    rounding = get_machine_epsilon(z) * (
        SUBSPACE_ROUNDING_ERROR * (safe_norm(z) + pca.total_deviation) + 2 * shift_norm
    )
    cutoff = xp.maximum(
        _compute_cutoff(orthogonal_distances / correction, row_mask) * correction, rounding
    )
    relative_orthogonal_distances = xp.where(
        orthogonal_distances > 0, orthogonal_distances / cutoff, 0
    )
    return xp.maximum(
        safe_divide(score_distances, _compute_cutoff(score_distances, row_mask)),
        relative_orthogonal_distances,
    )


def _compute_cutoff(distances: Array, row_mask: Array) -> Array:
    """Wilson and Hilferty: the cube root of a sum of squares is close to Gaussian."""
    transformed = distances ** (2 / 3)
    median = compute_median(transformed, row_mask)
    robust_scale = compute_median(abs(transformed - median), row_mask) / _MAD_OF_GAUSSIAN
    return xp.maximum(
        (median + _CUTOFF_Z_SCORE * robust_scale) ** 1.5, _MIN_CUTOFF_TO_MEDIAN_RATIO * median**1.5
    )
