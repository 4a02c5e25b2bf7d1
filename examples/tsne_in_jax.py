"""PCA, PCA initialization and an exact t-SNE in one `jit`, then under `vmap` over perplexities.

The data is the UCI optical digits of Alpaydin and Kaynak, as scikit-learn ships them.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness

import jaxpca


def compute_affinities(x, perplexity):
    """Joint probabilities of neighbors, with each row's bandwidth found by bisection."""
    squared_norms = (x**2).sum(1)
    squared_distances = (
        squared_norms[:, None]
        + squared_norms[None, :]
        - 2 * jnp.matmul(x, x.T, precision="highest")
    )
    diagonal_mask = jnp.eye(len(x), dtype=bool)
    squared_distances /= squared_distances.mean()
    squared_distances -= jnp.where(diagonal_mask, jnp.inf, squared_distances).min(1, keepdims=True)

    def kernel(log_precision):
        energy = jnp.exp(log_precision) * squared_distances
        return jnp.where(diagonal_mask, 0, jnp.exp(-energy)), energy

    def run_bisection_step(log_precision, step):
        weights, energy = kernel(log_precision)
        total = weights.sum(1, keepdims=True)
        entropy = jnp.log(total) + (weights * energy).sum(1, keepdims=True) / total
        return log_precision + jnp.where(entropy > jnp.log(perplexity), step, -step), None

    log_precision, _ = jax.lax.scan(
        run_bisection_step, jnp.full((len(x), 1), 4.0), 4 * 0.5 ** jnp.arange(12.0)
    )
    weights, _ = kernel(log_precision)
    conditional = weights / weights.sum(1, keepdims=True)
    return (conditional + conditional.T) / (2 * len(x))


def compute_gradient(y, p, exaggeration):
    """Closed-form gradient of the KL divergence, which takes fewer passes than `jax.grad`."""
    kernel = 1 / (1 + sum((axis[:, None] - axis[None, :]) ** 2 for axis in y.T))
    force = (exaggeration * p - kernel / (kernel.sum() - len(y))) * kernel
    sums = jnp.matmul(force, jnp.pad(y, ((0, 0), (0, 1)), constant_values=1), precision="highest")
    return 4 * (sums[:, -1:] * y - sums[:, :-1])


@jax.jit(static_argnames="steps")
def embed(x, perplexity, steps=250):
    _, scores = jaxpca.fit_transform(x, 50)
    p = compute_affinities(scores, perplexity)
    start = jaxpca.tsne_init(scores)
    optimizer = optax.adam(1.0, b1=0.8, b2=0.9, eps=1e-12)

    def step(carry, exaggeration):
        y, state = carry
        updates, state = optimizer.update(compute_gradient(y, p, exaggeration), state)
        return (optax.apply_updates(y, updates), state), None

    exaggeration = jnp.where(jnp.arange(steps) < steps // 5, 4.0, 1.0)
    return jax.lax.scan(step, (start, optimizer.init(start)), exaggeration)[0][0]


def main(n_rows=1797, perplexities=(5.0, 30.0, 100.0)):
    x, labels = (part[:n_rows] for part in load_digits(return_X_y=True))
    embeddings = np.asarray(jax.vmap(embed, (None, 0))(x, jnp.array(perplexities)))

    quality = {}
    figure, axes = plt.subplots(1, len(perplexities), figsize=(12, 4.2), layout="constrained")
    for ax, perplexity, y in zip(np.ravel(axes), perplexities, embeddings, strict=True):
        quality[perplexity] = trustworthiness(x, y)
        print(f"perplexity {perplexity:3.0f}: trustworthiness {quality[perplexity]:.4f}")
        points = ax.scatter(*y.T, c=labels, cmap="tab10", s=4)
        ax.set(title=f"perplexity {perplexity:.0f}", xticks=[], yticks=[])
    figure.legend(*points.legend_elements(), title="digit", loc="outside right center")
    figure.savefig("tsne_in_jax.png")
    plt.close(figure)
    return quality


if __name__ == "__main__":
    main()
