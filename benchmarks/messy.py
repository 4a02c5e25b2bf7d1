"""Missing values and outliers, against statsmodels and scikit-learn: python -m benchmarks.messy"""

import warnings

import jax
import numpy as np
from sklearn.covariance import MinCovDet
from sklearn.impute import KNNImputer
from statsmodels.datasets import fertility
from statsmodels.multivariate.pca import PCA as StatsmodelsPCA

import jaxpca
from benchmarks.timing import describe_hardware, measure_medians, time_once


def generate_low_rank(n, d, k, noise=0.1):
    """Rows of rank `k` with noise, and an orthonormal basis whose first `k` rows span them."""
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.standard_normal((d, d)))[0]
    x = rng.standard_normal((n, k)) * np.linspace(10, 2, k) @ basis[:k]
    return (x + noise * rng.standard_normal((n, d)) + 1).astype(np.float32), basis


def mask_entries(x, fraction):
    """Rows with few entries are not masked: statsmodels rejects rows with fewer than k."""
    hidden = np.random.default_rng(1).random(x.shape) < fraction
    hidden &= np.isfinite(x).sum(1, keepdims=True) >= 20
    return np.where(hidden, np.nan, x), hidden & np.isfinite(x)


def compare(workload_name, baseline_name, jaxpca_call, baseline, error):
    first, result = time_once(jaxpca_call)
    errors = error(np.asarray(result)), error(baseline())
    seconds = measure_medians([jaxpca_call, baseline], round_count=3)
    print(
        f"| {workload_name} | {baseline_name} | {1e3 * seconds[0]:.1f} | {1e3 * seconds[1]:.1f} "
        f"| {seconds[1] / seconds[0]:.1f}x | {errors[0]:.3g} | {errors[1]:.3g} | {first:.1f} |",
        flush=True,
    )


def benchmark_missing_fit(name, x, k, fraction):
    incomplete, hidden = mask_entries(x, fraction)
    compare(
        f"`fit_missing` and `impute`, {name}, {fraction:.0%} hidden, k = {k}",
        "statsmodels, `fill-em`",
        lambda: jaxpca.impute(jaxpca.fit_missing(incomplete, k), incomplete),
        lambda: StatsmodelsPCA(incomplete, k, standardize=False, missing="fill-em").projection,
        lambda imputed: np.sqrt(np.mean((imputed - x)[hidden] ** 2)),
    )


def benchmark_imputation(n, d, k):
    train_rows, new = np.split(generate_low_rank(2 * n, d, k)[0], 2)
    incomplete, hidden = mask_entries(new, 0.4)
    pca, neighbors = jaxpca.fit(train_rows, k), KNNImputer().fit(train_rows)
    compare(
        f"`impute`, {n:,} × {d}, 40% hidden, k = {k}",
        "scikit-learn, `KNNImputer`",
        lambda: jaxpca.impute(pca, incomplete),
        lambda: neighbors.transform(incomplete),
        lambda imputed: np.sqrt(np.mean((imputed - new)[hidden] ** 2)),
    )


def benchmark_outliers(n, d, k):
    x, basis = generate_low_rank(n, d, k)
    x[::5] += 30 * basis[k]
    key = jax.random.key(0)
    compare(
        f"`fit_robust`, {n:,} × {d}, 20% in a cluster, k = {k}",
        "scikit-learn, `MinCovDet`",
        lambda: jaxpca.fit_robust(x, k, key=key)[0].components,
        lambda: np.linalg.eigh(MinCovDet(random_state=0).fit(x).covariance_)[1].T[-k:],
        lambda components: np.linalg.norm(components @ basis[k:].T, 2),
    )


def main():
    warnings.simplefilter("ignore")  # The baselines warn about their own iteration limits.
    print(f"{describe_hardware()}\n")
    print("Errors are the RMS of the hidden entries, or the sine of the largest angle.\n")
    print("| work | peer | ms | peer, ms | ratio | error | peer's error | first call, s |")
    print("|---|---|---|---|---|---|---|---|")
    births = fertility.load_pandas().data.loc[:, "1960":"2011"].dropna(thresh=6).to_numpy()
    for k in (3, 6):
        benchmark_missing_fit("fertility", births, k, 0.2)
    benchmark_missing_fit("2,000 × 200", generate_low_rank(2000, 200, 10)[0], 10, 0.4)
    benchmark_imputation(2000, 100, 10)
    benchmark_outliers(500, 10, 3)
    benchmark_outliers(5000, 50, 5)


if __name__ == "__main__":
    main()
