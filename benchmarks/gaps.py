"""The error of a gradient through rank-5 ZCA, as a retained eigengap shrinks."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxpca
from tests.reference import compute_relative_error, generate_with_spectrum

N, D, K = 200, 20, 5
TARGET = np.random.default_rng(1).standard_normal((N, D))


def whiten_with_svd(x, xp=jnp):
    z = x - x.mean(0)
    _, s, vt = xp.linalg.svd(z, full_matrices=False)
    return z @ vt[:K].T / s[:K] @ vt[:K] * (N - 1) ** 0.5


def whiten_with_eigh(x):
    z = x - x.mean(0)
    values, vectors = jnp.linalg.eigh(z.T @ z / (N - 1))
    return z @ vectors[:, -K:] / jnp.sqrt(values[-K:]) @ vectors[:, -K:].T


def compute_finite_differences(x, step=1e-6):
    gradient = np.zeros_like(x)
    for index in np.ndindex(x.shape):
        perturbation = np.zeros_like(x)
        perturbation[index] = step
        gradient[index] = (
            (whiten_with_svd(x + perturbation, np) - whiten_with_svd(x - perturbation, np)) * TARGET
        ).sum()
    return gradient / (2 * step)


def main():
    methods = [lambda x: jaxpca.zca(jaxpca.fit(x, K), x), whiten_with_svd, whiten_with_eigh]
    gradients = [jax.jit(jax.grad(lambda x, f=f: (f(x) * TARGET).sum())) for f in methods]
    print("| relative gap | jaxpca | `jnp.linalg.svd` | `jnp.linalg.eigh` |\n|---|---|---|---|")
    for gap in 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 0:
        x = generate_with_spectrum(N, D, [4, 3 * (1 + gap), 3, 2, 1.5, *np.linspace(1, 0.1, D - K)])
        expected = compute_finite_differences(x.astype(float))
        errors = " | ".join(f"{compute_relative_error(g(x), expected):.0e}" for g in gradients)
        print(f"| {gap:g} | {errors} |")


if __name__ == "__main__":
    main()
