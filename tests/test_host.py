"""Eager calls on host data, which run in NumPy and read it in place or a block at a time."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from jaxpca._backends.cpu import CpuBackend
from jaxpca._estimators import missing_values
from jaxpca._operators.dense import choose_sample_rows
from jaxpca._operators.summary import SAMPLE_SIZE
from jaxpca.solvers import SVD, Auto, Krylov, Randomized
from tests.compiles import count_compiles
from tests.reference import (
    assert_accurate,
    commit_to_device,
    compute_reference,
    compute_relative_error,
    generate_decaying,
    generate_with_spectrum,
)


def assert_fits(x, k, **options):
    pca, scores = jaxpca.fit_transform(x, k, **options)
    reference = compute_reference(x, weights=options.get("weights"))
    assert_accurate(pca, reference)
    assert (
        compute_relative_error(scores, (x - reference.mean) @ np.asarray(pca.components).T) < 1e-5
    )


@pytest.mark.parametrize(
    ("n", "d", "solver"), [(120_000, 70, Auto()), (120_000, 70, Krylov()), (200, 50_000, Auto())]
)
def test_float64_memory_map_is_never_fully_materialized(n, d, solver, tmp_path):
    np.save(tmp_path / "x.npy", generate_decaying(n, d, mean=1e8, dtype=np.float64))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert_fits(x, 3, solver=solver)
    tracemalloc.start()
    jaxpca.fit(x, 3, solver=solver)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes * 0.3


@pytest.mark.parametrize(
    ("n", "d", "k", "solver"),
    [
        (100_003, 3, 2, Auto()),
        (5001, 320, 30, Auto()),
        (9000, 250, 3, Krylov()),
        (70, 9000, 5, Auto()),
    ],
)
@pytest.mark.parametrize("order", "CF")
def test_numpy_input_is_not_compiled_for(n, d, k, solver, order):
    x, weights = generate_decaying(n, d).copy(order), np.random.default_rng(0).random(n)
    x[[0, 1, -2, -1]] *= 30
    x.flags.writeable = False
    with count_compiles() as compiles:
        assert_fits(x, k, solver=solver)
        assert_fits(x, k, solver=solver, weights=weights)
    assert not compiles


def test_every_fitting_function_leaves_numpy_input_to_numpy():
    x, key = generate_decaying(613, 71), jax.random.key(0)
    incomplete = np.where(np.eye(*x.shape), np.nan, x)
    jax.random.bits(key, dtype=np.uint32)
    with count_compiles() as compiles:
        fits = [jaxpca.fit(x, 3, solver=solver) for solver in (SVD(), Krylov())]
        fits.append(jaxpca.fit_batches(np.array_split(x, 5), 3))
        results = [
            jaxpca.svd(x, 3),
            [fits[0].loadings, fits[0].explained_variance_ratio, fits[0].noise_variance],
            jaxpca.standardize(x),
            jaxpca.select.parallel_analysis(x, key=key, n_permutations=5)[1:],
            jaxpca.select.cross_validation(x, 5, key=key).errors,
            jaxpca.impute(jaxpca.fit_missing(incomplete, 3), incomplete),
            jaxpca.fit_robust(x, 3, key=key),
        ]
        counts = [rule(jaxpca.fit(x)) for rule in (jaxpca.select.minka, jaxpca.select.elbow)]
    assert not compiles
    assert all(count.dtype == np.int32 for count in counts)
    for pca in fits:
        assert_accurate(pca, x)
    for leaf in jax.tree.leaves((fits, results)):
        assert isinstance(leaf, jax.Array) and leaf.dtype == np.float32


def test_large_jax_array_is_compiled_for_only_if_committed_to_a_device():
    x = generate_decaying(3001, 301)
    for array, compile_count in (jax.device_put(x), 0), (commit_to_device(x), 1):
        with count_compiles() as compiles:
            pca = jaxpca.fit(array, 60)
        assert len(compiles) == compile_count
        assert pca.components.committed == array.committed
        assert_accurate(pca, x)


def test_a_key_gives_the_same_result_in_numpy_and_compiled():
    x, key = generate_decaying(300, 80), jax.random.key(3)
    x[::10] += 5 * np.random.default_rng(0).standard_normal((30, 80), np.float32)
    for function in (
        lambda x: jaxpca.fit(x, 4, solver=Randomized(power_iterations=1), key=key).components,
        lambda x: jaxpca.sketch(x, 4, key=key),
        lambda x: jaxpca.fit_robust(x, 4, key=key)[1],
        lambda x: jaxpca.select.parallel_analysis(x, key=key, n_permutations=3).null_deviations,
        lambda x: jaxpca.select.cross_validation(x, 4, key=key).errors,
    ):
        np.testing.assert_allclose(function(x), jax.jit(function)(x), atol=1e-3)


@pytest.mark.parametrize(
    "case", ["constant", "underflow", "overflow", "sampled spikes", "last digit", "padding"]
)
def test_one_pass_moments_are_accurate_on_extreme_columns(case):
    x, weights = generate_decaying(31_000, 40), None
    if case == "constant":
        x[:, :2] = 0, 0.1
    elif case == "underflow":
        x[:, 0] = (x[:, 0] - x[:, 0].mean()) * 1e-26
    elif case == "overflow":
        x[:, 0] *= 1e25
    elif case == "sampled spikes":
        x[choose_sample_rows(len(x), None, SAMPLE_SIZE), 0] = 1e4
    elif case == "last digit":
        x[:, 0] = 2.0**23 + 8 * (x[:, 0] > np.quantile(x[:, 0], 0.9))
    else:
        x[::2], weights = np.nan, np.arange(len(x)) % 2 * 1e-3
    pca = jaxpca.fit(x, 5, scale=True, weights=weights)
    reference = compute_reference(x, scale=True, weights=weights)
    assert_accurate(pca, reference)
    np.testing.assert_allclose(pca.scale, reference.scale, rtol=2e-6)


def test_batches_are_worked_on_in_the_widest_of_their_dtypes(x64):
    first, second = np.split(generate_decaying(400, 40, dtype=np.float64), 2)
    narrow = first.astype(np.float32)
    assert jaxpca.fit_batches([narrow, narrow]).components.dtype == np.float32
    assert jaxpca.fit_batches([narrow, second]).components.dtype == np.float64
    assert_accurate(jaxpca.fit_batches([first, second]), np.vstack([first, second]), 10)


def test_iterable_of_batches_may_call_jaxpca():
    x = generate_decaying(400, 6)
    pca = jaxpca.fit(x, 3)
    batches = (jax.jit(jaxpca.transform)(pca, batch) for batch in np.split(x, 4))
    np.testing.assert_allclose(jaxpca.fit_batches(batches).deviations, pca.deviations, rtol=1e-5)


def test_large_array_inside_a_trace_outlives_the_call():
    x = np.asfortranarray(generate_decaying(100_003, 3))
    fit = jax.jit(lambda: jaxpca.fit(x, 3))
    fit()
    assert_accurate(fit(), x)


def test_tall_data_needs_little_extra_memory():
    x = jax.ShapeDtypeStruct((2_000_000, 64), jnp.float32)
    usage = jax.jit(lambda x: jaxpca.fit(x, 10)).lower(x).compile().memory_analysis()
    assert usage.temp_size_in_bytes < usage.argument_size_in_bytes / 20


def test_iterative_fit_of_large_host_data_is_compiled_whole(monkeypatch):
    monkeypatch.setattr(CpuBackend, "get_max_resident_bytes", lambda self: 0)
    monkeypatch.setattr(missing_values, "_MAX_NUMPY_WORK", 0)
    x = generate_with_spectrum(20_000, 8, [3, 2], dtype=float) + 1e6
    with_gaps = np.where(np.eye(*x.shape), np.nan, x)
    with count_compiles() as compiles:
        pca = jaxpca.fit_missing(with_gaps, 2)
    assert len(compiles) <= 2
    np.testing.assert_allclose(pca.deviations, [3, 2], rtol=1e-3)


def test_long_columns_of_few_values_are_summed_accurately():
    rng = np.random.default_rng(0)
    x = ((generate_decaying(300_000, 3, mean=0) > 0.3) * 0.3 + 0.1).astype(np.float32)
    weights = rng.choice(np.float32([0.3, 0.7]), len(x))
    expected = compute_reference(x, scale=True, weights=weights)
    x[5, 1] = np.nan
    pca = jaxpca.fit_missing(x, 2, scale=True, weights=weights)
    np.testing.assert_allclose(pca.scale, expected.scale, rtol=1e-5)
    np.testing.assert_allclose(pca.deviations, expected.deviations[:2], rtol=1e-4)
