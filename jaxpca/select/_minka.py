"""The Laplace approximation to the evidence of probabilistic PCA (Minka, 2000)."""

import math

import numpy as np
from jax import Array, lax

from jaxpca._arrays.namespace import is_numpy_active, xp
from jaxpca._arrays.safe_math import get_machine_epsilon, sum_tails
from jaxpca._core.result import PCA
from jaxpca.select._rule import UNDECIDED, Scree, apply_rule

# The maximum sample size in the Occam factor, as a multiple of the effective sample size.
# Empirical; guarded by tests/select/test_spectrum_rules.py.
_MAX_WEIGHT_PENALTY = 8
_HINT = "minka needs every variance, and a finite n_samples. Fit all min(n, d) components."


def minka(pca: PCA) -> Array:
    """The number of components with the maximum evidence, from a fit of all components.

    This is scikit-learn's `"mle"`, except that it gives 0 for noise, leaves constant columns out,
    counts weighted rows by their effective number, and takes wide data by exchanging rows and
    columns. Other rank-deficient data has no noise, and gets its rank.

    >>> x = jax.random.normal(jax.random.key(0), (100, 8)).at[:, :2].multiply(9)
    >>> int(jaxpca.select.minka(jaxpca.fit(x)))
    2
    """
    return apply_rule(_select_by_evidence, pca, hint=_HINT)


def maximize_evidence_of_all_columns(pca: PCA, at_least: int) -> Array:
    """scikit-learn's variant of the rule, which includes constant columns."""
    return apply_rule(_select_by_evidence_of_all_columns, pca, at_least, hint=_HINT)


def _select_by_evidence(scree: Scree) -> Array:
    column_count = xp.maximum(scree.varying_column_count, 1)
    return _maximize_evidence(scree, column_count, xp.zeros_like(column_count))


def _select_by_evidence_of_all_columns(scree: Scree, min_count: Array) -> Array:
    return _maximize_evidence(scree, scree.column_count, min_count)


def _maximize_evidence(scree: Scree, column_count: Array, min_count: Array) -> Array:
    """Entry `k` of each vector belongs to the model with `k` components."""
    d = xp.minimum(scree.effective_degrees_of_freedom, column_count)
    n = xp.maximum(scree.effective_degrees_of_freedom + 1, column_count)
    k, s = scree.indices, scree.deviations
    noise_deviation = xp.sqrt(sum_tails(xp.where(k < d, s, 0) ** 2) / (d - k))
    # Under uneven weights the spectrum of noise has heavier tails than its effective size implies.
    penalized_n = n * xp.minimum(
        scree.degrees_of_freedom / scree.effective_degrees_of_freedom, _MAX_WEIGHT_PENALTY
    )
    evidence = n * _compute_log_likelihood(s, noise_deviation, k, d) + _compute_log_occam_factor(
        s, noise_deviation, k, d, penalized_n
    )
    # Truncation within a repeated eigenvalue defines no subspace, and the approximation diverges.
    is_distinct = (k == 0) | (xp.roll(s - scree.error, 1) > s + scree.error)
    best_index = xp.where(is_distinct & (k >= min_count) & (k < d), evidence, -xp.inf).argmax()
    count = xp.maximum(xp.where(scree.rank < d, scree.rank, k[best_index]), min_count)
    return xp.where(scree.is_complete & xp.isfinite(n), count.astype(int), UNDECIDED)


def _compute_log_likelihood(s: Array, noise_deviation: Array, k: Array, d: Array) -> Array:
    """The log-likelihood per row, minus that of the full model.

    The increments of the components are summed smallest first, so that the result stays accurate
    when it is multiplied by a large row count.
    """
    trailing_count = d - k - 1
    relative_excess = (
        (s - noise_deviation) / noise_deviation * ((s + noise_deviation) / noise_deviation)
    )
    log_noise_ratio = xp.where(
        relative_excess < trailing_count / 2,
        xp.log1p(-relative_excess / trailing_count),
        2 * xp.log(xp.roll(noise_deviation, -1) / noise_deviation),
    )
    increments = -(xp.log1p(relative_excess) + trailing_count * log_noise_ratio) / 2
    return -sum_tails(xp.where(trailing_count > 0, increments, 0))


def _compute_log_occam_factor(
    s: Array, noise_deviation: Array, k: Array, d: Array, n: Array
) -> Array:
    """The log of the ratio of the posterior volume to the prior volume."""

    def compute_exclusive_cumsum(terms: Array) -> Array:
        return xp.pad(terms[:-1], (1, 0)).cumsum()

    def compute_log_gap(smaller: Array, larger: Array) -> Array:
        """`log(1 - low² / high²)`."""
        return xp.log(
            xp.maximum((larger - smaller) / larger * (1 + smaller / larger), get_machine_epsilon(s))
        )

    log_prior = compute_exclusive_cumsum(
        _compute_log_gamma(xp.maximum(d - k, 1) / 2) - (d - k) / 2 * math.log(math.pi) - math.log(2)
    )
    angle_count = d * k - k * (k + 1) / 2

    # Rotating retained component i towards j > i has the curvature n (λᵢ - λⱼ) (1/μⱼ - 1/λᵢ),
    # where μⱼ is λⱼ if j is retained, and otherwise the noise variance.
    pair_mask = (k[:, None] < k[None, :]) & (k[None, :] < d)
    log_gaps = xp.where(pair_mask, compute_log_gap(s[None, :], s[:, None]), 0)

    def sum_pair_terms(other_deviations: Array) -> Array:
        terms = compute_log_gap(other_deviations[None, :], s[:, None]) + 2 * xp.log(
            s[:, None] / other_deviations[None, :]
        )
        return xp.where(pair_mask, terms, 0).sum(0)

    retained_terms = compute_exclusive_cumsum(log_gaps.sum(1) + sum_pair_terms(s))
    log_hessian_determinant = retained_terms + (d - k) * sum_pair_terms(noise_deviation)
    return log_prior + ((angle_count + k) * xp.log(2 * math.pi / n) - log_hessian_determinant) / 2


def _compute_log_gamma(x: Array) -> Array:
    return np.vectorize(math.lgamma, [x.dtype])(x) if is_numpy_active() else lax.lgamma(x)
