"""Selection by cumulative explained variance, and by the elbow of the scree plot."""

from jax import Array

from jaxpca._arrays.namespace import xp
from jaxpca._arrays.safe_math import get_machine_epsilon, sum_tails
from jaxpca._core.result import PCA
from jaxpca._inputs.validation import check_number
from jaxpca.select._rule import UNDECIDED, Scree, apply_rule

# In eps, the rounding error allowed in a cumulative fraction of the variance. Empirical; guarded by
# tests/select/test_spectrum_rules.py.
_FRACTION_ROUNDING = 8


def by_variance(pca: PCA, fraction: float | Array) -> Array:
    """The fewest components that explain at least `fraction` of all the variance.

    A fraction of 1 gives the numerical rank. A fit that explains less than `fraction` is undecided.

    >>> x = jax.random.normal(jax.random.key(0), (100, 3)) * jnp.array([[9.0, 3.0, 1.0]])
    >>> int(jaxpca.select.by_variance(jaxpca.fit(x), 0.95))
    2
    """
    fraction = check_number(fraction, "fraction", 0, 1)
    hint = f"They explain less than fraction={fraction}. Fit more components."
    return apply_rule(_select_by_variance, pca, fraction, hint=hint)


def elbow(pca: PCA) -> Array:
    """The number of components before the elbow in the curve of the fitted deviations.

    The elbow is the point farthest below the chord from the first to the last, so fit well beyond
    it. This is not a significance test: the spectrum of noise has an elbow too.

    >>> x = jax.random.normal(jax.random.key(0), (100, 8)).at[:, :2].multiply(9)
    >>> int(jaxpca.select.elbow(jaxpca.fit(x)))
    2
    """
    return apply_rule(
        _find_elbow, pca, hint="elbow needs at least 3 components. Fit more components."
    )


def _select_by_variance(scree: Scree, fraction: Array) -> Array:
    # Summed smallest first. In the opposite order, small terms would be lost to rounding.
    tail_variance = sum_tails(xp.append(scree.deviations, scree.residual_deviation) ** 2)
    max_tail_variance = (
        1 - fraction + _FRACTION_ROUNDING * get_machine_epsilon(tail_variance)
    ) * tail_variance[0]
    count = xp.where(
        fraction == 1, scree.rank.astype(int), (tail_variance > max_tail_variance).sum()
    )
    is_reached = xp.where(fraction == 1, scree.is_complete, tail_variance[-1] <= max_tail_variance)
    return xp.where(is_reached & (fraction >= 0) & (fraction <= 1), count, UNDECIDED)


def _find_elbow(scree: Scree) -> Array:
    s, point_count = scree.deviations, xp.minimum(scree.retained_count, scree.degrees_of_freedom)
    last_deviation = s[xp.maximum(point_count - 1, 0).astype(int)]
    chord = s[0] + (last_deviation - s[0]) * scree.indices / xp.maximum(point_count - 1, 1)
    is_interior = (scree.indices > 0) & (scree.indices < point_count - 1)
    elbow_index = xp.maximum(xp.where(is_interior, chord - s, -xp.inf).argmax(), 1)
    return xp.where(
        scree.is_complete | (point_count > 2),
        xp.minimum(elbow_index, scree.rank.astype(int)),
        UNDECIDED,
    )
