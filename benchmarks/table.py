"""jaxpca beside the fastest accurate alternative, on each workload of docs/benchmarks.md.

python -m benchmarks.table [--only WORD ...] [--json FILE] [--power 0.6] [--mean 1]
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxpca
from benchmarks import data, peers
from benchmarks.timing import (
    compute_worst_error,
    count_compiled_bytes,
    describe_hardware,
    measure_medians,
    time_once,
)


class BenchmarkCase(NamedTuple):
    call_jaxpca: Callable
    from_numpy: Callable | None
    peers: dict[str, Callable]
    error: Callable  # of what a call returns
    memory: Callable  # bytes that jaxpca needs beyond its input


def variance_error(x, k):
    return partial(compute_worst_error, expected=data.compute_reference_variances(x, k))


def fit(generate, n, d, k, batch=()):
    x = generate(n, d, batch=batch)
    on_device = jnp.asarray(x)
    function = partial(jaxpca.fit, n_components=k)
    if batch:
        function = jax.jit(jax.vmap(function))

    def call(x):
        return np.square(np.asarray(function(x).deviations))

    memory = partial(count_compiled_bytes, function, on_device)
    return BenchmarkCase(
        partial(call, on_device),
        partial(call, x),
        peers.list_fits(x, k),
        variance_error(x, k),
        memory,
    )


def gradient(generate, n, d, k, batch=()):
    x = generate(n, d, batch=batch)
    probe = np.random.default_rng(1).standard_normal((8, d), np.float32)

    function = partial(peers.decompose_by_jaxpca, k=k)
    function = jax.vmap(function) if batch else function
    memory = partial(count_compiled_bytes, peers.add_gradient(function), x, probe)
    call_jaxpca = peers.bind_gradient(function, x, probe)
    return BenchmarkCase(
        call_jaxpca, None, peers.list_gradients(x, k, probe), variance_error(x, k), memory
    )


def stream(generate, n, d, k, size=2000):
    from sklearn.decomposition import IncrementalPCA

    x = generate(n, d)
    batches = [x[i : i + size] for i in range(0, n, size)]
    on_device = [jnp.asarray(batch) for batch in batches]

    def incremental():
        model = IncrementalPCA(k)
        for batch in batches:
            model.partial_fit(batch)
        return model.explained_variance_

    def call(batches):
        return jaxpca.fit_batches(batches, k).explained_variance

    memory = partial(
        count_compiled_bytes, jaxpca.stream.update, jaxpca.stream.init(d), on_device[0]
    )
    baselines = {peers.DEFAULT: incremental}
    return BenchmarkCase(
        partial(call, on_device), partial(call, batches), baselines, variance_error(x, k), memory
    )


def transform(generate, n, d, k):
    x = generate(n, d)
    on_device, as_tensor = jnp.asarray(x), peers.to_tensor(x)
    pca = jaxpca.fit(on_device, k)
    mean, components = np.array(pca.mean), np.array(pca.components)
    mean_tensor, right = peers.to_tensor(mean), peers.to_tensor(components.T)
    baselines = {"torch": lambda: (as_tensor - mean_tensor) @ right} if peers.torch else {}
    if peers.ON_CPU:
        from sklearn.decomposition import PCA

        model = PCA(k).fit(x)
        model.mean_, model.components_ = mean, components
        baselines[peers.DEFAULT] = partial(model.transform, x)
    plain = jax.jit(lambda x, mean, v: jnp.matmul(x - mean, v.T, precision="highest"))
    baselines["jnp"] = partial(plain, on_device, pca.mean, pca.components)
    expected = (x[:1000].astype(np.float64) - mean) @ components.T

    def error(scores):
        return float(abs(np.array(scores[:1000].tolist()) - expected).max() / abs(expected).max())

    call_jaxpca = partial(jaxpca.transform, pca)
    memory = partial(count_compiled_bytes, jaxpca.transform, pca, on_device)
    return BenchmarkCase(
        partial(call_jaxpca, on_device), partial(call_jaxpca, x), baselines, error, memory
    )


def sparse(generate, n, d, k, entries=2_400_000):
    from jax.experimental.sparse import BCSR

    x = data.generate_sparse(n, d, entries, generate.keywords["power"])
    on_device = BCSR.from_scipy_sparse(x)

    def call(x):
        return jaxpca.fit(x, k).explained_variance

    memory = partial(count_compiled_bytes, call, on_device)
    baselines = {peers.DEFAULT: peers.bind_sklearn_fit(x, k)}
    return BenchmarkCase(
        partial(call, on_device), partial(call, x), baselines, variance_error(x, k), memory
    )


# Name, the least ratio that we aim for, and the case.
ROWS = [
    ("fit 500,000 × 64, k = 10", 1.5, fit, 500_000, 64, 10),
    ("fit 60,000 × 784, k = 50", 1.2, fit, 60_000, 784, 50),
    ("fit 60,000 × 784, k = 2", 3, fit, 60_000, 784, 2),
    ("fit 10,000 × 4,000, k = 20", 2.5, fit, 10_000, 4_000, 20),
    ("fit 400 × 30,000, k = 20", 2.5, fit, 400, 30_000, 20),
    ("fit 5,000 × 512, all", 2, fit, 5_000, 512, 512),
    ("vmap 65,536 of 32 × 3", 3, fit, 32, 3, 3, (65_536,)),
    ("vmap 4,096 of 100 × 16, k = 4", 2, fit, 100, 16, 4, (4_096,)),
    ("vmap 256 of 1,000 × 64, k = 8", 1.5, fit, 1_000, 64, 8, (256,)),
    ("gradient 2,048 × 768, k = 32", 3, gradient, 2_048, 768, 32),
    ("gradient 8,192 × 2,048, k = 16", 3, gradient, 8_192, 2_048, 16),
    ("gradient 256 × 4,096, k = 16", 3, gradient, 256, 4_096, 16),
    ("stream 60,000 × 784 by 2,000, k = 50", 10, stream, 60_000, 784, 50),
    ("transform 60,000 × 784, k = 50", 1.2, transform, 60_000, 784, 50),
    ("sparse 50,000 × 20,000, k = 30", 1.5, sparse, 50_000, 20_000, 30),
]
# Run only when named, and not part of the mean.
EXTRA_ROWS = [
    ("extra: fit 20,000 × 256, all", 1, fit, 20_000, 256, 256),
    ("extra: fit 30,000 × 384, k = 128", 1, fit, 30_000, 384, 128),
    ("extra: fit 25,000 × 500, k = 30", 1, fit, 25_000, 500, 30),
    ("extra: transform 100,000 × 300, k = 20", 1, transform, 100_000, 300, 20),
    ("batched derivative 65,536 of 32 × 3", 1, gradient, 32, 3, 2, (65_536,)),
    ("batched derivative 4,096 of 100 × 16, k = 4", 1, gradient, 100, 16, 4, (4_096,)),
    ("batched derivative 256 of 1,000 × 64, k = 8", 1, gradient, 1_000, 64, 8, (256,)),
    ("batched fit 10,000 of 500 × 3, k = 2", 1, fit, 500, 3, 2, (10_000,)),
    ("batched fit 1,000 of 100 × 32", 1, fit, 100, 32, 32, (1_000,)),
    ("batched fit 1,000 of 300 × 40, k = 5", 1, fit, 300, 40, 5, (1_000,)),
    ("batched fit 1,000 of 20 × 500, k = 5", 1, fit, 20, 500, 5, (1_000,)),
]


def measure(case, word):
    first, result = time_once(case.call_jaxpca)
    calls = {name: call for name, call in case.peers.items() if word in name}
    peer, peer_error = peers.choose_fastest(calls, case.error)
    calls = [case.peers[peer], case.call_jaxpca]
    if case.from_numpy:
        time_once(case.from_numpy)
        calls.append(case.from_numpy)
    peer_seconds, seconds, *from_numpy = measure_medians(calls)
    return {
        "peer": peer,
        "peer ms": 1e3 * peer_seconds,
        "jaxpca ms": 1e3 * seconds,
        "ratio": peer_seconds / seconds,
        "from NumPy": peer_seconds / from_numpy[0] if from_numpy else None,
        "peer error": peer_error,
        "jaxpca error": case.error(result),
        "first call s": first,
        "peak MB": case.memory() / 1e6,
    }


FORMATS = {"work": "", "peer": "", "peer ms": ".0f", "jaxpca ms": ".1f", "ratio": ".2f", "aim": "g"}
FORMATS |= {"from NumPy": ".2f", "peer error": ".0e", "jaxpca error": ".0e"}
FORMATS |= {"first call s": ".1f", "peak MB": ".0f"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="run the rows whose names hold one of these")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--power", type=float, default=0.6, help="deviations fall as i^-power")
    parser.add_argument("--mean", type=float, default=1.0, help="the size of the column means")
    parser.add_argument("--peer", default="", help="time only the peers whose names hold this")
    options = parser.parse_args()
    generate = partial(data.generate_decaying, power=options.power, mean=options.mean)
    rows = ROWS
    if options.only:
        rows = [row for row in rows + EXTRA_ROWS if any(word in row[0] for word in options.only)]

    print(f"{describe_hardware()}\n\n| {' | '.join(FORMATS)} |\n{'|---' * len(FORMATS)}|")
    results = []
    for name, aim, case, *sizes in rows:
        jax.clear_caches()
        result = {"work": name, "aim": aim, **measure(case(generate, *sizes), options.peer)}
        cells = ("" if result[c] is None else format(result[c], f) for c, f in FORMATS.items())
        print(f"| {' | '.join(cells)} |", flush=True)
        results.append(result)

    logs = {result["work"]: np.log(result["ratio"]) for result in results}
    others = [value for name, value in logs.items() if not name.startswith("stream")]
    print(f"\nGeometric mean {np.exp(np.mean(list(logs.values()))):.2f}", end="")
    print(f", and {np.exp(np.mean(others)):.2f} without the stream." if others else ".")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
