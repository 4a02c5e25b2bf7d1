"""Bootstrap intervals for the first component of three groups of unequal size, in one call.

The data is the UCI wine recognition set of Forina and others, as scikit-learn ships it.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_wine

import jaxpca


@jax.jit(static_argnames="resamples")
def compute_bootstrap_interval(key, x, mask, resamples):
    """The first direction of the rows in `mask`, which come first, and its 95% interval."""

    def compute_direction(x):
        return jaxpca.fit(x, 1, scale=True, weights=mask).components

    rows = jax.random.randint(key, (resamples, len(x)), 0, mask.sum())
    estimate = compute_direction(x)
    # A resample may return the same direction with the opposite sign.
    draws = jax.vmap(lambda rows: jaxpca.align(compute_direction(x[rows]), estimate))(rows)
    return estimate[0], *jnp.quantile(draws[:, 0], jnp.array([0.025, 0.975]), axis=0)


def main(resamples=1000):
    wine = load_wine()
    sizes = np.bincount(wine.target)
    mask = np.arange(sizes.max())[None, :] < sizes[:, None]
    padded = np.full(
        (*mask.shape, wine.data.shape[1]), np.nan
    )  # masked rows may contain arbitrary values
    padded[mask] = wine.data[np.argsort(wine.target, kind="stable")]

    keys = jax.random.split(jax.random.key(0), len(sizes))
    estimate, low, high = np.array(
        jax.vmap(compute_bootstrap_interval, (0, 0, 0, None))(keys, padded, mask, resamples)
    )

    names = np.array(wine.feature_names)
    figure, axes = plt.subplots(1, len(sizes), figsize=(12, 4.5), sharey=True, layout="constrained")
    for i, ax in enumerate(axes):
        title = f"cultivar {i + 1}, {sizes[i]} wines"
        print(f"{title}: clear of 0 are", ", ".join(names[low[i] * high[i] > 0]) or "none")
        ax.axvline(0, color="lightgray")
        ax.hlines(names, low[i], high[i])
        ax.plot(estimate[i], names, "o")
        ax.set(title=title, xlabel="weight in the first component")
    figure.savefig("ragged_bootstrap.png")
    plt.close(figure)
    return estimate, low, high


if __name__ == "__main__":
    main()
