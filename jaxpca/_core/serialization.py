"""Models under other libraries' serialization: pickle, and `flax.serialization`.

JAX silently rounds a float64 array that it unpickles with x64 off.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_flax_registered_types: set[type] = set()


def require_x64(description: str) -> None:
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise ValueError(
            f"{description} in float64, which JAX would round to float32. "
            'Call jax.config.update("jax_enable_x64", True) first.'
        )


def reduce_with_x64_check(tree: Any, fields: dict[str, Any]) -> tuple[Callable[..., Any], Any]:
    """The result of `__reduce__`, for a pytree whose constructor takes `fields`."""
    leaves = jax.tree.leaves(tree)
    needs_x64 = any(isinstance(leaf, jax.Array) and leaf.dtype == np.float64 for leaf in leaves)
    return restore, (type(tree), fields, needs_x64)


def restore(constructor: type, fields: dict[str, Any], needs_x64: bool) -> Any:
    """Pickles refer to this function by its module and name."""
    if needs_x64:
        require_x64(f"The pickle holds a {constructor.__name__}")
    return constructor(**fields)


def register_with_flax(pytree_type: type) -> None:
    """Register `pytree_type` with `flax.serialization`, if the program has imported Flax."""
    if pytree_type in _flax_registered_types or "flax.serialization" not in sys.modules:
        return
    _flax_registered_types.add(pytree_type)

    def restore_leaves(target: Any, state: dict[str, Any]) -> Any:
        leaves = [state[name] for name in name_leaves(target)]
        return jax.tree.unflatten(jax.tree.structure(target), leaves)

    sys.modules["flax.serialization"].register_serialization_state(
        pytree_type, name_leaves, restore_leaves
    )


def name_leaves(tree: Any) -> dict[str, Any]:
    """The leaves by their paths, such as `recent.factor`. Files hold them as keys."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
