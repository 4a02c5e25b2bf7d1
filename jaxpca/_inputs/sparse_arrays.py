"""Reading SciPy's and JAX's sparse arrays."""

import math
import sys
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._arrays.control_flow import is_traced
from jaxpca._arrays.safe_math import safe_divide
from jaxpca._backends.compilation import ProgramSize, jit_within_budget
from jaxpca._inputs import host_arrays, validation
from jaxpca._inputs.extras import require_extra
from jaxpca._operators.sparse import CompressedAxis, SparseMatrix


def is_sparse(x: Any) -> bool:
    # If `x` is sparse, its module is already imported. The lookup avoids the cost of importing it.
    scipy = sys.modules.get("scipy.sparse")
    return _is_jax_sparse(x) or bool(scipy and scipy.issparse(x))


def _is_jax_sparse(x: Any) -> bool:
    module = sys.modules.get("jax.experimental.sparse")
    return bool(module and isinstance(x, module.BCOO | module.BCSR))


def validate_sparse(x: Any, name: str) -> Any:
    """`x` as a SciPy array if its values are concrete, and otherwise as a plain `BCOO`."""
    validation.check_dtype(x.dtype, name)
    if x.ndim != 2:
        raise ValueError(f"{name} is sparse of shape {x.shape}, but must then be 2-dimensional.")
    entry_count = x.data.size if _is_jax_sparse(x) else x.nnz
    if entry_count >= 2**31 - 2**24:
        raise ValueError(f"{name} stores {entry_count:,} entries, but the limit is 2.1 billion.")
    if not _is_jax_sparse(x):
        return x
    is_unbatched = x.n_batch == 0 and x.n_dense == 0
    if hasattr(x, "indptr") and (is_traced(x) or not is_unbatched):
        x = x.to_bcoo()
    if not is_unbatched:
        x = x.update_layout(n_batch=0, n_dense=0)
    return x if is_traced(x) else _convert_to_scipy(x)


def _convert_to_scipy(x: Any) -> Any:
    """SciPy sorts entries in a twentieth of the time that XLA takes on a CPU."""
    with require_extra("sparse"):
        import scipy.sparse

    values, indices = np.asarray(x.data), np.asarray(x.indices)
    values = values.astype(np.float32) if values.itemsize == 2 else values
    if hasattr(x, "indptr"):
        starts = np.asarray(x.indptr)
        stored_slice = slice(starts[-1])
        if (indices[stored_slice] < x.shape[1]).all():
            return scipy.sparse.csr_array(
                (values[stored_slice], indices[stored_slice], starts), shape=x.shape
            )
        return _convert_to_scipy(x.to_bcoo())
    is_stored = (indices < np.array(x.shape)).all(1)  # JAX pads with indices that are out of range
    return scipy.sparse.coo_array((values[is_stored], tuple(indices[is_stored].T)), shape=x.shape)


def check_finite(x: Any, weights: Any, name: str) -> None:
    if is_traced((x, weights)):
        return
    entries = x.tocoo()
    invalid_mask = ~np.isfinite(entries.data)
    if weights is not None:
        invalid_mask &= np.asarray(weights)[entries.row] > 0
    if invalid_mask.any():
        row, column, value = min(
            zip(
                entries.row[invalid_mask],
                entries.col[invalid_mask],
                entries.data[invalid_mask],
                strict=True,
            )
        )
        validation.report_not_finite(name, value, (row, column))


def prepare_sparse(
    x: Any, weights: Any, dtype: np.dtype, *, center: bool
) -> tuple[SparseMatrix, Array | None]:
    """The matrix minus `precast_shift`, and that shift.

    Implicit centering cancels digits if a mean is large for its column's deviation. That
    requires a column without zeros, where the shift can be subtracted from the stored entries.
    """
    precast_shift = None
    if is_traced(x):
        matrix = _sort_entries(x.data.astype(dtype), x.indices, x.shape)
    else:
        matrix, precast_shift = _convert_from_scipy(x, dtype, center)
    if weights is not None:
        matrix = _mask_zero_weight_rows(matrix, weights)
    if center and (precast_shift is None or weights is not None):
        return _shift_full_columns(matrix, weights, precast_shift)
    return matrix, precast_shift


def _convert_from_scipy(x: Any, dtype: np.dtype, center: bool) -> tuple[SparseMatrix, Any]:
    rows = x.tocsr()
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    columns = rows.tocsc()
    n, d = x.shape
    precast_shift = np.zeros((2, d), dtype)
    full_columns = np.flatnonzero((np.diff(columns.indptr) == n) & (center and n > 0))
    if len(full_columns):
        precast_shift[:, full_columns] = host_arrays.estimate_central_point(
            columns[:, full_columns].toarray(), None, dtype
        )

    def build_axis(compressed: Any, length: int) -> CompressedAxis:
        starts = compressed.indptr.astype(np.int32)
        count, end = len(starts) - 1, starts[-1]
        sizes = np.diff(starts, append=_get_padded_size(int(end)))
        major_index = np.repeat(np.arange(count + 1, dtype=np.int32), sizes)
        minor_index, values = np.zeros_like(major_index), np.zeros(len(major_index), dtype)
        minor_index[:end], entries = compressed.indices[:end], compressed.data[:end]
        if len(full_columns):
            column = (minor_index if compressed is rows else major_index)[:end]
            entries = (
                entries
                if entries.dtype.kind in "iu" and entries.itemsize == 8
                else entries.astype(np.float64)
            )
            entries = host_arrays.subtract(entries, precast_shift[:, column], np.float64)
        with np.errstate(over="ignore"):
            values[:end] = entries
        arrays = jax.device_put((values, major_index, minor_index, starts))
        return CompressedAxis(arrays[0], arrays[1], arrays[2], arrays[3], length)

    return SparseMatrix(
        build_axis(rows, d), build_axis(columns, n)
    ), precast_shift if center else None


def _get_padded_size(entry_count: int) -> int:
    """Round `entry_count` up, so that similar counts share a compiled program."""
    step = 2 ** max(math.floor(math.log2(entry_count + 1)) - 4, 8)
    return min((entry_count // step + 1) * step, 2**31 - 2**23)


@jit_within_budget(ProgramSize.SMALL, static_argnums=2)
def _sort_entries(values: Array, indices: Array, shape: tuple[int, int]) -> SparseMatrix:
    n, d = shape
    row, column = jnp.pad(indices.astype(jnp.int32), ((0, 1), (0, 0)), constant_values=max(shape)).T
    is_stored = (row < n) & (column < d)
    row, column = jnp.where(is_stored, row, n), jnp.where(is_stored, column, d)
    values = jnp.where(is_stored, jnp.pad(values, (0, 1)), 0)
    row, column, values = lax.sort((row, column, values), num_keys=2)
    # Duplicates are summed at one index, and the unused entries become padding.
    is_new_entry = (jnp.diff(row) != 0) | (jnp.diff(column) != 0)
    unique_index = jnp.pad(is_new_entry, (1, 0)).cumsum()
    values = jnp.zeros_like(values).at[unique_index].add(values)
    row = jnp.full_like(row, n).at[unique_index].set(row)
    column = jnp.full_like(column, d).at[unique_index].set(column)

    def build_axis(
        major_index: Array, minor_index: Array, values: Array, count: int, length: int
    ) -> CompressedAxis:
        starts = jnp.searchsorted(major_index, jnp.arange(count + 1, dtype=major_index.dtype))
        return CompressedAxis(
            values,
            major_index,
            jnp.where(major_index < count, minor_index, 0),
            starts.astype(major_index.dtype),
            length,
        )

    by_column = lax.sort((column, row, values), num_keys=1)
    return SparseMatrix(
        build_axis(row, column, values, n, d),
        build_axis(by_column[0], by_column[1], by_column[2], d, n),
    )


@jit_within_budget(ProgramSize.SMALL)
def _mask_zero_weight_rows(matrix: SparseMatrix, weights: Array) -> SparseMatrix:
    def mask_entries(axis: CompressedAxis, row: Array) -> CompressedAxis:
        return replace(axis, values=jnp.where(weights.at[row].get(mode="clip") > 0, axis.values, 0))

    rows, columns = matrix.by_row, matrix.by_column
    return SparseMatrix(
        mask_entries(rows, rows.major_index), mask_entries(columns, columns.minor_index)
    )


@jit_within_budget(ProgramSize.SMALL)
def _shift_full_columns(
    matrix: SparseMatrix, weights: Array | None, precast_shift: Array | None
) -> tuple[SparseMatrix, Array]:
    """Shift each unshifted column that is stored in every row of positive weight by its mean."""
    rows, columns = matrix.by_row, matrix.by_column
    dtype = rows.values.dtype
    row_mask = jnp.ones(columns.length, dtype) if weights is None else (weights > 0).astype(dtype)
    precast_shift = jnp.zeros((2, columns.count), dtype) if precast_shift is None else precast_shift
    fractions = safe_divide(row_mask, row_mask.sum())[:, None]
    mean = lax.stop_gradient(columns).matmat(fractions)[:, 0]
    shift = jnp.where(
        (matrix.sum_unstored_weights(row_mask) == 0) & (precast_shift[0] == 0), mean, 0
    )

    def subtract_shift(axis: CompressedAxis, column: Array) -> CompressedAxis:
        entry_shift = jnp.where(axis.major_index < axis.count, shift.at[column].get(mode="clip"), 0)
        return replace(axis, values=axis.values - entry_shift)

    return SparseMatrix(
        subtract_shift(rows, rows.minor_index), subtract_shift(columns, columns.major_index)
    ), precast_shift.at[0].add(shift)
