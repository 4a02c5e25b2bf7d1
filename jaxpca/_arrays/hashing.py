"""Pseudorandom numbers from an integer hash of each position.

They are the same in JAX and NumPy, and compile many times faster than `jax.random`.
"""

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxpca._arrays.namespace import xp


def derive_seed(key: Array) -> Array:
    """A seed for the functions below, from a PRNG key."""
    return jax.random.bits(key, dtype=np.uint32)


def generate_hashed_bits(shape: tuple[int, ...], seed: ArrayLike = 0) -> Array:
    """A matrix of uint32."""
    rows, columns = (xp.arange(size, dtype=np.uint32) for size in shape)
    # The seed goes in first, or a loop would keep the whole table of positions in memory.
    offset = (xp.asarray(seed).astype(np.uint32) + 1) * np.uint32(0x9E3779B9)
    bits = (rows * shape[1] + offset)[:, None] + columns[None, :]
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 16)) * np.uint32(multiplier)
    return bits


def generate_hashed_uniform(shape: tuple[int, ...], dtype: DTypeLike, seed: ArrayLike = 0) -> Array:
    """A matrix of numbers in [-1, 1)."""
    return (generate_hashed_bits(shape, seed) >> 8).astype(dtype) * 2.0**-23 - 1
