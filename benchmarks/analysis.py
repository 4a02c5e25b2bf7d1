"""Choosing k, diagnostics, saved models and the estimator, each against a baseline.

Run as `python -m benchmarks.analysis`.
"""

import os
import tempfile
from pathlib import Path

import jax
import joblib
import numpy as np
from sklearn import decomposition
from sklearn.decomposition._pca import _infer_dimension
from sklearn.model_selection import KFold

import jaxpca
import jaxpca.sklearn
from benchmarks import timing
from benchmarks.data import generate_decaying
from jaxpca import select

SIZES = [(500, 30, 5), (40_000, 128, 20)]
PERMUTATIONS = 10


def compute_numpy_elbow(s):
    return (np.linspace(s[0], s[-1], len(s)) - s).argmax()


def compute_numpy_threshold(s, beta):
    return (s > np.polyval([0.56, -0.95, 1.82, 1.43], beta) * np.median(s)).sum()


def run_numpy_parallel_analysis(x):
    rng, centered = np.random.default_rng(0), np.ascontiguousarray((x - x.mean(0)).T)
    copies = (rng.permuted(centered, axis=1) for _ in range(PERMUTATIONS))
    null = np.quantile([np.linalg.eigvalsh(c @ c.T) for c in copies], 0.99, axis=0)
    return (np.linalg.eigvalsh(centered @ centered.T) > null)[::-1].argmin()


def run_sklearn_cross_validation(x, k):
    errors = np.zeros(k)
    for train, test in KFold(shuffle=True, random_state=0).split(x):
        pca = decomposition.PCA(k).fit(x[train])
        residual, free = x[test] - pca.mean_, 1 - (pca.components_**2).cumsum(0)
        for i, component in enumerate(pca.components_):
            residual -= np.outer(residual @ component, component)
            errors[i] += np.einsum("ij,ij->j", residual, residual) @ free[i] ** -2
    return errors.argmin() + 1


def dump_durably(model, path):
    with path.open("wb") as file:
        joblib.dump(model, file)
        file.flush()
        os.fsync(file.fileno())


def generate_selection_workloads(x, k):
    """Tuples of (workload name, baseline name, jaxpca call, baseline call)."""
    (n, d), key, on_device = x.shape, jax.random.key(0), jax.device_put(x)
    pca, baseline = jaxpca.fit(x), decomposition.PCA().fit(x)
    s, ratios = baseline.singular_values_, baseline.explained_variance_ratio_
    yield (
        "by_variance",
        "NumPy",
        lambda: select.by_variance(pca, 0.9),
        lambda: ratios.cumsum().searchsorted(0.9) + 1,
    )
    yield "elbow", "NumPy", lambda: select.elbow(pca), lambda: compute_numpy_elbow(s)
    yield (
        "hard_threshold",
        "NumPy",
        lambda: select.hard_threshold(pca),
        lambda: compute_numpy_threshold(s, d / n),
    )
    yield "minka", "scikit-learn", lambda: select.minka(pca), lambda: _infer_dimension(s**2, n)
    yield (
        f"parallel_analysis, {PERMUTATIONS} copies",
        "NumPy",
        lambda: select.parallel_analysis(on_device, key=key, n_permutations=PERMUTATIONS),
        lambda: run_numpy_parallel_analysis(x),
    )
    yield (
        "cross_validation",
        "NumPy and scikit-learn",
        lambda: select.cross_validation(on_device, k, key=key),
        lambda: run_sklearn_cross_validation(x, k),
    )


def generate_model_workloads(x, k, directory):
    on_device = jax.device_put(x)
    pca, baseline = jaxpca.fit(on_device, k), decomposition.PCA(k).fit(x)
    yield (
        "hotelling_t2",
        "scikit-learn",
        lambda: jaxpca.hotelling_t2(pca, on_device),
        lambda: baseline.transform(x) ** 2 @ (1 / baseline.explained_variance_),
    )
    yield (
        "log_likelihood",
        "scikit-learn",
        lambda: jaxpca.log_likelihood(pca, on_device),
        lambda: baseline.score_samples(x),
    )
    jaxpca_path, baseline_path = directory / "model.npz", directory / "model.joblib"
    yield (
        "save",
        "joblib",
        lambda: jaxpca.save(jaxpca_path, pca),
        lambda: dump_durably(baseline, baseline_path),
    )
    yield "load", "joblib", lambda: jaxpca.load(jaxpca_path), lambda: joblib.load(baseline_path)


def estimators(x, k):
    jaxpca_estimator, baseline = jaxpca.sklearn.PCA(k), decomposition.PCA(k)
    yield (
        f"PCA.fit, {x.dtype}",
        "scikit-learn",
        lambda: jaxpca_estimator.fit(x),
        lambda: baseline.fit(x),
    )
    yield (
        f"PCA.transform, {x.dtype}",
        "scikit-learn",
        lambda: jaxpca_estimator.transform(x),
        lambda: baseline.transform(x),
    )


def generate_workloads(x, k, directory):
    yield from generate_selection_workloads(x, k)
    yield from generate_model_workloads(x, k, directory)
    yield from estimators(x, k)
    yield from estimators(x.astype(np.float64), k)


def main():
    print(f"{timing.describe_hardware()}\n")
    print("| work | data | peer | peer, ms | jaxpca, ms | ratio | first call, s |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for n, d, k in SIZES:
            for workload_name, baseline, jaxpca_call, baseline_call in generate_workloads(
                generate_decaying(n, d), k, Path(directory)
            ):
                first = timing.time_once(jaxpca_call)[0]
                baseline_call()
                jaxpca_time, baseline_time = timing.measure_medians(
                    [jaxpca_call, baseline_call], round_count=3
                )
                print(
                    f"| {workload_name} | {n:,} × {d}, k = {k} | {baseline} "
                    f"| {1e3 * baseline_time:.3g} | {1e3 * jaxpca_time:.3g} "
                    f"| {baseline_time / jaxpca_time:.2f}x | {first:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
