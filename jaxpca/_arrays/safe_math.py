"""Arithmetic that is safe at zero and at any scale, for JAX and NumPy arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxpca._arrays.control_flow import define_custom_jvp
from jaxpca._arrays.namespace import is_numpy_active, stop_gradient, xp

# A sequential sum of this many terms stays within three units in the last place.
MAX_SEQUENTIAL_TERMS = 128


def get_machine_epsilon(x: Array) -> float:
    """The spacing of `x`'s dtype at 1."""
    return float(np.finfo(x.dtype).eps)


def floor_to_power_of_two(x: Array) -> Array:
    """The power of two at or below `x >= 0`, and 1 for zero. Division by it is exact."""
    info = np.finfo(x.dtype)
    # Both the result and its reciprocal must be normal: subnormals are flushed to zero.
    x = stop_gradient(x)
    x = xp.where(x > 0, xp.minimum(xp.maximum(x, info.tiny), 1 / info.tiny), 1)
    return (x.view(f"int{info.bits}") >> info.nmant << info.nmant).view(x.dtype)


@define_custom_jvp
def safe_divide(a: Array, b: Array) -> Array:
    """`a / b` for `b >= 0`, and 0 where `b` is 0."""
    return _divide(a, b)


def _divide(a: Array, b: Array) -> Array:
    return xp.where(b == 0, 0, a / xp.where(b == 0, 1, b))


@safe_divide.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # JAX's own rule holds 1 / b², which overflows long before a / b does.
    quotient = safe_divide(*primals)
    return quotient, _divide(tangents[0] - quotient * tangents[1], primals[1])


def safe_sqrt(x: Array) -> Array:
    """The square root, with value and derivative 0 where `x <= 0`."""
    return xp.where(x <= 0, 0, xp.sqrt(xp.where(x <= 0, 1, x)))


def safe_hypot(a: Array, b: Array) -> Array:
    """`sqrt(a² + b²)` without overflow, and with finite derivatives at the origin."""
    scale = floor_to_power_of_two(xp.maximum(abs(a), abs(b)))
    return safe_sqrt((a / scale) ** 2 + (b / scale) ** 2) * scale


def sum_along(x: Array, axis: int) -> Array:
    """The sum over an axis that may be long. NumPy adds pairwise only along a contiguous one."""
    if is_numpy_active() and x.shape[axis] > MAX_SEQUENTIAL_TERMS:
        return np.ascontiguousarray(xp.moveaxis(x, axis, -1)).sum(-1)
    return x.sum(axis)


def safe_norm(x: Array, axis: int = -1) -> Array:
    """The Euclidean norm along an axis, without overflow."""
    scale = floor_to_power_of_two(abs(x).max(axis, keepdims=True, initial=0))
    return safe_sqrt(sum_along((x / scale) ** 2, axis)) * scale.squeeze(axis)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and its exact rounding error (Knuth)."""
    total = a + b
    b_rounded = total - a
    return total, (a - (total - b_rounded)) + (b - b_rounded)


def cast_to_float64(tree: Any) -> Any:
    """`tree` with its float32 leaves in float64, in NumPy or if x64 is enabled."""

    def cast_leaf(leaf: Array) -> Array:
        return leaf.astype(float) if getattr(leaf, "dtype", None) == np.float32 else leaf

    return jax.tree.map(cast_leaf, tree)


def split_rounded(x: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """`x` rounded to the precision of `dtype`, and the rounding error, both in its own dtype."""
    if is_numpy_active():
        rounded = x.astype(dtype).astype(x.dtype)
    else:
        # XLA may remove a cast and its inverse.
        rounded = lax.reduce_precision(x, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
    return rounded, x - rounded


def sum_tails(x: Array) -> Array:
    """The cumulative sum from the end of the first axis."""
    return x[::-1].cumsum(0)[::-1]
