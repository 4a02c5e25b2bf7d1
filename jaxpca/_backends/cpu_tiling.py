"""The tiles of a symmetric product on a CPU, since XLA makes no use of symmetry."""

from itertools import accumulate, combinations_with_replacement, pairwise

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

# Narrower strips save operations, but each tile costs as if it were this much wider.
_TILE_OVERHEAD, _MAX_STRIP_COUNT = 20, 7
# Tiles take time to compile, which a product of fewer multiply-adds does not recover.
MIN_TILED_WORK = 2**30
# XLA has one kernel for `a @ b.T`, and until JAX 0.12 another for `a.T @ b`.
_HAS_ONE_KERNEL = jax.__version_info__ >= (0, 12)


def should_transpose(shape: tuple[int, int], dtype: DTypeLike) -> bool:
    """Whether it pays to transpose the blocks of a tall matrix before multiplying them."""
    n, d = shape
    if n <= 4096 and 16 <= d <= (47 if _HAS_ONE_KERNEL else 64):  # as in the products of a `vmap`
        return True
    return d >= 128 if dtype == jnp.float64 else d >= 512 and _HAS_ONE_KERNEL


def choose_strips(size: int, dtype: DTypeLike, *, is_transposed: bool) -> list[tuple[int, int]]:
    """The cheapest index ranges. All but the first are equally wide, and fill whole registers."""

    def estimate_unit_cost(width: int) -> int:
        """In float32, one kernel is faster for multiples of 64, and the other slower."""
        is_fast = (width % 64 == 0) == (is_transposed or _HAS_ONE_KERNEL)
        return 3 if dtype == jnp.float32 and is_fast else 4

    def estimate_cost(widths: list[int]) -> float:
        return sum(
            (a + _TILE_OVERHEAD) * (b + _TILE_OVERHEAD) * max(map(estimate_unit_cost, (a, b)))
            for a, b in combinations_with_replacement(widths, 2)
        )

    choices = [[size]] + [
        [size - count * width] + count * [width]
        for count in range(1, _MAX_STRIP_COUNT)
        for width in range(48 if dtype == jnp.float32 else 32, (size - 16) // count + 1, 16)
    ]
    return list(pairwise(accumulate(min(choices, key=estimate_cost), initial=0)))
