"""Float32 QR of many rows as a tree of short factorizations, for hardware without float64.

Over thousands of equal terms, the rounding of one long reflection does not cancel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpca._arrays.hashing import generate_hashed_uniform
from jaxpca._arrays.products import matmul
from jaxpca._arrays.safe_math import get_machine_epsilon
from jaxpca._backends import lapack

# On indicator columns, a float32 QR of 3,000 rows left null values at 1.7 times their tolerance.
MAX_FLOAT32_ROWS = 512
# In eps. Its singular values stay under a tenth of the rank tolerance.
_DITHER = 2


def add_dither(rows: Array) -> Array:
    """Noise in the last digit.

    Exact copies leave ever smaller remainders, whose squares underflow and corrupt the reflections.
    """
    noise = generate_hashed_uniform(rows.shape, rows.dtype)
    return rows + rows * noise * _DITHER * get_machine_epsilon(rows)


def compute_tree_svd(svd: Callable[[Array], Any], matrix: Array) -> Any:
    """`svd(matrix)`, after its rows are reduced block by block."""
    n, d = matrix.shape
    length = max(MAX_FLOAT32_ROWS, 4 * d)
    if n < 2 * length:
        return svd(matrix)
    blocks, remainder = jnp.split(matrix, [n - n % length])
    q, r = jax.vmap(partial(lapack.qr, mode="reduced"))(add_dither(blocks).reshape(-1, length, d))
    u, s, vt = compute_tree_svd(svd, jnp.concat([r.reshape(-1, d), remainder]))
    u_blocks, u_remainder = jnp.split(u, [len(r) * d])
    return jnp.concat([matmul(q, u_blocks.reshape(r.shape)).reshape(-1, d), u_remainder]), s, vt
