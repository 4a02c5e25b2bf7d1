"""Kernel PCA against scikit-learn: python -m benchmarks.kernel [--large]."""

import argparse
import resource
from functools import partial

import jax
import numpy as np
from sklearn.decomposition import PCA, KernelPCA
from sklearn.kernel_approximation import Nystroem
from sklearn.pipeline import make_pipeline

import jaxpca
from benchmarks import data
from benchmarks.timing import describe_hardware, measure_medians, time_once

K, LANDMARK_COUNT = 8, 500


def compute_scores(x, n_landmarks=None):
    key = jax.random.key(0)
    return jaxpca.kernel.fit_transform(x, K, n_landmarks=n_landmarks, key=key)[1]


def make_baselines(n_landmarks, d):
    if n_landmarks is None:
        return {
            f"`KernelPCA`, {solver}": KernelPCA(K, kernel="rbf", eigen_solver=solver)
            for solver in ("arpack", "randomized")
        }
    features = Nystroem(gamma=1 / d, n_components=n_landmarks, random_state=0)
    return {"`Nystroem`, `PCA`": make_pipeline(features, PCA(K))}


def compare(n, d, n_landmarks):
    x = data.generate_decaying(n, d)
    call = partial(compute_scores, x, n_landmarks)
    first, scores = time_once(call)
    baselines = make_baselines(n_landmarks, d)
    calls = [partial(model.fit_transform, x) for model in baselines.values()]
    *baseline_seconds, seconds = measure_medians([*calls, call], round_count=3)
    fastest = int(np.argmin(baseline_seconds))
    expected = calls[fastest]().std(0, dtype=float)
    difference = abs(np.asarray(scores).std(0, dtype=float) / expected - 1).max()
    print(
        f"| {n:,} × {d} | {list(baselines)[fastest]} | {baseline_seconds[fastest]:.2f} "
        f"| {seconds:.2f} | {baseline_seconds[fastest] / seconds:.1f} | {difference:.0e} "
        f"| {first:.1f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="time and memory at scale, alone")
    print(describe_hardware())
    if parser.parse_args().large:
        for n, n_landmarks in (50_000, None), (1_000_000, LANDMARK_COUNT):
            seconds = time_once(
                partial(compute_scores, data.generate_decaying(n, 20), n_landmarks)
            )[0]
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            print(f"{n:,} rows, {n_landmarks=}: {seconds:.1f} s, process peak {peak:.2f} GB")
        return
    print("| rows | peer | peer s | ours s | ratio | deviations differ by | first call s |")
    for n, n_landmarks in (10_000, None), (200_000, LANDMARK_COUNT):
        for d in 3, 50:
            compare(n, d, n_landmarks)


if __name__ == "__main__":
    main()
