"""Every way in, on small and large data, beside the same job in scikit-learn."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxpca
from benchmarks.data import generate_decaying
from benchmarks.timing import describe_hardware, measure_medians, time_once


def jobs(n, d, k):
    x = generate_decaying(n, d)
    on_device, wide, weights = jnp.asarray(x), x.astype(float), np.linspace(1, 2, n, dtype="f4")
    pca, model, table = jaxpca.fit(x, k), PCA(k, whiten=True).fit(x), pd.DataFrame(wide)
    fit, compiled = partial(jaxpca.fit, n_components=k), jax.jit(lambda x: jaxpca.fit(x, k))

    def in_float64():
        with jax.enable_x64():
            return fit(wide)

    scaled = make_pipeline(StandardScaler(), PCA(k))
    return {
        "`fit`, eager": (partial(fit, on_device), partial(PCA(k).fit, x)),
        "`fit`, under `jit`": (partial(compiled, on_device), partial(PCA(k).fit, x)),
        "NumPy float32": (partial(fit, x), partial(PCA(k).fit, x)),
        "NumPy float64": (partial(fit, wide), partial(PCA(k).fit, wide)),
        "DataFrame": (partial(fit, table), partial(PCA(k).fit, table)),
        "x64": (in_float64, partial(PCA(k).fit, wide)),
        "weights (beside none)": (partial(fit, x, weights=weights), partial(PCA(k).fit, x)),
        "`scale=True`": (partial(fit, x, scale=True), partial(scaled.fit, x)),
        "`whiten`": (partial(jaxpca.whiten, pca, x), partial(model.transform, x)),
        "`zca`": (partial(jaxpca.zca, pca, x), lambda: model.transform(x) @ model.components_),
        "`reconstruct`": (
            partial(jaxpca.reconstruct, pca, x),
            lambda: model.inverse_transform(model.transform(x)),
        ),
        "estimator, float64": (partial(jaxpca.sklearn.PCA(k).fit, wide), partial(PCA(k).fit, wide)),
    }


def main():
    shapes = [(150, 4, 2), (1797, 64, 10), (70_000, 300, 20)]
    cells = {}
    for shape in shapes:
        for name, calls in jobs(*shape).items():
            time_once(calls[0])
            ours, theirs = measure_medians(calls, 3)
            cells.setdefault(name, []).append(f"{1e3 * ours:.2f} ({theirs / ours:.1f}×)")
    print(f"{describe_hardware()}\n\nOur milliseconds, and scikit-learn's time over ours.\n")
    print("| | " + " | ".join(f"{n:,} × {d}, k = {k}" for n, d, k in shapes) + " |")
    print("|---" * 4 + "|")
    for name, row in cells.items():
        print(f"| {name} | {' | '.join(row)} |")


if __name__ == "__main__":
    main()
