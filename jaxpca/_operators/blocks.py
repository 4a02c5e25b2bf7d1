"""Passes over a matrix in blocks, so that its centered copy never exists whole."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax

from jaxpca._arrays.control_flow import is_jit_disabled, run_for_loop
from jaxpca._arrays.indexing import Start, allocate_like, write_block
from jaxpca._arrays.namespace import is_numpy_active, xp
from jaxpca._arrays.safe_math import MAX_SEQUENTIAL_TERMS, two_sum
from jaxpca._backends.default import Layout
from jaxpca._backends.dispatch import get_backend

T = TypeVar("T")

_MIN_BLOCK_LENGTH, _BLOCK_ALIGNMENT = 16, 64


def reduce_blocks(
    layout: Layout,
    step: Callable[[Any, Start, int], T],
    *,
    axis: int = 0,
    is_compute_bound: bool = False,
    min_length: int = _MIN_BLOCK_LENGTH,
) -> T:
    """Run `carry = step(carry, start, size)` over blocks of rows, or of columns.

    The first carry is `None`. The first block's `start` is static.
    """
    backend, length = get_backend(), layout.shape[axis]
    block_length = backend.get_block_length(layout, axis, is_compute_bound)
    # A loop over sharded rows would gather them.
    if block_length is None or layout.shard_count > 1:
        return step(None, 0, length)
    block_length = max(block_length, min_length)
    alignment = _BLOCK_ALIGNMENT if block_length >= 4 * _BLOCK_ALIGNMENT else 8
    block_length += -block_length % alignment
    count = length // block_length
    if count < 2:
        return step(None, 0, length)
    size = length // count // alignment * alignment
    count = length // size
    first_size = length - (count - 1) * size
    carry = step(None, 0, first_size)
    is_unrolled = (backend.has_costly_loops or is_jit_disabled()) and not is_numpy_active()
    if not is_unrolled or layout.is_sparse:
        return run_for_loop(
            count - 1, lambda i, carry: step(carry, first_size + i * size, size), carry
        )
    start = xp.asarray(first_size)
    for _ in range(count - 1):
        # Each block waits for the one before, so that only one is in memory.
        previous, start = lax.optimization_barrier((carry, start))
        carry, start = step(previous, start, size), start + size
        if layout.is_out_of_core:
            # The next transfer then overlaps this block's computation, and no more are queued.
            jax.block_until_ready(previous)
    return carry


def sum_blocks(layout: Layout, get_term: Callable[[Start, int], T], **options: Any) -> T:
    """The sum of `get_term(start, size)` over the blocks, compensated if they are many."""
    length = layout.shape[options.get("axis", 0)]

    def accumulate(carry: tuple[T, T] | None, start: Start, size: int) -> tuple[T, T]:
        term = get_term(start, size)
        if carry is None:
            return term, jax.tree.map(lambda leaf: xp.zeros_like(leaf), term)
        total, error = carry
        if length > MAX_SEQUENTIAL_TERMS * size:
            error = jax.tree.map(lambda a, b, c: c + two_sum(a, b)[1], total, term, error)
        return jax.tree.map(xp.add, total, term), error

    return jax.tree.map(lambda a, b: a + b, *reduce_blocks(layout, accumulate, **options))


def concatenate_blocks(
    layout: Layout, get_block: Callable[[Start, int], Array], *, axis: int = 0
) -> Array:
    """The results of `get_block(start, size)`, joined along that axis."""
    length = layout.shape[axis]

    def append_block(result: Array | None, start: Start, size: int) -> Array:
        block = get_block(start, size)
        if size == length:
            return block
        if result is None:
            result = allocate_like(block, (*block.shape[:axis], length, *block.shape[axis + 1 :]))
        return write_block(result, block, *[0] * axis, start)

    return reduce_blocks(layout, append_block, axis=axis)
