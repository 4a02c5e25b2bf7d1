"""`jaxpca.plot`: plotted values match the fit."""

import io

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxpca
from jaxpca import plot
from tests.reference import compute_reference, generate_decaying

X = generate_decaying(60, 6)
REFERENCE = compute_reference(X)
FRACTIONS = REFERENCE.deviations**2 / (REFERENCE.deviations**2).sum()
SPECIAL_CHARACTER_NAMES = ["_first", r"$\oops$", "$1 to $2", "d", "e", "f"]


@pytest.fixture
def pca():
    plt.switch_backend("Agg")
    yield jaxpca.fit(X, 4)
    plt.close("all")


def render_axes(ax):
    ax.figure.savefig(io.BytesIO(), format="png", dpi=30)
    return ax


def test_scree_plots_variance_fractions(pca):
    ax = plt.subplots()[1]
    assert plot.scree(pca, null=np.full(6, 0.3), ax=ax) is ax
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], FRACTIONS[:4], rtol=1e-4)
    cumulative, null = (line.get_ydata() for line in ax.lines)
    np.testing.assert_allclose(cumulative, FRACTIONS.cumsum()[:4], rtol=1e-4)
    np.testing.assert_allclose(null, 0.3 / (REFERENCE.deviations**2).sum(), rtol=1e-4)


def test_scores_are_grouped_by_class(pca):
    labels = np.array(SPECIAL_CHARACTER_NAMES * 10)
    ax = render_axes(plot.scores(pca, X, labels, pair=(2, 0)))
    assert (ax.get_xlabel(), ax.get_ylabel()) == (
        f"PC3 ({FRACTIONS[2]:.1%})",
        f"PC1 ({FRACTIONS[0]:.1%})",
    )
    expected = np.asarray(jaxpca.transform(pca, X))[:, [2, 0]]
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    assert names == sorted(SPECIAL_CHARACTER_NAMES)
    for name, collection in zip(names, ax.collections, strict=True):
        np.testing.assert_array_equal(collection.get_offsets(), expected[labels == name])


@pytest.mark.parametrize("labels", [["a", None, 3] * 20, [1.0, np.nan, 2.0] * 20, X[:, 0], None])
def test_scores_plot_includes_every_row(pca, labels):
    ax = render_axes(plot.scores(pca, X, labels))
    assert sum(len(collection.get_offsets()) for collection in ax.collections) == len(X)


def test_continuous_labels_add_colorbar(pca):
    ax = plot.scores(pca, X, X[:, 0])
    assert ax.collections[0].colorbar is not None
    assert ax.get_legend() is None


def test_biplot_labels_largest_loadings(pca):
    ax = render_axes(plot.biplot(pca, pd.DataFrame(X, columns=SPECIAL_CHARACTER_NAMES)))
    assert [text.get_text() for text in ax.texts] == SPECIAL_CHARACTER_NAMES
    arrows = ax.collections[-1]
    arrow_scale = np.column_stack([arrows.U, arrows.V]) / pca.loadings[:, :2]
    np.testing.assert_allclose(arrow_scale, abs(arrow_scale[0, 0]), rtol=1e-5)
    longest = np.linalg.norm(pca.loadings[:, :2], axis=1).argmax()
    assert [text.get_text() for text in plot.biplot(pca, X, max_features=1).texts] == [str(longest)]


def test_biplot_separates_labels_of_parallel_arrows():
    x = X[:, [0, 0, 0, 1]]
    ax = plot.biplot(jaxpca.fit(x, 2, scale=True), x)
    positions = np.array([text.get_position() for text in ax.texts])
    arrows = np.column_stack([ax.collections[-1].U, ax.collections[-1].V])
    length = np.hypot(*arrows.T).max()
    distances = np.linalg.norm(positions[:, None] - positions[None], axis=2)
    assert distances[np.triu_indices(4, 1)].min() > 0.1 * length
    assert np.linalg.norm(positions - arrows, axis=1).max() < 0.2 * length


def test_components_are_plotted_as_curves(pca):
    ax = render_axes(
        plot.components(pca, 2, positions=np.arange(6) ** 2, feature_names=SPECIAL_CHARACTER_NAMES)
    )
    np.testing.assert_array_equal(
        ax.lines[1].get_xydata().T, [np.arange(6) ** 2, pca.components[1]]
    )
    assert [text.get_text() for text in ax.get_xticklabels()] == SPECIAL_CHARACTER_NAMES


def test_components_are_plotted_as_images(pca):
    mosaic = render_axes(plot.components(pca, image_shape=(2, 3))).images[0].get_array()
    last = np.asarray(pca.components[3]).reshape(2, 3)
    np.testing.assert_allclose(mosaic[-2:, 4:7], last / abs(last).max())
    assert render_axes(plot.components(pca, image_shape=(1, 2, 3))).images[0].get_array().ndim == 3


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda pca: plot.scores(pca, X, [1, 2]), "labels has shape"),
        (lambda pca: plot.scores(pca, X, pair=(0, 4)), "pair is 4"),
        (lambda pca: plot.scores(pca, X, pair=1), "pair is 1"),
        (lambda pca: plot.scree(pca, null=[1.0]), "null has shape"),
        (lambda pca: plot.biplot(pca, X, feature_names="abcdef"), "feature_names has length 1"),
        (lambda pca: plot.components(pca, image_shape=(2, 2)), "image_shape is"),
        (lambda pca: plot.components(pca, positions=[1]), "positions has shape"),
        (lambda pca: plot.components(pca, 5), "n_components is 5"),
        (lambda pca: plot.scree(jax.tree.map(lambda leaf: leaf[None], pca)), "stack of fits"),
    ],
)
def test_invalid_input_creates_no_figure(pca, draw, message):
    with pytest.raises(ValueError, match=message):
        draw(pca)
    assert not plt.get_fignums()
