"""Learn an RBF kernel's gamma by gradient descent, so that its components separate two rings."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import make_circles
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from jaxpca import kernel

COMPONENT_COUNT, INITIAL_GAMMA = 2, 0.5


def compute_loss(log_gamma, x, labels):
    """The negative log of the fraction of the labels' variance that the components explain."""
    model, scores = kernel.fit_transform(x, COMPONENT_COUNT, kernel=kernel.RBF(jnp.exp(log_gamma)))
    standardized = (labels - labels.mean()) / labels.std(ddof=1)
    correlations = standardized @ scores / model.deviations / (len(x) - 1)
    return -jnp.log((correlations**2).sum())


def learn_gamma(x, labels, step_count):
    optimizer = optax.adam(0.1)

    def run_step(carry, _):
        log_gamma, state = carry
        update, state = optimizer.update(jax.grad(compute_loss)(log_gamma, x, labels), state)
        return (log_gamma + update, state), None

    start = jnp.log(jnp.float32(INITIAL_GAMMA))
    (log_gamma, _), _ = jax.lax.scan(run_step, (start, optimizer.init(start)), length=step_count)
    return float(jnp.exp(log_gamma))


def main(step_count=100):
    x, labels = make_circles(240, noise=0.08, factor=0.35, random_state=0)
    new, new_labels = make_circles(1000, noise=0.08, factor=0.35, random_state=1)
    gamma = learn_gamma(x, labels.astype(np.float32), step_count)

    kernels = {"linear PCA": kernel.Linear()}
    kernels[f"RBF, initial gamma = {INITIAL_GAMMA}"] = kernel.RBF(INITIAL_GAMMA)
    kernels[f"RBF, learned gamma = {gamma:.2f}"] = kernel.RBF(gamma)
    accuracies = []
    figure, axes = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
    for ax, (name, function) in zip(axes, kernels.items(), strict=True):
        model, scores = kernel.fit_transform(x, COMPONENT_COUNT, kernel=function)
        new_scores = np.asarray(kernel.transform(model, new))
        accuracies.append(
            LinearDiscriminantAnalysis().fit(scores, labels).score(new_scores, new_labels)
        )
        print(f"{name}: {accuracies[-1]:.1%} of new rows are classified correctly")
        ax.scatter(*new_scores.T, c=new_labels, s=8, cmap="coolwarm")
        ax.set(title=f"{name}: {accuracies[-1]:.0%}", xlabel="component 1", ylabel="component 2")
    figure.savefig("learn_kernel.png")
    plt.close(figure)
    return accuracies


if __name__ == "__main__":
    main()
