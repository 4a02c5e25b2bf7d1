"""A network that whitens its hidden units and keeps 20 of 48 directions, in plain JAX and optax.

The data is the UCI optical digits of Alpaydin and Kaynak, as scikit-learn ships them.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxpca

BATCH_SIZE = 128


@jax.jit(static_argnames=("activation", "reduce", "steps", "hidden_count", "component_count"))
def train(
    key, split, activation, reduce, steps, learning_rate=1e-2, hidden_count=48, component_count=20
):
    """The held-out accuracy after each step."""
    x, held_out, labels, held_out_labels = split
    layer = jaxpca.layers.Whitening(component_count, reduce=reduce)
    optimizer = optax.adam(learning_rate)
    first, second, order = jax.random.split(key, 3)
    params = {
        "hidden": jax.random.normal(first, (x.shape[1], hidden_count)) / 8,
        "bias": jnp.zeros((1, hidden_count)),
        "out": jax.random.normal(second, (component_count if reduce else hidden_count, 10)) / 8,
    }

    def apply_network(params, running, x, training):
        hidden = activation(x @ params["hidden"] + params["bias"])
        whitened, running = layer.apply(running, hidden, training=training)
        return whitened @ params["out"], running

    def compute_loss(params, running, rows):
        logits, running = apply_network(params, running, x[rows], training=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[rows]).mean(), running

    def run_step(carry, rows):
        params, running, moments = carry
        gradient, running = jax.grad(compute_loss, has_aux=True)(params, running, rows)
        updates, moments = optimizer.update(gradient, moments)
        params = optax.apply_updates(params, updates)
        logits, _ = apply_network(params, running, held_out, training=False)
        return (params, running, moments), (logits.argmax(1) == held_out_labels).mean()

    batches = jax.random.randint(order, (steps, BATCH_SIZE), 0, len(x))
    return jax.lax.scan(
        run_step, (params, layer.init(hidden_count), optimizer.init(params)), batches
    )[1]


def main(seeds=3, steps=400, activations=("relu", "tanh"), reductions=(False, True)):
    x, labels = load_digits(return_X_y=True)
    split = train_test_split(x / 16, labels, random_state=0, stratify=labels)

    accuracy = {}
    figure, ax = plt.subplots(layout="constrained")
    for activation in activations:
        for reduce in reductions:
            name, function = f"{activation}, reduce={reduce}", getattr(jax.nn, activation)
            keys = map(jax.random.key, range(seeds))
            curves = np.array([train(key, split, function, reduce, steps) for key in keys])
            accuracy[name] = curves[:, -50:].mean(1)
            print(f"{name:20}", *(f"{final:.1%}" for final in accuracy[name]))
            ax.semilogx(np.arange(1, steps + 1), curves.mean(0), label=name)
    ax.set(xlabel="Adam steps", ylabel="held-out accuracy, by the running statistics")
    ax.legend()
    figure.savefig("whitening_layer.png")
    plt.close(figure)
    return accuracy


if __name__ == "__main__":
    main()
