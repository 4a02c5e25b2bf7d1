"""A `PCA` from components that were computed elsewhere."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._arrays.control_flow import fetch_value, is_traced
from jaxpca._arrays.namespace import use_numpy
from jaxpca._arrays.safe_math import safe_sqrt
from jaxpca._core.result import PCA, check_orthonormal
from jaxpca._inputs import conversion, validation

# Relative amount by which `explained_variance` may sum to more than `total_variance`. Rounding to
# four significant digits changes each side by at most 5e-4.
_TOTAL_TOLERANCE = 1e-3


def build_pca(
    components: Any,
    explained_variance: Any,
    *,
    mean: Any = None,
    scale: Any = None,
    total_variance: Any = None,
    n_samples: Any = None,
) -> PCA:
    """A `PCA` with these attributes, for the functions that apply a fit.

    Args:
        components: `(k, d)`, orthonormal rows.
        explained_variance: `(k,)`, in descending order.
        mean, scale: `(d,)`; by default zeros and ones.
        total_variance: by default the sum of `explained_variance`, which leaves no noise.
        n_samples: by default infinite, as for a population, and so are the singular values.

    >>> pca = jaxpca.build_pca([[0.6, 0.8]], [25.0], mean=[3.0, 4.0])
    >>> round(float(jaxpca.whiten(pca, [6.0, 8.0])[0]), 4)
    1.0
    """
    table = conversion.validate_dense_input(components, "components")
    k, d = validation.check_table(table.values, "components")
    values_and_shapes = {
        "components": (table.values, (k, d)),
        "explained_variance": (explained_variance, (k,)),
        "mean": (np.zeros(d) if mean is None else mean, (d,)),
        "scale": (np.ones(d) if scale is None else scale, (d,)),
        "total_variance": (0 if total_variance is None else total_variance, ()),
        "n_samples": (1 if n_samples is None else n_samples, ()),
    }
    arrays = {}
    for name, (value, shape) in values_and_shapes.items():
        names = table.feature_names if name in ("mean", "scale") else None
        arrays[name] = conversion.validate_dense_input(value, name, names).values
        if arrays[name].shape != shape:
            raise ValueError(f"{name} has shape {arrays[name].shape}, but must be {shape}.")
    if not is_traced(arrays):
        arrays = jax.tree.map(fetch_value, arrays)
        _check_values(arrays, total_variance is not None)

    xp: Any = jnp if is_traced(arrays) else np
    dtype = conversion.get_working_dtype(table.values.dtype)
    exact_mean = arrays["mean"]
    components, mean, scale, sample_count = (
        arrays[name].astype(dtype) for name in ("components", "mean", "scale", "n_samples")
    )
    low_part = 0 * mean if is_traced(mean) else (exact_mean - mean).astype(dtype)
    # A variance can overflow `dtype` where its square root does not, so the cast comes last.
    variances, total = (
        arrays[name].astype(float if xp is np else dtype)
        for name in ("explained_variance", "total_variance")
    )
    total = xp.maximum(total, variances.sum())
    pca = PCA(
        components=components,
        deviations=_compute_root(variances, dtype),
        error=xp.zeros(k, dtype),
        scale=scale,
        n_samples=sample_count * np.inf if n_samples is None else sample_count,
        mean_parts=xp.stack([mean, low_part, xp.zeros(d, dtype)]),
        noise_floor=xp.zeros(k, dtype),
        coupling=xp.zeros((k, k), dtype),
        total_deviation=_compute_root(total, dtype),
        residual_deviation=_compute_root(total - variances.sum(), dtype),
        status=xp.zeros((), dtype),
        effective_n_samples=sample_count * np.inf if n_samples is None else sample_count,
        feature_names=table.feature_names,
    )
    return jax.device_put(pca)


def _compute_root(variance: Array, dtype: np.dtype) -> Array:
    with use_numpy(not is_traced(variance)):
        return safe_sqrt(variance).astype(dtype)


def _check_values(arrays: dict[str, np.ndarray], has_total: bool) -> None:
    for name, array in arrays.items():
        validation.check_finite(np.atleast_1d(array), name=name)
    components, variances = arrays["components"].astype(float), arrays["explained_variance"]
    check_orthonormal(components @ components.T, "components", "Pass unit vectors as rows.")
    if (variances < 0).any() or (variances[1:] > variances[:-1]).any():
        raise ValueError("explained_variance must be in descending order, and not negative.")
    if (arrays["scale"] <= 0).any():
        raise ValueError(f"scale holds {arrays['scale'].min()}, but must be positive.")
    if has_total and arrays["total_variance"] < variances.sum() * (1 - _TOTAL_TOLERANCE):
        raise ValueError(
            f"total_variance is {arrays['total_variance']}, but must be at least the sum of "
            f"explained_variance, {variances.sum()}."
        )
    if arrays["n_samples"] < 1 or arrays["n_samples"] % 1:
        raise ValueError(f"n_samples is {arrays['n_samples']}, but must be a positive integer.")
