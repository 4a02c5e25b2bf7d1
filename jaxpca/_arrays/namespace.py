"""One implementation for JAX and for NumPy, which runs eager calls on host data without compiling.

Code that uses `xp` must give each new array its dtype, since NumPy's default is float64, and must
not update an argument in place.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import lax


class _Namespace(threading.local):
    """`numpy` inside `use_numpy`, and otherwise `jax.numpy`."""

    module: Any = jnp

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


_namespace = _Namespace()
if TYPE_CHECKING:
    xp = jnp
else:
    xp = _namespace


def is_numpy_active() -> bool:
    return _namespace.module is np


@contextmanager
def use_numpy(is_active: bool = True) -> Iterator[None]:
    """Switch `xp` in this thread. Like JAX, NumPy then gives NaN and inf without a warning."""
    previous, _namespace.module = _namespace.module, np if is_active else jnp
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _namespace.module = previous


def stop_gradient(tree: Any) -> Any:
    return tree if is_numpy_active() else lax.stop_gradient(tree)


def prevent_constant_folding(x: Any) -> Any:
    """XLA would reduce a constant, such as a mask, while compiling, at up to 30 µs an entry."""
    return x if is_numpy_active() else lax.optimization_barrier(x)
