"""The result of a fit."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._arrays.control_flow import fetch_value, is_concrete, is_traced
from jaxpca._arrays.namespace import is_numpy_active, stop_gradient, xp
from jaxpca._arrays.products import matmul
from jaxpca._arrays.safe_math import safe_divide, safe_hypot, safe_norm
from jaxpca._backends.compilation import ProgramSize, call_in_numpy, jit_within_budget
from jaxpca._core.mean import round_mean
from jaxpca._core.serialization import reduce_with_x64_check, register_with_flax
from jaxpca._core.status import Status, fill_with_nan, raise_for_status
from jaxpca._inputs import conversion, validation
from jaxpca._inputs.tables import FeatureNames

# Ten times the tolerance of a float32 fit, which allows for components stored with five digits.
_MAX_ORTHONORMALITY_ERROR = 1e-4


_TYPE_HINTS = {
    "tuple": " fit_transform and fit_robust return a pair: unpack it.",
    "KernelPCA": " Its scores come from jaxpca.kernel.transform.",
}


def _use_numpy_if_eager(method: Callable[["PCA"], Array]) -> Callable[["PCA"], Array]:
    """JAX would compile each of the method's operations, for each new shape."""

    @wraps(method)
    def call(pca: "PCA") -> Array:
        is_on_host = conversion.can_view_on_host(pca.components) and is_concrete(pca)
        return call_in_numpy(method, pca) if is_on_host and not is_numpy_active() else method(pca)

    return call


class FittedModel:
    """A dataclass of arrays whose `status` says whether its fit failed."""

    status: Array

    def __post_init__(self) -> None:
        register_with_flax(type(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_with_x64_check(self, vars(self))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class PCA(FittedModel):
    """A fitted PCA of `k` components and `d` features: an immutable pytree of float arrays.

    After `vmap`, every attribute has the batch axes in front.

    Attributes:
        components: `(k, d)`, orthonormal directions, by decreasing variance.
        deviations: `(k,)`, the standard deviation along each.
        error: `(k,)`, the solver's estimated bound on the error of each deviation.
        scale: `(d,)`, what each column is divided by; ones unless `scale=True`.
        n_samples: the number of rows with a positive weight.
        mean_parts: `(3, d)`, which sum to the mean with more digits than the dtype has.
        noise_floor: `(k,)`. A deviation at or below it is rounding error, and is not whitened.
        coupling: `(k, k)` zeros, whose derivative corrects gradients at repeated eigenvalues.
        total_deviation: the square root of `total_variance`.
        residual_deviation: the square root of the discarded variance.
        status: 0, or the code that `check` explains.
        effective_n_samples: `(Σw)² / Σw²` of the rows' weights. `None` stands for `n_samples`.
        feature_names: the column names of a fitted table, or `None`. They are static.
    """

    components: Array
    deviations: Array
    error: Array
    scale: Array
    n_samples: Array
    mean_parts: Array
    noise_floor: Array
    coupling: Array
    total_deviation: Array
    residual_deviation: Array
    status: Array
    effective_n_samples: Array | None = None
    feature_names: FeatureNames | None = field(default=None, metadata={"static": True})

    @property
    def n_components(self) -> int:
        return self.components.shape[-2]

    @property
    def n_features(self) -> int:
        return self.components.shape[-1]

    @property
    @_use_numpy_if_eager
    def mean(self) -> Array:
        """`(d,)`, the column means; zeros with `center=False`."""
        return round_mean(self.mean_parts)

    @property
    @_use_numpy_if_eager
    def resolved(self) -> Array:
        """`(k,)`, true within the numerical rank, where a deviation exceeds `noise_floor`."""
        # The negated comparison is true for NaN, so a failed fit is not treated as rank 0.
        return ~(self.deviations <= self.noise_floor)

    @property
    @_use_numpy_if_eager
    def explained_variance(self) -> Array:
        """`(k,)`, the variance along each component."""
        return self.deviations**2

    @property
    @_use_numpy_if_eager
    def explained_variance_ratio(self) -> Array:
        """`(k,)`, each component's fraction of the variance of all the data."""
        return safe_divide(self.deviations, self.total_deviation[..., None]) ** 2

    @property
    @_use_numpy_if_eager
    def singular_values(self) -> Array:
        """`(k,)`, those of the centered and scaled data."""
        # `build_pca` may give an infinite `n_samples`.
        count = xp.maximum(self.n_samples - 1, 1)[..., None]
        count = xp.where(xp.isinf(count) & (self.deviations == 0), 1, count)
        return self.deviations * xp.sqrt(count)

    @property
    @_use_numpy_if_eager
    def loadings(self) -> Array:
        """`(d, k)`, the covariance of each scaled feature with each whitened score."""
        # `T^(1/2) @ components`, where `T` is the covariance of the scores. `coupling` carries the
        # derivative of its off-diagonal, and enters with the divided difference of the root.
        row, column = self.deviations[..., :, None], self.deviations[..., None, :]
        off_diagonal = self.coupling * stop_gradient(row * safe_divide(column, row + column))
        return (self.components * row + matmul(off_diagonal, self.components)).swapaxes(-1, -2)

    @property
    @_use_numpy_if_eager
    def total_variance(self) -> Array:
        """The summed variance of all the scaled columns."""
        return self.total_deviation**2

    @property
    @_use_numpy_if_eager
    def noise_deviation(self) -> Array:
        """The square root of `noise_variance`."""
        retained_count = (self.components != 0).any(-1).sum(-1).astype(self.n_samples.dtype)
        discarded_count = xp.minimum(self.n_samples, self.n_features) - retained_count
        return self.residual_deviation / xp.sqrt(xp.maximum(discarded_count, 1))

    @property
    @_use_numpy_if_eager
    def noise_variance(self) -> Array:
        """The mean of the `min(n, d) - k` discarded variances."""
        return self.noise_deviation**2

    def __getitem__(self, index: Any) -> "PCA":
        """Some fits of a stack. `index` applies to the batch axes alone."""
        batch_shape = self.status.shape
        if not batch_shape:
            raise TypeError("pca is one fit, not a stack. For fewer components use truncate.")
        xp = jnp if is_traced(index) else np
        flat_indices = xp.arange(self.status.size).reshape(batch_shape)[index]
        return jax.tree.map(
            lambda leaf: leaf.reshape(self.status.size, *leaf.shape[len(batch_shape) :])[
                flat_indices
            ],
            self,
        )

    def __repr__(self) -> str:
        if getattr(self.components, "ndim", 0) < 2:
            return "PCA(...)"
        *batch, k, d = self.components.shape
        attributes = [f"n_components={k}", f"n_features={d}", f"dtype={self.components.dtype}"]
        if batch:
            attributes.insert(0, f"batch={tuple(batch)}")
        elif isinstance(self.components, Array) and not is_traced(self):
            explained = fetch_value(self.explained_variance_ratio).sum()
            attributes.append(
                "failed" if fetch_value(self.status) else f"explained={explained:.1%}"
            )
        return f"PCA({', '.join(attributes)})"


def with_feature_names(pca: PCA, feature_names: FeatureNames | None) -> PCA:
    """Names are set outside compiled code, which would otherwise compile for each set of them."""
    return pca if pca.feature_names is feature_names else replace(pca, feature_names=feature_names)


def with_status(pca: PCA, status: Array) -> PCA:
    """Record `status`. Unless it is OK, the results and their derivatives become NaN."""
    dtype = pca.components.dtype
    return replace(fill_with_nan(pca, status != 0), status=status.astype(dtype))


def check(pca: FittedModel) -> None:
    """Raise `ValueError` if a fit failed under `jit` or `vmap`, where it could not raise.

    It also raises for a fit that an optimizer has changed.

    >>> x = jnp.array([[1.0, 2.0], [3.0, jnp.nan], [0.0, 1.0]])
    >>> jaxpca.check(jax.jit(jaxpca.fit)(x))
    Traceback (most recent call last):
    ValueError: The fit failed: the data holds NaN or inf, ...
    """
    if not isinstance(pca, FittedModel):
        check_pca(pca)
    if is_traced(pca.status):
        raise TypeError("check runs on the host. Return pca from the traced function first.")
    if isinstance(pca, PCA):
        _check_unchanged(jax.tree.map(fetch_value, pca))
    raise_for_status(pca.status)


def _check_unchanged(pca: PCA) -> None:
    """Raise for a fit whose arrays were updated as if they were parameters."""
    hint = (
        "It seems to have been changed by an optimizer, and is no longer a fit. Keep it out of the "
        "parameters, or train Projection(pca, trainable=True) from jaxpca.nnx, linen or equinox."
    )
    counts = pca.n_samples[np.isfinite(pca.n_samples)]
    if (counts % 1).any() or not np.isin(pca.status, list(Status)).all():
        raise ValueError(f"pca has n_samples {pca.n_samples} and status {pca.status}. {hint}")
    if np.nan_to_num(pca.coupling).any():
        raise ValueError(f"pca.coupling is not zero. {hint}")
    components = np.nan_to_num(pca.components).astype(float)
    check_orthonormal(components @ components.mT, "pca.components", hint)


def check_orthonormal(gram: Any, name: str, hint: str) -> None:
    """Raise unless the rows with these inner products are orthonormal, or are zeros."""
    is_nonzero_row = np.diagonal(gram, axis1=-2, axis2=-1)[..., None] > 0
    error = abs(gram - np.eye(gram.shape[-1]) * is_nonzero_row).max(initial=0)
    if error > _MAX_ORTHONORMALITY_ERROR:
        raise ValueError(f"{name} is {error:.1e} from orthonormal. {hint}")


def check_pca(pca: Any, *, stacked: bool = False) -> None:
    if not isinstance(pca, PCA):
        hint = _TYPE_HINTS.get(type(pca).__name__, "")
        raise TypeError(
            f"pca is a {type(pca).__name__}, but must be the result of jaxpca.fit.{hint}"
        )
    if not stacked and pca.components.ndim != 2:
        raise ValueError(
            f"pca is a stack of fits, of shape {pca.components.shape[:-2]}. "
            "Call this function under jax.vmap."
        )


def truncate(pca: PCA, k: int | Array, *, keep_shape: bool = False) -> PCA:
    """The first `k` components of a fit.

    With `keep_shape=True` the others are zeroed, not removed, so `k` may be traced or 0.

    >>> pca = jaxpca.fit(jax.random.normal(jax.random.key(0), (50, 4)))
    >>> jaxpca.truncate(pca, 2).components.shape
    (2, 4)
    """
    keep_shape = validation.check_flag(keep_shape, "keep_shape")
    check_pca(pca, stacked=True)
    if not (keep_shape and is_traced(k)):
        min_count = 0 if keep_shape else 1
        k = validation.check_integer(k, "k", min_count, pca.n_components, ", the number in the fit")
    elif jnp.ndim(k) != 0 or not jnp.issubdtype(jnp.result_type(k), jnp.integer):
        raise TypeError(f"k is {jax.typeof(k)}, but must be an integer scalar.")
    output_size = pca.n_components if keep_shape else int(k)
    return with_feature_names(
        _truncate(with_feature_names(pca, None), k, output_size), pca.feature_names
    )


@jit_within_budget(ProgramSize.SMALL, static_argnums=2)
def _truncate(pca: PCA, k: Array, output_size: int) -> PCA:
    index = jnp.broadcast_to(jnp.arange(pca.n_components), pca.deviations.shape)
    retained = (index < k).astype(pca.deviations.dtype)
    discarded_deviation = safe_norm(pca.deviations * (1 - retained))
    truncated = replace(
        pca,
        components=(pca.components * retained[..., None])[..., :output_size, :],
        deviations=(pca.deviations * retained)[..., :output_size],
        error=(pca.error * retained)[..., :output_size],
        noise_floor=pca.noise_floor[..., :output_size],
        coupling=(pca.coupling * retained[..., None] * retained[..., None, :])[
            ..., :output_size, :output_size
        ],
        residual_deviation=safe_hypot(pca.residual_deviation, discarded_deviation),
    )
    status = jnp.where((k < 0) | (k > pca.n_components), int(Status.BAD_COUNT), 0)
    first_failure = jnp.where(pca.status == 0, status.astype(pca.status.dtype), pca.status)
    return replace(fill_with_nan(truncated, status != 0), status=first_failure)
