"""Refitting slowly drifting data under `jit`: python -m benchmarks.warm_start"""

from functools import partial

import jax
import jax.numpy as jnp

import jaxpca
from benchmarks.data import generate_decaying
from benchmarks.timing import describe_hardware, measure_medians, time_once
from jaxpca.solvers import Randomized

SHAPES = [(4_096, 1_024, 8), (8_192, 2_048, 16), (10_000, 4_000, 20)]
DRIFT = 0.01


def iterate_plainly(x, pca):
    centered = x - x.mean(0)
    return jnp.linalg.qr(centered.T @ (centered @ pca.components.T))[0]


def main():
    print(
        describe_hardware(),
        f"\n\n| data | cold ms | warm ms | one pass ms | plain QR step ms |\n{'|---' * 5}|",
    )
    for n, d, k in SHAPES:
        x = jnp.asarray(generate_decaying(n, d))
        previous = jaxpca.fit(x + DRIFT * generate_decaying(n, d, seed=1), k)
        functions = [
            lambda x, pca, k=k: jaxpca.fit(x, k),
            lambda x, pca, k=k: jaxpca.fit(x, k, initial=pca),
            lambda x, pca, k=k: jaxpca.fit(
                x, k, initial=pca, solver=Randomized(power_iterations=1)
            ),
            iterate_plainly,
        ]
        calls = [partial(jax.jit(function), x, previous) for function in functions]
        for call in calls:
            time_once(call)
        print(
            f"| {n:,} × {d:,}, k = {k} |",
            *(f"{1e3 * seconds:.0f} |" for seconds in measure_medians(calls)),
        )


if __name__ == "__main__":
    main()
