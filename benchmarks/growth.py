"""How the time and memory of `fit` grow with ten times the rows, and ten times the columns."""

from functools import partial

import jax.numpy as jnp

import jaxpca
from benchmarks.data import generate_decaying
from benchmarks.timing import count_compiled_bytes, describe_hardware, measure_medians, time_once

K = 10
SHAPES = [
    (20_000, 100),
    (200_000, 100),
    (20_000, 1_000),
    (300, 10_000),
    (3_000, 10_000),
    (300, 100_000),
]


def main():
    print(f"{describe_hardware()}\n\n| n | d | input MB | ms | extra MB |\n{'|---' * 5}|")
    fit = partial(jaxpca.fit, n_components=K)
    for n, d in SHAPES:
        x = jnp.asarray(generate_decaying(n, d))
        time_once(partial(fit, x))
        (seconds,) = measure_medians([partial(fit, x)], 3)
        cells = n, d, x.nbytes / 1e6, 1e3 * seconds, count_compiled_bytes(fit, x) / 1e6
        print(f"| {' | '.join(f'{cell:,.0f}' for cell in cells)} |")


if __name__ == "__main__":
    main()
