"""`fit_robust`."""

import jax
import numpy as np
import pytest

import jaxpca
from tests.reference import (
    assert_accurate,
    compute_reference,
    compute_relative_error,
    generate_with_spectrum,
)

TALL, WIDE, K = (300, 20), (50, 400), 3
KEY = jax.random.key(0)


def generate_contaminated(shape=TALL, kind="cluster", noise=0.1, seed=0):
    """Data of rank 3 with noise, and the mask of the 20% of rows that are outliers."""
    rng = np.random.default_rng(seed)
    signal = generate_with_spectrum(*shape, [10, 5, 2], seed=seed, dtype=float)
    directions = compute_reference(signal).components
    x = signal + noise * rng.standard_normal(shape)
    outlier_mask = rng.permutation(len(x)) < (0 if kind == "none" else len(x) // 5)
    scatter = rng.standard_normal(shape)
    outliers = {
        "none": x,
        "scattered": 30 * scatter,
        "mild": x + 1.5 * scatter,
        "enormous": 1e25 * scatter,
        "cluster": 100 * directions[5] + 0.1 * scatter,
        "hidden": x + 8 * directions[5],
        "in the subspace": x + 60 * directions[2],
    }
    return np.where(outlier_mask[:, None], outliers[kind], x).astype("f4"), outlier_mask


def assert_outliers_detected(weights, outlier_mask):
    weights = np.asarray(weights)
    assert not weights[outlier_mask].any()
    assert (weights[~outlier_mask] > 0).mean() > 0.94


@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.parametrize("noise", [0.1, 0])
@pytest.mark.parametrize(
    "kind", ["none", "scattered", "mild", "enormous", "cluster", "in the subspace"]
)
def test_fit_robust_fits_inliers(shape, noise, kind, strict):
    x, outlier_mask = generate_contaminated(shape, kind, noise)
    pca, weights = jaxpca.fit_robust(x, K, key=KEY)
    assert_outliers_detected(weights, outlier_mask)
    assert_accurate(pca, x, weights=weights)
    overlap = np.asarray(pca.components) @ compute_reference(x[~outlier_mask]).components[:K].T
    assert np.linalg.svd(overlap)[1].min() > 0.999


def test_outlier_cluster_within_leading_deviation_is_detected():
    x, outlier_mask = generate_contaminated(kind="hidden")
    assert_outliers_detected(jaxpca.fit_robust(x, K, key=KEY)[1], outlier_mask)


def generate_clustered_data(shape, rank, signal_deviation, cluster_type, seed):
    """Rows with noise of deviation 1, whose first fifth is 40 away from the subspace."""
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.standard_normal((shape[1], rank + 2)))[0].T
    deviations = signal_deviation * np.linspace(1, 0.5, rank)
    signal = rng.standard_normal((shape[0], rank)) * deviations @ basis[:rank]
    noise = rng.standard_normal(shape)
    cluster_index = np.arange(shape[0]) % 2
    outliers = {
        "identical": 40 * basis[rank],
        "central": 40 * basis[rank] + noise,
        "off-center": 40 * basis[rank] + signal[0] + noise,
        "loose": 40 * basis[rank] + signal[0] + 0.4 * signal + noise,
        "two clusters": 40 * basis[rank + cluster_index] + signal[cluster_index] + noise,
        "none": signal + noise,
    }[cluster_type]
    is_outlier = np.arange(shape[0]) < shape[0] // 5
    return np.where(is_outlier[:, None], outliers, signal + noise).astype("f4")


@pytest.mark.parametrize(
    ("shape", "rank", "k"),
    [((30, 10), 2, 2), ((40, 20), 3, 5), ((30, 60), 3, 3), ((100, 30), 12, 12)],
)
def test_clusters_are_removed_from_small_samples(shape, rank, k):
    seed_count, outlier_count = 20, shape[0] // 5
    keys = jax.random.split(KEY, seed_count)
    compute_weights = jax.jit(jax.vmap(lambda x, key: jaxpca.fit_robust(x, k, key=key)[1]))

    def find_retained_rows(cluster_type):
        """`(3, seed_count, n)`, for signals that are weaker and stronger than the offset."""
        batches = [
            [generate_clustered_data(shape, rank, s, cluster_type, i) for i in range(seed_count)]
            for s in (10, 30, 300)
        ]
        return np.stack([compute_weights(np.stack(batch), keys) for batch in batches]) > 0

    for cluster_type in ("identical", "central", "off-center", "loose", "two clusters"):
        retained = find_retained_rows(cluster_type)
        assert not retained[..., :outlier_count].any(), cluster_type
        assert retained[..., outlier_count:].mean() > 0.98, cluster_type
    assert find_retained_rows("none").mean() > 0.99


def test_cluster_is_removed_from_padded_sample():
    x = np.full((10, *TALL), np.nan, "f4")
    x[:, -30:] = [generate_clustered_data((30, 20), K, 300, "off-center", i) for i in range(10)]
    for padded in x:
        weights = jaxpca.fit_robust(padded, K, key=KEY, weights=np.isfinite(padded[:, 0]))[1]
        assert not weights[:-24].any()
        assert weights[-24:].sum() >= 23


@pytest.mark.parametrize("noise", [0.1, 0])
def test_excess_components_do_not_fit_outliers(noise):
    x, outlier_mask = generate_contaminated(noise=noise)
    assert_outliers_detected(jaxpca.fit_robust(x, TALL[1], key=KEY)[1], outlier_mask)


def test_variances_are_preserved_without_outliers():
    x = generate_contaminated(kind="none")[0]
    pca = jaxpca.fit_robust(x, K, key=KEY)[0]
    np.testing.assert_allclose(pca.deviations, compute_reference(x).deviations[:K], rtol=0.02)


@pytest.mark.parametrize(("factor", "offset"), [(1e-20, 0), (1e20, 0), (1, 1e9)])
def test_accuracy_at_extreme_scales_and_offsets(factor, offset):
    x, outlier_mask = generate_contaminated()
    assert_outliers_detected(
        jaxpca.fit_robust(x.astype(float) * factor + offset, K, key=KEY)[1], outlier_mask
    )


def test_fit_robust_supports_scaling_and_padding(strict):
    x, outlier_mask = generate_contaminated(kind="scattered")
    x *= np.logspace(-4, 4, TALL[1], dtype="f4")
    input_weights = np.where(np.arange(len(x)) < 100, 2.5, 0).astype("f4")
    x[100:] = np.nan
    pca, weights = jaxpca.fit_robust(x, K, key=KEY, scale=True, weights=input_weights)
    assert_outliers_detected(weights[:100], outlier_mask[:100])
    assert set(weights.tolist()) == {0, 2.5}
    assert_accurate(pca, x, scale=True, weights=weights)


def test_max_outliers_bounds_rejected_rows():
    x = generate_contaminated(kind="scattered")[0]
    for fraction in (0, 0.125):
        assert jaxpca.fit_robust(x, K, key=KEY, max_outliers=fraction)[1].sum() == np.ceil(
            300 * (1 - fraction)
        )


def test_constant_data_retains_every_row():
    pca, weights = jaxpca.fit_robust(np.ones(TALL, "f4"), K, key=KEY)
    assert weights.all()
    assert not pca.deviations.any()


def test_vmap_isolates_failed_batch_element():
    x, outlier_mask = generate_contaminated()
    stack = np.stack([x, x])
    stack[1, 3, 3] = np.nan
    batched_pca, weights = jax.vmap(lambda x: jaxpca.fit_robust(x, K, key=KEY))(stack)
    assert_outliers_detected(weights[0], outlier_mask)
    assert np.isnan(weights[1]).all()
    with pytest.raises(ValueError, match="index 1: the data holds NaN"):
        jaxpca.check(batched_pca)


def test_gradient_matches_fit_of_retained_rows(x64):
    x = generate_contaminated()[0].astype(float)
    gradient, inliers = jax.grad(
        lambda x: (lambda pca, w: (pca.explained_variance[0], w))(
            *jaxpca.fit_robust(x, K, key=KEY)
        ),
        has_aux=True,
    )(x)
    inliers = np.asarray(inliers)
    reference = compute_reference(x, weights=inliers)
    first = reference.components[0]
    expected = 2 * np.outer(inliers * ((x - reference.mean) @ first), first) / (inliers.sum() - 1)
    assert compute_relative_error(gradient, expected) < 1e-9


def test_invalid_input_raises():
    x = generate_contaminated()[0]
    with pytest.raises(TypeError, match="key is 0"):
        jaxpca.fit_robust(x, K, key=0)
    with pytest.raises(ValueError, match=r"max_outliers is 0\.7"):
        jaxpca.fit_robust(x, K, key=KEY, max_outliers=0.7)
    x[5, 1] = np.inf
    with pytest.raises(ValueError, match="inf at row 5, column 1"):
        jaxpca.fit_robust(x, K, key=KEY)


@pytest.mark.parametrize("offset", [0, 1e9])
def test_missing_values_and_outliers_are_handled_together(offset):
    rng = np.random.default_rng(0)
    clean = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 20)) + 0.1 * rng.normal(size=(200, 20))
    x = np.where(np.arange(200)[:, None] < 20, 1000 * rng.normal(size=clean.shape), clean) + offset
    x[rng.random(x.shape) < 0.2], x[-1] = np.nan, np.nan
    with pytest.raises(ValueError, match="missing=True"):
        jaxpca.fit_robust(x, 3, key=jax.random.key(0))
    pca, weights = jaxpca.fit_robust(x, 3, key=jax.random.key(0), missing=True)
    assert not weights[:20].any() and weights[20:-1].mean() > 0.97 and weights[-1] == 0
    reference = compute_reference(clean[20:])
    assert np.linalg.svd(reference.components[:3] @ pca.components.T)[1].min() > np.cos(
        np.radians(1)
    )
    np.testing.assert_allclose(pca.deviations, reference.deviations[:3], rtol=0.03)
