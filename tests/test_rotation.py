"""Varimax, against statsmodels."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from statsmodels.multivariate.factor_rotation import rotate_factors

import jaxpca
from tests.reference import compute_reference, compute_relative_error


def compute_expected_loadings(x, k):
    s, v, *_ = compute_reference(x, scale=True)
    loadings = v[:k].T * s[:k]
    lengths = np.linalg.norm(loadings, axis=1, keepdims=True)
    rotation = rotate_factors(loadings / lengths, "varimax", tol=1e-7, max_tries=20_000)[1]
    return loadings @ rotation


def match_columns(actual, expected):
    """`expected` in the order and with the signs of `actual`."""
    overlaps = np.asarray(actual, float).T @ expected / np.linalg.norm(expected, axis=0)
    order = abs(overlaps).argmax(1)
    return expected[:, order] * np.sign(overlaps[np.arange(len(order)), order])


@pytest.mark.parametrize(
    ("load", "k"), [(load_iris, 2), (load_wine, 3), (load_wine, 5), (load_breast_cancer, 6)]
)
def test_loadings_match_statsmodels(load, k):
    x = load().data
    pca = jaxpca.fit(x, k, scale=True)
    loadings, rotation = jaxpca.rotate_varimax(pca)
    expected = match_columns(loadings, compute_expected_loadings(x, k))
    np.testing.assert_allclose(loadings, expected, atol=1e-4)
    rotation = np.asarray(rotation, float)
    np.testing.assert_allclose(rotation.T @ rotation, np.eye(k), atol=1e-5)
    np.testing.assert_allclose(np.asarray(pca.loadings) @ rotation, loadings, atol=1e-5)


@pytest.mark.parametrize("sizes", [(3, 3, 3, 3), (9, 1, 1, 1), (5, 5, 1, 1), (2, 3, 3, 4)])
@pytest.mark.parametrize("noise", [0, 0.3])
def test_known_simple_structure_is_recovered(sizes, noise):
    groups = np.repeat(np.arange(4), sizes)
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(500, 4))[:, groups] + noise * rng.normal(size=(500, 12))
        loadings = abs(np.asarray(jaxpca.rotate_varimax(jaxpca.fit(x, 4, scale=True))[0]))
        columns = loadings.argmax(1)
        assert (loadings.max(1) > 0.9).all()
        assert ((columns[:, None] == columns) == (groups[:, None] == groups)).all()


def test_varimax_escapes_stationary_point_of_symmetric_loadings():
    pca = jaxpca.fit(load_iris().data[:, [0, 2]], scale=True)
    loadings = abs(np.asarray(jaxpca.rotate_varimax(pca)[0]))
    # The square root of a correlation matrix, whose loadings are cos and sin of half its arcsine.
    angle = np.arcsin(np.corrcoef(load_iris().data[:, [0, 2]].T)[0, 1]) / 2
    np.testing.assert_allclose(np.sort(loadings), [[np.sin(angle), np.cos(angle)]] * 2, atol=1e-4)


def test_gradient_is_accurate_under_vmap():
    x = load_wine().data.astype(np.float32)
    x /= x.std(0)

    def compute_loss(x):
        return (abs(jaxpca.rotate_varimax(jaxpca.fit(x, 3, scale=True))[0]) ** 3).sum()

    gradient = np.asarray(jax.jit(jax.vmap(jax.grad(compute_loss)))(np.stack([x, x]))[1], float)
    direction = gradient / np.linalg.norm(gradient)
    up, down = (
        (abs(compute_expected_loadings(x + h * direction, 3)) ** 3).sum() for h in (0.02, -0.02)
    )
    assert np.linalg.norm(gradient) == pytest.approx((up - down) / 0.04, rel=1e-3)


def test_biplot_draws_the_rotated_scores_and_loadings():
    plt.switch_backend("Agg")
    x = load_wine().data
    pca = jaxpca.fit(x, 3, scale=True)
    loadings, rotation = jaxpca.rotate_varimax(pca)
    ax = jaxpca.plot.biplot(pca, x, rotation=rotation)
    points, arrows = ax.collections
    plt.close(ax.figure)
    # The covariance of each scaled feature with a rotated score is its rotated loading.
    covariance = np.asarray(jaxpca.standardize(x)[0]).T @ points.get_offsets().data / (len(x) - 1)
    assert compute_relative_error(covariance, loadings[:, :2]) < 1e-4
    tips = np.column_stack([arrows.U, arrows.V])
    assert compute_relative_error(tips / abs(tips).max(), covariance / abs(covariance).max()) < 1e-4
    assert ax.get_xlabel() == f"RC1 ({(covariance[:, 0] ** 2).sum() / 13:.1%})"
