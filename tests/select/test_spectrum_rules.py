"""The rules that need only a fit."""

from functools import partial

import jax
import numpy as np
import pytest
from sklearn import datasets, decomposition

import jaxpca
from jaxpca import select
from tests.reference import compute_reference, generate_decaying, generate_with_spectrum
from tests.select.data import TALL, WIDE, generate_low_rank

pytestmark = pytest.mark.usefixtures("strict")

most_variance = partial(select.by_variance, fraction=0.95)
RULES = [most_variance, select.elbow, select.hard_threshold, select.minka]
every_rule = pytest.mark.parametrize("rule", RULES)
both_shapes = pytest.mark.parametrize("shape", [TALL, WIDE])


@every_rule
@both_shapes
@pytest.mark.parametrize("scale_factor", [1, 1e-25, 1e25])
def test_known_rank_is_recovered_at_any_scale(rule, shape, scale_factor):
    for seed in range(5):
        assert (
            rule(jaxpca.fit(generate_low_rank(shape, 4, seed=seed) * np.float32(scale_factor))) == 4
        )


@both_shapes
@pytest.mark.parametrize("rule", [select.hard_threshold, select.minka])
def test_noise_has_no_components(rule, shape):
    assert [rule(jaxpca.fit(generate_low_rank(shape, 0, seed=seed))) for seed in range(10)] == [
        0
    ] * 10


@every_rule
@both_shapes
def test_noiseless_data_gives_exact_rank(rule, shape):
    assert rule(jaxpca.fit(generate_low_rank(shape, 3, noise=0))) == 3
    assert rule(jaxpca.fit(np.full(shape, 7, np.float32))) == 0


@every_rule
def test_batched_fits_are_evaluated_independently(rule):
    x = np.stack([generate_low_rank(TALL, rank) for rank in (2, 5, 3)])
    fit_each = jax.vmap(jaxpca.fit)
    assert rule(fit_each(x)).tolist() == [2, 5, 3]
    x[1, 0, 0] = np.nan
    stack = fit_each(jax.numpy.asarray(x))
    assert jax.jit(jax.vmap(rule))(stack).tolist() == [2, select.UNDECIDED, 3]
    with pytest.raises(ValueError, match="first at index 1: the data holds NaN"):
        rule(stack)


@every_rule
def test_zero_weight_rows_are_ignored(rule):
    """With only 20 rows of nonzero weight, the tall matrix is effectively wide."""
    x, row_mask = generate_low_rank(TALL, 3, noise=0.1), np.arange(TALL[0]) < 20
    x[~row_mask] = np.nan
    assert rule(jaxpca.fit(x, weights=row_mask)) == 3


@pytest.mark.parametrize("keep_shape", [False, True])
@every_rule
def test_fit_with_too_few_components_is_undecided(rule, keep_shape):
    truncated = jaxpca.truncate(jaxpca.fit(generate_low_rank(TALL, 4)), 2, keep_shape=keep_shape)
    with pytest.raises(ValueError, match="too few"):
        rule(truncated)
    assert jax.jit(rule)(truncated) == select.UNDECIDED


@pytest.mark.parametrize("rule", [most_variance, select.hard_threshold, select.minka])
@pytest.mark.parametrize(
    "x",
    [generate_low_rank(TALL, 4), generate_low_rank(WIDE, 20), generate_decaying(*TALL, power=1)],
)
def test_truncation_gives_same_rank_or_undecided(rule, x):
    pca = jaxpca.fit(x)
    selected_ranks = jax.vmap(lambda k: rule(jaxpca.truncate(pca, k, keep_shape=True)))(
        np.arange(31)
    )
    assert set(selected_ranks.tolist()) == {select.UNDECIDED, int(rule(pca))}


def test_by_variance_returns_smallest_count_reaching_fraction():
    x = generate_decaying(*TALL)
    cumulative = np.cumsum(compute_reference(x).deviations ** 2)
    cumulative /= cumulative[-1]
    fractions = np.linspace(0.01, 0.99, 50)
    counts = jax.vmap(partial(select.by_variance, jaxpca.fit(x)))(fractions)
    assert counts.tolist() == (np.searchsorted(cumulative, fractions) + 1).tolist()
    assert select.by_variance(jaxpca.fit(x), cumulative[6]) == 7


def test_by_variance_handles_boundary_fractions():
    pca = jaxpca.fit(generate_with_spectrum(*TALL, [1, 0.5, 1e-4]))
    assert [select.by_variance(pca, fraction) for fraction in (0, 1)] == [0, 3]
    assert select.by_variance(jaxpca.fit(generate_low_rank(WIDE, 4)), 1) == 29
    with pytest.raises(ValueError, match="fraction is 95, but must be finite and from 0 to 1"):
        select.by_variance(pca, 95)
    assert jax.jit(select.by_variance)(pca, 95) == select.UNDECIDED


def test_digits_ranks_match_published_values():
    digits = datasets.load_digits().data
    pca = jaxpca.fit(digits)
    assert select.by_variance(pca, 0.95) == 29
    varying = digits[:, np.ptp(digits, 0) > 0]
    assert select.minka(pca) == decomposition.PCA("mle").fit(varying).n_components_


@pytest.mark.parametrize("margin", [0.99, 1.01])
def test_square_matrix_threshold_is_4_over_sqrt_3(margin):
    pca = jaxpca.fit(generate_with_spectrum(31, 30, [9, 2 * margin * 4 / 3**0.5] + [1] * 28))
    assert select.hard_threshold(pca, noise=2) == 1 + (margin > 1)
    pca = jaxpca.fit(generate_with_spectrum(31, 30, [9, margin * 2.858] + [1] * 28))
    assert select.hard_threshold(pca) == 1 + (margin > 1)


def test_known_noise_level_determines_rank_of_truncated_fit():
    pca = jaxpca.fit(generate_low_rank(TALL, 4))
    assert select.hard_threshold(jaxpca.truncate(pca, 5), noise=0.3) == 4
    with pytest.raises(ValueError, match="above the threshold"):
        select.hard_threshold(jaxpca.truncate(pca, 3), noise=0.3)


@pytest.mark.parametrize("rule", [select.hard_threshold, select.minka])
@pytest.mark.parametrize("constant_count", [1, 18])
def test_constant_columns_are_excluded(rule, constant_count):
    x = generate_low_rank(TALL, 3)
    x[:, -constant_count:] = 1
    assert rule(jaxpca.fit(x)) == 3


@pytest.mark.parametrize("rule", [select.hard_threshold, select.minka])
@pytest.mark.parametrize("sigma", [1, 1.5, 2])
def test_nonuniform_weights_use_effective_sample_size(rule, sigma):
    x = generate_low_rank((4000, 30), 4)
    for seed in range(10):
        weights = np.random.default_rng(seed).lognormal(sigma=sigma, size=len(x))
        pca = jaxpca.fit(x, weights=weights)
        expected = weights.sum() ** 2 / (weights**2).sum()
        assert float(pca.effective_n_samples) == pytest.approx(expected, rel=1e-5)
        assert rule(pca) == 4


@pytest.mark.parametrize("rule", [select.hard_threshold, select.minka])
@pytest.mark.parametrize("batch_count", [40, 400])
def test_decayed_stream_uses_effective_sample_size(rule, batch_count):
    state = jaxpca.stream.init(30)
    for batch in np.split(generate_low_rank((4000, 30), 4), batch_count):
        state = jaxpca.stream.update(state, batch, decay=0.9)
    assert rule(jaxpca.stream.finalize(state)) == 4


def test_minka_matches_sklearn_at_small_margins():
    selected_ranks = set()
    for seed in range(25):
        rng = np.random.default_rng(seed)
        deviations = 1 + rng.uniform(1, 5) * np.arange(1, 31) ** -rng.uniform(0.3, 2)
        x = rng.standard_normal(TALL) * deviations
        expected = decomposition.PCA("mle").fit(x).n_components_
        assert select.minka(jaxpca.fit(x)) == expected
        selected_ranks.add(expected)
    assert len(selected_ranks) > 5


def test_minka_does_not_split_repeated_eigenvalues():
    assert select.minka(jaxpca.fit(generate_with_spectrum(*TALL, [5, 5, 3] + [1] * 27))) == 3
    assert select.minka(jaxpca.fit(generate_with_spectrum(*TALL, [1] * 30))) == 0


@every_rule
def test_float64_input_is_supported(rule, x64):
    assert rule(jaxpca.fit(generate_low_rank(TALL, 4).astype(float))) == 4


@every_rule
def test_rules_reject_array_argument(rule):
    with pytest.raises(TypeError, match="must be the result of"):
        rule(generate_low_rank(TALL, 4))
