"""Accuracy tolerances of every solver path on numerically difficult data."""

from functools import partial

import jax
import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_breast_cancer, load_digits

import jaxpca
from jaxpca.solvers import SVD, Auto, Covariance, Gram, Krylov, Randomized
from tests.compiles import count_compiles
from tests.reference import (
    assert_accurate,
    commit_to_device,
    compute_reference,
    generate_decaying,
    generate_with_spectrum,
    get_batch_element,
)

pytestmark = pytest.mark.usefixtures("strict")


def generate_noise(n, d):
    return np.random.default_rng(0).standard_normal((n, d)).astype(np.float32)


def make_spectrum_generator(shape):
    """Return a generator of data whose deviations are `shape(i, count)`."""

    def generate_data(n, d):
        count = min(n - 1, d)
        return generate_with_spectrum(n, d, shape(np.arange(count), count), mean=1)

    return generate_data


DATA = {
    "decaying": generate_decaying,
    "offset": lambda n, d: generate_decaying(n, d, mean=1e4),
    "huge": lambda n, d: generate_decaying(n, d) * np.float32(1e25),
    "tiny": lambda n, d: generate_decaying(n, d) * np.float32(1e-25),
    "condition 1e4": make_spectrum_generator(lambda i, m: 10 ** (-4 * i / m)),
    "condition 1e6 in ten": make_spectrum_generator(lambda i, m: 10 ** np.maximum(-0.6 * i, -6.5)),
    "one giant": make_spectrum_generator(lambda i, m: np.where(i == 0, 1e4, (i + 1.0) ** -0.3)),
    "just past the edge": make_spectrum_generator(
        lambda i, m: np.where(i == 0, 25, (i + 1.0) ** -0.1)
    ),
    "at the edge of squaring": make_spectrum_generator(
        lambda i, m: np.where(i == 0, 1, 0.07 - 0.01 * i / m)
    ),
    "many equal": make_spectrum_generator(lambda i, m: np.where(i < m // 2, 1, 0.5)),
    "low peak": make_spectrum_generator(lambda i, m: np.where(i == 0, 1.002, 1)),
    "rank three": make_spectrum_generator(lambda i, m: np.maximum(3 - i, 0)),
    "flat": generate_noise,
    "binary": lambda n, d: (generate_noise(n, d) > 1.3).astype(np.float32),
    "mixed scales": lambda n, d: (
        generate_decaying(n, d) * np.geomspace(1e-4, 1e4, d, dtype=np.float32)
    ),
}

# Shape, components and solver. The Auto cases cover all of its solver paths and fallbacks.
ROUTES = [
    (600, 3, 3, Auto()),
    (300, 40, 10, Auto()),
    (40_000, 30, 30, Auto()),
    (40, 300, 40, Auto()),
    (1500, 700, 5, Auto()),
    (2000, 400, 40, Auto()),
    (200, 5000, 10, Auto()),
    (300, 40, 10, SVD()),
    (40, 300, 10, SVD()),
    (400, 150, 10, Krylov()),
    (150, 400, 10, Krylov()),
    (24, 20_000, 24, Auto()),
    (2500, 250, 250, Auto()),
    (10_000, 108, 22, Auto()),
    (8191, 4, 4, Auto()),
    (300, 70, 10, Auto()),
    (70, 300, 70, Auto()),
    (40, 300, 10, Auto()),
]


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize(("n", "d", "k", "solver"), ROUTES, ids=str)
def test_fit_meets_accuracy_tolerances(n, d, k, solver, data):
    x = DATA[data](n, d)
    reference = compute_reference(x)
    max_deviation = reference.deviations[0]
    left = np.linalg.norm(reference.deviations[k:] / max_deviation)
    for array in x, commit_to_device(x):
        pca = jaxpca.fit(array, k, solver=solver)
        assert_accurate(pca, reference)
        assert float(pca.residual_deviation) / max_deviation == pytest.approx(
            left, rel=1e-3, abs=3e-6
        )


@pytest.mark.parametrize(("n", "d", "k", "solver"), [ROUTES[i] for i in (2, 4, 6, 11, 15)], ids=str)
def test_compiled_program_includes_every_fallback(n, d, k, solver):
    fit = jax.jit(lambda x: jaxpca.fit(x, k, solver=solver))
    for data in "decaying", "condition 1e6 in ten", "one giant", "flat", "mixed scales":
        x = DATA[data](n, d)
        assert_accurate(fit(x), x)


def test_eager_fit_compiles_fallback_lazily():
    well_conditioned, ill_conditioned = (
        commit_to_device(DATA[name](4001, 161)) for name in ("decaying", "condition 1e4")
    )
    for x, expected in (
        (well_conditioned, 1),
        (well_conditioned, 0),
        (ill_conditioned, 1),
        (ill_conditioned, 0),
    ):
        with count_compiles() as compiles:
            pca = jaxpca.fit(x)
        assert len(compiles) == expected
        assert_accurate(pca, x)


def test_concrete_array_fit_is_accurate_inside_trace():
    x = DATA["condition 1e4"](301, 81)
    for array in x, commit_to_device(x):
        assert_accurate(jax.jit(partial(jaxpca.fit, array))(), x)


@pytest.mark.parametrize("data", ["offset", "condition 1e6 in ten", "flat", "mixed scales"])
@pytest.mark.parametrize(("n", "d", "k", "solver"), [ROUTES[i] for i in (1, 3, 9)], ids=str)
@pytest.mark.usefixtures("each_execution")
def test_fit_meets_accuracy_tolerances_in_float64(n, d, k, solver, data, x64):
    x = DATA[data](n, d).astype(np.float64)
    pca = jaxpca.fit(x, k, solver=solver)
    assert pca.components.dtype == np.float64
    assert_accurate(pca, x)


@pytest.mark.parametrize("solver", [Auto(), SVD()], ids=str)
@pytest.mark.usefixtures("each_execution")
def test_wide_components_are_orthonormal_with_duplicated_columns(solver):
    x = load_breast_cancer().data.astype(np.float32)[:12, np.arange(40_000) % 30]
    assert_accurate(jaxpca.fit(x, solver=solver), x)


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.usefixtures("each_execution")
def test_krylov_finds_directions_confined_to_trailing_rows(copies):
    x = generate_decaying(2400, 200)
    x[:, :copies] = 0
    x[-2 * copies :] = x.mean(0)
    just_above = 1.001 * compute_reference(x).deviations[3] * (len(x) / 2) ** 0.5
    x[-2 * copies :, :copies] = just_above * np.kron(np.eye(copies), [[1], [-1]])
    assert_accurate(jaxpca.fit(x, 4, solver=Krylov()), x)


@pytest.mark.parametrize(
    ("n", "d", "k"), [(32, 3, 3), (1001, 4, 2), (50, 9, 4), (60, 30, 30), (100, 64, 4), (12, 90, 3)]
)
def test_fit_meets_accuracy_tolerances_in_large_vmap(n, d, k):
    datasets = np.stack([generate_data(n, d) for generate_data in DATA.values()] * 5)
    datasets[-1] = 3
    batched_pca = jax.vmap(lambda x: jaxpca.fit(x, k))(datasets)
    for i in [*range(len(DATA)), -1]:
        assert_accurate(get_batch_element(batched_pca, i), datasets[i])


@pytest.mark.parametrize(("n", "d", "k"), [(96, 16, 4), (160, 40, 12), (20, 200, 5)])
def test_large_vmap_is_accurate_at_repeated_eigenvalues(n, d, k):
    # No spectrum is ill-conditioned: the fallback would also recompute adjacent batch elements.
    i = np.arange(min(n - 1, d))
    spectra = [(i + 1.0) ** -0.6, 1 + 0 * i, 1 - 1e-6 * i, (i // 2 + 1.0) ** -0.6, np.ones(k)]
    datasets = [generate_with_spectrum(n, d, s, seed=seed) for s in spectra for seed in range(16)]
    datasets += [
        np.eye(d, dtype=np.float32)[np.arange(n) % (d - omitted_count)]
        for omitted_count in range(3)
    ]
    batched_pca = jax.vmap(lambda x: jaxpca.fit(x, k))(np.stack([np.nan * datasets[0], *datasets]))
    batched_pca = jax.tree.map(np.asarray, batched_pca)
    assert np.isnan(batched_pca.components[0]).all()
    for index, x in enumerate(datasets, 1):
        assert_accurate(get_batch_element(batched_pca, index), x)


def test_ill_conditioned_batch_elements_do_not_affect_others():
    fit = jax.jit(jax.vmap(jaxpca.fit))
    datasets = np.stack([generate_decaying(40, 7, seed=seed) for seed in range(50)])
    before = fit(datasets)
    # More elements than one fallback chunk, including the first and last indices.
    ill_conditioned = [0, 1, 2, 17, 30, 48, 49]
    datasets[ill_conditioned] = [DATA["condition 1e4"](40, 7) * (1 + i) for i in ill_conditioned]
    after = fit(datasets)
    for i in ill_conditioned:
        assert_accurate(get_batch_element(after, i), datasets[i])
    well_conditioned = np.setdiff1d(np.arange(50), ill_conditioned)
    np.testing.assert_array_equal(
        *(np.asarray(p.components)[well_conditioned] for p in (before, after))
    )


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("solver", [Covariance(), Gram(), Randomized()], ids=str)
@pytest.mark.usefixtures("each_execution")
def test_inexact_solvers_report_their_error(solver, data):
    x = DATA[data](150, 120)
    pca, reference = jaxpca.fit(x, 10, solver=solver, key=jax.random.key(0)), compute_reference(x)
    error = abs(np.asarray(pca.deviations) - reference.deviations[:10])
    assert (error <= 2 * np.asarray(pca.error) + 2e-7 * reference.deviations[0]).all()
    np.testing.assert_allclose(pca.components @ pca.components.T, np.eye(10), atol=1e-5)


@pytest.mark.parametrize(("n", "d", "k"), [(3000, 784, 50), (400, 3000, 20), (3000, 784, 2)])
def test_randomized_defaults_give_accurate_variances(n, d, k):
    x = generate_decaying(n, d)
    pca = jaxpca.fit(x, k, solver=Randomized(), key=jax.random.key(1))
    np.testing.assert_allclose(
        pca.explained_variance, compute_reference(x).deviations[:k] ** 2, rtol=1e-3
    )


@pytest.mark.usefixtures("each_execution")
def test_krylov_meets_tolerance_or_reports_nonconvergence():
    x = generate_noise(400, 150)
    approximate = jaxpca.fit(x, 10, solver=Krylov(tolerance=1e-2))
    np.testing.assert_allclose(
        approximate.deviations, compute_reference(x).deviations[:10], rtol=1e-2
    )
    with pytest.raises(ValueError, match="did not converge"):
        jaxpca.fit(x, 10, solver=Krylov(max_iterations=3))


@pytest.mark.usefixtures("each_execution")
def test_unscaled_breast_cancer_resolves_every_component():
    x = load_breast_cancer().data.astype(np.float32)
    pca, reference = jaxpca.fit(x), compute_reference(x)
    np.testing.assert_allclose(pca.explained_variance, reference.deviations**2, rtol=1e-3)
    cosines = abs((np.asarray(pca.components) * reference.components).sum(1))
    assert cosines.min() > np.cos(np.radians(0.2))
    np.testing.assert_allclose(jaxpca.whiten(pca, x).var(0, ddof=1), 1, rtol=1e-3)


@pytest.mark.parametrize(("n", "d", "k", "solver"), [ROUTES[i] for i in (1, 4, 9, 15)], ids=str)
@pytest.mark.usefixtures("each_execution")
def test_dominant_column_preserves_small_singular_values(n, d, k, solver):
    x = generate_decaying(n, d)
    x[:, 3] *= 1e7
    pca = jaxpca.fit(x, k, solver=solver)
    np.testing.assert_allclose(pca.deviations, compute_reference(x).deviations[:k], rtol=5e-4)
    np.testing.assert_allclose(jaxpca.whiten(pca, x).var(0, ddof=1), 1, rtol=2e-3)


@pytest.mark.usefixtures("each_execution")
@pytest.mark.parametrize("factor", [1e4, 1e8, 1e12, 1e16])
@pytest.mark.parametrize("k", [1, 10])
def test_trailing_spectrum_matches_residuals_of_regression_on_dominant_column(k, factor):
    x = generate_decaying(300, 40)
    x[:, 3] *= factor
    centered = x - x.mean(0, dtype=float)
    dominant = centered[:, 3:4] / np.linalg.norm(centered[:, 3])
    others = np.delete(centered, 3, axis=1)
    expected = compute_reference(others - dominant @ (dominant.T @ others)).deviations
    pca = jaxpca.fit(x, k)
    np.testing.assert_allclose(pca.deviations[1:], expected[: k - 1], rtol=1e-5)
    assert float(pca.residual_deviation) == pytest.approx(np.linalg.norm(expected[k - 1 :]), 1e-5)


@pytest.mark.usefixtures("each_execution")
def test_gram_is_finite_with_duplicated_columns():
    for seed in range(10):
        base_columns = np.random.default_rng(seed).standard_normal((100, 4)) > 1.5
        pca = jaxpca.fit(np.tile(base_columns * np.float32(0.1), (1, 12_500)), 7, solver=Gram())
        np.testing.assert_allclose(np.linalg.norm(pca.components, axis=1), 1, rtol=1e-4)


@pytest.mark.parametrize("solver", [Auto(), Krylov()], ids=str)
@pytest.mark.parametrize("k", [3, 7])
@pytest.mark.usefixtures("each_execution")
def test_fit_is_accurate_with_duplicated_columns(k, solver):
    x = np.tile((generate_noise(100, 4) > 1.5) * np.float32(0.1), (1, 12_500))
    assert_accurate(jaxpca.fit(x, k, solver=solver), x)


@pytest.mark.parametrize("mean", [0.1, 1, 10, 100])
@pytest.mark.parametrize("top", [1, 300])
def test_krylov_is_accurate_on_sorted_rows(mean, top):
    """Sorted rows maximize the partial sums and their rounding errors."""
    x = generate_with_spectrum(8200, 512, np.r_[top, np.arange(2, 100) ** -0.6], mean=mean)
    reference = compute_reference(x)
    x = x[np.argsort(x @ reference.components[3])]
    for array in x, commit_to_device(x):
        assert_accurate(jaxpca.fit(array, 4, solver=Krylov()), reference)


@pytest.mark.usefixtures("each_execution")
def test_krylov_finds_component_distributed_over_small_columns():
    x = generate_noise(400, 3000) * np.float32(1e-3)
    x[:, :30] *= np.linspace(1000, 700, 30, dtype=np.float32)[None, :]
    x[:, 30:] += generate_noise(401, 1)[1:] * np.float32(1.08 / 2970**0.5)
    assert_accurate(jaxpca.fit(x, 5, solver=Krylov()), x)


@pytest.mark.usefixtures("each_execution")
def test_fit_is_accurate_on_offset_digits():
    x = (load_digits().data + 1e4).astype(np.float32)
    pca = jaxpca.fit(x)
    assert_accurate(pca, x)
    assert float(pca.explained_variance[0]) == pytest.approx(179.007, abs=1e-2)
    np.testing.assert_allclose(jaxpca.whiten(pca, x).var(0, ddof=1), [1] * 61 + [0] * 3, atol=1e-3)


@pytest.mark.parametrize("case", ["drift", "far first row", "discrete", "last digit", "thin"])
def test_fit_is_accurate_with_millions_of_rows(case):
    n, rng = 3_000_000, np.random.default_rng(0)
    x = rng.standard_normal((n, 3)) * [3, 2, 1] + 1e4
    if case == "drift":
        x[:, 0] += np.linspace(0, 50, n)
    elif case == "far first row":
        x[0] = [-1e4, 0, 1e4]
    elif case == "discrete":
        x = (x > 1e4 + 1) * 0.1
    elif case == "last digit":
        x = 2.0**23 + (x > 1e4 + 2)
    else:
        x[:, 2] = x[:, 0] + 1e-2 * x[:, 2]
    x = x.astype(np.float32)
    reference = compute_reference(x)
    for array in x, commit_to_device(x):
        assert_accurate(jaxpca.fit(array), reference)


@pytest.mark.parametrize("column_scale", [1e-20, 1e30])
@pytest.mark.usefixtures("each_execution")
def test_scaling_handles_leading_zero_rows(column_scale):
    x = generate_decaying(300, 40)
    x[:200, 5] = 0
    x[:, 5] *= column_scale
    assert_accurate(jaxpca.fit(x, 10, scale=True), x, scale=True)


@pytest.mark.usefixtures("each_execution")
def test_variances_beyond_row_count_are_exactly_zero():
    x = generate_decaying(40, 300)
    assert jaxpca.fit(x).explained_variance[-1] == 0
    masked = jaxpca.fit(x, weights=np.arange(40) < 7)
    assert np.count_nonzero(masked.explained_variance) == 6


@pytest.mark.usefixtures("each_execution")
def test_constant_columns_have_unit_scale_and_zero_variance():
    x = generate_decaying(300, 40)
    x[:, [0, 9]] = [0.1, 1e6 / 3]
    pca = jaxpca.fit(x, scale=True)
    assert_accurate(pca, x, scale=True)
    assert pca.scale[0] == pca.scale[9] == 1
    assert not pca.explained_variance[38:].any()
    assert float(pca.total_variance) == pytest.approx(38, rel=1e-5)


@pytest.mark.parametrize("total", [1, 1e8])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.usefixtures("each_execution")
def test_scaling_treats_roundoff_only_column_as_constant(dtype, total):
    fractions = np.random.default_rng(0).random((300, 7)).astype(dtype)
    fractions /= fractions.sum(1, keepdims=True)
    x = np.column_stack([fractions[:, 0], 2 * fractions[:, 0], fractions.sum(1) * dtype(total)])
    assert np.ptp(x[:, 2]) > 0
    fits = [
        jaxpca.fit(x, scale=True),
        jaxpca.fit(scipy.sparse.csr_array(x), scale=True),
        jaxpca.fit_batches(np.split(x, 3), scale=True),
        jaxpca.fit_missing(np.where(np.eye(300, 3), np.nan, x), 3, scale=True),
    ]
    for pca in fits:
        assert pca.scale[2] == 1
        np.testing.assert_allclose(pca.explained_variance_ratio, [1, 0, 0], atol=1e-5)
    standardized, _, scale = jaxpca.standardize(x)
    assert scale[2] == 1 and not standardized[:, 2].any()


@pytest.mark.usefixtures("each_execution")
def test_scaling_preserves_small_deviation_resolved_by_input_dtype():
    perturbation = generate_noise(300, 3).astype(float)
    for x in 1e8 + perturbation, 1_700_000_000_123_456_789 + (9 * perturbation).astype(np.int64):
        assert_accurate(jaxpca.fit(x, scale=True), x - x[0], scale=True)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize(("rows", "copies"), [(60, 5), (375, 5), (1000, 1), (5000, 3)])
@pytest.mark.usefixtures("each_execution")
def test_fit_is_accurate_on_indicator_columns(rows, copies, scale):
    x = (np.kron(np.eye(8), np.ones((rows, copies))) * 0.3).astype(np.float32)
    assert_accurate(jaxpca.fit(x, scale=scale), x, scale=scale)


@pytest.mark.parametrize("value", [0, 0.1, -3e30])
@pytest.mark.parametrize(("n", "d", "k", "solver"), [ROUTES[i] for i in (1, 3, 9, 15, 16)], ids=str)
@pytest.mark.usefixtures("each_execution")
def test_fit_handles_constant_data(n, d, k, solver, value):
    x = np.full((n, d), value, np.float32)
    pca = jaxpca.fit(x, k, solver=solver)
    assert_accurate(pca, x)
    assert not pca.explained_variance_ratio.any()
    assert not jaxpca.whiten(pca, x).any()


@pytest.mark.parametrize("mean", [0, 1, 1000])
@pytest.mark.parametrize(("n", "d", "k", "solver"), ROUTES[1:], ids=str)
def test_whitening_truncates_at_numerical_rank(n, d, k, solver, mean):
    x = generate_with_spectrum(n, d, [3, 2, 1], mean=mean)
    for array in x, commit_to_device(x):
        whitened = np.asarray(jaxpca.whiten(jaxpca.fit(array, k, solver=solver), array))
        np.testing.assert_allclose(whitened[:, :3].var(0, ddof=1, dtype=float), 1, rtol=1e-4)
        assert not whitened[:, 3:].any()


@pytest.mark.parametrize("solver", [Auto(), SVD(), Covariance(), Gram(), Krylov()], ids=str)
def test_negated_columns_have_consistent_signs_across_solvers(solver):
    half = generate_decaying(150, 60)
    pca = jaxpca.fit(np.hstack([half, -half]), 10, solver=solver, key=jax.random.key(0))
    first = np.asarray(pca.components)[:, :60]
    assert (first[np.arange(10), abs(first).argmax(1)] > 0).all()
