"""Train an encoder of digits so that its top two principal components separate the classes.

The loss whitens the codes through a PCA of each batch. The same loss through
`jnp.linalg.svd` is the baseline: inactive ReLU units give it repeated singular values,
and its gradient becomes NaN. The digits are scikit-learn's (Alpaydin and Kaynak).
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

import jaxpca


def encode(params, x):
    for weight, bias in params:
        x = jax.nn.relu(x @ weight + bias)
    return x


def whiten_with_jaxpca(codes):
    pca = jaxpca.fit(codes, 2)
    return jaxpca.whiten(pca, codes), pca.explained_variance_ratio.sum()


def whiten_with_svd(codes):
    u, s, _ = jnp.linalg.svd(codes - codes.mean(0), full_matrices=False)
    return u[:, :2] * (len(codes) - 1) ** 0.5, (s[:2] ** 2).sum() / (s**2).sum()


def train(project, x, digit, steps):
    def compute_loss(params):
        whitened, captured = project(encode(params, x))
        class_mask = jax.nn.one_hot(digit, 10)
        centers = class_mask.T @ whitened / class_mask.sum(0)[:, None]
        distances = ((whitened[:, None] - centers[None]) ** 2).sum(-1)
        confusion = optax.softmax_cross_entropy(-4 * distances, class_mask).mean()
        return confusion + (1 - captured)

    def run_step(carry, _):
        params, state = carry
        value, gradient = jax.value_and_grad(compute_loss)(params)
        updates, state = optimizer.update(gradient, state)
        return (optax.apply_updates(params, updates), state), value

    layers = zip(jax.random.split(jax.random.key(0)), [(64, 128), (128, 32)], strict=True)
    params = [(jax.nn.initializers.he_normal()(key, s), jnp.zeros(s[1])) for key, s in layers]
    optimizer = optax.adam(3e-3)
    (params, _), losses = jax.lax.scan(run_step, (params, optimizer.init(params)), length=steps)
    return params, losses


def main(steps=400):
    x, digit = load_digits(return_X_y=True)
    x, held_out = jnp.asarray(x / 16, jnp.float32), jnp.arange(len(x)) % 4 == 0
    params, jaxpca_losses = train(whiten_with_jaxpca, x[~held_out], digit[~held_out], steps)
    _, svd_losses = train(whiten_with_svd, x[~held_out], digit[~held_out], steps)

    figure, axes = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
    accuracies = []
    for ax, name, codes in zip(axes, ["pixels", "codes"], [x, encode(params, x)], strict=False):
        scores = jaxpca.transform(jaxpca.fit(codes[~held_out], 2), codes)
        neighbors = KNeighborsClassifier().fit(scores[~held_out], digit[~held_out])
        accuracies.append(neighbors.score(scores[held_out], digit[held_out]))
        print(f"held-out accuracy from two components of the {name}: {accuracies[-1]:.1%}")
        ax.scatter(*scores[held_out].T, c=digit[held_out], cmap="tab10", s=10)
        ax.set(title=f"PCA of the {name}, held-out digits", xlabel="PC 1", ylabel="PC 2")
    finite_step_count = int(jnp.isfinite(svd_losses).sum())
    print(
        f"final loss: {jaxpca_losses[-1]:.3f}; through svd: {svd_losses[-1]:.3f} "
        f"({finite_step_count} finite steps)"
    )
    axes[2].plot(jaxpca_losses, label="jaxpca")
    axes[2].plot(
        svd_losses,
        "x-",
        markevery=[finite_step_count - 1],
        label=f"svd, NaN from step {finite_step_count}",
    )
    axes[2].set(title="Training loss", xlabel="step")
    axes[2].legend()
    figure.savefig("learn_subspace.png", dpi=110)
    plt.close(figure)
    return accuracies, jaxpca_losses, svd_losses


if __name__ == "__main__":
    main()
