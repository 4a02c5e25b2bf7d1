from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_digits

import jaxpca
from jaxpca import stream
from tests.compiles import count_compiles
from tests.reference import (
    assert_accurate,
    compute_reference,
    compute_relative_error,
    generate_decaying,
    generate_with_spectrum,
)

D = 8


def accumulate_batches(batches, **options):
    return reduce(stream.update, batches, stream.init(batches[0].shape[1], **options))


def scan_batches(batches, decay=1.0):
    def step(state, batch):
        return stream.update(state, batch, decay=decay), None

    return jax.lax.scan(step, stream.init(batches.shape[-1]), batches)[0]


@pytest.mark.parametrize(
    "x",
    [
        generate_decaying(200, D, mean=1e4),
        generate_with_spectrum(200, D, np.logspace(0, -6, D)),
        generate_decaying(200, D) * np.float32(1e25),
        generate_decaying(200, D) * np.float32(1e-25),
        generate_decaying(200, D, mean=1e9, dtype=np.float64),
    ],
)
def test_any_batch_sizes_give_the_batch_fit(x, strict):
    pca = stream.finalize(accumulate_batches(np.split(x, [0, 1, 1, 100, 101])))
    assert_accurate(pca, x)
    assert pca.n_samples == len(x)
    assert compute_relative_error(jaxpca.transform(pca, x), jaxpca.fit_transform(x)[1]) < 1e-5


@pytest.mark.parametrize("weight", [1e5, 1e10, 1e20])
@pytest.mark.parametrize("d", [D, 40])
def test_fit_is_accurate_with_dominant_weight(d, weight):
    x = generate_decaying(300, d)
    for index in 0, 150, 299:
        weights = np.where(np.arange(300) == index, weight, 1)
        state = stream.init(d)
        for rows in np.split(np.arange(300), 6):
            state = stream.update(state, x[rows], weights=weights[rows], decay=0.9)
        weights *= np.repeat(0.9 ** np.arange(5, -1, -1), 50)
        # Pairwise differences, since `Σw - Σw² / Σw` cancels in float64 too.
        pairs = np.triu(np.outer(weights, weights), 1)
        first, second = np.nonzero(pairs)
        differences = x[first].astype(float) - x[second]
        covariance = (differences.T * pairs[first, second]) @ differences / (2 * pairs.sum())
        expected = np.sqrt(np.linalg.eigvalsh(covariance)[::-1])
        np.testing.assert_allclose(stream.finalize(state).deviations, expected, rtol=1e-4)


def test_update_accepts_weighted_batches_with_leading_axes():
    x = generate_decaying(2400, D).reshape(6, 10, 40, D)
    weights = np.random.default_rng(0).random(x.shape[:-1]) * (np.arange(40) < 38)
    padded = np.where(weights[..., None] > 0, x, np.nan)
    pca = jaxpca.fit_batches(zip(padded, weights, strict=True), weighted=True)
    assert_accurate(pca, x.reshape(-1, D), weights=weights.ravel())
    assert pca.n_samples == 60 * 38
    for factor in 1e-60, 1e37:
        pca = jaxpca.fit_batches(zip(padded, factor * weights, strict=True), weighted=True)
        assert_accurate(pca, x.reshape(-1, D), weights=weights.ravel())
        with pytest.raises(ValueError, match="Divide all batches'"):
            stream.update(stream.init(D), x[0, 0], weights=factor * weights[0, 0])
    assert_accurate(jaxpca.fit_batches(iter(x)), x.reshape(-1, D))
    with pytest.raises(TypeError, match="batch 0 is not a pair"):
        jaxpca.fit_batches(iter(x), weighted=True)


@pytest.mark.parametrize(("d", "rank"), [(D, None), (D, 4), (40, None)])
def test_saved_stream_resumes(d, rank, tmp_path):
    first, second = np.split(generate_decaying(100, d), 2)
    state = stream.update(stream.init(d, rank=rank), first)
    stream.save(tmp_path / "stream", state)
    resumed = stream.update(stream.load(tmp_path / "stream"), second)
    jax.tree.map(np.testing.assert_array_equal, resumed, stream.update(state, second))
    with pytest.raises(ValueError, match=r"jaxpca\.stream\.load"):
        jaxpca.load(tmp_path / "stream")


def test_finalize_accepts_key():
    x = generate_with_spectrum(200, D, [3, 2, 1])
    solver, key = jaxpca.solvers.Randomized(), jax.random.key(0)
    assert_accurate(
        stream.finalize(accumulate_batches([x]), 2, solver=solver, key=key), x, tolerance_factor=10
    )


def test_long_single_row_scan_is_accurate_with_drifting_mean():
    x = (
        generate_decaying(300_000, 3, mean=1e3)
        + np.linspace(0, 5, 300_000, dtype=np.float32)[:, None]
    )
    assert_accurate(stream.finalize(scan_batches(x[:, None])), x)


def test_merging_is_associative():
    x = generate_decaying(297, D, mean=100) + np.repeat([[0], [5], [-3]], 99, 0).astype(np.float32)
    a, b, c = (accumulate_batches([part]) for part in np.split(x, 3))
    merge, empty_state = stream.merge, stream.init(D)
    for state in merge(merge(a, b), c), merge(c, merge(empty_state, merge(b, a))):
        assert_accurate(stream.finalize(state), x)


def test_row_count_does_not_overflow_32_bits():
    x = generate_decaying(99, D)
    state = accumulate_batches([x])
    for _ in range(30):
        state = stream.merge(state, state)
    pca = stream.finalize(stream.update(state, x))
    assert float(pca.n_samples) == pytest.approx(99 * 2**30, rel=1e-7)
    np.testing.assert_allclose(
        pca.deviations, compute_reference(x).deviations * (98 / 99) ** 0.5, 1e-5
    )


def test_decay_and_weights_match_weighted_fit():
    x, weights = generate_decaying(297, D), np.random.default_rng(0).random(297)
    weights[:99], weights[150], x[150] = 0, 0, np.nan
    state = stream.init(D)
    for batch, part in zip(np.split(x, 3), np.split(weights, 3), strict=True):
        state = stream.update(state, batch, weights=part, decay=0.25)
    weights *= np.repeat([1, 4, 16], 99)
    assert_accurate(stream.finalize(state, scale=True), x, scale=True, weights=weights)


def test_stream_handles_deficient_rank_and_constant_columns():
    x = generate_with_spectrum(200, D, [3, 2, 1], mean=10)
    x[:, 2] = 0.1
    pca = stream.finalize(accumulate_batches(np.split(x, [1, 100, 101])), scale=True)
    assert pca.scale[2] == 1
    np.testing.assert_allclose(jaxpca.whiten(pca, x).std(0, ddof=1), [1] * 3 + [0] * 5, atol=1e-4)
    assert not stream.finalize(accumulate_batches([x[:1], x[1:2], x[2:3]])).deviations[2:].any()


def test_gradients_match_fit():
    x = generate_decaying(60, D)
    x[:, 5] = 2

    def compute_loss(pca):
        return jnp.sin(jaxpca.zca(pca, x)).sum()

    def compute_stream_loss(x):
        return compute_loss(stream.finalize(scan_batches(x.reshape(15, 4, D)), 3))

    expected = jax.grad(lambda x: compute_loss(jaxpca.fit(x, 3)))(x)
    assert compute_relative_error(jax.grad(compute_stream_loss)(x), expected) < 1e-4


def test_second_derivatives_match_fit():
    x, direction = generate_decaying(60, 4), generate_decaying(60, 4, seed=1)

    def compute_curvature(fit):
        return jax.jvp(jax.grad(lambda x: fit(x).deviations.prod()), (x,), (direction,))[1]

    actual = compute_curvature(lambda x: stream.finalize(accumulate_batches([x[:30], x[30:]]), 2))
    assert compute_relative_error(actual, compute_curvature(lambda x: jaxpca.fit(x, 2))) < 1e-4


def test_bounded_rank_reports_truncation_error():
    x = generate_decaying(200, 3000, power=1.5)
    state = accumulate_batches(np.split(x, 5), rank=12)
    assert max(leaf.size for leaf in jax.tree.leaves(state)) == 12 * 3000
    pca, reference = stream.finalize(state, 4), compute_reference(x).deviations
    np.testing.assert_allclose(pca.deviations, reference[:4], rtol=1e-3)
    assert (abs(pca.deviations - reference[:4]) <= pca.error).all()
    assert (reference[12:] ** 2).sum() <= state.discarded_variance < 2 * (reference[12:] ** 2).sum()
    assert float(pca.total_variance) == pytest.approx((reference**2).sum(), rel=1e-5)
    with pytest.raises(ValueError, match="scale"):
        stream.finalize(state, scale=True)


def test_fit_batches_compiles_once_for_all_sizes(capsys):
    x = np.tile(load_digits().data, (2, 1))
    assert_accurate(jaxpca.fit_batches(np.array_split(x, 7), 10, progress=True), x)
    assert "7/7" in capsys.readouterr().err
    with count_compiles() as compiles:
        pca = jaxpca.fit_batches(iter(np.split(x, [0, 1, 14, 300, 3011])), 10)
    assert not compiles
    assert_accurate(pca, x)


def test_fit_batches_resolves_small_columns_from_reused_buffer():
    x = load_breast_cancer().data[:560].astype(np.float32)

    def batches():
        buffer = np.empty((56, 30), np.float32)
        for part in np.split(x, 10):
            buffer[:] = part
            yield buffer

    pca = jaxpca.fit_batches(batches())
    np.testing.assert_allclose(
        pca.explained_variance, compute_reference(x).deviations ** 2, rtol=1e-3
    )
    np.testing.assert_allclose(jaxpca.whiten(pca, x).std(0, ddof=1), 1, rtol=1e-3)


def test_invalid_input_raises_descriptive_error():
    x = generate_decaying(99, D)
    invalid = x.copy()
    invalid[4, 2] = np.nan
    with pytest.raises(ValueError, match="batch 2 holds NaN at row 4, column 2"):
        jaxpca.fit_batches([x, x, invalid])
    with pytest.raises(ValueError, match=r"batch 1 has shape \(99, 3\)"):
        jaxpca.fit_batches([x, x[:, :3]])
    with pytest.raises(ValueError, match="no batches"):
        jaxpca.fit_batches([])
    with pytest.raises(ValueError, match="row 4, column 2"):
        accumulate_batches([invalid])
    with pytest.raises(ValueError, match="NaN"):
        stream.finalize(scan_batches(np.stack([x, invalid, x])))
    with pytest.raises(ValueError, match="no rows"):
        stream.finalize(stream.init(D))
    with pytest.raises(ValueError, match="rank"):
        stream.init(10**6)
    with pytest.raises(ValueError, match="decay"):
        stream.update(stream.init(D), x, decay=2)
    with pytest.raises(ValueError, match="equal calls"):
        stream.merge(stream.init(D), stream.init(D, rank=2))


@pytest.mark.parametrize("scale", [False, True])
def test_fit_batches_supports_uncentered_fit(scale):
    x = generate_decaying(300, 12)
    pca = jaxpca.fit_batches(np.array_split(x, 7), 4, center=False, scale=scale)
    assert_accurate(pca, x, center=False, scale=scale)
    assert not pca.mean.any()


def test_fit_batches_rejects_array_and_labeled_tuples():
    x = generate_decaying(30, 4)
    with pytest.raises(TypeError, match=r"jaxpca\.fit"):
        jaxpca.fit_batches(x)
    with pytest.raises(TypeError, match="without the labels"):
        jaxpca.fit_batches([(x, x[:, 0])])


WIDE = 40


def generate_wide_data(name, n=4000, d=WIDE):
    x = generate_decaying(n, d, mean=1e3 if name == "offset" else 1)
    if name == "graded":
        x *= np.logspace(-6, 6, d, dtype=np.float32)
    if name == "constant":
        x[:, 3], x[: n // 2, 5] = 0.1, 7
    if name == "ill-conditioned":
        x = generate_with_spectrum(n, d, np.logspace(0, -6, d))
    if name == "a late giant":
        x[n // 2 :] += np.outer(1e4 * np.sin(np.arange(n // 2)), np.cos(np.arange(d)))
    if name == "growing":
        x *= np.logspace(-25, 25, n, dtype=np.float32)[:, None]
    return x


@pytest.mark.parametrize("rows", [4, 400])
@pytest.mark.parametrize(
    "name", ["offset", "graded", "constant", "ill-conditioned", "a late giant", "growing"]
)
def test_wide_streams_meet_the_tolerances_without_qr(name, rows):
    x = generate_wide_data(name)
    state = scan_batches(x.reshape(-1, rows, WIDE))
    assert_accurate(stream.finalize(state), x, tolerance_factor=2)
    if name != "growing":
        assert_accurate(stream.finalize(state, scale=True), x, tolerance_factor=2, scale=True)
    assert state.squares.refusals == 0


@pytest.mark.parametrize(
    "name", ["offset", "graded", "constant", "ill-conditioned", "a late giant"]
)
def test_float64_streams_square_only_well_conditioned_rows(name, x64):
    x = generate_wide_data(name).astype(float)
    state = scan_batches(x.reshape(-1, 400, WIDE))
    assert_accurate(stream.finalize(state), x, tolerance_factor=2)
    assert (state.squares.refusals == 0) == (name in ("offset", "graded", "constant"))


def test_many_updates_leave_the_null_components_of_a_wide_stream_unresolved():
    x = generate_with_spectrum(60_000, WIDE, [3, 2, 1], mean=1)
    pca = stream.finalize(scan_batches(x.reshape(-1, 4, WIDE)))
    assert_accurate(pca, x, tolerance_factor=2)
    assert int(pca.resolved.sum()) == 3


def test_wide_streams_merge(strict):
    x = generate_wide_data("constant", 3000, 150)
    a, b = accumulate_batches(np.split(x[:2000], 4)), accumulate_batches(np.split(x[2000:], 2))
    assert a.squares.refusals == 0
    assert_accurate(stream.finalize(stream.merge(a, b)), x, tolerance_factor=2)


@pytest.mark.parametrize("decay", [0, 0.5, 0.999])
def test_wide_streams_decay(decay):
    x = generate_wide_data("offset", 40_000)
    weights = np.repeat(np.float32(decay).astype(float) ** np.arange(100)[::-1], 400)
    state = scan_batches(x.reshape(100, 400, WIDE), decay)
    assert_accurate(stream.finalize(state), x, tolerance_factor=2, weights=weights)


def test_wide_stream_gradients_match_fit_after_constant_initial_rows():
    x = generate_wide_data("constant", 800)
    start = accumulate_batches([x[:400]])

    def compute_stream_loss(rest, decay):
        return stream.finalize(stream.update(start, rest, decay=decay), 3).deviations.prod()

    def compute_fit_loss(rest, decay):
        weights = jnp.concat([jnp.full(400, decay), jnp.ones(400)])
        return jaxpca.fit(jnp.concat([x[:400], rest]), 3, weights=weights).deviations.prod()

    actual, expected = (
        jax.grad(f, (0, 1))(x[400:], 0.5) for f in (compute_stream_loss, compute_fit_loss)
    )
    assert max(map(compute_relative_error, actual, expected)) < 1e-3


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("log_range", [3, 70, 600])
def test_fit_batches_accepts_any_range_of_weights(log_range, order):
    x = generate_decaying(12_000, D)
    weights = np.exp(np.linspace(-log_range, 0, len(x)))[::order]
    pairs = zip(np.split(x, 12), np.split(weights, 12), strict=True)
    pca = jaxpca.fit_batches(pairs, weighted=True)
    assert_accurate(pca, x, weights=weights)
    assert pca.n_samples == len(x)


def test_mean_recovers_after_a_huge_batch_has_decayed():
    x = generate_decaying(20, D)
    step = jax.jit(lambda state, batch: stream.update(state, batch, decay=0.5))
    state = step(stream.init(D, rank=4), x * np.float32(1e19))
    for _ in range(200):
        state = step(state, x)
    np.testing.assert_allclose(stream.finalize(state, 2).mean, x.mean(0, dtype=float), atol=1e-6)
