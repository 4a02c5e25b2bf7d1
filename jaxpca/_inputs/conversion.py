"""Users' data, turned into arguments for compiled code without losing digits."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._arrays.control_flow import fetch_value, is_concrete, is_traced, is_tracing
from jaxpca._arrays.namespace import stop_gradient, use_numpy
from jaxpca._backends.compilation import ProgramSize, jit_within_budget
from jaxpca._backends.dispatch import get_default_backend
from jaxpca._inputs import host_arrays, sparse_arrays, validation
from jaxpca._inputs.tables import FeatureNames, Table, match_columns
from jaxpca._operators.centered import CenteredMatrix
from jaxpca._operators.dense import DenseMatrix, Matrix

# NumPy processes this many entries hundreds of times in the time that one compilation takes.
_MAX_HOST_ENTRIES = 2**19


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PreparedInput:
    """The data is `values + origin.sum(0)`, and is to be worked on in `dtype`."""

    values: Array | Matrix
    origin: Array | None  # (2, d), for input with more digits than `dtype`
    weights: Array | None
    dtype: np.dtype = field(metadata={"static": True})
    # The eps of the dtype that the input was stored in, over that of `dtype`. 0 for integers.
    input_eps_ratio: float = field(default=0.0, metadata={"static": True})
    # Whether `jit_within_budget` runs the function in NumPy.
    uses_numpy: bool = field(default=False, metadata={"static": True})

    @property
    def origin_magnitude(self) -> Array | float:
        """What the origin adds to the rounding of the stored values, in eps of `dtype`."""
        return 0.0 if self.origin is None else abs(self.origin[0]) * self.input_eps_ratio

    @property
    def is_out_of_core(self) -> bool:
        """Whether `jit_within_budget` must leave the loops over its blocks to Python."""
        return isinstance(self.values, host_arrays.HostMatrix)

    def load_whole(self) -> "PreparedInput":
        """The input as one array, for a function that reads all of it in every step."""
        if not self.is_out_of_core:
            return self
        with use_numpy(self.uses_numpy):
            return replace(self, values=self.matrix.to_dense())

    def center(self, mean_parts: Array) -> CenteredMatrix:
        """The rows less a mean in `(3, d)` parts."""
        high, middle, low = mean_parts
        if self.origin is not None:
            high, middle = high - self.origin[0], middle - self.origin[1]
        shift = stop_gradient(high)
        return CenteredMatrix(self.matrix, shift, (high - shift) + (middle + low))

    @property
    def matrix(self) -> Matrix:
        if isinstance(self.values, Matrix):
            return self.values
        return DenseMatrix(self.values.reshape(-1, self.values.shape[-1]))


def validate_input(x: Any, name: str = "x", feature_names: FeatureNames | None = None) -> Table:
    """A NumPy, JAX or sparse array of real numbers, with the labels of a frame.

    Named columns are put in the order of `feature_names`.
    """
    if sparse_arrays.is_sparse(x):
        return Table(sparse_arrays.validate_sparse(x, name))
    table = x if isinstance(x, Table) else validation.read_table(x, name)
    return match_columns(table, feature_names, name)


def validate_dense_input(
    x: Any, name: str = "x", feature_names: FeatureNames | None = None
) -> Table:
    """The same without sparse arrays, for functions whose result is as large as their input."""
    if sparse_arrays.is_sparse(x):
        raise TypeError(
            f"{name} is sparse, but this function needs a dense array. Convert it, or use "
            "fit, svd and transform, which take sparse input."
        )
    return validate_input(x, name, feature_names)


def get_working_dtype(dtype: Any) -> np.dtype:
    """float64 for input with more digits than float32, if x64 is on. Otherwise float32."""
    is_wider = _count_digits(dtype) > _count_digits(np.float32)
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64) if is_wider else np.float32)


def _count_digits(dtype: Any) -> int:
    """Binary digits of precision."""
    if jnp.issubdtype(dtype, np.floating):
        return jnp.finfo(dtype).nmant + 1
    return 8 * np.dtype(dtype).itemsize


def prepare_input(
    x: Any,
    weights: Any = None,
    *,
    center: bool = True,
    dtype: Any = None,
    origin: Any = None,
    rescale_weights: bool = True,
    allow_numpy: bool = False,
) -> PreparedInput:
    """Prepare the values from `validate_input`, and weights from `check_weights`.

    Input with more digits than the working dtype has an origin subtracted before it is
    rounded: the given `(>= 2, d)` parts of a mean, or else a point amid the data.
    Weights that are compared with those of other calls need `rescale_weights=False`.
    `allow_numpy` says that the function which takes the result is written against `xp`.
    """
    is_fitting = origin is None
    dtype = np.promote_types(get_working_dtype(x.dtype), dtype or np.float32)
    if isinstance(weights, np.ndarray):
        weights = _normalize_weights(weights, dtype) if rescale_weights else weights.astype(dtype)
    eps_ratio = 0.0
    if is_fitting and center and x.dtype.kind == "f":
        eps_ratio = 2.0 ** min(_count_digits(dtype) - _count_digits(x.dtype), 0)
    if sparse_arrays.is_sparse(x):
        matrix, origin = sparse_arrays.prepare_sparse(x, weights, dtype, center=center)
        return PreparedInput(matrix, origin, weights, dtype, eps_ratio)
    is_wider = _count_digits(x.dtype) > _count_digits(dtype)
    if isinstance(x, Array):
        if center and is_wider and x.dtype.kind in "iu":
            x, origin = _recenter_integers(x, weights, origin, dtype)
            return PreparedInput(x, origin, weights, dtype)
        return PreparedInput(x, None, weights, dtype)

    x = x.reshape(-1, x.shape[-1])
    if is_wider and is_fitting:
        _refuse_underflow(x, dtype)
    if not (center and is_wider and len(x)):
        origin = None
    elif origin is None or is_traced(origin):
        origin = host_arrays.estimate_central_point(
            x, None if is_traced(weights) else weights, dtype
        )
    else:
        origin = np.asarray(origin)[:2].astype(dtype)
    stored_dtype = dtype if is_wider else x.dtype.newbyteorder("=")
    uses_numpy = allow_numpy and should_use_numpy(x) and is_concrete(weights)
    if uses_numpy:
        values = host_arrays.to_numpy_argument(x, origin, stored_dtype)
    else:
        is_eager = x.nbytes >= 2**20 and not is_tracing()
        values = host_arrays.to_device_argument(x, origin, stored_dtype, is_eager=is_eager)
    eps_ratio = 0.0 if origin is None else eps_ratio
    return PreparedInput(values, origin, weights, dtype, eps_ratio, uses_numpy)


def _refuse_underflow(x: np.ndarray, dtype: np.dtype, name: str = "x") -> None:
    """Overflow shows in the results, but data that underflows would pass for constant."""
    if _is_underflowing(_sample_rows(x), dtype) and _is_underflowing(x, dtype):
        raise ValueError(
            f"{name} is at most {np.fmax.reduce(abs(x), None):.1e} in magnitude, too small for "
            f"{dtype}. Rescale it, or enable x64."
        )


def check_scalable(table: Table) -> None:
    """With `scale=True` each column counts, so refuse one on the host that would underflow."""
    x = table.values
    if isinstance(x, np.ndarray) and x.dtype.kind == "f":
        x, dtype = x.reshape(-1, x.shape[-1]), get_working_dtype(x.dtype)
        for index in np.flatnonzero(_is_underflowing(_sample_rows(x), dtype, axis=0)):
            column = validation.describe_column(int(index), table.feature_names)
            _refuse_underflow(x[:, index], dtype, f"{column} of x")


def _sample_rows(x: np.ndarray) -> np.ndarray:
    return x[:: max(len(x) // 16, 1)]


def _is_underflowing(x: np.ndarray, dtype: np.dtype, axis: int | None = None) -> Any:
    magnitude = np.fmax.reduce(abs(x), axis)
    return (magnitude > 0) & (magnitude < 1000 * np.finfo(dtype).tiny)


def _normalize_weights(weights: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Weights in `dtype`. Only their ratios matter, and those fit where they may not."""
    largest = float(weights.max(initial=0))
    return (weights / largest if largest > 0 and not 1e-30 < largest < 1e30 else weights).astype(
        dtype
    )


@jit_within_budget(ProgramSize.SMALL, static_argnums=3)
def _recenter_integers(
    x: Array, weights: Array | None, origin: Array | None, dtype: np.dtype
) -> tuple[Array, Array]:
    if origin is None:
        rows = x.reshape(-1, x.shape[-1]).astype(dtype)
        origin_point = jnp.nan_to_num(
            rows.mean(0, where=None if weights is None else weights[:, None] > 0)
        )
    else:
        origin_point = jax.lax.stop_gradient(origin[0]).astype(dtype)
    origin = jnp.stack([origin_point.round(), jnp.zeros_like(origin_point)])
    return host_arrays.subtract(x, origin, dtype), origin


def check_finite(table: Table, weights: Any = None, name: str = "x") -> None:
    """Raise for the first NaN or inf of a dense or sparse array, if its values can be seen."""
    if sparse_arrays.is_sparse(table.values):
        sparse_arrays.check_finite(table.values, weights, name)
    else:
        validation.check_finite(table.values, weights, name, table.feature_names)


def should_use_numpy(x: Any) -> bool:
    """Whether `x` is a NumPy array in an eager call, and no accelerator is worth compiling for."""
    if not isinstance(x, np.ndarray) or is_tracing():
        return False
    return x.size <= _MAX_HOST_ENTRIES or get_default_backend().shares_host_memory


def can_view_on_host(x: Any) -> bool:
    """Whether `x` is a JAX array on a CPU in an eager call."""
    # The results of a committed array must go to its devices.
    is_plain = isinstance(x, Array) and not (is_tracing() or is_traced(x) or x.committed)
    return is_plain and get_default_backend(x).shares_host_memory


def view_on_host(x: Any) -> Any:
    """`x` as a NumPy view if it can be one, and otherwise as it is."""
    return fetch_value(x) if can_view_on_host(x) else x
