"""A replacement for `sklearn.decomposition.PCA`, whose public attributes are its whole state."""

import copy
import numbers
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import jax
import numpy as np

import jaxpca
from jaxpca._arrays.namespace import use_numpy
from jaxpca._arrays.safe_math import two_sum
from jaxpca._backends.dispatch import get_default_backend
from jaxpca._core.signs import compute_signs
from jaxpca._inputs import conversion
from jaxpca._inputs.extras import require_extra
from jaxpca.select import maximize_evidence_of_all_columns

with require_extra("sklearn"):
    from sklearn import decomposition
    from sklearn.utils import metadata_routing
    from sklearn.utils.validation import (
        _check_sample_weight,
        check_array,
        check_is_fitted,
        validate_data,
    )

# Large weights on wide data stand for far more rows than there are. The additional components
# have no variance, so `n_components=None` limits them to this multiple of the input's size.
_MAX_COMPONENTS_PER_ROW = 4
# In eps, the orthonormality of a fit (docs/accuracy.md), and the relative error of a deviation.
_ROUNDING_TOLERANCE = 80

# jaxpca finds NaN and inf in its own pass over the data, and says where they are.
_FLOATS: dict[str, Any] = {"dtype": [np.float64, np.float32], "ensure_all_finite": False}
_SPARSE = ("csr", "csc")


class PCA(decomposition.PCA):
    """scikit-learn's PCA, computed by jaxpca: the same arguments, attributes and methods.

    `n_components` is an integer, a share of the variance, `"mle"` or `None`. The solver's
    settings and `copy` are accepted and have no effect: every fit is accurate, repeatable,
    and leaves its input alone. Results are NumPy arrays, in float32 for float32 input and
    otherwise in float64, whether or not x64 is enabled. One attribute is new: `mean_residual_`,
    the `(d,)` rounding error of `mean_`, which keeps scores accurate under a large offset.

    >>> from jaxpca.sklearn import PCA
    >>> x = [[2.5, 2.4], [0.5, 0.7], [2.2, 2.9], [1.9, 2.2], [3.1, 3.0], [1.7, 1.6]]
    >>> PCA(0.95).fit(x).explained_variance_.round(6).tolist()
    [1.468897]
    """

    # A routed pipeline written for the parent class, which takes no weights, must still run.
    __metadata_request__fit: ClassVar = {"sample_weight": metadata_routing.WARN}

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the components of `(n, d)` data, dense or sparse. `y` is ignored.

        An integer in the `(n,)` `sample_weight` is equivalent to that many copies of its row.
        Weights that are all at most 1 are equivalent to `weights` in `jaxpca.fit`.
        """
        self._fit_rows(X, sample_weight)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """`fit`, and the `(n, k)` scores of the same rows."""
        return self._compute_scores(self._fit_rows(X, sample_weight))

    def transform(self, X: Any) -> np.ndarray:
        """The scores, whitened if `whiten` is set: `(n, d) -> (n, k)`."""
        return self._compute_scores(self._validate_rows(X))

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The points that have these scores: `(n, k) -> (n, d)`."""
        check_is_fitted(self)
        scores = check_array(X, input_name="X", **_FLOATS)
        components = np.asarray(self.components_)
        if self.whiten:
            components = np.sqrt(self.explained_variance_)[:, None] * components
        return self._apply_model(jaxpca.inverse_transform, scores, components)

    def score_samples(self, X: Any) -> np.ndarray:
        """The log density under probabilistic PCA: `(n, d) -> (n,)`."""
        x = self._validate_rows(X)
        components, variances = _diagonalize_covariance(
            np.asarray(self.components_), np.asarray(self.explained_variance_), self.noise_variance_
        )
        return self._apply_model(
            jaxpca.log_likelihood, x, components, variances, self.noise_variance_
        )

    def get_covariance(self) -> np.ndarray:
        """The `(d, d)` covariance of the density in `score_samples`."""
        return decomposition.PCA.get_covariance(self._copy_unwhitened())

    def get_precision(self) -> np.ndarray:
        """The inverse of `get_covariance`."""
        return decomposition.PCA.get_precision(self._copy_unwhitened())

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "components_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.array_api_support = False
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Version 0.1.0 stored the numerical rank and the mean's residual in a private fit."""
        state = dict(state)
        pca, _ = state.pop("_pca", None), state.pop("_fitted_mean", None)
        if pca is not None:
            variances = state["explained_variance_"]
            unresolved = np.isin(variances, pca.deviations[~pca.resolved] ** 2)
            state["explained_variance_"] = np.where(unresolved, 0, variances)
            state["mean_residual_"] = _split_mean(pca.mean_parts)[1]
            if unresolved.any():
                state["noise_variance_"] *= 0
        super().__setstate__(state)

    def _copy_unwhitened(self) -> Self:
        """The model of the data does not depend on `whiten`, but the inherited formulas do."""
        check_is_fitted(self)
        return copy.copy(self).set_params(whiten=False)

    def _validate_rows(self, X: Any) -> Any:
        check_is_fitted(self)
        return validate_data(self, X, accept_sparse=_SPARSE, reset=False, **_FLOATS)

    def _fit_rows(self, X: Any, sample_weight: Any) -> Any:
        """Set the fitted attributes, and return the validated data."""
        self._validate_params()
        x = validate_data(self, X, accept_sparse=_SPARSE, **_FLOATS)
        weights, sample_count, correction = None, x.shape[0], 1.0
        if sample_weight is not None:
            weights = _check_sample_weight(
                sample_weight, x, dtype=np.float64, ensure_non_negative=True
            )
            sample_count = round(np.maximum(weights, weights > 0).sum())
            correction = _compute_frequency_correction(weights)
        with _enable_precision(x.dtype):
            pca, k = _fit_and_select(x, weights, sample_count, self.n_components)
            resolved = _resize_rows(pca.resolved, k)
            self.components_ = _complete_basis(_resize_rows(pca.components, k), resolved)

        deviations = np.where(resolved, _resize_rows(pca.deviations, k), 0)
        discarded_count = min(sample_count, x.shape[1]) - k
        residual = np.hypot.reduce(np.append(pca.deviations[k:], pca.residual_deviation))
        noise = residual / discarded_count**0.5 if discarded_count and resolved.all() else 0
        self.n_components_, self.n_samples_ = k, sample_count
        self.mean_, self.mean_residual_ = _split_mean(pca.mean_parts)
        self.explained_variance_ratio_ = (deviations / (pca.total_deviation[()] or 1)) ** 2
        with np.errstate(over="ignore"):
            self.explained_variance_ = (deviations * correction) ** 2
            self.singular_values_ = deviations * (correction * (sample_count - 1) ** 0.5)
            self.noise_variance_ = x.dtype.type(noise * correction) ** 2
        return x

    def _compute_scores(self, x: Any) -> np.ndarray:
        scores = self._apply_model(jaxpca.transform, x, np.asarray(self.components_))
        if self.whiten:
            deviations = np.sqrt(self.explained_variance_)
            scores /= np.where(deviations == 0, np.inf, deviations)
        return scores

    def _apply_model(
        self,
        function: Callable[[jaxpca.PCA, Any], jax.Array],
        x: Any,
        components: np.ndarray,
        variances: Any = 0,
        noise_variance: Any = 0,
    ) -> np.ndarray:
        """`function(pca, x)`, where `pca` has the given fields and the estimator's mean."""
        dtype = np.promote_types(x.dtype, components.dtype)
        k, d = components.shape
        mean = np.asarray(self.mean_)
        working_dtype = dtype if get_default_backend().has_float64 else np.float32
        rounded_mean = mean.astype(working_dtype)
        spacing = np.spacing(abs(mean))
        # A residual that is not rounding error of `mean_` predates an assignment to `mean_`.
        residual = getattr(self, "mean_residual_", 0)
        residual = residual if np.shape(residual) == mean.shape else np.zeros_like(mean)
        residual = np.where(abs(residual) <= spacing, residual, 0)
        deviations = np.sqrt(np.broadcast_to(variances, k))
        sample_count = getattr(self, "n_samples_", None) or d
        residual_deviation = np.sqrt(noise_variance) * max(min(sample_count, d) - k, 1) ** 0.5

        def cast_field(value: Any) -> Any:
            return np.asarray(value, working_dtype)

        pca = jaxpca.PCA(
            components=cast_field(components),
            deviations=cast_field(deviations),
            error=cast_field(np.zeros(k)),
            scale=cast_field(np.ones(d)),
            n_samples=cast_field(sample_count),
            mean_parts=cast_field([rounded_mean, mean - rounded_mean, residual]),
            # Storing the data moves it off its span by up to the spacing of the mean.
            noise_floor=cast_field(np.where(deviations == 0, abs(components) @ spacing, 0)),
            coupling=cast_field(np.zeros((k, k))),
            total_deviation=cast_field(np.hypot.reduce(np.append(deviations, residual_deviation))),
            residual_deviation=cast_field(residual_deviation),
            status=cast_field(0),
        )
        with _enable_precision(dtype), use_numpy(conversion.should_use_numpy(x)):
            return np.require(function(pca, x), dtype, "W")


def _enable_precision(dtype: np.dtype) -> Any:
    """A context in which float64 is computed as such, unless the device lacks it."""
    return jax.enable_x64(dtype == np.float64 and get_default_backend().has_float64)


def _fit_and_select(
    x: Any, weights: np.ndarray | None, sample_count: int, n_components: Any
) -> tuple[Any, int]:
    """A `jaxpca.PCA` of NumPy arrays, and the number of components for the estimator.

    With weights, that number can exceed the fit's, since `sample_count` can exceed `len(x)`.
    """
    max_count, size = min(sample_count, x.shape[1]), min(x.shape)
    is_count = isinstance(n_components, numbers.Integral)
    if is_count and n_components > max_count:
        raise ValueError(
            f"n_components={n_components} must be between 0 and "
            f"min(n_samples, n_features)={max_count}."
        )
    k = min(max(int(n_components), 1), size) if is_count else None
    with use_numpy(conversion.should_use_numpy(x)):  # the results then stay in NumPy
        pca = jaxpca.fit(x, k, weights=weights)
    pca = replace(pca, n_samples=x.dtype.type(sample_count), effective_n_samples=None)
    pca = jax.tree.map(partial(np.asarray, dtype=x.dtype), pca)
    if n_components is None:
        return pca, min(max_count, _MAX_COMPONENTS_PER_ROW * x.shape[0])
    if is_count:
        return pca, int(n_components)
    if n_components == "mle":
        return pca, int(maximize_evidence_of_all_columns(pca, at_least=1))
    return pca, _select_by_fraction(pca, float(n_components))


def _select_by_fraction(pca: Any, fraction: float) -> int:
    """The fewest components that explain strictly more than `fraction` of the variance."""
    deviations = np.where(pca.resolved, pca.deviations, 0).astype(np.float64)
    ratios = (deviations / (deviations.max() or 1)) ** 2
    tail_sums = np.cumsum(ratios[::-1])[::-1]
    # A sum that equals `fraction` up to rounding does not exceed it.
    tolerance = _ROUNDING_TOLERANCE * float(np.finfo(pca.deviations.dtype).eps)
    threshold = (1 - fraction) * (1 - tolerance) * tail_sums[0]
    return max(int((tail_sums > threshold).sum()), 1)


def _compute_frequency_correction(weights: np.ndarray) -> float:
    """The factor on deviations that makes a weight `w > 1` count as `w` rows.

    `jaxpca.fit` divides by `Σw - Σw² / Σw`. Splitting each such row into rows of weight 1 gives
    `Σw - Σ w min(w, 1) / Σw`, which is `Σw - 1` for integers.
    """
    if weights.max() <= 1:
        return 1.0
    fractions = weights / weights.sum()
    # As a sum over pairs, which does not cancel if one weight dominates.
    compute_degrees_of_freedom = 2 * fractions[1:] @ np.cumsum(weights[:-1])
    increase = fractions @ np.maximum(weights - 1, 0)
    return float(np.sqrt(compute_degrees_of_freedom / (compute_degrees_of_freedom + increase)))


def _resize_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    """A copy of the first `row_count` rows, padded with zeros."""
    result = np.zeros((row_count, *array.shape[1:]), array.dtype)
    result[: len(array)] = array[:row_count]
    return result


def _complete_basis(components: np.ndarray, resolved: np.ndarray) -> np.ndarray:
    """Overwrite the rows that are not `resolved` with an orthonormal completion of the others.

    A solver's null vectors depend on the order and multiplicity of the data's rows. These
    depend only on the data's span, so weighted and repeated rows give the same scores.
    """
    if resolved.all():
        return components
    basis = components[resolved]
    shape = (len(components) - len(basis), components.shape[1])
    null_vectors: Any = np.random.default_rng(0).standard_normal(shape).astype(components.dtype)
    for _ in range(2):  # Block Gram-Schmidt with reorthogonalization.
        null_vectors = np.linalg.qr((null_vectors - null_vectors @ basis.T @ basis).T)[0].T
    with use_numpy():
        components[~resolved] = null_vectors * compute_signs(null_vectors)
    return components


def _split_mean(mean_parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `(d,)` rounded sum of `(3, d)` parts, and its rounding error."""
    mean, residual = two_sum(mean_parts[0], mean_parts[1] + mean_parts[2])
    return np.asarray(mean), np.asarray(residual)


def _diagonalize_covariance(
    components: np.ndarray, variances: np.ndarray, noise_variance: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The leading eigenpairs of `get_covariance`, also if `components` are not orthonormal."""
    variances = np.maximum(variances, noise_variance)
    gram_error = abs(components @ components.T - np.eye(len(components))).max(initial=0)
    if gram_error <= _ROUNDING_TOLERANCE * np.spacing(components.dtype.type(1)):
        return components, variances
    factor = np.sqrt(variances - noise_variance)[:, None] * components
    _, singular_values, eigenvectors = np.linalg.svd(factor, full_matrices=False)
    return eigenvectors, singular_values**2 + noise_variance
