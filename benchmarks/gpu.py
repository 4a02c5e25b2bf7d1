"""The accelerator rows, beside PyTorch and plain `jax.numpy` at full float32 precision.

python -m benchmarks.gpu [--only WORD ...] [--shrink 100] [--json FILE]

It needs JAX, PyTorch and NumPy. `--shrink` divides the sizes, to try it on a CPU.
"""

import argparse
import json
import os
from functools import partial
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxpca
from benchmarks import data, layers, peers
from benchmarks.timing import compute_worst_error, describe_hardware, measure_medians, time_once

multiply = partial(jnp.matmul, precision="highest")
time_calls = partial(measure_medians, round_count=1, pause=0)


def generate_data(n, d, batch=()):
    """As `data.generate_decaying`, on the device, and in one basis for the whole batch."""
    keys, rank = jax.random.split(jax.random.key(0), 3), min(n, d)
    basis = (
        jnp.linalg.qr(jax.random.normal(keys[0], (d, rank)))[0] * jnp.arange(1, rank + 1) ** -0.6
    )
    return multiply(jax.random.normal(keys[1], (*batch, n, rank)), basis.T) + jax.random.normal(
        keys[2], (d,)
    )


def compute_variance_error(x, k):
    """A function from variances to their error against float64."""
    z = torch.from_dlpack(x).double()
    z -= z.mean(-2, keepdim=True)
    product = z.mT @ z if z.shape[-2] >= z.shape[-1] else z @ z.mT
    # A sample of a batch bounds the time.
    expected = torch.linalg.eigvalsh(product[:256] if x.ndim == 3 else product).flip(-1)[..., :k]
    expected = expected.cpu().numpy() / (x.shape[-2] - 1)
    return lambda variances: compute_worst_error(variances[: len(expected)], expected)


def count_operations(x, k):
    """The multiply-adds of one symmetric product, or of one pass with `k` vectors if fewer."""
    return x.size * min(min(x.shape[-2:]) / 2, 2 * k)


def prepare_fit(n, d, k, batch=()):
    x, function = generate_data(n, d, batch), partial(jaxpca.fit, n_components=k)
    function = jax.vmap(function) if batch else function
    fit = jax.jit(lambda x: ((pca := function(x)).explained_variance, pca))
    calls = peers.list_device_fits(x, k)
    return (
        partial(peers.get_variances, fit, x),
        calls,
        compute_variance_error(x, k),
        x.nbytes,
        count_operations(x, k),
    )


def prepare_gradient(n, d, k):
    x, probe = generate_data(n, d), generate_data(8, d)
    call = peers.bind_gradient(partial(peers.decompose_by_jaxpca, k=k), x, probe)
    calls = peers.list_gradients(x, k, probe)
    return (
        call,
        calls,
        compute_variance_error(x, k),
        2 * x.nbytes,
        count_operations(x, k) + 2 * k * x.size,
    )


def prepare_layer(n, d, _):
    call, baseline = layers.list_training_loops(n, d, None, False)[:2]
    size = layers.STEP_COUNT * n * d
    return call, {"the same layer by eigh": baseline}, lambda _: np.nan, 12 * size, 3 * size * d


def prepare_transform(n, d, k):
    x = generate_data(n, d)
    pca = jaxpca.fit(x, k)
    rows, mean, right = (torch.from_dlpack(array) for array in (x, pca.mean, pca.components.T))
    calls = {
        "torch": lambda: (rows - mean) @ right,
        "jnp": partial(jax.jit(lambda x, pca: multiply(x - pca.mean, pca.components.T)), x, pca),
    }
    expected = ((rows[:1000].double() - mean) @ right.double()).cpu().numpy()

    def compute_error(scores):
        return abs(np.array(scores[:1000].tolist()) - expected).max() / abs(expected).max()

    return partial(jax.jit(jaxpca.transform), pca, x), calls, compute_error, x.nbytes, k * x.size


def prepare_stream(n, d, k, dtype):
    x = generate_data(n, d).astype(dtype)
    batches = jnp.split(x, 30)
    update = jax.jit(jaxpca.stream.update)

    def run_stream():
        state = jaxpca.stream.init(d)
        for batch in batches:
            state = update(state, batch)
        return jaxpca.stream.finalize(state, k).explained_variance

    def sum_in_float64():
        total = scatter = 0
        for batch in batches:
            rows = torch.from_dlpack(batch).double()
            total, scatter = total + rows.sum(0), scatter + rows.T @ rows
        return torch.linalg.eigh(scatter - torch.outer(total, total) / n)[0].flip(0)[:k] / (n - 1)

    return (
        run_stream,
        {"torch float64 sums": sum_in_float64},
        compute_variance_error(x, k),
        x.nbytes,
        x.size * d / 2,
    )


def prepare_sparse(n, d, k):
    x = data.generate_sparse(n, d, 48 * n)
    entries = x.tocoo()
    tensor = peers.to_tensor(entries.data)
    indices = torch.from_numpy(np.stack(entries.coords).astype(np.int64)).to(tensor.device)
    tensor = torch.sparse_coo_tensor(indices, tensor, x.shape, check_invariants=False).coalesce()
    calls = {
        "torch.pca_lowrank": partial(
            peers.get_variances,
            partial(peers.decompose_by_lowrank, k=k, q=2 * k + 10, niter=6),
            tensor,
        )
    }
    # A float64 reference would take longer than all the other rows.
    return lambda: jaxpca.fit(x, k), calls, lambda _: np.nan, 8 * x.nnz, 2 * k * x.nnz


CASES = [
    ("fit", prepare_fit, 5_000_000, 64, 10),
    ("fit", prepare_fit, 600_000, 784, 50),
    ("fit", prepare_fit, 600_000, 784, 2),
    ("fit", prepare_fit, 100_000, 4_000, 20),
    ("fit", prepare_fit, 400, 300_000, 20),
    ("fit", prepare_fit, 50_000, 512, 512),
    ("fit", prepare_fit, 256, 64, 16),
    ("fit", prepare_fit, 4_096, 768, 32),
    ("fit", prepare_fit, 500_000, 768, 256),
    ("fit", prepare_fit, 100_000, 4_096, 256),
    ("vmap", prepare_fit, 32, 3, 3, 655_360),
    ("vmap", prepare_fit, 100, 16, 4, 40_960),
    ("vmap", prepare_fit, 1_000, 64, 8, 2_560),
    ("vmap", prepare_fit, 1_369, 384, 3, 64),
    ("gradient", prepare_gradient, 20_480, 768, 32),
    ("gradient", prepare_gradient, 81_920, 2_048, 16),
    ("gradient", prepare_gradient, 256, 40_960, 16),
    ("gradient", prepare_gradient, 256, 64, 16),
    ("gradient", prepare_gradient, 4_096, 768, 32),
    ("layer", prepare_layer, 256, 64, 64),
    ("layer", prepare_layer, 4_096, 256, 256),
    ("transform", prepare_transform, 600_000, 784, 50),
    ("stream", partial(prepare_stream, dtype=jnp.float32), 600_000, 784, 50),
    ("bfloat16 stream", partial(prepare_stream, dtype=jnp.bfloat16), 600_000, 784, 50),
    ("sparse", prepare_sparse, 500_000, 20_000, 30),
]


def measure_rates(shrink):
    """The device's bytes a second, and its multiply-adds a second at full precision."""
    x, square = jnp.ones(2**28 // shrink), jnp.ones((int(8192 / shrink ** (1 / 3)),) * 2)
    calls = [partial(jax.jit(jnp.negative), x), partial(jax.jit(multiply), square, square)]
    for call in calls:
        time_once(call)
    copy_seconds, product_seconds = time_calls(calls)
    return 2 * x.nbytes / copy_seconds, len(square) ** 3 / product_seconds


def shrink_sizes(shrink, n, d, k, batch_size=None):
    if batch_size:
        return n, d, k, (max(batch_size // shrink, 2),)
    if shrink == 1:
        return n, d, k
    n, d = max(n // shrink // 30, 4) * 30, max(d // shrink, min(d, 48))
    return n, d, min(k, d // 8)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="run the rows whose names hold one")
    parser.add_argument("--shrink", type=int, default=1)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    bandwidth, rate = measure_rates(options.shrink)
    print(f"{describe_hardware()}: {bandwidth / 1e9:,.0f} GB/s, {2 * rate / 1e9:,.0f} GFLOP/s\n")
    columns = {
        "work": "",
        "peer": "",
        "peer ms": ".2f",
        "ms": ".2f",
        "ratio": ".2f",
        "floor ms": ".2f",
    }
    columns |= {"peer error": ".0e", "error": ".0e", "first call s": ".1f"}
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    results = []
    for kind, prepare, n, d, k, *batch in CASES:
        name = f"{kind} {''.join(f'{size:,} of ' for size in batch)}{n:,} × {d:,}, k = {k}"
        if not any(word in name for word in options.only):
            continue
        call, calls, compute_error, byte_count, operation_count = prepare(
            *shrink_sizes(options.shrink, n, d, k, *batch)
        )
        first_seconds, result = time_once(call)
        peer, peer_error = peers.choose_fastest(calls, compute_error, time_calls)
        peer_seconds, seconds = time_calls([calls[peer], call])
        floor = max(byte_count / bandwidth, operation_count / rate)
        cells = name, peer, 1e3 * peer_seconds, 1e3 * seconds, peer_seconds / seconds, 1e3 * floor
        cells += float(peer_error), float(compute_error(result)), first_seconds
        print(f"| {' | '.join(map(format, cells, columns.values()))} |", flush=True)
        results.append(dict(zip(columns, cells, strict=True)))
        del call, calls, result
        torch.cuda.empty_cache()
    print(f"\nGeometric mean {np.exp(np.mean([np.log(row['ratio']) for row in results])):.2f}")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
