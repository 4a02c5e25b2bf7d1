"""What every function of a fit and some rows shares: checks, centering and leading axes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxpca._arrays.control_flow import fetch_value, is_concrete, is_traced
from jaxpca._arrays.namespace import xp
from jaxpca._arrays.safe_math import safe_divide
from jaxpca._arrays.sharding import REPLICATED, get_row_spec, with_automatic_axes
from jaxpca._backends.compilation import ProgramSize, jit_within_budget
from jaxpca._core.result import PCA, check_pca, with_feature_names
from jaxpca._inputs import conversion, validation
from jaxpca._inputs.conversion import PreparedInput
from jaxpca._operators.centered import CenteredMatrix


def compute_scores(pca: PCA, rows: CenteredMatrix) -> Array:
    return rows.matmat(safe_divide(pca.components.T, pca.scale[:, None]))


def apply_to_rows(
    compute: Callable[..., Array],
    pca: PCA,
    x: Any,
    *args: Any,
    is_padded: bool = False,
    data: PreparedInput | None = None,
) -> Array:
    """Run `compute(pca, rows: CenteredMatrix, *args)`, which returns `(n, ...)`.

    `x` is `(..., d)`, and its leading axes are restored on the result. With `is_padded`, rows
    that are not finite are no error, and give zeros. `compute` must be written
    against `xp`. `data` is `x`, if that is prepared already.
    """
    check_pca(pca)
    table = conversion.validate_input(x, feature_names=pca.feature_names)
    x, pca = table.values, with_feature_names(pca, None)
    validation.check_last_axis(x, pca.n_features, "x", "features of the fit")
    dtype = pca.components.dtype
    if data is None:
        allow_numpy = _should_allow_numpy(pca, math.prod(x.shape[:-1]), args)
        data = conversion.prepare_input(
            x, dtype=dtype, origin=pca.mean_parts, allow_numpy=allow_numpy
        )
    run_with_dtype = _RowFunction(compute, x.shape[:-1], is_padded)
    result, is_finite = _call_function(run_with_dtype, pca, replace(data, weights=None), args)
    if not (is_traced(is_finite) or fetch_value(is_finite) or is_padded):
        conversion.check_finite(table)
    return result


def apply_to_scores(
    compute: Callable[..., Array], pca: PCA, scores: Any, name: str, *args: Any
) -> Array:
    """Run `compute(pca, scores, *args)` on `(..., k)` scores, flattened to rows."""
    check_pca(pca)
    scores, pca = (
        conversion.validate_dense_input(scores, name).values,
        with_feature_names(pca, None),
    )
    validation.check_last_axis(scores, pca.n_components, name, "components of the fit")
    dtype = np.promote_types(conversion.get_working_dtype(scores.dtype), pca.components.dtype)
    uses_numpy = conversion.should_use_numpy(scores) and _should_allow_numpy(
        pca, math.prod(scores.shape[:-1]), args
    )
    data = PreparedInput(scores.astype(dtype), None, None, dtype, uses_numpy=uses_numpy)
    result, is_finite = _call_function(_ScoreFunction(compute), pca, data, args)
    if not (is_traced(is_finite) or fetch_value(is_finite)):
        validation.check_finite(scores, name=name)
    return result


@dataclass(frozen=True)
class _RowFunction:
    """The result for rows, and whether it is finite."""

    compute: Callable[..., Array]
    leading_shape: tuple[int, ...]
    is_padded: bool

    def __call__(self, pca: PCA, data: PreparedInput, *args: Any) -> tuple[Array, Array]:
        rows = replace(data.center(pca.mean_parts), is_padded=self.is_padded)
        result = self.compute(pca, rows, *args)
        is_finite = xp.isfinite(result.sum())
        return result.reshape((*self.leading_shape, *result.shape[1:])), is_finite


@dataclass(frozen=True)
class _ScoreFunction:
    """The result for scores, and whether they are finite."""

    compute: Callable[..., Array]

    def __call__(self, pca: PCA, data: PreparedInput, *args: Any) -> tuple[Array, Array]:
        scores: Any = data.values
        leading_shape = scores.shape[:-1]
        result = self.compute(
            pca, scores.reshape(math.prod(leading_shape), pca.n_components), *args
        )
        is_finite = xp.isfinite(scores.sum())
        return result.reshape(*leading_shape, pca.n_features), is_finite


def _should_allow_numpy(pca: PCA, row_count: int, args: tuple[Any, ...]) -> bool:
    # Single rows come again and again, in one shape for each fit, so they repay compiling.
    return row_count != 1 and is_concrete((pca, args))


@jit_within_budget(ProgramSize.SMALL, static_argnums=0)
def _call_function(
    function: Callable[..., tuple[Array, Array]],
    pca: PCA,
    data: PreparedInput,
    args: tuple[Any, ...],
) -> tuple[Array, Array]:
    def run_with_dtype(pca: PCA, data: PreparedInput, args: tuple[Any, ...]) -> tuple[Array, Array]:
        pca, args = jax.tree.map(lambda leaf: xp.asarray(leaf, data.dtype), (pca, args))
        return function(pca, data, *args)

    return with_automatic_axes(
        run_with_dtype, pca, data, args, out=(get_row_spec(data.values), REPLICATED)
    )
