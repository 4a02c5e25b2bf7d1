"""Data of a known rank."""

import numpy as np

TALL, WIDE = (300, 30), (30, 300)


def generate_low_rank(shape, rank, *, noise=0.3, seed=0):
    rng = np.random.default_rng(seed)
    n, d = shape
    signal = rng.standard_normal((n, rank)) @ rng.standard_normal((rank, d))
    return (signal + noise * rng.standard_normal(shape) + 5).astype(np.float32)
