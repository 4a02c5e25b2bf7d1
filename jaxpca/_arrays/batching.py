"""Custom `vmap` rules, for work that should not run on the whole batch. They have no derivative."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._arrays.control_flow import is_traced, recompute_where, run_while_loop

T = TypeVar("T")

# `recompute_batch_elements` gathers the inverse of this fraction of a batch at a time.
_GROUP_COUNT = 16


def with_vmap_rule(function: Callable[..., T], rule: Callable[..., T]) -> Callable[..., T]:
    """`function`, which under `vmap` is replaced by `rule(batch_size, call, batched_leaves)`.

    `call(leaves, function=function)` passes it `leaves` in place of the batched arguments.
    """
    # `custom_vmap` would pass the defaults of `function`'s own signature as further operands.
    wrapped = jax.custom_batching.custom_vmap(lambda *args: function(*args))

    @wrapped.def_vmap
    def _(batch_size: int, is_batched: list[Any], *args: Any) -> tuple[T, Any]:
        leaves, structure = jax.tree.flatten(args)
        pairs = list(zip(leaves, jax.tree.leaves(is_batched), strict=True))

        def call(replacements: list[Any], function: Callable[..., T] = function) -> T:
            remaining = iter(replacements)
            merged = [next(remaining) if flag else leaf for leaf, flag in pairs]
            return function(*jax.tree.unflatten(structure, merged))

        result = rule(batch_size, call, [leaf for leaf, flag in pairs if flag])
        return result, jax.tree.map(lambda _: True, result)

    return wrapped


def stack_arguments(call: Callable[..., Any], batch: list[Any]) -> Any:
    """In a rule of `with_vmap_rule`, all the arguments, each with a batch axis."""
    return jax.vmap(partial(call, function=lambda *args: args))(batch)


def recompute_batch_elements(
    condition: Array, compute: Callable[..., T], current: T, *args: Any
) -> T:
    """`recompute_where` with `compute(*args)`, for which `vmap` gathers the selected elements.

    One ill-conditioned data set among thousands then does not make them all take a fallback.
    """

    def recompute(condition: Array, current: T, *args: Any) -> T:
        return recompute_where(condition, partial(compute, *args), current)

    def gather_groups(batch_size: int, call: Callable[..., Any], batch: list[Any]) -> T:
        if batch_size < _GROUP_COUNT or is_sharded(batch):
            return jax.vmap(call)(batch)

        def recompute_group(state: tuple[Array, T]) -> tuple[Array, T]:
            pending, result = state
            group = lax.top_k(pending.astype(jnp.float32), -(-batch_size // _GROUP_COUNT))[1]
            update = jax.vmap(call)([leaf[group] for leaf in batch])
            result = jax.tree.map(lambda old, new: old.at[group].set(new), result, update)
            return pending.at[group].set(False), result

        initial_state = stack_arguments(call, batch)[:2]
        return run_while_loop(lambda state: state[0].any(), recompute_group, initial_state)[1]

    if not is_traced(condition):
        return compute(*args) if condition else current
    return with_vmap_rule(recompute, gather_groups)(condition, current, *args)


def is_sharded(batch: list[Any]) -> bool:
    """Whether the batch may lie on several devices, where indexing it would gather it."""
    return any(jax.typeof(leaf).sharding.mesh.size > 1 for leaf in batch)
