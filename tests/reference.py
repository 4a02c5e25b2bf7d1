"""Test data with a chosen spectrum, and float64 NumPy reference results."""

from functools import lru_cache
from typing import NamedTuple

import jax
import numpy as np


def generate_with_spectrum(n, d, deviations, *, mean=0.0, seed=0, dtype=np.float32):
    """Data whose centered singular values are exactly `deviations * sqrt(n - 1)`."""
    deviations = np.asarray(deviations, float)
    left, right, offset = _draw_factors(n, d, len(deviations), seed)
    return ((left * deviations * np.sqrt(n - 1)) @ right.T + mean * offset).astype(dtype)


@lru_cache(8)
def _draw_factors(n, d, rank, seed):
    rng = np.random.default_rng(seed)
    left = rng.standard_normal((n, rank))
    left = np.linalg.qr(left - left.mean(0))[0]
    return left, np.linalg.qr(rng.standard_normal((d, rank)))[0], rng.standard_normal(d)


def generate_decaying(n, d, power=0.6, **options):
    deviations = np.arange(1.0, min(n - 1, d) + 1) ** -power
    return generate_with_spectrum(n, d, deviations, **{"mean": 1.0, **options})


class Reference(NamedTuple):
    deviations: np.ndarray
    components: np.ndarray
    mean: np.ndarray
    scale: np.ndarray


def compute_reference(x, *, center=True, scale=False, weights=None):
    x = np.asarray(x, np.float64)
    w = np.ones(len(x)) if weights is None else np.asarray(weights, np.float64)
    x, w = x[w > 0], w[w > 0]
    degrees_of_freedom = w.sum() - (w**2).sum() / w.sum() if len(w) > 1 else w.sum()
    centered = x - x[0]
    centered -= np.average(centered, 0, w)
    centered -= np.average(centered, 0, w)
    divisor = np.ones(x.shape[1])
    if scale:
        divisor = np.where(np.ptp(x, 0) > 0, np.sqrt(w @ centered**2 / degrees_of_freedom), 1)
    z = (centered if center else x) / divisor * np.sqrt(w / degrees_of_freedom)[:, None]
    n, d = z.shape
    if n < d:  # LAPACK is faster on the transpose
        v, s, _ = np.linalg.svd(z.T, full_matrices=False)
        vt = v.T
    else:
        _, s, vt = np.linalg.svd(np.linalg.qr(z, "r") if n > 2 * d else z, full_matrices=False)
    return Reference(s, vt, np.average(x, 0, w) * center, divisor)


def compute_tolerance_usage(pca, reference):
    """Return the error-to-tolerance ratios: deviations, angles, orthonormality."""
    v = np.asarray(pca.components, np.float64)
    k, d = v.shape
    scale_factor = 1e-8 if pca.components.dtype == np.float64 else 1.0
    s = np.pad(
        reference.deviations,
        (0, max(k, min(d, len(reference.deviations) + 1)) - len(reference.deviations)),
    )
    max_deviation = max(s[0], 1e-300)
    deviation = abs(np.asarray(pca.deviations, np.float64) - s[:k]) / (
        1e-5 * s[:k] + 2e-6 * max_deviation
    )
    distance = abs(s[:k, None] - s) + np.where(np.eye(k, len(s)), np.inf, 0)
    gap = np.minimum(distance.min(1), 1e3 * max_deviation)
    common_count = min(k, len(reference.components))
    u, w = reference.components[:common_count], v[:common_count]
    sine = np.linalg.norm(w - (w * u).sum(1, keepdims=True) * u, axis=1)
    angle = sine * gap[:common_count] / (1e-4 * s[:common_count] + 4e-6 * max_deviation)
    orthonormal = abs(v @ v.T - np.eye(k)).max() / 1e-5
    return np.array([deviation.max(), angle.max(), orthonormal]) / scale_factor


def assert_accurate(pca, x, tolerance_factor=1, **options):
    usage = compute_tolerance_usage(
        pca, x if isinstance(x, Reference) else compute_reference(x, **options)
    )
    assert (usage <= tolerance_factor).all(), f"error-to-tolerance ratios: {usage}"


def compute_relative_error(actual, expected):
    expected = np.asarray(expected, np.float64)
    scale_factor = abs(expected).max()
    difference = (np.asarray(actual, np.float64) - expected) / scale_factor
    return np.linalg.norm(difference) / np.linalg.norm(expected / scale_factor)


def get_batch_element(batched_pca, i):
    """Return element `i` of a batched fit."""
    return jax.tree.map(lambda leaf: leaf[i], batched_pca)


def commit_to_device(x):
    """Return a JAX array for which a fit is compiled, whatever its shape."""
    return jax.device_put(x, jax.devices()[0])
