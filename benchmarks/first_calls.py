"""First calls, compiling included, each in a fresh process: python -m benchmarks.first_calls.

The plain baseline is `jnp.linalg.eigh(jnp.cov(x.T))` under the same transformations.
"""

import subprocess
import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxpca
from benchmarks import data
from benchmarks.timing import describe_hardware

K = 16


def decompose_plainly(x):
    return jnp.linalg.eigh(jnp.cov(x.T))


def whiten_plainly(x):
    variances, vectors = (part[..., -K:] for part in decompose_plainly(x))
    return (x - x.mean(0)) @ (vectors / jnp.sqrt(variances)) @ vectors.T


def prepare_gradient(shape, is_baseline):
    whiten = whiten_plainly if is_baseline else lambda x: jaxpca.zca(jaxpca.fit(x, K), x)
    gradient = jax.grad(lambda x: jnp.sin(whiten(x)).sum())
    function = jax.jit(jax.vmap(gradient) if len(shape) == 3 else gradient)
    return lambda: function.lower(jax.ShapeDtypeStruct(shape, jnp.float32)).compile()


def prepare_eager(function, shape, is_baseline):
    return partial(decompose_plainly if is_baseline else function, data.generate_decaying(*shape))


def prepare_grid_search(is_baseline):
    from sklearn import datasets, decomposition, model_selection

    estimator = (decomposition.PCA if is_baseline else jaxpca.sklearn.PCA)()
    search = model_selection.GridSearchCV(estimator, {"n_components": [2, 5, 10, 20, 30, 40]})
    return partial(search.fit, datasets.load_digits().data)


def prepare_many_shapes(is_baseline):
    from sklearn.decomposition import PCA

    rng = np.random.default_rng(0)
    tables = [rng.normal(size=(20 + index // 4, 3 + index % 40)) for index in range(2000)]
    function = (
        PCA(2).fit_transform if is_baseline else partial(jaxpca.fit_transform, n_components=2)
    )
    return lambda: [function(table) for table in tables]


def fit_with_gaps(x):
    return jaxpca.fit_missing(np.where(np.eye(*x.shape), np.nan, x), 5)


CASES = {
    "grid search on digits, beside scikit-learn": prepare_grid_search,
    "2,000 small NumPy tables of different shapes, beside scikit-learn": prepare_many_shapes,
    "eager `fit`, NumPy 20,000 × 768": partial(
        prepare_eager, partial(jaxpca.fit, n_components=K), (20_000, 768)
    ),
    "`jit(grad)` of `fit` and `zca`, 1,797 × 64": partial(prepare_gradient, (1797, 64)),
    "the same, 2,048 × 512": partial(prepare_gradient, (2048, 512)),
    "the same under `vmap`, 128 of 200 × 48": partial(prepare_gradient, (128, 200, 48)),
    "`fit_batches`, 2,000 × 50": partial(
        prepare_eager, lambda x: jaxpca.fit_batches(np.split(x, 4), 5), (2000, 50)
    ),
    "`fit_missing`, 2,000 × 50": partial(prepare_eager, fit_with_gaps, (2000, 50)),
    "`fit_robust`, 2,000 × 50": partial(
        prepare_eager, lambda x: jaxpca.fit_robust(x, 5, key=jax.random.key(0)), (2000, 50)
    ),
    "`kernel.fit`, 2,000 × 50": partial(
        prepare_eager, partial(jaxpca.kernel.fit, n_components=5), (2000, 50)
    ),
}


def time_in_this_process(name, is_baseline):
    jax.config.update("jax_enable_compilation_cache", False)
    jax.device_put(0.0)  # starts the backend
    call = CASES[name](is_baseline)
    start = time.perf_counter()
    jax.block_until_ready(call())
    print(time.perf_counter() - start)


def main():
    print(f"{describe_hardware()}\n\n| work | baseline s | jaxpca s | ratio |\n{'|---' * 4}|")
    for name in CASES:
        baseline, seconds = (
            float(subprocess.check_output([sys.executable, "-m", __spec__.name, name, side]))
            for side in ("baseline", "jaxpca")
        )
        print(f"| {name} | {baseline:.2f} | {seconds:.2f} | {seconds / baseline:.1f} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        time_in_this_process(sys.argv[1], sys.argv[2] == "baseline")
    else:
        main()
