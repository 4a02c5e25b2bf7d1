"""Parallel analysis and cross-validation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from jaxpca import select
from jaxpca.select._shuffle import shuffle_rows
from tests.reference import compute_reference
from tests.select.data import TALL, WIDE, generate_low_rank

pytestmark = pytest.mark.usefixtures("strict")

KEY = jax.random.key(0)
SMALL = (12, 5)
both_methods = pytest.mark.parametrize(
    "method",
    [
        partial(select.parallel_analysis, key=KEY),
        partial(select.cross_validation, max_components=5, key=KEY),
    ],
    ids=["parallel", "cross"],
)


@both_methods
@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.parametrize(("rank", "noise"), [(0, 1), (4, 0.3), (3, 0)])
def test_rank_is_recovered(method, shape, rank, noise):
    for seed in range(4):
        assert method(generate_low_rank(shape, rank, noise=noise, seed=seed)).n_components == rank


@both_methods
def test_curve_is_scale_equivariant_and_shift_invariant(method):
    x = generate_low_rank(TALL, 4)
    curve = np.asarray(method(x)[-1])
    for scale_factor in np.float32([1e-25, 1e25]):
        np.testing.assert_allclose(method(x * scale_factor)[-1], curve * scale_factor, rtol=1e-3)
    np.testing.assert_allclose(method(x.astype(float) + 1e9)[-1], curve, rtol=1e-3)
    assert method(np.ones(TALL, np.float32)).n_components == 0


@both_methods
def test_selection_supports_scaling_and_padding_under_vmap(method):
    x = np.stack([generate_low_rank(TALL, rank) for rank in (2, 3, 0, 3)])
    x *= np.logspace(-3, 3, TALL[1], dtype=np.float32)
    row_mask = np.arange(TALL[0]) % np.array([[2], [3], [2], [2]]) == 0
    x[~row_mask] = x[3, 0] = np.nan
    result = jax.jit(jax.vmap(lambda x, w: method(x, weights=w, scale=True)))(x, row_mask)
    assert result.n_components.tolist() == [2, 3, 0, select.UNDECIDED]


@both_methods
def test_invalid_input_raises_descriptive_error(method):
    x = generate_low_rank(TALL, 4)
    with pytest.raises(TypeError, match="key is 0"):
        method(x, key=0)
    x[7, 2] = np.nan
    with pytest.raises(ValueError, match="NaN at row 7, column 2"):
        method(x)


def test_invalid_options_raise_descriptive_error():
    x = generate_low_rank(SMALL, 1)
    with pytest.raises(ValueError, match="max_components is 6, but must be from 1 to 5"):
        select.cross_validation(x, 6, key=KEY)
    with pytest.raises(ValueError, match="n_folds is 13"):
        select.cross_validation(x, 2, key=KEY, n_folds=13)
    with pytest.raises(ValueError, match="quantile is 95"):
        select.parallel_analysis(x, key=KEY, quantile=95)


def test_null_spectrum_matches_numpy_permutations():
    x = np.sort(generate_low_rank(TALL, 2) ** 3, axis=0)
    rng = np.random.default_rng(0)
    draws = [compute_reference(rng.permuted(x, axis=0)).deviations for _ in range(200)]
    result = select.parallel_analysis(x, key=KEY, quantile=0.5)
    np.testing.assert_allclose(result.null_variance, np.median(draws, 0) ** 2, rtol=0.02)
    np.testing.assert_allclose(
        result.deviations[:3], compute_reference(x).deviations[:3], rtol=1e-4
    )


def test_shuffles_are_uniform_permutations_of_the_leading_entries():
    indices = np.tile(np.arange(13), (5000, 1))
    out = np.asarray(jax.jit(shuffle_rows)(indices, jnp.asarray(11), 0))
    assert (np.sort(out) == indices).all()
    assert (out[:, 11:] == indices[:, 11:]).all()
    pairs = np.bincount(11 * out[:, 0] + out[:, 1], minlength=121).reshape(11, 11)
    assert scipy.stats.chisquare(pairs[~np.eye(11, dtype=bool)]).pvalue > 1e-3


def test_errors_match_leave_one_entry_out_prediction(x64):
    x = generate_low_rank(SMALL, 2).astype(float)
    weights = np.linspace(1, 3, len(x))
    squares = np.zeros(4)
    for i, j, k in np.ndindex(*SMALL, 4):
        fitted = compute_reference(np.delete(x, i, 0), weights=np.delete(weights, i))
        row, basis = x[i] - fitted.mean, fitted.components[:k].T
        scores = np.linalg.lstsq(np.delete(basis, j, 0), np.delete(row, j))[0]
        squares[k] += weights[i] * (row[j] - basis[j] @ scores) ** 2
    result = select.cross_validation(x, 5, key=KEY, weights=weights, n_folds=len(x))
    np.testing.assert_allclose(result.errors[:4], np.sqrt(squares / weights.sum() / 5), rtol=1e-9)
    assert result.errors[5] == np.inf
