"""The named axes of `vmap`, `pmap` and `shard_map`."""

import math
from collections.abc import Hashable
from functools import partial
from itertools import filterfalse
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def get_axis_names(axis_name: Any) -> tuple[Hashable, ...]:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def count_rows(local_count: int, axis_names: tuple[Hashable, ...]) -> int:
    return local_count * math.prod(map(lax.axis_size, axis_names))


def is_device_axis(name: Hashable) -> bool:
    """Whether it belongs to `shard_map` or `pmap`, and not to `vmap`."""
    return name in jax.sharding.get_abstract_mesh().manual_axes


def gather_over_vmap_axes(tree: T, axis_names: tuple[Hashable, ...]) -> T:
    """Each leaf, concatenated along axis 0 over those of `axis_names` that belong to `vmap`.

    The gather needs no communication, and avoids a separate product for each batch element.
    """
    for name in filterfalse(is_device_axis, axis_names):
        tree = jax.tree.map(partial(lax.all_gather, axis_name=name, tiled=True), tree)
    return tree


def gather_replicated(x: Array, axis_names: tuple[Hashable, ...]) -> Array:
    """Each device's `x` along a new first axis. Unlike `all_gather`'s, its type is replicated."""
    stack = jnp.zeros((count_rows(1, axis_names), *x.shape), x.dtype)
    return lax.psum(stack.at[lax.axis_index(axis_names)].set(x), axis_names)


def broadcast_from(x: Array, axis_names: tuple[Hashable, ...], index: Array) -> Array:
    """The `x` of the device at `index`, replicated."""
    return lax.psum(jnp.where(lax.axis_index(axis_names) == index, x, 0), axis_names)
