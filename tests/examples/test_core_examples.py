import numpy as np
import pytest

from examples import learn_kernel, learn_subspace, many_devices, quickstart, semantic_search
from tests.reference import assert_accurate

pytestmark = pytest.mark.usefixtures("saves_a_picture")


def test_quickstart_example_output():
    assert float(quickstart.main()[0]) == pytest.approx(0.1489, abs=1e-4)


def test_encoder_loss_stays_finite_where_svd_gives_nan():
    (pixels, codes), jaxpca_losses, svd_losses = learn_subspace.main(steps=200)
    assert codes > 0.85 > pixels
    assert np.isfinite(jaxpca_losses).all()
    assert np.isnan(svd_losses[-1])


def test_semantic_search_example_output():
    assert any("tanh" in name for name in semantic_search.main()[1])


def test_many_devices_example_output():
    patches, pca = many_devices.main(stride=6)
    assert_accurate(pca, patches)


def test_learned_gamma_separates_classes():
    linear, initial, learned = learn_kernel.main()
    assert max(linear, initial) < 0.6
    assert learned > 0.98
