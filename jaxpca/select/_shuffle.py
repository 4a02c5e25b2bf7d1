"""An independent permutation of every column, without sorting."""

from typing import Any

import numpy as np
from jax import Array

from jaxpca._arrays.control_flow import run_scan
from jaxpca._arrays.hashing import generate_hashed_bits
from jaxpca._arrays.namespace import is_numpy_active, xp

# After `log2(n) + r` rounds, an entry's index is within about 2^-r of uniform. Guarded by
# tests/select/test_resampling.py.
_EXTRA_ROUNDS = 6


def shuffle_rows(rows: Array, count: Array, seed: Array) -> Array:
    """Permute the first `count` entries of each row of `rows`, and leave the others.

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway, 2012): each round pairs `i` with
    `pivot - i`, and a hash of the pair decides whether they swap. Being elementwise, it is many
    times faster than `jax.random.permutation`, and `count` may be traced.
    """
    d, n = rows.shape
    count = count.astype(xp.uint32)
    round_count = n.bit_length() + _EXTRA_ROUNDS
    pivots, salts = generate_hashed_bits((2 * round_count, d), seed).reshape(2, round_count, d, 1)

    def swap_pairs(index: Array, round_parameters: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = round_parameters
        # A negative difference wraps around in uint32, so this is `% count`.
        partner = xp.minimum(pivot - index, pivot - index + count)
        bits = (xp.maximum(index, partner) ^ salt) * xp.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 16)) * xp.uint32(0xC2B2AE35)
        return xp.where(bits >> 31 == 1, partner, index), None

    initial_index = xp.broadcast_to(xp.arange(n, dtype=np.uint32), (d, n))
    index = xp.where(
        initial_index < count,
        run_scan(swap_pairs, initial_index, (pivots % count, salts))[0],
        initial_index,
    )
    options: Any = {} if is_numpy_active() else {"mode": "promise_in_bounds"}
    return xp.take_along_axis(rows, index, axis=1, **options)
