"""`jit` for functions that users call eagerly, with any number of different shapes.

Each kernel of a compiled CPU program takes about three memory maps. Linux allows a process 65,530,
and XLA crashes past that. So the programs share a budget, and are released when it is used up.
"""

import enum
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import jax
import numpy as np

from jaxpca._arrays.control_flow import fetch_values, is_tracing
from jaxpca._arrays.namespace import is_numpy_active, use_numpy

T = TypeVar("T")

_MAX_MAP_COUNT = 40_000
# JAX 0.10's older CPU emitters compile a solver in about half the time. They vectorize less, which
# slows the small programs. Only an outermost `jit` takes options.
_EAGER_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None


class ProgramSize(enum.IntEnum):
    """The memory maps that a typical program takes, measured with JAX 0.10."""

    SMALL = 60  # applies a fit
    MEDIUM = 400  # one solver
    LARGE = 1500  # solvers with their fallbacks


_compiled_functions: list[Any] = []
_map_count = 0


def release_programs() -> None:
    global _map_count
    for function in _compiled_functions:
        function.clear_cache()
    _map_count = 0


def call_in_numpy(function: Callable[..., T], *args: Any) -> T:
    """A function that is written against `xp`, from JAX or NumPy arrays to JAX arrays."""
    with use_numpy():
        result = function(*fetch_values(args))
    return jax.device_put(result)


def jit_within_budget(
    size: ProgramSize, static_argnums: int | tuple[int, ...] = ()
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`jax.jit`, with each trace counted against the budget.

    If an argument has `uses_numpy` set, the function runs in NumPy instead.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @wraps(function)
        def count_trace(*args: Any) -> T:
            global _map_count
            _map_count += size
            return function(*args)

        options = None if size is ProgramSize.SMALL else _EAGER_OPTIONS
        nested = jax.jit(count_trace, static_argnums=static_argnums)
        outermost = jax.jit(count_trace, static_argnums=static_argnums, compiler_options=options)

        @wraps(function)
        def call(*args: Any) -> T:
            if is_numpy_active():
                return function(*args)
            if any(getattr(arg, "uses_numpy", False) for arg in args):
                return call_in_numpy(function, *args)
            if _map_count > _MAX_MAP_COUNT:
                release_programs()
            if any(getattr(arg, "is_out_of_core", False) for arg in args):
                # Python then drives the loops, and sends the device one block at a time.
                with jax.disable_jit():
                    return function(*args)
            return (nested if is_tracing() else outermost)(*args)

        _compiled_functions.extend([nested, outermost])
        return call

    return decorate


def jit_even_in_numpy(function: Callable[..., T]) -> Callable[..., T]:
    """`jit_within_budget` for a function that NumPy cannot run. Its results return to NumPy."""
    compiled = jit_within_budget(ProgramSize.SMALL)(function)

    @wraps(function)
    def call(*args: Any) -> T:
        if not is_numpy_active():
            return function(*args)
        # A formed operator is evaluated in float64, whether or not x64 is enabled.
        has_float64 = any(
            getattr(leaf, "dtype", None) == np.float64 for leaf in jax.tree.leaves(args[1:])
        )
        with use_numpy(False), jax.enable_x64(has_float64 or jax.enable_x64.value):
            return jax.tree.map(np.array, fetch_values(compiled(*args)))

    return call
