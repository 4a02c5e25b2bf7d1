"""Parallel analysis (Horn, 1965), with permuted columns (Buja and Eyuboglu, 1992)."""

from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxpca._arrays.control_flow import map_sequentially
from jaxpca._arrays.hashing import derive_seed, generate_hashed_bits
from jaxpca._arrays.namespace import stop_gradient, xp
from jaxpca._arrays.safe_math import get_machine_epsilon, safe_sqrt
from jaxpca._arrays.sharding import with_automatic_axes
from jaxpca._backends.compilation import ProgramSize, jit_within_budget
from jaxpca._backends.dispatch import call_on_platform
from jaxpca._core.result import PCA, with_feature_names
from jaxpca._estimators.complete_data import fit
from jaxpca._inputs import conversion, validation
from jaxpca._inputs.conversion import PreparedInput
from jaxpca._linalg.decompositions import compute_eigh
from jaxpca._operators.dense import DenseMatrix
from jaxpca._operators.standardization import build_standardized_operator
from jaxpca._operators.standardized import StandardizedOperator
from jaxpca._transforms.preprocessing import center, standardize
from jaxpca.select._rule import UNDECIDED
from jaxpca.select._shuffle import shuffle_rows

# Beyond this many shuffled entries, compiling the shuffle pays within one call.
_MAX_NUMPY_ENTRIES = 2**24


class ParallelAnalysis(NamedTuple):
    """The chosen number, and the two curves of length `min(n, d)` that it comes from."""

    n_components: Array
    deviations: Array
    null_deviations: Array

    @property
    def explained_variance(self) -> Array:
        return self.deviations**2

    @property
    def null_variance(self) -> Array:
        return self.null_deviations**2


def parallel_analysis(
    x: Any,
    *,
    key: Array,
    scale: bool = False,
    weights: Any = None,
    n_permutations: int = 100,
    quantile: float | Array = 0.99,
) -> ParallelAnalysis:
    """How many leading components have more variance than with the columns shuffled.

    Shuffling keeps each column's values and destroys their correlations. It also spreads a
    strong component over the whole null curve, which can hide far weaker ones.

    Args:
        x: `(n, d)`, dense.
        key: a PRNG key.
        scale, weights: as for `fit`. Weights are not permuted; rows of weight 0 are excluded.
        n_permutations: how many shuffled copies to make, one at a time.
        quantile: which of their variances a component has to exceed.

    >>> signal, noise = jax.random.normal(jax.random.key(0), (2, 100, 8))
    >>> result = jaxpca.select.parallel_analysis(signal[:, :1] + noise, key=jax.random.key(1))
    >>> int(result.n_components), result.null_variance.shape
    (1, (8,))
    """
    key = validation.check_key(key)
    n_permutations = validation.check_integer(n_permutations, "n_permutations", 1)
    quantile = validation.check_number(quantile, "quantile", 0, 1)
    x = conversion.validate_dense_input(x)
    validation.check_table(x.values)
    weights = validation.check_weights(weights, x)
    allow_numpy = x.values.size * n_permutations <= _MAX_NUMPY_ENTRIES
    if allow_numpy:
        x = x._replace(values=conversion.view_on_host(x.values))
    pca = with_feature_names(fit(x, scale=scale, weights=weights), None)
    centered = (standardize if scale else center)(x, weights=weights)[0]
    centered = conversion.view_on_host(centered) if allow_numpy else centered
    data = conversion.prepare_input(centered, weights, allow_numpy=allow_numpy)
    return _run_parallel_analysis(
        pca, data, derive_seed(key), quantile, bool(scale), n_permutations
    )


@jit_within_budget(ProgramSize.MEDIUM, static_argnums=(4, 5))
def _run_parallel_analysis(
    pca: PCA, data: PreparedInput, seed: Array, quantile: Array, scale: bool, permutation_count: int
) -> ParallelAnalysis:
    pca, x, weights = stop_gradient((pca, data.matrix.to_dense(), data.weights))
    seeds = generate_hashed_bits((1, permutation_count), seed)[0]
    null_samples = with_automatic_axes(
        partial(_sample_null_deviations, scale=scale), x, weights, seeds
    )
    null_deviations = xp.quantile(null_samples, xp.asarray(quantile, x.dtype), axis=0)
    # Shuffling changes only the rounding error if a component is a single column.
    exceeds_null = pca.deviations > xp.maximum(
        null_deviations * (1 + get_machine_epsilon(x) ** 0.5), pca.noise_floor
    )
    leading_count = xp.append(exceeds_null, False).argmin()
    is_decided = (pca.status == 0) & (quantile >= 0) & (quantile <= 1)
    return ParallelAnalysis(
        xp.where(is_decided, leading_count, UNDECIDED), pca.deviations, null_deviations
    )


def _sample_null_deviations(x: Array, weights: Array | None, seeds: Array, scale: bool) -> Array:
    n, d = x.shape
    active_row_count = xp.asarray(n)
    if weights is not None:
        weights = weights.astype(x.dtype)
        active_row_count, order = (weights > 0).sum(), xp.argsort(weights == 0, stable=True)
        x, weights = x[order], weights[order]
    columns = x.T

    def compute_variances(operator: StandardizedOperator) -> Array:
        return compute_eigh(operator.compute_cross_product(int(n < d))).values

    def sample_deviations(seed: Array) -> Array:
        shuffled = DenseMatrix(shuffle_rows(columns, active_row_count, seed).T)
        operator, statistics = build_standardized_operator(
            shuffled, weights, x.dtype, center=True, scale=scale
        )
        # The cross-product's loss of precision is negligible for a quantile of random samples.
        variances = call_on_platform(
            compute_variances, jax.ShapeDtypeStruct((min(n, d),), x.dtype), operator
        )
        return (
            xp.where(xp.arange(min(n, d)) < operator.max_rank, safe_sqrt(variances), 0)
            * statistics.scale_factor
        )

    return map_sequentially(sample_deviations, seeds)
