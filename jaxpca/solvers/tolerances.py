"""The accuracy that a fit promises, in terms that a solver can test at run time."""

import numpy as np
from jax import Array

from jaxpca._arrays.namespace import xp
from jaxpca._arrays.products import matmul
from jaxpca._arrays.safe_math import get_machine_epsilon, safe_divide, safe_sqrt
from jaxpca._operators.base import Operator

# The tolerances of docs/accuracy.md in eps, relative to each deviation and to the largest: 1e-5 and
# 2e-6 for deviations in float32, and 1e-4 and 4e-6 for angles.
_RELATIVE_DEVIATION_ERROR, _ABSOLUTE_DEVIATION_ERROR = 80, 16
_RELATIVE_ANGLE_ERROR, _ABSOLUTE_ANGLE_ERROR = 800, 32
# Below this fraction of the largest deviation, a few eps of the largest variance exceed them.
MIN_CROSS_PRODUCT_RATIO = 0.02
# A derivative divides by the gaps to close neighbors directly, so these must have converged too.
# They lie within this relative gap, and within this fraction of the gap to the last vector that
# the solver carries. Both are empirical, and guarded by tests/test_small_gaps.py.
_CLOSE_GAP, _CLOSE_FRACTION = 0.03, 0.1
# In sqrt(eps), the relative error that an iteration may leave in a derivative: 3e-4 in float32.
_DERIVATIVE_ERROR = 1


def compute_error_scale(operator: Operator, deviations: Array, eigenvectors: Array) -> Array:
    """What each absolute error is relative to: the largest deviation, or less in small columns."""
    largest = deviations.max()
    magnitude = matmul(abs(eigenvectors), operator.column_norms)
    return xp.minimum(
        xp.maximum(8 * magnitude, 64 * get_machine_epsilon(largest) * largest), largest
    )


def compute_deviation_tolerance(deviations: Array, error_scale: Array) -> Array:
    tolerance = _RELATIVE_DEVIATION_ERROR * deviations + _ABSOLUTE_DEVIATION_ERROR * error_scale
    return get_machine_epsilon(deviations) * tolerance


def compute_residual_tolerance(deviations: Array, error_scale: Array) -> Array:
    """The `|C v - s² v|` that keeps an eigenvector's angle in bounds (Davis and Kahan)."""
    angle = _RELATIVE_ANGLE_ERROR * deviations + _ABSOLUTE_ANGLE_ERROR * error_scale
    upper_bound = deviations + compute_deviation_tolerance(deviations, error_scale)
    return get_machine_epsilon(deviations) * angle * upper_bound


def find_close_neighbors(kept: Array, discarded: Array) -> Array:
    """`(k, m)`, whether each discarded deviation is close below each kept one."""
    gaps = kept[:, None] - discarded[None, :]
    if len(discarded) == 0:
        return gaps < 0
    return gaps < xp.minimum(_CLOSE_GAP * kept[:, None], _CLOSE_FRACTION * gaps[:, -1:])


def compute_derivative_tolerance(deviations: Array) -> Array:
    """The `|C v - s² v|` of each Ritz vector of a block that keeps its derivative accurate.

    With `outer` the gap to the eigenvalues outside the block, a residual `r` rotates the vector by
    `r / outer`, and changes the gap to its neighbor by `r² / outer`.
    """
    variances = deviations**2
    error = _DERIVATIVE_ERROR * get_machine_epsilon(deviations) ** 0.5
    outer = abs(variances - variances[-1])
    return xp.minimum(
        error * outer, xp.sqrt(error * compute_nearest_gaps(variances)) * xp.sqrt(outer)
    )


def compute_nearest_gaps(values: Array) -> Array:
    """The distance from each of some sorted values to the nearest other."""
    gaps = abs(values - xp.roll(values, -1))
    return xp.minimum(gaps, xp.roll(gaps, 1))


def convert_variance_error(deviations: Array, variance_error: Array) -> Array:
    """How far a deviation can move when its square moves by `variance_error`."""
    lower_bound = safe_sqrt(deviations**2 - variance_error)
    slope = xp.maximum(deviations + lower_bound, safe_sqrt(variance_error))
    return safe_divide(variance_error, slope)


def meets_tolerances(
    operator: Operator, deviations: Array, eigenvectors: Array, error_bound: Array
) -> Array:
    """The acceptance test of `k` eigenpairs of a perturbed covariance.

    A perturbation that is small enough for the deviations is also small enough for the angles.
    """
    error_scale = compute_error_scale(operator, deviations, eigenvectors)
    is_accurate = error_bound <= compute_deviation_tolerance(deviations, error_scale)
    is_null = np.arange(len(deviations)) >= operator.max_rank
    # No solver does better on data that is not finite.
    is_nonfinite = ~xp.isfinite(operator.column_norms.sum())
    return (is_accurate | is_null).all() | is_nonfinite
