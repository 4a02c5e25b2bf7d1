"""PCA as preprocessing inside an optax loop: whitened inputs speed up gradient descent.

The data is the UCI optical digits of Alpaydin and Kaynak, as scikit-learn ships them.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxpca


@jax.jit(static_argnames=("prepare", "steps"))
def train(prepare, pca, split, steps):
    """Softmax regression. A fit is a pytree, so it passes through `jit` like the data."""
    x, held_out, labels, held_out_labels = split
    # The largest step that is always stable is set by the largest variance of the inputs.
    optimizer = optax.sgd(4 / prepare(pca, x).var(0).max())

    def compute_loss(weights, x, labels):
        logits = prepare(pca, x) @ weights
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def run_step(carry, rows):
        weights, state = carry
        updates, state = optimizer.update(
            jax.grad(compute_loss)(weights, x[rows], labels[rows]), state
        )
        weights = optax.apply_updates(weights, updates)
        return (weights, state), compute_loss(weights, held_out, held_out_labels)

    weights = jnp.zeros((pca.n_components, 10))
    batches = jax.random.randint(jax.random.key(0), (steps, 256), 0, len(x))
    (weights, _), losses = jax.lax.scan(run_step, (weights, optimizer.init(weights)), batches)
    return losses, ((prepare(pca, held_out) @ weights).argmax(1) == held_out_labels).mean()


def main(steps=50):
    x, labels = load_digits(return_X_y=True)
    split = train_test_split(x, labels, random_state=0, stratify=labels)
    pca = jaxpca.fit(split[0], 30)  # on the training rows alone

    results = {}
    figure, ax = plt.subplots(layout="constrained")
    for prepare in (jaxpca.transform, jaxpca.whiten):
        losses, accuracy = train(prepare, pca, split, steps)
        results[prepare.__name__] = float(losses[-1]), float(accuracy)
        print(f"{prepare.__name__:10} held-out loss {losses[-1]:.3f}, accuracy {accuracy:.1%}")
        ax.plot(range(1, steps + 1), losses, label=f"jaxpca.{prepare.__name__}")
    ax.set(xlabel="steps of gradient descent", ylabel="held-out cross-entropy", ylim=0)
    ax.legend()
    figure.savefig("preprocessing.png")
    plt.close(figure)
    return results


if __name__ == "__main__":
    main()
