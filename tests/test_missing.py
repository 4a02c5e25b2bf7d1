"""`fit_missing` and `impute`."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer
from statsmodels.datasets import fertility
from statsmodels.multivariate.pca import PCA as StatsmodelsPCA

import jaxpca
from jaxpca._linalg import ridge
from tests.reference import (
    assert_accurate,
    compute_reference,
    compute_relative_error,
    generate_with_spectrum,
)

N, D, K = 120, 24, 3
NOISE = 0.1


def generate_low_rank(n=N, d=D, noise=NOISE, deviations=(10, 5, 2), seed=0):
    clean = generate_with_spectrum(n, d, deviations, mean=3, seed=seed, dtype=float)
    return (clean + noise * np.random.default_rng(seed + 1).standard_normal((n, d))).astype("f4")


def mask_entries(x, fraction=0.4, seed=7):
    return np.where(np.random.default_rng(seed).random(x.shape) < fraction, np.nan, x)


def compute_imputation_error(imputed, x, incomplete):
    return np.sqrt(np.nanmean((np.asarray(imputed) - x)[np.isnan(incomplete)] ** 2))


def compute_conditional_mean(x, incomplete, k, scale=False):
    """From the d × d covariance of probabilistic PCA, in float64."""
    s, v, mean, divisor = compute_reference(x, scale=scale)
    noise = np.mean(s[k:] ** 2) if k < len(s) else 0
    covariance = v[:k].T * (s[:k] ** 2 - noise) @ v[:k] + noise * np.eye(len(mean))
    z = (incomplete - mean) / divisor
    for row in z:
        observed = ~np.isnan(row)
        row[~observed] = covariance[~observed][:, observed] @ np.linalg.solve(
            covariance[observed][:, observed], row[observed]
        )
    return z * divisor + mean


@pytest.mark.parametrize(("k", "scale"), [(K, False), (K, True), (D, False)])
def test_impute_is_the_conditional_mean(k, scale, strict):
    x = generate_low_rank()
    incomplete = mask_entries(x)
    incomplete[0], incomplete[1, 1:] = np.nan, np.nan
    imputed = np.asarray(jaxpca.impute(jaxpca.fit(x, k, scale=scale), incomplete))
    np.testing.assert_allclose(
        imputed, compute_conditional_mean(x, incomplete, k, scale), atol=2e-4
    )
    np.testing.assert_array_equal(imputed[~np.isnan(incomplete)], x[~np.isnan(incomplete)])


def test_impute_handles_badly_scaled_columns():
    x = load_breast_cancer().data
    incomplete = mask_entries(x, 0.2)
    error = jaxpca.impute(jaxpca.fit(x, 15), incomplete) - compute_conditional_mean(
        x, incomplete, 15
    )
    assert abs(error / x.std(0)).max() < 1e-2


def test_impute_accepts_leading_axes_and_zero_padded_components():
    x = generate_low_rank()
    incomplete = mask_entries(x)
    pca = jaxpca.truncate(jaxpca.fit(x, D), K, keep_shape=True)
    expected = compute_conditional_mean(x, incomplete, K)
    stacked = jaxpca.impute(pca, incomplete.reshape(4, -1, D))
    np.testing.assert_allclose(stacked.reshape(N, D), expected, atol=2e-4)
    np.testing.assert_allclose(jaxpca.impute(pca, incomplete[3]), expected[3], atol=2e-4)


def test_ridge_regression_is_accurate_across_batches(monkeypatch):
    rng = np.random.default_rng(0)
    rows, weights, basis = (rng.random(shape, "f4") for shape in [(11, 9), (11, 9), (3, 9)])
    monkeypatch.setattr(ridge, "_MAX_SCRATCH_ENTRIES", 80)
    result = jax.jit(ridge.solve_ridge_rows)(rows, weights, basis, jnp.eye(3))
    for row, weight, actual in zip(rows, weights, result, strict=True):
        gram = basis * weight @ basis.T + np.eye(3)
        np.testing.assert_allclose(actual, np.linalg.solve(gram, basis @ (weight * row)), atol=1e-5)


@pytest.mark.parametrize(("shape", "k"), [((N, D), K), ((N, D), 8), ((30, 300), K)])
def test_imputation_error_is_near_noise_level(shape, k, strict):
    x = generate_low_rank(*shape)
    incomplete = mask_entries(x)
    pca, complete = jaxpca.fit_missing(incomplete, k), compute_reference(x)
    assert compute_imputation_error(jaxpca.impute(pca, incomplete), x, incomplete) < 1.3 * NOISE
    np.testing.assert_allclose(pca.deviations[:K], complete.deviations[:K], rtol=0.02)
    np.testing.assert_allclose(pca.noise_variance, np.mean(complete.deviations[k:] ** 2), rtol=0.15)


@pytest.mark.parametrize("k", [K, 8])
@pytest.mark.parametrize("deviations", [(10, 5, 2), (10, 0.5, 0.01)])
def test_exactly_low_rank_data_is_recovered(k, deviations):
    x = generate_low_rank(noise=0, deviations=deviations)
    incomplete = mask_entries(x)
    assert (
        compute_imputation_error(
            jaxpca.impute(jaxpca.fit_missing(incomplete, k), incomplete), x, incomplete
        )
        < 1e-4
    )


def test_variances_are_accurate_with_high_noise_and_missing_fraction():
    x = generate_low_rank(1000, D, noise=1)
    pca, complete = jaxpca.fit_missing(mask_entries(x, 0.6), K), compute_reference(x).deviations
    np.testing.assert_allclose(pca.deviations, complete[:K], rtol=0.02)
    np.testing.assert_allclose(pca.total_variance, (complete**2).sum(), rtol=0.03)


def test_fit_handles_row_groups_with_few_shared_columns():
    x = generate_low_rank(1000, D, noise=1)
    incomplete = x.copy()
    incomplete[:500, 16:], incomplete[500:, :8] = np.nan, np.nan
    deviations = jaxpca.fit_missing(incomplete, K).deviations
    np.testing.assert_allclose(deviations, compute_reference(x).deviations[:K], rtol=0.03)


def test_complete_data_matches_fit():
    x = generate_low_rank()
    pca, complete_pca = jaxpca.fit_missing(x, K), jaxpca.fit(x, K)
    for name in ("components", "deviations", "mean", "noise_variance", "total_variance"):
        np.testing.assert_allclose(
            getattr(pca, name), getattr(complete_pca, name), rtol=1e-4, atol=1e-5
        )


def test_fit_missing_supports_scaling_and_weights(strict):
    x = generate_low_rank() * np.logspace(-3, 3, D, dtype="f4")
    weights = np.random.default_rng(0).random(N, "f4") * (np.arange(N) >= 20)
    options = {"scale": True, "weights": weights}
    pca, compute_expected_loss = (
        jaxpca.fit_missing(x, K, **options),
        compute_reference(x, **options),
    )
    assert_accurate(pca, x, **options)
    np.testing.assert_allclose(pca.scale, compute_expected_loss.scale, rtol=1e-5)
    np.testing.assert_allclose(pca.mean, compute_expected_loss.mean, rtol=1e-4)

    incomplete = mask_entries(x)
    pca = jaxpca.fit_missing(incomplete, K, **options)
    column_scales = np.logspace(-3, 3, D)
    assert (
        compute_imputation_error(
            np.asarray(jaxpca.impute(pca, incomplete)) / column_scales,
            x / column_scales,
            incomplete,
        )
        < 2 * NOISE
    )
    incomplete[:20] = np.inf
    np.testing.assert_array_equal(
        jaxpca.fit_missing(incomplete, K, **options).loadings, pca.loadings
    )


def test_fully_missing_rows_are_ignored():
    incomplete = mask_entries(generate_low_rank())
    incomplete[:10] = np.nan
    pca = jaxpca.fit_missing(incomplete, K)
    assert pca.n_samples == N - 10
    np.testing.assert_allclose(
        pca.loadings, jaxpca.fit_missing(incomplete[10:], K).loadings, atol=1e-3
    )
    np.testing.assert_allclose(jaxpca.impute(pca, incomplete)[0], pca.mean, atol=1e-6)


def test_fully_missing_column_is_rejected():
    incomplete = mask_entries(generate_low_rank())
    incomplete[1:, 5], incomplete[0, 5] = np.nan, 1
    frame = pd.DataFrame(incomplete).add_prefix("sensor ")
    with pytest.raises(ValueError, match=r"column 5 \('sensor 5'\) of x has no observed value"):
        jaxpca.fit_missing(frame[1:], K)
    with pytest.raises(ValueError, match=r"column 5 of x .* in a row of positive weight"):
        jaxpca.fit_robust(incomplete, K, key=jax.random.key(0), weights=np.arange(N), missing=True)
    complete_otherwise = generate_low_rank()
    incomplete[:, 5] = complete_otherwise[:, 5] = np.nan
    for x in incomplete, complete_otherwise:
        pca = jax.jit(jaxpca.fit_missing, static_argnums=1)(x, K)
        assert np.isnan(pca.components).all()
        with pytest.raises(ValueError, match="no observed value"):
            jaxpca.check(pca)


def test_fit_handles_constant_data():
    incomplete = mask_entries(np.full((N, D), 7, "f4"))
    pca = jaxpca.fit_missing(incomplete, K)
    np.testing.assert_array_equal(pca.deviations, 0)
    np.testing.assert_array_equal(pca.total_variance, 0)
    np.testing.assert_array_equal(jaxpca.impute(pca, incomplete), 7)


@pytest.mark.parametrize("factor", [1e-20, 1e20])
def test_fit_missing_is_accurate_at_any_scale(factor):
    incomplete = mask_entries(generate_low_rank())
    expected = jaxpca.impute(jaxpca.fit_missing(incomplete, K), incomplete)
    incomplete *= np.float32(factor)
    assert (
        compute_relative_error(
            jaxpca.impute(jaxpca.fit_missing(incomplete, K), incomplete) / factor, expected
        )
        < 1e-5
    )


@pytest.mark.parametrize("scale", [False, True])
def test_fit_missing_is_accurate_with_large_offset(scale):
    x = generate_low_rank().astype(float) + 1e9
    incomplete = mask_entries(x)
    imputed = jaxpca.impute(
        jaxpca.fit_missing(pd.DataFrame(incomplete), K, scale=scale), incomplete.tolist()
    )
    assert compute_imputation_error(imputed, x, incomplete) < 1.5 * NOISE
    np.testing.assert_array_equal(imputed[~np.isnan(incomplete)], x[~np.isnan(incomplete)])


def test_imputation_of_real_data_is_as_accurate_as_statsmodels():
    x = fertility.load_pandas().data.loc[:, "1960":"2011"].dropna(how="all").to_numpy()
    incomplete = mask_entries(x, 0.2)
    incomplete[np.isfinite(x).sum(1) < 20] = x[np.isfinite(x).sum(1) < 20]
    baseline = StatsmodelsPCA(incomplete, 3, standardize=False, missing="fill-em")
    jaxpca_imputed = jaxpca.impute(jaxpca.fit_missing(incomplete, 3), incomplete)
    assert compute_imputation_error(
        jaxpca_imputed, x, incomplete
    ) < 1.01 * compute_imputation_error(baseline.projection, x, incomplete)


def test_badly_scaled_columns_converge():
    x = load_breast_cancer().data
    incomplete = mask_entries(x, 0.1)
    imputed = jaxpca.impute(jaxpca.fit_missing(incomplete, 15), incomplete)
    means = np.broadcast_to(x.mean(0), x.shape)
    assert compute_imputation_error(imputed, x, incomplete) < 0.2 * compute_imputation_error(
        means, x, incomplete
    )


def test_vmap_isolates_failed_batch_element():
    incomplete = mask_entries(generate_low_rank())
    stack = np.stack([incomplete, incomplete, np.full_like(incomplete, np.nan)])
    stack[1, 4, 2] = np.inf
    batched_pca = jax.jit(jax.vmap(lambda x: jaxpca.fit_missing(x, K)))(stack)
    np.testing.assert_array_equal(batched_pca.status, [0, 1, 3])
    imputed = jax.vmap(jaxpca.impute)(batched_pca, stack)
    np.testing.assert_allclose(
        imputed[0], jaxpca.impute(jaxpca.fit_missing(incomplete, K), incomplete), atol=1e-3
    )
    assert np.isnan(batched_pca.components[1:]).all()


def test_invalid_input_raises():
    incomplete = mask_entries(generate_low_rank())
    pca = jaxpca.fit_missing(incomplete, K)
    with pytest.raises(ValueError, match="did not converge"):
        jaxpca.fit_missing(incomplete, K, max_iterations=2)
    with pytest.raises(ValueError, match="tolerance is -1"):
        jaxpca.fit_missing(incomplete, K, tolerance=-1)
    with pytest.raises(ValueError, match="no rows"):
        jaxpca.fit_missing(incomplete * np.nan, K)
    with pytest.raises(ValueError, match="24 features"):
        jaxpca.impute(pca, incomplete[:, 1:])
    incomplete[9, 2] = np.inf
    with pytest.raises(ValueError, match="inf at row 9, column 2"):
        jaxpca.fit_missing(incomplete, K)
    with pytest.raises(ValueError, match="inf at row 9, column 2"):
        jaxpca.impute(pca, incomplete)


def test_impute_gradient_is_accurate_at_repeated_eigenvalue():
    x = generate_with_spectrum(30, 6, [3, 3, 1, 0.5, 0.4, 0.3])
    incomplete = mask_entries(x[:8])
    probe, direction = np.random.default_rng(0).standard_normal((2, 30, 6))

    def compute_expected_loss(step):
        return (compute_conditional_mean(x + step * direction, incomplete, 3) * probe[:8]).sum()

    gradient = jax.grad(lambda x: (jaxpca.impute(jaxpca.fit(x, 3), incomplete) * probe[:8]).sum())(
        x
    )
    expected = (compute_expected_loss(1e-5) - compute_expected_loss(-1e-5)) / 2e-5
    np.testing.assert_allclose((gradient * direction).sum(), expected, rtol=1e-3)


def test_fit_missing_gradient_matches_finite_differences(x64):
    incomplete = mask_entries(generate_low_rank(40, 8, noise=0.5), 0.3)
    probe, direction = np.random.default_rng(0).standard_normal((2, 40, 8), "f4")

    def compute_loss(x, tolerance=1e-4):
        pca = jaxpca.fit_missing(x, 2, tolerance=tolerance)
        return (jaxpca.impute(pca, x) * probe).sum() + pca.noise_variance

    up, down = (
        compute_loss(incomplete.astype(float) + h * direction, 1e-11) for h in (1e-4, -1e-4)
    )
    gradient = np.asarray(jax.jit(jax.grad(compute_loss))(incomplete))
    assert gradient.dtype == np.float32
    np.testing.assert_array_equal(gradient[np.isnan(incomplete)], 0)
    np.testing.assert_allclose((gradient * direction).sum(), (up - down) / 2e-4, rtol=1e-3)


def test_nulls_are_treated_as_missing_values():
    table = pd.DataFrame(mask_entries(generate_low_rank()).astype(float))
    nullable = jaxpca.fit_missing(table.convert_dtypes(), K)
    np.testing.assert_allclose(nullable.loadings, jaxpca.fit_missing(table, K).loadings, atol=1e-5)
    with pytest.raises(TypeError, match=r"column 24 \('site'\)"):
        jaxpca.fit_missing(table.assign(site="north"), K)


def test_impute_keeps_integers_beyond_float32():
    x = (np.random.default_rng(0).integers(0, 9, (20, 3)) * 2 + 2**24 + 1).astype(np.int32)
    np.testing.assert_array_equal(jaxpca.impute(jaxpca.fit(x, 1), x), x)


@pytest.mark.parametrize("deviations", [[1, 1, 1], [15, 4, 1]], ids=["flat", "steep"])
@pytest.mark.parametrize("pattern", ["blocks", "band"])
def test_structured_gaps_are_filled_to_the_noise_level(pattern, deviations):
    row, column = np.ogrid[:300, :30]
    is_missing = abs(row / 10 - column) > 7
    if pattern == "blocks":
        is_missing = np.where(row < 150, column >= 18, column < 12)
    for seed in range(100, 110):
        rng = np.random.default_rng(seed)
        scores = rng.normal(size=(300, 3)) * deviations
        x = scores @ rng.normal(size=(3, 30)) + 0.1 * rng.normal(size=(300, 30))
        with_gaps = np.where(is_missing, np.nan, x)
        errors = jaxpca.impute(jaxpca.fit_missing(with_gaps, 3), with_gaps) - x
        assert errors[is_missing].std() < 0.3, seed  # column means give 1.7 or more
