"""A training step with the whitening layer, and t-SNE in JAX: python -m benchmarks.layers"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import describe_hardware, measure_medians, time_once
from jaxpca.layers import Whitening

# Batch, width, components and reduce.
SHAPES = [
    (128, 32, 16, True),
    (256, 64, None, False),
    (1024, 256, None, False),
    (512, 256, 32, False),
    (64, 512, None, False),
]
STEP_COUNT, INPUTS, CLASSES = 20, 64, 10
MOMENTUM, EPS = 0.9, 1e-5


def whiten_by_eigh(k, reduce, same, state, x):
    """The layer in plain `jax.numpy`, without safeguards.

    With `same` it decomposes the running covariance too, as ours does. Otherwise it averages
    the batches' matrices, which is cheaper, and overshoots in evaluation when batches are small.
    """

    def whitening(covariance, basis):
        values, vectors = jnp.linalg.eigh(covariance)
        values, vectors = values[-k:], vectors[:, -k:]
        back = vectors.T
        if reduce:
            u, _, vt = jnp.linalg.svd(back @ basis.T)
            back = u @ vt
            basis = (vectors @ back).T
        return vectors * jax.lax.rsqrt(jnp.maximum(values, 0) + EPS) @ back, basis

    def average(old, new):
        return MOMENTUM * old + (1 - MOMENTUM) * jax.lax.stop_gradient(new)

    mean, covariance, matrix, basis = state
    centered = x - x.mean(0)
    batch_covariance = centered.T @ centered / (len(x) - 1)
    batch_matrix, batch_basis = whitening(batch_covariance, basis)
    if same:
        covariance = average(covariance, batch_covariance)
        matrix, basis = whitening(covariance, basis)
    else:
        matrix, basis = average(matrix, batch_matrix), jax.lax.stop_gradient(batch_basis)
    return centered @ batch_matrix, (average(mean, x.mean(0)), covariance, matrix, basis)


def training(layer, state, n, d, width):
    """A function that takes `STEP_COUNT` steps of a two-layer network, from a warmed-up state."""
    rng = np.random.default_rng(0)
    weights = [rng.standard_normal(s, "f") / s[0] ** 0.5 for s in [(INPUTS, d), (width, CLASSES)]]
    batches = jnp.asarray(rng.standard_normal((STEP_COUNT, n, INPUTS), "f"))

    def loss(weights, state, x):
        y, state = layer(state, jax.nn.relu(x @ weights[0]))
        return ((y @ weights[1] - x[:, :CLASSES]) ** 2).mean(), state

    @jax.jit
    def run(weights, state, batches):
        # The gradients are returned, not applied: `eigh` may make them NaN, and then runs faster.
        def step(state, x):
            gradient, state = jax.grad(loss, has_aux=True)(weights, state, x)
            return state, [g.sum() for g in gradient]

        return jax.lax.scan(step, state, batches)

    return partial(run, weights, run(weights, state, batches)[0], batches)


def list_training_loops(n, d, k, reduce):
    layer, width = Whitening(k, reduce=reduce), k if reduce else d
    plain = jnp.zeros(d), jnp.eye(d), jnp.eye(d, width), jnp.eye(k or d, d)
    return [
        training(partial(layer.apply, training=True), layer.init(d), n, d, width),
        training(partial(whiten_by_eigh, k or d, reduce, True), plain, n, d, width),
        training(partial(whiten_by_eigh, k or d, reduce, False), plain, n, d, width),
        training(lambda state, x: (x, state), (), n, d, d),
    ]


def compare_layers():
    print("| batch × width | kept | ours, ms | same by `eigh` | averaged `eigh` | no layer |")
    print("|---|---|---|---|---|---|")
    for n, d, k, reduce in SHAPES:
        seconds = measure_medians(list_training_loops(n, d, k, reduce), round_count=3)
        kept = f"{k or 'all'}{', reduced' if reduce else ''}"
        print(f"| {n} × {d} | {kept} |", *(f"{1000 * s / STEP_COUNT:.2f} |" for s in seconds))


def compare_tsne():
    import openTSNE
    from sklearn.datasets import load_digits
    from sklearn.manifold import trustworthiness

    from examples.tsne_in_jax import embed

    x = load_digits().data.astype(np.float32)
    runs = {
        "JAX, exact": partial(embed, x, 30.0),
        "openTSNE": lambda: np.asarray(openTSNE.TSNE(n_jobs=-1, random_state=0).fit(x)),
    }
    trust = [trustworthiness(x, np.asarray(time_once(run)[1])) for run in runs.values()]
    print("\n| t-SNE of digits | seconds, warm | trustworthiness |\n|---|---|---|")
    for name, seconds, score in zip(
        runs, measure_medians(list(runs.values()), 3), trust, strict=True
    ):
        print(f"| {name} | {seconds:.2f} | {score:.4f} |")


if __name__ == "__main__":
    print(describe_hardware(), end="\n\n")
    compare_layers()
    compare_tsne()
