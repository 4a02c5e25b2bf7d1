"""NumPy arrays and memory maps, read with as little copying as their size and type allow."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxpca._arrays.indexing import Start, allocate_aligned
from jaxpca._arrays.namespace import is_numpy_active
from jaxpca._backends.default import Layout
from jaxpca._backends.dispatch import get_default_backend
from jaxpca._operators.dense import Matrix, choose_sample_rows

# Smaller arrays are copied faster than they are inspected.
_MIN_INSPECTED_BYTES = 2**18
# A larger array is converted again in each pass, which needs no memory.
_MAX_CONVERTED_ENTRIES = 2**22
_ORIGIN_ROW_COUNT = 16


def subtract(x: Any, origin: Any, float_type: Any) -> Any:
    """`x - origin[0] - origin[1]` for a NumPy or JAX array, keeping integers' low digits."""
    origin = origin.astype(float_type).reshape(2, *[1] * (x.ndim - 1), -1)
    if x.dtype.kind == "f":
        return x - origin[0] - origin[1]
    # Both halves of an integer convert exactly, as the whole may not.
    low = x & 0xFFF
    return ((x - low).astype(float_type) - origin[0] - origin[1]) + low.astype(float_type)


def estimate_central_point(x: np.ndarray, weights: Any, dtype: np.dtype) -> np.ndarray:
    """The medians of a few rows spread evenly by weight, as a high and a low part."""
    rows = choose_sample_rows(len(x), weights, _ORIGIN_ROW_COUNT)
    sample = np.sort(x[rows], axis=0).astype(np.float64)
    # Padding may hold anything, and under traced weights it cannot be told from data.
    is_finite = abs(sample) <= np.finfo(dtype).max
    middle = np.maximum(is_finite.sum(0) - 1, 0) // 2 + is_finite.argmax(0)
    point = np.where(is_finite, sample, 0)[middle, np.arange(x.shape[1])]
    high = point.astype(dtype)
    return np.stack([high, (point - high).astype(dtype)])


def convert(x: np.ndarray, origin: np.ndarray | None, dtype: np.dtype) -> np.ndarray:
    """An aligned copy of `x - origin` in `dtype`, rounded only after the subtraction."""
    result = allocate_aligned(x.shape, dtype)
    # What overflows here is reported later, with its position.
    with np.errstate(over="ignore", invalid="ignore"):
        if origin is None:
            np.copyto(result, x, casting="unsafe")
        elif x.dtype.kind == "f":
            np.subtract(x, origin.sum(0, dtype=x.dtype.type), out=result, casting="unsafe")
        else:
            step = max(_MIN_INSPECTED_BYTES // (8 * x.shape[-1]), 1)
            for i in range(0, len(x), step):
                result[i : i + step] = subtract(x[i : i + step], origin, np.float64)
    return result


def to_numpy_argument(x: np.ndarray, origin: np.ndarray | None, dtype: np.dtype) -> Any:
    """`x - origin` for a function that runs in NumPy: an array or a `Matrix`."""
    if origin is None and x.dtype == dtype:
        return x
    if x.size <= _MAX_CONVERTED_ENTRIES:
        return convert(x, origin, dtype)
    return HostMatrix(HostSource(x, origin, dtype))


def to_device_argument(
    x: np.ndarray, origin: np.ndarray | None, dtype: np.dtype, *, is_eager: bool
) -> Any:
    """The same for a compiled function.

    `is_eager` says that the call ends before the caller continues, so `x` may be read in place.
    """
    is_converted = origin is None and x.dtype == dtype
    if not is_eager:
        return x if is_converted and x.nbytes < _MIN_INSPECTED_BYTES else convert(x, origin, dtype)
    if x.size * dtype.itemsize >= get_default_backend().get_max_resident_bytes():
        return HostMatrix(HostSource(x, origin, dtype))
    # Once, for all the stages of a fit.
    return jax.device_put(x if is_converted else convert(x, origin, dtype))


@dataclass(frozen=True, eq=False)
class HostSource:
    """The arrays of a `HostMatrix`, hashed by identity."""

    array: np.ndarray
    origin: np.ndarray | None
    dtype: np.dtype


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HostMatrix(Matrix):
    """An array that stays on the host, and is converted a block at a time.

    For a device the code runs uncompiled, and transfers each block asynchronously.
    """

    source: HostSource = field(metadata={"static": True})

    @property
    def layout(self) -> Layout:
        return Layout(self.source.array.shape, self.source.array.size, is_out_of_core=True)

    def get_rows(self, start: Start, size: int) -> Array:
        return self._read_block(slice(int(start), int(start) + size), slice(None))

    def get_columns(self, start: Start, size: int) -> Array:
        return self._read_block(slice(None), slice(int(start), int(start) + size))

    def _read_block(self, rows: slice, columns: slice) -> Any:
        source = self.source
        origin = None if source.origin is None else source.origin[:, columns]
        block = convert(source.array[rows, columns], origin, source.dtype)
        return block if is_numpy_active() else jax.device_put(block)
