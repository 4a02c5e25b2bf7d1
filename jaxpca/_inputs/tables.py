"""Data frames of any library that narwhals reads: their values, column names and row labels."""

import numbers
from collections import Counter
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

FeatureNames = tuple[str | int, ...]

# Integers beyond this are not all exact in float64.
_MAX_EXACT_INTEGER = 2**53


class Table(NamedTuple):
    """An array, and the labels of the frame that it was read from."""

    values: Any
    feature_names: FeatureNames | None = None  # of the last axis
    index: Any = None  # pandas' row labels


def read_frame(x: Any, name: str) -> Table | None:
    """`x` as NumPy values with their labels, or `None` if it is not a frame or a series."""
    # Imported here, so that programs without tables avoid the import time.
    import narwhals as nw

    if nw.dependencies.is_pandas_dataframe(x):
        feature_names = _convert_labels(x.columns)
        # narwhals takes 20 µs for each column, which for wide tables is longer than the fit.
        if all(isinstance(t, np.dtype) and t.kind in "biuf" for t in set(x.dtypes)):
            values = x.to_numpy()
            # Mixed boolean and numeric columns give dtype object.
            if values.dtype != object and not _may_round_integers(values, set(x.dtypes)):
                return Table(values, feature_names, x.index)
        # pandas allows duplicate names, and narwhals does not.
        frame = nw.from_native(x.set_axis(range(x.shape[1]), axis=1))
        return Table(_stack_columns(frame, feature_names, name), feature_names, x.index)

    frame = nw.from_native(x, pass_through=True, allow_series=True)
    if isinstance(frame, nw.Series):
        return Table(_read_column(frame, name), None, nw.maybe_get_index(frame))
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, nw.DataFrame):
        if not (hasattr(x, "__arrow_c_stream__") and hasattr(x, "schema")):
            return None
        frame = nw.from_arrow(x, backend="pyarrow")  # such as a record batch
    feature_names = _convert_labels(frame.columns)
    return Table(_stack_columns(frame, feature_names, name), feature_names)


def _convert_labels(labels: Any) -> FeatureNames:
    """Labels as integers or text, which can be hashed and saved."""
    return tuple(
        int(label) if type(label) is not str and isinstance(label, numbers.Integral) else str(label)
        for label in list(labels)
    )


def _stack_columns(frame: Any, feature_names: FeatureNames, name: str) -> np.ndarray:
    columns = [
        _read_column(series, f"column {index} ({label!r}) of {name}")
        for index, (label, series) in enumerate(
            zip(feature_names, frame.iter_columns(), strict=True)
        )
    ]
    if not columns:
        return np.zeros(frame.shape)
    values = np.stack(columns)
    if _may_round_integers(values, {column.dtype for column in columns}):
        # Such as timestamps mixed with floats. longdouble holds every int64 on x86 and Arm Linux.
        values = np.stack(columns, dtype=np.longdouble)
    return values.T


def _may_round_integers(values: np.ndarray, column_dtypes: set[np.dtype]) -> bool:
    has_wide_integers = any(t.kind in "iu" and t.itemsize == 8 for t in column_dtypes)
    if not (has_wide_integers and values.dtype.kind == "f"):
        return False
    return bool((values >= _MAX_EXACT_INTEGER).any() or (values <= -_MAX_EXACT_INTEGER).any())


def _read_column(series: Any, description: str) -> np.ndarray:
    """The numbers in a narwhals series, with NaN for nulls."""
    import narwhals as nw

    dtype = series.dtype
    if dtype.is_numeric() or dtype in (nw.Boolean, nw.Object, nw.Unknown, nw.String):
        null_mask = series.is_null().to_numpy()
        # Without the nulls, integers are not converted to floats.
        present = series.drop_nulls() if null_mask.any() else series
        is_too_wide = dtype in (nw.Int128, nw.UInt128)  # for NumPy
        values = np.array(present.to_list(), object) if is_too_wide else present.to_numpy()
        if values.dtype == object and all(map(is_number, values)):
            values = np.array(values.tolist())
            values = values.astype(np.float64) if values.dtype == object else values
        if values.dtype.kind in "biuf":
            return _insert_nan(values, null_mask) if null_mask.any() else values
        row = np.flatnonzero(~null_mask)[[is_number(value) for value in values].index(False)]
        problem = f"holds {series[int(row)]!r:.60} at row {row}"
    else:
        problem = f"has dtype {dtype}"
    raise TypeError(
        f"{description} {problem}, but must hold real numbers. Select the numeric columns, in "
        "pandas by select_dtypes('number'), or convert this one. "
        "Mark missing entries with NaN or null for jaxpca.fit_missing."
    )


def is_number(value: Any) -> bool:
    if isinstance(value, np.timedelta64):  # NumPy registers it as an integer
        return False
    return isinstance(value, numbers.Real | np.bool_ | Decimal)


def _insert_nan(values: np.ndarray, null_mask: np.ndarray) -> np.ndarray:
    dtype = np.promote_types(values.dtype, np.float32)
    needs_longdouble = _may_round_integers(values.astype(dtype), {values.dtype})
    column = np.full(len(null_mask), np.nan, np.longdouble if needs_longdouble else dtype)
    column[~null_mask] = values
    return column


def match_columns(table: Table, expected: FeatureNames | None, name: str) -> Table:
    """`table` with its columns in the order of `expected`, if both have names."""
    names = table.feature_names
    if expected is not None and table.index is not None and table.values.ndim == 1:
        names = _convert_labels(table.index)  # one row of a pandas frame
    order = find_column_order(names, expected, name)
    return table if order is None else Table(table.values[..., order], expected, table.index)


def find_column_order(
    names: FeatureNames | None, expected: FeatureNames | None, name: str
) -> list[int] | None:
    """The index in `names` of each expected name, or `None` if columns match by position."""
    if names is None or expected is None or names == expected:
        return None
    # As text, so that the integer 3 matches the "3" of a CSV header.
    actual_counts, expected_counts = Counter(map(str, names)), Counter(map(str, expected))
    if actual_counts != expected_counts:
        is_unnamed = _are_default_labels(names) or _are_default_labels(expected)
        if is_unnamed and not actual_counts & expected_counts:
            return None
        differences = {
            "lacks": expected_counts - actual_counts,
            "has the unknown": actual_counts - expected_counts,
        }
        problem = " and ".join(
            f"{verb} columns {list(labels)!r:.200}"
            for verb, labels in differences.items()
            if labels
        )
        raise ValueError(
            f"{name} {problem}. Select the columns of the fit, "
            "or pass an array to match by position."
        )
    if len(actual_counts) < len(names):
        raise ValueError(
            f"{name} has its columns in another order, and the name "
            f"{actual_counts.most_common(1)[0][0]!r} is not unique. "
            "Rename the columns, or pass an array to match by position."
        )
    indices = {str(label): index for index, label in enumerate(names)}
    return [indices[str(label)] for label in expected]


def _are_default_labels(names: FeatureNames) -> bool:
    """Whether these are the labels that pandas gives unnamed columns."""
    return names == tuple(range(len(names)))


def align_series(series: Any, index: Any, name: str) -> Any:
    """A pandas series in the order of a table's `index`. Anything else is returned as it is."""
    if index is None or series is None:
        return series
    import narwhals as nw

    if not nw.dependencies.is_pandas_series(series) or series.index.equals(index):
        return series
    hint = f"Pass {name}.to_numpy() to match rows by position."
    if not series.index.is_unique:
        raise ValueError(f"{name} has an index that differs from x's and has duplicates. {hint}")
    indices = series.index.get_indexer(index)
    if (indices < 0).any():
        raise ValueError(f"{name} lacks the row label {index[indices.argmin()]!r} of x. {hint}")
    return series.iloc[indices]
