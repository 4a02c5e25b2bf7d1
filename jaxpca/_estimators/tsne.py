"""PCA initialization of a t-SNE embedding."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxpca._arrays.safe_math import safe_divide
from jaxpca._backends.compilation import ProgramSize, jit_within_budget
from jaxpca._core.result import PCA
from jaxpca._estimators.complete_data import fit_transform
from jaxpca._inputs import validation
from jaxpca.solvers import Auto, Solver

# Standard deviation of the first axis in scikit-learn and openTSNE, as in their random embeddings.
_INITIAL_DEVIATION = 1e-4


def tsne_init(
    x: Any,
    n_components: int = 2,
    *,
    scale: bool = False,
    weights: Any = None,
    solver: Solver = Auto(),
    key: Array | None = None,
) -> Array:
    """The `(n, n_components)` scores of `x`, scaled so that the first has deviation 1e-4.

    That deviation divides by n, as in scikit-learn and openTSNE. Constant data gives zeros.
    The other arguments are those of `fit`.

    >>> start = jaxpca.tsne_init(jax.random.normal(jax.random.key(0), (100, 5)))
    >>> start.shape, f"{start[:, 0].std():.2e}"
    ((100, 2), '1.00e-04')
    """
    n_components = validation.check_integer(n_components, "n_components", 1)
    pca, scores = fit_transform(
        x, n_components, scale=scale, weights=weights, solver=solver, key=key
    )
    return _rescale_scores(pca, scores)


@jit_within_budget(ProgramSize.SMALL)
def _rescale_scores(pca: PCA, scores: Array) -> Array:
    deviation = pca.deviations[0] * jnp.sqrt(jnp.maximum(pca.n_samples - 1, 1) / pca.n_samples)
    return safe_divide(scores, deviation) * _INITIAL_DEVIATION
