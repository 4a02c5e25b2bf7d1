"""The result of a kernel fit, and the scores of rows under it."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpca._arrays.control_flow import fetch_value, is_traced
from jaxpca._arrays.sharding import REPLICATED, get_row_spec, with_automatic_axes
from jaxpca._backends.compilation import ProgramSize, jit_within_budget
from jaxpca._core.mean import round_mean
from jaxpca._core.result import FittedModel
from jaxpca._inputs import conversion, validation
from jaxpca._inputs.conversion import PreparedInput
from jaxpca._inputs.tables import FeatureNames
from jaxpca.kernel._blocks import KernelMatrix
from jaxpca.kernel._kernels import Kernel


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class KernelPCA(FittedModel):
    """A fitted kernel PCA of `k` components: an immutable pytree.

    Attributes:
        kernel: the kernel, with its defaults filled in.
        basis: `(m, d)`, the fitted rows or the landmarks, less the data's mean.
        coefficients: `(m, k)`, each component as a combination of the basis in feature space.
        column_means: `(m,)`, the mean kernel value of each basis row with the fitted rows.
        deviations: `(k,)`, the standard deviation of each score; 0 past the numerical rank.
        mean_parts: `(3, d)`, which sum to the data's mean.
        n_samples: the number of rows with a positive weight.
        status: 0, or the code that `jaxpca.check` explains.
        feature_names: the column names of a fitted table, or `None`.
    """

    kernel: Kernel
    basis: Array
    coefficients: Array
    column_means: Array
    deviations: Array
    mean_parts: Array
    n_samples: Array
    status: Array
    feature_names: FeatureNames | None = field(default=None, metadata={"static": True})

    @property
    def n_components(self) -> int:
        return self.coefficients.shape[-1]

    @property
    def n_features(self) -> int:
        return self.basis.shape[-1]

    @property
    def explained_variance(self) -> Array:
        """`(k,)`, the variance of each score."""
        return self.deviations**2

    def __repr__(self) -> str:
        if getattr(self.basis, "ndim", 0) < 2:
            return "KernelPCA(...)"
        return (
            f"KernelPCA(kernel={type(self.kernel).__name__}, n_components={self.n_components}, "
            f"n_features={self.n_features}, dtype={self.basis.dtype})"
        )


def transform(model: KernelPCA, x: Any) -> Array:
    """The scores of `x`: `(..., d) -> (..., k)`.

    >>> x = [[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]]
    >>> model = jaxpca.kernel.fit(x, 1, kernel=jaxpca.kernel.Linear())
    >>> round(abs(float(jaxpca.kernel.transform(model, [6.0, 8.0])[0])), 4)
    5.0
    """
    return compute_scores(model, x, padded=False)


def compute_scores(model: KernelPCA, x: Any, *, padded: bool) -> Array:
    """With `padded`, a row that is not finite gives zeros and no error."""
    if not isinstance(model, KernelPCA):
        raise TypeError(f"model is a {type(model).__name__}, but must come from jaxpca.kernel.fit.")
    if model.status.ndim:
        raise ValueError("model is a stack of fits. Call this function under jax.vmap.")
    table = conversion.validate_dense_input(x, feature_names=model.feature_names)
    validation.check_last_axis(table.values, model.n_features, "x", "features of the fit")
    data = conversion.prepare_input(table.values, dtype=model.basis.dtype, origin=model.mean_parts)
    model = replace(model, feature_names=None)
    scores, is_finite = _compute_scores(table.values.shape[:-1], padded, model, data.load_whole())
    # Waiting for the result also ends the device's reading of the caller's array.
    if not (is_traced(is_finite) or fetch_value(is_finite) or padded):
        conversion.check_finite(table)
    return scores


@jit_within_budget(ProgramSize.SMALL, static_argnums=(0, 1))
def _compute_scores(
    leading_shape: tuple[int, ...], padded: bool, model: KernelPCA, data: PreparedInput
) -> tuple[Array, Array]:
    def score_rows(model: KernelPCA, data: PreparedInput) -> tuple[Array, Array]:
        mean_parts = model.mean_parts.astype(data.dtype)
        rows = data.center(mean_parts).to_dense()
        is_finite = jnp.isfinite(rows).all(1, keepdims=True)
        basis, column_means, coefficients = (
            array.astype(data.dtype)
            for array in (model.basis, model.column_means, model.coefficients)
        )
        rows = jnp.where(is_finite, rows, 0)
        matrix = KernelMatrix(model.kernel, round_mean(mean_parts), rows, basis, column_means)
        # A failed fit has NaN coefficients, which padding must not hide.
        fill_value = 0 * coefficients[:1] if padded else jnp.nan
        scores = jnp.where(is_finite, matrix.apply(coefficients.T).T, fill_value)
        return scores.reshape(*leading_shape, model.n_components), is_finite.all()

    return with_automatic_axes(score_rows, model, data, out=(get_row_spec(data.values), REPLICATED))
