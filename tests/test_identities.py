"""Mathematical identities that a fit satisfies."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA

import jaxpca
from jaxpca.solvers import SVD, Auto, Covariance, Gram, Krylov, Randomized
from tests.compiles import count_compiles
from tests.reference import (
    assert_accurate,
    compute_reference,
    compute_relative_error,
    generate_decaying,
    generate_with_spectrum,
    get_batch_element,
)

pytestmark = pytest.mark.usefixtures("strict", "each_execution")

X, NEW, K = generate_decaying(90, 70, power=1.0), generate_decaying(90, 70, seed=1), 4
WEIGHTS = np.random.default_rng(0).random(90).astype(np.float32)
SOLVERS = [Auto(), SVD(), Covariance(), Gram(), Krylov(), Randomized()]
every_solver = pytest.mark.parametrize("solver", SOLVERS, ids=lambda s: type(s).__name__)


def fit(x, solver, **options):
    return jaxpca.fit(x, K, solver=solver, key=jax.random.key(0), **options)


@every_solver
def test_reconstruction_error_satisfies_eckart_young(solver):
    error = jaxpca.reconstruction_error(fit(X, solver), X).sum()
    assert_allclose(error, 89 * (compute_reference(X).deviations[K:] ** 2).sum(), rtol=1e-5)


@every_solver
def test_fit_is_invariant_to_shift_and_row_permutation(solver):
    assert_allclose(fit(X[::-1] + 3, solver).components, fit(X, solver).components, atol=1e-4)


@every_solver
def test_vmap_inside_scan_supports_masks_scaling_and_padding(solver):
    masks = np.arange(90) < np.array([[[90], [75]], [[80], [71]]])
    datasets = np.where(masks[..., None], X, np.float32(np.nan))

    def step(_, group):
        return None, jax.vmap(lambda x, m: fit(x, solver, weights=m, scale=True))(*group)

    batched_pca = jax.lax.scan(step, None, (datasets, masks))[1]
    jaxpca.check(batched_pca)
    assert_allclose(batched_pca.n_samples, masks.sum(-1))
    assert batched_pca.loadings.shape == (2, 2, 70, K)
    assert batched_pca.noise_variance.shape == batched_pca.total_variance.shape == (2, 2)
    assert (
        batched_pca.singular_values.shape == batched_pca.explained_variance_ratio.shape == (2, 2, K)
    )
    assert "batch=(2, 2)" in repr(batched_pca)
    assert_accurate(get_batch_element(batched_pca, (1, 1)), X[:71], scale=True)


def test_attributes_match_sklearn():
    jaxpca_result, baseline_result = (
        jaxpca.fit(X, K),
        PCA(K, svd_solver="full").fit(X.astype(float)),
    )
    names = "mean components explained_variance explained_variance_ratio singular_values"
    for name in [*names.split(), "noise_variance", "n_samples"]:
        assert_allclose(
            getattr(jaxpca_result, name), getattr(baseline_result, name + "_"), rtol=1e-5, atol=1e-5
        )
    assert_allclose(jaxpca.transform(jaxpca_result, NEW), baseline_result.transform(NEW), atol=1e-4)
    chex.assert_type(jax.tree.leaves(jaxpca_result), jnp.float32)


@pytest.mark.parametrize("factor", [1, 1e-40, 1e40])
def test_weighted_fit_matches_numpy_at_any_scale(factor):
    pca = jaxpca.fit(X, K, weights=WEIGHTS.astype(float) * factor)
    covariance = np.cov(X.T, aweights=WEIGHTS)
    assert_allclose(pca.explained_variance, np.linalg.eigvalsh(covariance)[::-1][:K], rtol=2e-5)
    assert_allclose(pca.total_variance, np.trace(covariance), rtol=1e-5)
    assert_allclose(pca.mean, np.average(X, 0, WEIGHTS), atol=1e-6)


def test_fit_is_accurate_with_dominant_weight():
    weights = np.r_[1e7, WEIGHTS[1:]].astype(np.float32)
    assert_accurate(jaxpca.fit(X, K, weights=weights), X, weights=weights)


@pytest.mark.parametrize("scale", [False, True])
def test_uncentered_fit_is_accurate(scale):
    pca = jaxpca.fit(X, K, center=False, scale=scale)
    assert_accurate(pca, X, center=False, scale=scale)
    assert not pca.mean.any()


def test_single_row_has_no_variance():
    pca = jaxpca.fit(X[:1])
    assert pca.explained_variance.tolist() == [0]
    assert_allclose(pca.mean, X[0])


def test_fit_transform_is_fit_then_transform():
    pca, scores = jaxpca.fit_transform(X, K)
    np.testing.assert_array_equal(scores, jaxpca.transform(jaxpca.fit(X, K), X))
    assert_allclose(np.cov(scores.T), np.diag(pca.explained_variance), atol=1e-6)
    padded = np.where(np.arange(90)[:, None] < 80, X, np.float32(np.nan))
    pca, scores = jaxpca.fit_transform(padded, K, weights=np.arange(90) < 80)
    assert_allclose(scores[:80], jaxpca.transform(pca, X)[:80], atol=1e-6)
    assert not scores[80:].any()


@pytest.mark.parametrize("eps", [0.0, 0.1])
def test_whitening_is_invertible(eps):
    pca = jaxpca.fit(X, K, scale=True)
    whitened, variance = jaxpca.whiten(pca, X, eps=eps), np.asarray(pca.explained_variance)
    assert_allclose(np.cov(whitened.T), np.diag(variance / (variance + eps)), atol=1e-5)
    assert_allclose(jaxpca.zca(pca, X, eps=eps), whitened @ pca.components, atol=1e-5)
    reconstruction = jaxpca.reconstruct(pca, X)
    assert_allclose(jaxpca.unwhiten(pca, whitened, eps=eps), reconstruction, atol=1e-5)
    assert_allclose(
        jaxpca.inverse_transform(pca, jaxpca.transform(pca, X)), reconstruction, atol=1e-6
    )
    squared = ((X - np.asarray(reconstruction)) ** 2).sum(1)
    assert_allclose(jaxpca.reconstruction_error(pca, X), squared, rtol=1e-4)


@pytest.mark.parametrize("leading", [(), (0,), (2, 3)])
def test_transforms_accept_leading_axes(leading):
    pca = jaxpca.fit(X, K)
    x = X[: int(np.prod(leading))].reshape(*leading, 70)
    scores = jaxpca.transform(pca, x)
    assert_allclose(scores, (x - np.array(pca.mean)) @ np.array(pca.components).T, atol=1e-5)
    assert jaxpca.inverse_transform(pca, scores).shape == x.shape
    assert jaxpca.reconstruction_error(pca, jnp.asarray(x)).shape == leading


def test_truncation_matches_fit_with_fewer_components():
    large, small = jaxpca.fit(X, K), jaxpca.fit(X, 2)
    truncated = jaxpca.truncate(large, 2)
    masked = jax.jit(lambda k: jaxpca.truncate(large, k, keep_shape=True))(2)
    assert truncated.components.shape == (2, 70)
    assert not jaxpca.whiten(masked, X, eps=0.1)[:, 2:].any()
    for pca in truncated, masked:
        assert_allclose(pca.noise_variance, small.noise_variance, rtol=1e-5)
        assert compute_relative_error(jaxpca.zca(pca, NEW), jaxpca.zca(small, NEW)) < 1e-4


def test_second_call_does_not_recompile():
    def run_workload(x):
        x = jax.device_put(x)
        pca = jaxpca.fit(x, 3, solver=Krylov(tolerance=1e-3), weights=x[:, 0] > 0)
        return jaxpca.whiten(pca, x, eps=abs(float(x[0, 0]))), jaxpca.center(x)

    run_workload(X[:50, :9] ** 2)
    with count_compiles() as second:
        run_workload(NEW[:50, :9] ** 2)
    assert not second


def test_center_and_standardize_match_reference():
    x = X + np.float32(1e4)
    x[:, 0] = 0.1
    reference = compute_reference(x, scale=True, weights=WEIGHTS)
    centered, mean = jaxpca.center(x, weights=WEIGHTS)
    assert_allclose(centered, x - reference.mean, atol=1e-6)
    assert_allclose(mean, reference.mean, rtol=1e-7)
    standardized, _, scale = jaxpca.standardize(x, weights=WEIGHTS)
    assert_allclose(scale, reference.scale, rtol=1e-6)
    assert_allclose(standardized, (x - reference.mean) / reference.scale, atol=1e-5)


@pytest.mark.parametrize("shape", [(30, 8), (8, 30)])
@pytest.mark.parametrize("deviations", [np.logspace(0, -5, 7), [2, 1], [0]])
def test_svd_has_orthonormal_factors_at_any_rank(shape, deviations):
    x = generate_with_spectrum(*shape, deviations)
    u, s, vt = map(np.asarray, jaxpca.svd(x))
    assert_allclose(s, np.linalg.svd(x.astype(float))[1], rtol=1e-5, atol=2e-6 * s[0])
    assert_allclose((u * s) @ vt, x, atol=2e-6 * s[0])
    assert_allclose(u.T @ u, np.eye(8), atol=1e-5)
    assert_allclose(vt @ vt.T, np.eye(8), atol=1e-5)


@pytest.mark.parametrize("power_iterations", [0, 20])
def test_sketch_spans_the_leading_range(power_iterations):
    x = generate_with_spectrum(90, 70, np.logspace(0, -4, 6))
    q = np.asarray(jaxpca.sketch(x, 9, key=jax.random.key(0), power_iterations=power_iterations))
    assert_allclose(q.T @ q, np.eye(9), atol=1e-5)
    assert compute_relative_error(q @ (q.T @ x), x) < 1e-5


def test_fix_signs_applies_sign_convention():
    rows = np.array([[0.1, -0.9, 0.3], [-0.5, 0.50001, 0], [0.5, -0.50001, 0], [0, 0, 0]])
    assert_allclose(jaxpca.fix_signs(rows), rows * [[-1], [-1], [1], [1]], rtol=1e-6)


def test_align_solves_the_procrustes_problem():
    components, target = (
        compute_reference(X).components[:K],
        compute_reference(X + NEW / 3).components[:K],
    )
    u, _, vt = np.linalg.svd(target @ components.T)
    assert_allclose(jaxpca.align(components, target), u @ vt @ components, atol=1e-6)
