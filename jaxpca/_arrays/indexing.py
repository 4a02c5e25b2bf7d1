"""Slices and updates at static or traced indices, for JAX and NumPy arrays."""

import math
from typing import Any

import numpy as np
from jax import Array, lax

from jaxpca._arrays.namespace import is_numpy_active, xp

Start = int | Array
# A device that shares host memory reads a buffer with this alignment in place, and copies others.
_ALIGNMENT = 64


def slice_rows(x: Array, start: Start, size: int, axis: int = 0) -> Array:
    """`size` entries from `start`, along the first axis or the second."""
    if not (is_numpy_active() or isinstance(start, int | np.integer)):
        return lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)
    return x[:, start : start + size] if axis else x[start : start + size]


def write_block(x: Any, block: Array, *starts: Start) -> Array:
    """`x` with `block` at `starts` along the leading axes. NumPy updates `x` in place."""
    if is_numpy_active():
        x[tuple(slice(i, i + size) for i, size in zip(starts, block.shape, strict=False))] = block
        return x
    zero = 0 * sum(starts)  # all indices must have one dtype
    indices = [zero + start for start in starts] + [zero] * (x.ndim - len(starts))
    return lax.dynamic_update_slice(x, block, indices, allow_negative_indices=False)


def find_largest(values: Array, count: int) -> Array:
    """The indices of the `count` largest values, from the largest. Ties keep their order."""
    if is_numpy_active():
        return xp.argsort(-values, stable=True)[:count]
    return lax.top_k(values, count)[1]


def allocate_like(x: Array, shape: tuple[int, ...]) -> Array:
    """An array for `write_block` to fill. One from NumPy becomes a JAX array without a copy."""
    return allocate_aligned(shape, x.dtype) if is_numpy_active() else xp.zeros_like(x, shape=shape)


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    byte_count = math.prod(shape) * dtype.itemsize
    buffer = np.empty(byte_count + _ALIGNMENT, np.uint8)
    skip = -buffer.ctypes.data % _ALIGNMENT
    return buffer[skip : skip + byte_count].view(dtype).reshape(shape)
