"""The examples of layers, t-SNE and batched fits, at reduced sizes."""

import numpy as np
import pytest
from sklearn.datasets import load_wine

from examples import preprocessing, ragged_bootstrap, tsne_in_jax, tsne_pipeline, whitening_layer
from tests.reference import compute_reference

pytestmark = pytest.mark.usefixtures("saves_a_picture")


def test_whitening_layer_example_reaches_target_accuracy():
    accuracy = whitening_layer.main()
    assert np.shape(list(accuracy.values())) == (4, 3)
    assert np.min(list(accuracy.values())) >= 0.95


def test_preprocessing_example_output():
    results = preprocessing.main()
    assert results["whiten"][0] < results["transform"][0]
    assert results["whiten"][1] > 0.93


def test_bootstrap_intervals_contain_estimates():
    estimate, low, high = ragged_bootstrap.main(resamples=20)
    x, groups = load_wine(return_X_y=True)
    for group, direction in enumerate(estimate):
        expected = compute_reference(x[groups == group], scale=True).components[0]
        np.testing.assert_allclose(direction * np.sign(direction @ expected), expected, atol=1e-4)
    assert (low < high).all()
    assert ((low < estimate) & (estimate < high)).mean() > 0.9


def test_tsne_in_jax_example_output():
    assert min(tsne_in_jax.main(n_rows=400, perplexities=(10.0, 30.0)).values()) > 0.99


def test_tsne_trustworthiness_exceeds_pca_baseline():
    quality = tsne_pipeline.main(n_rows=200, steps=300)
    linear = quality.pop("PCA plane")
    assert len(quality) == 4
    assert all(trustworthiness > linear[0] for trustworthiness, _ in quality.values())
