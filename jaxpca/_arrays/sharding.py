"""Sharding of rows over a device mesh."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array
from jax.sharding import AxisType, PartitionSpec

from jaxpca._arrays.namespace import is_numpy_active

T = TypeVar("T")

REPLICATED = PartitionSpec()


def count_shards(x: Array) -> int:
    """The maximum number of shards of `x`. Inside `shard_map`, `x` is a local shard."""
    if is_numpy_active():
        return 1
    mesh = jax.typeof(x).sharding.mesh
    axes = zip(mesh.axis_sizes, mesh.axis_types, strict=True)
    return math.prod(size for size, axis_type in axes if axis_type != AxisType.Manual)


def get_row_spec(x: Any) -> PartitionSpec:
    """How the leading axes of `x` are sharded over explicit mesh axes."""
    if not isinstance(x, Array):
        return REPLICATED
    return PartitionSpec(*tuple(jax.typeof(x).sharding.spec)[: x.ndim - 1])


def with_automatic_axes(function: Callable[..., T], *args: Any, out: Any = REPLICATED) -> T:
    """Call `function` with explicit mesh axes made automatic, and its result sharded as `out`.

    Products inside `function` then need no output sharding.
    """
    if is_numpy_active():
        return function(*args)
    for leaf in jax.tree.leaves(args):
        mesh = jax.typeof(leaf).sharding.mesh
        if mesh.explicit_axes:
            with jax.sharding.use_abstract_mesh(mesh):
                auto_sharded_function = jax.sharding.auto_axes(
                    function, axes=mesh.explicit_axes, out_sharding=out
                )
                return auto_sharded_function(*args)
    return function(*args)
