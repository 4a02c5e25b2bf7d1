"""Branches and loops that behave under `vmap`, `shard_map` and differentiation."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import take_current_trace

from jaxpca._arrays.namespace import is_numpy_active, xp

T = TypeVar("T")

with jax.core.eval_context(), take_current_trace() as _EVALUATION:
    pass


def select_tree(condition: Array, if_true: T, if_false: T) -> T:
    """`where` over two pytrees of the same structure."""
    return jax.tree.map(lambda a, b: xp.where(condition, a, b), if_true, if_false)


def recompute_where(condition: Array, compute: Callable[[], T], current: T) -> T:
    """`compute()` if `condition`, else `current`.

    Under `vmap` a plain `cond` would always compute. This does so only if the condition holds for
    some batch element.
    """
    if is_numpy_active():
        return compute() if condition else current
    return lax.cond(
        is_any_in_batch(condition),
        lambda: select_tree(condition, compute(), current),
        lambda: select_tree(condition, current, current),
    )


def run_while_loop(should_continue: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`, also in NumPy. The initial condition must depend on the data."""
    condition = should_continue(state)
    if not is_numpy_active():
        # Inside `shard_map`, a carry has to vary across devices from the start if it ever will.
        return lax.while_loop(should_continue, step, select_tree(condition, state, state))
    while should_continue(state):
        state = step(state)
    return state


def run_for_loop(count: Array | int, step: Callable[[Any, T], T], state: T) -> T:
    """`lax.fori_loop` from 0, also in NumPy."""
    if not is_numpy_active():
        return lax.fori_loop(0, count, step, state)
    for index in range(count):
        state = step(index, state)
    return state


def run_scan(step: Callable[[T, Any], tuple[T, Any]], state: T, inputs: Any) -> tuple[T, Any]:
    """`lax.scan` over a sequence of arrays, also in NumPy."""
    if not is_numpy_active():
        return lax.scan(step, state, inputs)
    outputs = []
    for items in zip(*inputs, strict=True):
        state, output = step(state, items)
        outputs.append(output)
    return state, jax.tree.map(lambda *leaves: np.stack(leaves), *outputs)


def map_sequentially(function: Callable[..., Array], *arrays: Array) -> Array:
    """`lax.map` over the first axis of each array, also in NumPy."""
    return run_scan(lambda _, items: (None, function(*items)), None, arrays)[1]


def differentiate_as(plain: Callable[..., T], fast: Callable[..., T], *args: Any) -> T:
    """The value of `fast(*args)` with the derivatives of `plain`, an equal function."""
    if is_numpy_active():
        return fast(*args)
    function = jax.custom_jvp(fast)

    @function.defjvp
    def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[T, T]:
        return function(*primals), jax.jvp(plain, primals, tangents)[1]

    return function(*args)


class _CustomJvp(jax.custom_jvp[T]):
    def __call__(self, *args: Any, **kwargs: Any) -> T:
        return (self.fun if is_numpy_active() else super().__call__)(*args, **kwargs)


def define_custom_jvp(function: Callable[..., T], **options: Any) -> jax.custom_jvp[T]:
    """`jax.custom_jvp`, which NumPy bypasses."""
    return _CustomJvp(function, **options)


def is_traced(tree: Any) -> bool:
    """Whether any leaf is a tracer, so that its value is not available."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


@jax.custom_batching.custom_vmap
def is_any_in_batch(flag: Array) -> Array:
    """`flag`, or under `vmap` whether it is set for any batch element."""
    return flag


@is_any_in_batch.def_vmap
def _(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return is_any_in_batch(flags.any()), False


def fetch_value(x: Any) -> np.ndarray:
    """A concrete result's value. `np.asarray` alone blocks forever after a failed allocation."""
    return np.asarray(x.block_until_ready() if isinstance(x, Array) else x)


def fetch_values(tree: T) -> T:
    """`tree` with NumPy arrays for its JAX arrays. On a CPU they share their memory."""

    def fetch_leaf(leaf: Any) -> Any:
        is_numeric = isinstance(leaf, Array) and isinstance(leaf.dtype, np.dtype)  # not a key
        return fetch_value(leaf) if is_numeric else leaf

    return jax.tree.map(fetch_leaf, tree)


def is_jit_disabled() -> bool:
    return jax.config.jax_disable_jit  # type: ignore[attr-defined]


def is_concrete(tree: Any) -> bool:
    """Whether this process can read the value of every leaf."""
    leaves = jax.tree.leaves(tree)
    return not is_traced(leaves) and all(
        getattr(leaf, "is_fully_addressable", True) for leaf in leaves
    )


def is_tracing() -> bool:
    """Whether the caller runs inside any transformation, even if its own arguments are concrete."""
    with take_current_trace() as trace:
        return trace is not _EVALUATION
