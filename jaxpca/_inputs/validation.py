"""Checks of arguments. Each message names the argument, its value and the fix."""

import numbers
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._arrays.control_flow import is_concrete, is_traced
from jaxpca._inputs.tables import FeatureNames, Table, align_series, is_number, read_frame

_ROW_HINT = "Drop such rows, or in a fit give them weight 0."
NOT_FINITE_HINT = (
    "If NaN marks missing entries, fit with jaxpca.fit_missing or fit_robust(missing=True), and "
    f"fill them with jaxpca.impute. Otherwise {_ROW_HINT.lower()}"
)


def read_table(x: Any, name: str) -> Table:
    """`x` as a NumPy or JAX array of real numbers, not copied if it is one, and its labels."""
    x = _convert_tensors(x)
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(x, list | tuple) and x and isinstance(x[0], pandas.Series):
        x = pandas.DataFrame(list(x))  # rows with labels
    if isinstance(x, list | tuple) and is_traced(x):
        x = jnp.asarray(x)
    is_plain = isinstance(x, Array | np.ndarray | np.generic | list | tuple | int | float)
    if not is_plain and (table := read_frame(x, name)) is not None:
        return table
    if not isinstance(x, Array) and type(x) is not np.ndarray:
        x = _convert_to_numpy(x, name)
    if x.dtype == object:
        x = _convert_objects_to_floats(x, name)
    check_dtype(x.dtype, name)
    return Table(x)


def as_array(x: Any, name: str) -> np.ndarray | Array:
    """The values of `read_table`."""
    return read_table(x, name).values


def _convert_tensors(x: Any) -> Any:
    """A PyTorch tensor, or a list of them, as NumPy arrays. Anything else is returned as it is."""
    # If `x` is a tensor, PyTorch is already imported. The lookup avoids the cost of importing it.
    torch = sys.modules.get("torch")
    if torch and isinstance(x, list | tuple) and x and isinstance(x[0], torch.Tensor):
        return [_convert_tensors(row) for row in x]
    if not (torch and isinstance(x, torch.Tensor)):
        return x
    # NumPy has no bfloat16 or float8, and float32 holds them exactly.
    is_narrow = x.is_floating_point() and x.element_size() < 4
    return (x.float() if is_narrow else x).numpy(force=True)


def check_dtype(dtype: Any, name: str) -> None:
    is_real = any(jnp.issubdtype(dtype, kind) for kind in (np.floating, np.integer, np.bool_))
    if not is_real or dtype.kind == "m":
        raise TypeError(
            f"{name} has dtype {dtype}, but must hold real numbers. "
            "Convert it, or select the numeric columns."
        )


def _convert_to_numpy(x: Any, name: str) -> np.ndarray:
    try:
        array = np.ma.asarray(x) if isinstance(x, list | tuple) else np.asanyarray(x)
    except ValueError as error:
        raise ValueError(
            f"{name} is not a rectangular array. Pad short data sets with rows of weight 0."
        ) from error
    if np.ma.is_masked(array):
        position = _describe_position(np.argwhere(np.ma.getmaskarray(array))[0])
        raise ValueError(
            f"{name} is a masked array, masked at {position}. Mask whole rows with `weights`, "
            f"or pass {name}.filled(nan) to jaxpca.fit_missing."
        )
    return np.asarray(array)


def _convert_objects_to_floats(x: Any, name: str) -> np.ndarray:
    """Lists with `None`, and the `.values` of nullable columns, are arrays of Python objects."""
    value_by_type = {type(value): value for value in x.flat}
    null_types = {
        kind for kind in value_by_type if kind.__name__ in ("NAType", "NoneType") and x.ndim
    }
    non_numeric_types = {
        kind for kind, value in value_by_type.items() if not is_number(value)
    } - null_types
    if non_numeric_types:
        index, value = next((i, v) for i, v in np.ndenumerate(x) if type(v) in non_numeric_types)
        location = f" at {_describe_position(index)}" if index else ""
        raise TypeError(
            f"{name} holds {value!r:.60}{location}, but must hold real numbers. Select the numeric "
            "columns, and mark missing entries with NaN for jaxpca.fit_missing."
        )
    if null_types:
        x = np.frompyfunc(lambda value: np.nan if type(value) in null_types else value, 1, 1)(x)
    return x.astype(np.float64)


def describe_column(index: int, feature_names: FeatureNames | None) -> str:
    return f"column {index}" + ("" if feature_names is None else f" ({feature_names[index]!r})")


def _describe_position(index: Any, feature_names: FeatureNames | None = None) -> str:
    *row, column = (int(i) for i in index)
    if not row:
        return (
            f"entry {column}" if feature_names is None else describe_column(column, feature_names)
        )
    return (
        f"row {row[0] if len(row) == 1 else tuple(row)}, {describe_column(column, feature_names)}"
    )


def check_table(x: Any, name: str = "x", *, sequence_hint: bool = False) -> tuple[int, int]:
    """The shape of data that must have rows and columns."""
    if x.ndim != 2:
        reshape_hint = (
            "name the axes of one in sample_axes" if sequence_hint else "reshape to 2 axes"
        )
        hint = (
            f"Use jax.vmap for many data sets, or {reshape_hint}."
            if x.ndim > 2
            else f"For a single feature pass {name}.reshape(-1, 1)."
        )
        raise ValueError(f"{name} has shape {x.shape}, but must be 2-dimensional. {hint}")
    if 0 in x.shape:
        raise ValueError(f"{name} has shape {x.shape}, but needs at least one row and one column.")
    return x.shape


def check_last_axis(x: Any, size: int, name: str, description: str) -> None:
    if x.ndim == 0 or x.shape[-1] != size:
        raise ValueError(
            f"{name} has shape {x.shape}, but its last axis must hold the {size} {description}."
        )


def check_integer(
    value: Any, name: str, minimum: int, maximum: int | None = None, context: str = ""
) -> int:
    """A static integer in `[minimum, maximum]`."""
    if is_traced(value):
        raise TypeError(
            f"{name} is traced, but must be a static integer. Name it in jit's static_argnames; "
            "jaxpca.truncate(pca, k, keep_shape=True) takes a traced number of components."
        )
    if isinstance(value, Array | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}, but must be an integer.")
    if int(value) < minimum or (maximum is not None and int(value) > maximum):
        valid_range = f"at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} is {value}, but must be {valid_range}{context}.")
    return int(value)


def check_n_components(value: Any, shape: tuple[int, int], name: str = "n_components") -> int:
    if value is None:
        return min(shape)
    if isinstance(value, float | np.floating):
        raise TypeError(
            f"{name} is {value}, but must be an integer or None. To keep a fraction of the "
            "variance, fit all components and use jaxpca.select.by_variance with jaxpca.truncate."
        )
    return check_integer(value, name, 1, min(shape), f" for data of shape {shape}")


def check_flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r:.60}, but must be a static True or False.")
    return bool(value)


def check_number(value: Any, name: str, minimum: float, maximum: float = np.inf) -> Any:
    """A finite scalar in `[minimum, maximum]`. A traced one can only be checked for its shape."""
    array = as_array(value, name)
    if array.ndim != 0:
        raise ValueError(f"{name} has shape {array.shape}, but must be a scalar.")
    if is_traced(array):
        return array
    if not (np.isfinite(float(array)) and minimum <= float(array) <= maximum):
        valid_range = (
            f" and at least {minimum}" if maximum == np.inf else f" and from {minimum} to {maximum}"
        )
        raise ValueError(
            f"{name} is {value}, but must be finite{valid_range * (minimum > -np.inf)}."
        )
    return float(array)


def check_key(key: Any) -> Array:
    """A single typed PRNG key, from a typed key or a raw uint32 key."""
    if isinstance(key, Array | np.ndarray):
        if key.dtype == np.uint32 and key.shape == (2,):
            return jax.random.wrap_key_data(jnp.asarray(key))
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0:
            return jnp.asarray(key)
    raise TypeError(f"key is {key!r:.60}, but must be one PRNG key, such as jax.random.key(0).")


def check_weights(weights: Any, table: Table, *, allow_empty: bool = False) -> Any:
    """`None`, or an array with a weight for each row of `table`."""
    if weights is None:
        return None
    weights = as_array(align_series(weights, table.index, "weights"), "weights")
    shape = table.values.shape[:-1]
    if weights.shape != shape:
        raise ValueError(
            f"weights has shape {weights.shape}, but must be {shape}: one for each row of x."
        )
    if not is_concrete(weights):
        return weights
    values = np.asarray(weights)
    invalid_mask = ~(np.isfinite(values) & (values >= 0))
    if invalid_mask.any():
        index = np.unravel_index(invalid_mask.argmax(), invalid_mask.shape)
        row = int(index[0]) if len(index) == 1 else tuple(map(int, index))
        raise ValueError(
            f"weights holds {values[index]} at row {row}, but weights must be finite and not "
            "negative. Use 0 to leave a row out."
        )
    if not (allow_empty or values.any()):
        raise ValueError("weights is 0 for every row. Give at least one a positive weight.")
    return weights


def check_finite(
    x: Any, weights: Any = None, name: str = "x", feature_names: FeatureNames | None = None
) -> None:
    """Raise for the first NaN or inf in a row of positive weight, if the values are concrete.

    This reads all of `x` on the host, so callers first test for a non-finite result on the device.
    """
    if not is_concrete((x, weights)):
        return
    # With x64 off, a larger value is cast to inf.
    limit = np.finfo(jax.dtypes.canonicalize_dtype(float)).max
    is_wider = x.dtype.kind == "f" and x.dtype.itemsize > limit.itemsize
    block_row_count = max(2**22 * len(x) // max(x.size, 1), 1)
    for start in range(0, len(x), block_row_count):
        block = np.asarray(x if block_row_count >= len(x) else x[start : start + block_row_count])
        invalid_mask = ~(abs(block) <= limit) if is_wider else ~np.isfinite(block)
        if weights is not None:
            invalid_mask &= np.asarray(weights)[start : start + block_row_count, ..., None] > 0
        if invalid_mask.any():
            index = np.unravel_index(invalid_mask.argmax(), invalid_mask.shape)
            report_not_finite(name, block[index], (index[0] + start, *index[1:]), feature_names)


def report_not_finite(
    name: str, value: Any, index: Any, feature_names: FeatureNames | None = None
) -> None:
    value_text = "NaN" if np.isnan(value) else str(float(value))
    hint = NOT_FINITE_HINT if np.isnan(value) else _ROW_HINT
    if np.isfinite(value):
        hint = "That is too large for float32. Rescale it, or enable x64."
    raise ValueError(
        f"{name} holds {value_text} at {_describe_position(index, feature_names)}. {hint}"
    )
