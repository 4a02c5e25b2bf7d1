"""The optimal hard threshold for singular values (Gavish and Donoho, 2014)."""

from jax import Array

from jaxpca._arrays.namespace import xp
from jaxpca._arrays.safe_math import safe_sqrt
from jaxpca._core.result import PCA
from jaxpca._inputs.validation import check_number
from jaxpca.select._rule import UNDECIDED, Scree, apply_rule


def hard_threshold(pca: PCA, *, noise: float | Array | None = None) -> Array:
    """How many components to keep for the best recovery of a low-rank matrix in white noise.

    Args:
        pca: a fit. A truncated one is decided only if the discarded values cannot change the count.
        noise: the standard deviation of the noise in each scaled entry. `None` estimates it
            from the median singular value, so the rank must be under half of `min(n, d)`.

    >>> x = jax.random.normal(jax.random.key(0), (100, 8)).at[:, :2].multiply(9)
    >>> int(jaxpca.select.hard_threshold(jaxpca.fit(x)))
    2
    """
    if noise is None:
        hint = "Fit more components, preferably all, or pass the standard deviation as noise=."
        return apply_rule(_select_with_unknown_noise, pca, hint=hint)
    hint = "All deviations are above the threshold. Fit more components."
    return apply_rule(_select_with_known_noise, pca, check_number(noise, "noise", 0), hint=hint)


def _select_with_known_noise(scree: Scree, noise: Array) -> Array:
    min_dimension, max_dimension = _get_noise_shape(scree)
    beta = min_dimension / max_dimension
    squared_coefficient = 2 * (beta + 1) + 8 * beta / (beta + 1 + xp.sqrt(beta**2 + 14 * beta + 1))
    threshold = xp.sqrt(
        squared_coefficient * max_dimension / scree.effective_degrees_of_freedom
    ) * (noise / scree.scale_factor)
    return xp.where(noise >= 0, _count_above(scree, threshold), UNDECIDED)


def _select_with_unknown_noise(scree: Scree) -> Array:
    min_dimension, max_dimension = _get_noise_shape(scree)
    beta = min_dimension / max_dimension
    # The paper's cubic for the ratio of the threshold to the median.
    omega = ((0.56 * beta - 0.95) * beta + 1.82) * beta + 1.43
    median_indices = xp.stack([(min_dimension - 1) // 2, min_dimension // 2])
    lower_bound, upper_bound = _bound_deviation(scree, median_indices, min_dimension)
    count = _count_above(scree, omega * lower_bound.mean())
    return xp.where(count == _count_above(scree, omega * upper_bound.mean()), count, UNDECIDED)


def _get_noise_shape(scree: Scree) -> tuple[Array, Array]:
    """The shape of the noise. Constant columns are excluded, since they would lower the median."""
    column_count = xp.maximum(scree.varying_column_count, 1)
    return xp.minimum(scree.effective_degrees_of_freedom, column_count), xp.maximum(
        scree.effective_degrees_of_freedom, column_count
    )


def _bound_deviation(scree: Scree, index: Array, spectrum_size: Array) -> tuple[Array, Array]:
    """Lower and upper bounds on the deviation at `index`, among `spectrum_size` deviations."""
    retained_deviation = scree.deviations[xp.minimum(index, len(scree.deviations) - 1).astype(int)]
    # The discarded variances decrease, are at most the last retained one, and have a known sum.
    max_discarded, discarded_index = _bound_first_discarded(scree), index - scree.retained_count
    lower_bound = safe_sqrt(
        (scree.residual_deviation**2 - discarded_index * max_discarded**2) / (spectrum_size - index)
    )
    upper_bound = xp.minimum(
        max_discarded, scree.residual_deviation / xp.sqrt(xp.maximum(discarded_index, 0) + 1)
    )
    return xp.where(discarded_index < 0, retained_deviation, lower_bound), xp.where(
        discarded_index < 0, retained_deviation, upper_bound
    )


def _bound_first_discarded(scree: Scree) -> Array:
    """An upper bound on the first discarded deviation."""
    return scree.deviations.min(
        where=scree.indices < scree.retained_count, initial=scree.residual_deviation
    )


def _count_above(scree: Scree, threshold: Array) -> Array:
    count = (scree.deviations > threshold).sum()
    return xp.where(_bound_first_discarded(scree) <= threshold, count, UNDECIDED)
