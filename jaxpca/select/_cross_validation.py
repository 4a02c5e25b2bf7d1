"""Cross-validation by entries: the eigenvector method of Bro et al. (2008), in closed form.

Components are fitted without a fold of rows. Each entry of those rows is then predicted by least
squares from the rest of its row, with the ordinary residual divided by `1 - leverage` as error.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxpca._arrays.control_flow import map_sequentially
from jaxpca._arrays.hashing import derive_seed, generate_hashed_uniform
from jaxpca._arrays.namespace import stop_gradient, xp
from jaxpca._arrays.products import matmul, matmul_nt, matmul_tn
from jaxpca._arrays.safe_math import (
    floor_to_power_of_two,
    get_machine_epsilon,
    safe_sqrt,
    sum_along,
    sum_tails,
)
from jaxpca._arrays.sharding import with_automatic_axes
from jaxpca._backends.compilation import ProgramSize, jit_within_budget
from jaxpca._core.fit import Settings, fit_data
from jaxpca._inputs import conversion, validation
from jaxpca._inputs.conversion import PreparedInput
from jaxpca._transforms.preprocessing import center, standardize
from jaxpca.select._rule import UNDECIDED, is_undecided
from jaxpca.solvers.auto import Auto

# A leverage within this many eps of 1 counts as 1, to allow for the components' orthonormality
# error. Empirical; guarded by tests/select/test_resampling.py.
_LEVERAGE_ROUNDING = 64


class CrossValidation(NamedTuple):
    """The chosen number, and `errors[k]`: the root mean square error with `k` components."""

    n_components: Array
    errors: Array


def cross_validation(
    x: Any,
    max_components: int,
    *,
    key: Array,
    scale: bool = False,
    weights: Any = None,
    n_folds: int = 5,
) -> CrossValidation:
    """The number of components, from 0 to `max_components`, that best predicts held-out entries.

    If that is `max_components`, more may be better still. A component that is a single column
    cannot be predicted from the others, and its error is large or inf, so scale columns that differ
    in their units.

    Args:
        x: `(n, d)`, dense.
        max_components: a static integer.
        key: a PRNG key, which assigns the rows to folds.
        scale, weights: as for `fit`. With `scale`, errors are in scaled units.
        n_folds: how many fits to make, each without one fold.

    >>> signal, noise = jax.random.normal(jax.random.key(0), (2, 100, 8))
    >>> result = jaxpca.select.cross_validation(signal[:, :1] + noise, 4, key=jax.random.key(1))
    >>> int(result.n_components), result.errors.shape
    (1, (5,))
    """
    key = validation.check_key(key)
    x = conversion.validate_dense_input(conversion.view_on_host(x))
    shape = validation.check_table(x.values)
    if shape[0] < 2:
        raise ValueError(f"x has shape {shape}, but needs at least two rows to hold one out.")
    context = f" for data of shape {shape}"
    max_components = validation.check_integer(
        max_components, "max_components", 1, min(shape), context
    )
    n_folds = validation.check_integer(n_folds, "n_folds", 2, shape[0], context)
    weights = validation.check_weights(weights, x)
    centered = (standardize if validation.check_flag(scale, "scale") else center)(
        x, weights=weights
    )[0]
    data = conversion.prepare_input(conversion.view_on_host(centered), weights, allow_numpy=True)
    result = _cross_validate(data.load_whole(), derive_seed(key), max_components, n_folds)
    if is_undecided(result.n_components):
        raise ValueError("A fold could not be fitted. Give at least two rows a positive weight.")
    return result


@jit_within_budget(ProgramSize.LARGE, static_argnums=(2, 3))
def _cross_validate(data: PreparedInput, seed: Array, k: int, n_folds: int) -> CrossValidation:
    x, weights = data.matrix.to_dense(), data.weights
    weights = xp.ones(len(x), x.dtype) if weights is None else weights.astype(x.dtype)
    compute_errors = partial(_compute_errors, k=k, n_folds=n_folds)
    errors = with_automatic_axes(compute_errors, *stop_gradient((x, weights)), seed)
    return CrossValidation(xp.where(xp.isnan(errors[0]), UNDECIDED, errors.argmin()), errors)


def _compute_errors(x: Array, weights: Array, seed: Array, k: int, n_folds: int) -> Array:
    n, d = x.shape
    scale_factor = floor_to_power_of_two(abs(x).max())
    weights = weights / weights.max()
    # Rows of positive weight are assigned first, to balance the folds. Index `n` is padding.
    order = xp.argsort(
        xp.where(weights > 0, generate_hashed_uniform((1, n), np.float32, seed)[0], 2), stable=True
    )
    folds = xp.pad(order, (0, -n % n_folds), constant_values=n).reshape(-1, n_folds).T
    fold_indices = xp.argsort(order) % n_folds

    def compute_fold_errors(fold_index: Array, fold: Array) -> Array:
        is_held_out = fold_indices == fold_index
        data = PreparedInput(x, None, xp.where(is_held_out, 0, weights), x.dtype)
        pca = fit_data(data, Settings(k, True, False, Auto()))
        components = xp.where(pca.resolved[:, None], pca.components, 0)
        rows = (x[xp.minimum(fold, n - 1)] - pca.mean[None, :]) / scale_factor
        rows *= xp.sqrt(xp.pad(weights, (0, 1))[fold])[:, None]
        leverage_complement = 1 - xp.pad(components**2, ((1, 0), (0, 0))).cumsum(0)
        squared_errors = _compute_squared_residuals(rows, components) / leverage_complement**2
        return xp.where(
            leverage_complement <= _LEVERAGE_ROUNDING * get_machine_epsilon(x),
            xp.inf,
            squared_errors,
        ).sum(1)

    return (
        safe_sqrt(
            map_sequentially(compute_fold_errors, xp.arange(n_folds), folds).sum(0)
            / (weights.sum() * d)
        )
        * scale_factor
    )


def _compute_squared_residuals(rows: Array, components: Array) -> Array:
    """`(k + 1, d)`: each column's sum of squares after the first 0, 1, ..., `k` components.

    Components are added back to the last residual. Subtraction from the total would cancel.
    """
    scores = matmul_nt(rows, components)
    residual = rows - matmul(scores, components)
    score_gram = matmul_tn(scores, scores)
    trailing_terms = matmul(xp.triu(score_gram) + xp.triu(score_gram, 1), components)
    increments = components * (2 * matmul_tn(scores, residual) + trailing_terms)
    return sum_tails(xp.concat([increments, sum_along(residual**2, 0)[None, :]]))
