"""Control over XLA's fusion and vectorization on a CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._arrays.batching import is_sharded, with_vmap_rule
from jaxpca._arrays.control_flow import is_any_in_batch
from jaxpca._arrays.namespace import is_numpy_active
from jaxpca._arrays.safe_math import MAX_SEQUENTIAL_TERMS

T = TypeVar("T")

# From this size on, a batch fills the vector registers several times over.
MIN_VECTORIZED_BATCH = 64


def materialize(tree: T) -> T:
    """`tree`, which must be finite, written to memory once and not fused into each of its users.

    XLA's CPU compiler removes `optimization_barrier` before it fuses, so this uses a conditional.
    """

    def pass_through_branch(tree: T) -> T:
        leaf = jax.tree.leaves(tree)[0]
        condition = is_any_in_batch(lax.stop_gradient(leaf[(0,) * leaf.ndim]) != jnp.inf)
        return lax.cond(condition, lambda: tree, lambda: jax.tree.map(jnp.zeros_like, tree))

    if is_numpy_active():
        return tree
    return lax.platform_dependent(tree, cpu=pass_through_branch, default=lambda tree: tree)


def sum_in_one_loop(terms: list[Array]) -> list[Array]:
    """The sum of each over its first axis, in one plain loop that fuses with their computation."""
    zeros = [jnp.zeros((), term.dtype) for term in terms]

    def sum_axis(parts: list[Array], axis: int) -> list[Array]:
        return lax.reduce(parts, zeros, lambda a, b: list(map(jnp.add, a, b)), (axis,))

    length = len(terms[0])
    if length <= MAX_SEQUENTIAL_TERMS:
        return sum_axis(terms, 0)
    run_count = -(-length // MAX_SEQUENTIAL_TERMS)
    remainder = length % run_count
    runs = [term[remainder:].reshape(run_count, -1, *term.shape[1:]) for term in terms]
    totals = sum_in_one_loop(sum_axis(runs, 1))
    if remainder:
        totals = list(map(jnp.add, totals, sum_in_one_loop([term[:remainder] for term in terms])))
    return totals


def map_in_slices(function: Callable[..., T], slice_size: int) -> Callable[..., T]:
    """`function`, which `vmap` runs on `slice_size` batch elements at a time, to stay in cache."""

    def map_slices(batch_size: int, call: Callable[..., Any], batch: list[Any]) -> T:
        if batch_size < 2 * slice_size or is_sharded(batch):
            return jax.vmap(call)(batch)
        length = -(-batch_size // (batch_size // slice_size))
        length += -length % 8 if length > MIN_VECTORIZED_BATCH else 0  # whole registers

        # The last slice overlaps the one before, where `lax.map` would copy the batch.
        def compute_slice(index: Array, result: T) -> T:
            start = jnp.minimum(index * length, batch_size - length)
            update = compute([lax.dynamic_slice_in_dim(leaf, start, length) for leaf in batch])
            write = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            return jax.tree.map(write, result, update)

        compute = jax.jit(jax.vmap(call))  # so that it is traced once
        zeros = jax.tree.map(
            lambda leaf: jnp.zeros_like(leaf, shape=(batch_size, *leaf.shape[1:])),
            compute([leaf[:length] for leaf in batch]),  # only its type is used
        )
        return lax.fori_loop(0, -(-batch_size // length), compute_slice, zeros)

    return with_vmap_rule(function, map_slices)
