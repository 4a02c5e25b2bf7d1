"""Probabilistic PCA (Tipping and Bishop, 1999) of data with missing entries."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jax import Array

from jaxpca._arrays.control_flow import (
    fetch_value,
    is_concrete,
    is_traced,
    recompute_where,
)
from jaxpca._arrays.namespace import stop_gradient, xp
from jaxpca._arrays.safe_math import (
    floor_to_power_of_two,
    safe_divide,
    safe_hypot,
    safe_norm,
    safe_sqrt,
    sum_along,
)
from jaxpca._arrays.sharding import with_automatic_axes
from jaxpca._backends.compilation import ProgramSize, jit_within_budget
from jaxpca._core.fit import Settings, fit_data, raise_if_failed, standardize_input
from jaxpca._core.mean import stack_mean_parts
from jaxpca._core.result import PCA, with_feature_names, with_status
from jaxpca._core.status import Status
from jaxpca._estimators.expectation_maximization import GaussianModel, ObservedData, run_em
from jaxpca._estimators.imputation import split_missing
from jaxpca._inputs import conversion, validation
from jaxpca._inputs.conversion import PreparedInput
from jaxpca._inputs.tables import FeatureNames
from jaxpca._operators.moments import Moments
from jaxpca._operators.standardization import (
    compute_degrees_of_freedom,
    is_rounding_noise,
)
from jaxpca.solvers import SVD, Auto

# A step takes NumPy up to twice as long, so beyond this `n d k` compiling pays within one fit.
_MAX_NUMPY_WORK = 2**25


def fit_missing(
    x: Any,
    n_components: int,
    *,
    scale: bool = False,
    weights: Any = None,
    tolerance: float = 1e-4,
    max_iterations: int = 2000,
) -> PCA:
    """The principal components of `x`, in which NaN marks a missing entry.

    This fits probabilistic PCA to the observed entries. On complete data it equals `fit`.
    An empty row is ignored. An empty column is an error.

    Args:
        x: `(n, d)`, a dense array or table.
        n_components: a static integer. With missing entries, fits of different rank are not nested.
        scale: divide each column by the standard deviation of its observed entries.
        weights: `(n,)` weights or a mask, as for `fit`.
        tolerance: stop when a step moves the model by less than this, relative to the noise.
        max_iterations: beyond this the fit fails: it raises, or under a trace is NaN.

    >>> x = [[1.0, 2.0], [2.0, np.nan], [3.0, 6.0], [np.nan, 8.0], [5.0, 10.0]]
    >>> pca = jaxpca.fit_missing(x, 1)
    >>> jaxpca.impute(pca, x)[1::2].round(2).tolist()
    [[2.0, 4.0], [4.0, 8.0]]
    """
    table = conversion.validate_dense_input(x)
    k = validation.check_n_components(n_components, validation.check_table(table.values))
    scale = validation.check_flag(scale, "scale")
    weights = validation.check_weights(weights, table)
    tolerance = validation.check_number(tolerance, "tolerance", 0)
    max_iterations = validation.check_integer(max_iterations, "max_iterations", 1)
    if scale:
        conversion.check_scalable(table)
    allow_numpy = table.values.size * k <= _MAX_NUMPY_WORK
    x = conversion.view_on_host(table.values) if allow_numpy else table.values
    x, observed = split_missing(x, weights)
    check_observed_columns(observed, weights, table.feature_names)
    data = conversion.prepare_input(x, weights, allow_numpy=allow_numpy).load_whole()
    may_be_complete = not is_concrete((observed, weights)) or not _has_missing_entries(
        observed, weights
    )
    pca = _fit_missing(data, observed, tolerance, (k, scale, max_iterations, may_be_complete))
    raise_if_failed(pca.status, table._replace(values=x), weights)
    return with_feature_names(pca, table.feature_names)


def _has_missing_entries(observed: Any, weights: Any) -> bool:
    """Whether a row of positive weight is partly observed, for concrete arrays."""
    observed = fetch_value(observed)
    is_partial = observed.any(1) & ~observed.all(1)
    return bool((is_partial if weights is None else is_partial[fetch_value(weights) > 0]).any())


def check_observed_columns(observed: Any, weights: Any, feature_names: FeatureNames | None) -> None:
    """Raise for a column with no observed value, unless the values are traced."""
    if weights is not None:
        observed = observed & (weights > 0)[:, None]
    is_observed = observed.any(0)
    if is_traced(is_observed):
        return
    is_observed = fetch_value(is_observed)
    # With no observed value at all, the fit reports that it has no rows.
    if is_observed.all() or not is_observed.any():
        return
    empty_columns = np.flatnonzero(~is_observed)
    rows_clause = "" if weights is None else " in a row of positive weight"
    other_count = len(empty_columns) - 1
    others_clause = f", nor have {other_count} others" if other_count else ""
    raise ValueError(
        f"{validation.describe_column(int(empty_columns[0]), feature_names)} of x has no observed "
        f"value{rows_clause}{others_clause}. Nothing can be estimated for such a column: drop it."
    )


@jit_within_budget(ProgramSize.LARGE, static_argnums=3)
def _fit_missing(
    data: PreparedInput, observed: Array, tolerance: Array, options: tuple[int, bool, int, bool]
) -> PCA:
    return with_automatic_axes(partial(_fit_observed, *options), data, observed, tolerance)


def _fit_observed(
    k: int,
    scale: bool,
    max_iterations: int,
    may_be_complete: bool,
    data: PreparedInput,
    observed: Array,
    tolerance: Array,
) -> PCA:
    x = data.matrix.to_dense().astype(data.dtype)
    weights = xp.ones(len(x), x.dtype) if data.weights is None else data.weights.astype(x.dtype)
    # Multiply rather than select, so that an invalid weight is still detected.
    weights = weights * observed.any(1).astype(x.dtype)
    observed = observed & (weights[:, None] > 0)
    entry_weights = xp.where(observed, weights[:, None], 0)
    moments, column_scale = _compute_column_statistics(
        x, entry_weights, data.origin_magnitude, scale
    )
    shift, offset, deviation = (moment[None, :] for moment in moments)
    divisor = column_scale[None, :]
    centered = safe_divide(xp.where(observed, x - shift, offset) - offset, divisor)
    centered -= stop_gradient(xp.where(deviation == 0, centered, 0))
    power_of_two_scale = floor_to_power_of_two((deviation / divisor).max())

    # A full-rank model is the same Gaussian as one whose last direction is the noise.
    rank = max(min(k, x.shape[0] - 2, x.shape[1] - 1), 1)
    problem = ObservedData.from_data(centered / power_of_two_scale, observed, weights)
    model, converged = run_em(problem, rank, xp.asarray(tolerance, x.dtype), max_iterations)

    pca = _convert_to_pca(problem, model, k, power_of_two_scale * xp.sign(deviation.max()))
    mean = stack_mean_parts(
        data.origin, shift[0], offset[0] + model.mean * power_of_two_scale * column_scale
    )
    data = replace(data, weights=weights)
    _, row_statistics, status = standardize_input(stop_gradient(data), center=True, scale=False)
    pca = replace(
        pca,
        scale=column_scale,
        mean_parts=mean,
        effective_n_samples=row_statistics.effective_n_samples,
    )

    has_empty_column = ~observed.any(0).all()
    status = xp.where((status == 0) & has_empty_column, int(Status.EMPTY_COLUMN), status)
    status = xp.where((status == 0) & ~converged, int(Status.NOT_CONVERGED), status)
    if not may_be_complete:
        return with_status(pca, status)
    fit_complete_data = partial(fit_data, data, Settings(k, True, scale, Auto()))
    return recompute_where(
        ~(problem.has_missing_entries | has_empty_column),
        fit_complete_data,
        with_status(pca, status),
    )


def _convert_to_pca(
    problem: ObservedData, model: GaussianModel, k: int, power_of_two_scale: Array
) -> PCA:
    """The leading `k` eigenpairs of the model's covariance, scaled by `power_of_two_scale`."""
    n, d = problem.effective_shape
    loadings = xp.pad(model.loadings, ((0, k - len(model.loadings)), (0, 0)))
    loadings_pca = fit_data(
        PreparedInput(loadings, None, None, power_of_two_scale.dtype),
        Settings(k, False, False, SVD()),
    )
    signal = loadings_pca.singular_values
    is_within_rank = xp.arange(k, dtype=power_of_two_scale.dtype) < xp.minimum(n - 1, d)
    deviations = xp.where(is_within_rank, safe_hypot(signal, model.noise), 0)
    signal_fraction = safe_divide(signal, deviations)
    residual = model.noise * safe_sqrt(xp.where(k < n - 1, xp.minimum(n, d) - k, 0))
    return replace(
        loadings_pca,
        deviations=deviations * power_of_two_scale,
        error=loadings_pca.error * k**0.5 * power_of_two_scale,
        n_samples=n,
        noise_floor=loadings_pca.noise_floor * k**0.5 * power_of_two_scale,
        coupling=loadings_pca.coupling * signal_fraction[:, None] * signal_fraction[None, :],
        total_deviation=safe_hypot(safe_norm(deviations), residual) * power_of_two_scale,
        residual_deviation=residual * power_of_two_scale,
    )


def _compute_column_statistics(
    x: Array, weights: Array, origin_magnitude: Array | float, scale: bool
) -> tuple[Moments, Array]:
    """The moments and scale of each column, under `(n, d)` weights."""
    weights = weights / floor_to_power_of_two(weights.max(0, keepdims=True))
    total = xp.maximum(sum_along(weights, 0), 1)
    fractions = weights / total[None, :]

    def subtract(point: Array) -> Array:
        return xp.where(weights > 0, x - point[None, :], 0)

    # Differences from the heaviest entry are exactly zero in a constant column.
    anchor = xp.take_along_axis(xp.where(weights > 0, x, 0), weights.argmax(0)[None, :], 0)[0]
    shift = stop_gradient(anchor + sum_along(fractions * subtract(anchor), 0))
    offset = sum_along(fractions * subtract(shift), 0)
    deviation = safe_norm(safe_sqrt(fractions) * (subtract(shift) - offset[None, :]), axis=0)
    if not scale:
        return Moments(shift, offset, deviation), xp.ones_like(shift)
    deviation = xp.where(is_rounding_noise(deviation, abs(shift) + origin_magnitude), 0, deviation)
    correction = safe_sqrt(safe_divide(total, compute_degrees_of_freedom(weights, total)))
    return Moments(shift, offset, deviation), xp.where(deviation == 0, 1, deviation * correction)
