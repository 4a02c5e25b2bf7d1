import jax
import numpy as np
import openTSNE.initialization
import pytest

import jaxpca
from tests.reference import compute_reference, compute_relative_error, generate_decaying

pytestmark = pytest.mark.usefixtures("strict")

X = generate_decaying(40, 6)


def test_initialization_matches_opentsne():
    expected = openTSNE.initialization.pca(np.float64(X), svd_solver="full", add_jitter=False)
    assert compute_relative_error(jaxpca.tsne_init(X), expected) < 1e-5


@pytest.mark.parametrize("factor", [1e-25, 1e25])
def test_initialization_is_scale_invariant(factor):
    assert (
        compute_relative_error(jaxpca.tsne_init(X * np.float32(factor)), jaxpca.tsne_init(X)) < 1e-5
    )


def test_constant_data_gives_zeros():
    assert not np.any(jaxpca.tsne_init(np.full_like(X, 0.1)))


def test_vmap_supports_ragged_datasets():
    mask = np.arange(40)[None, :] < np.array([[40], [25]])
    padded = np.where(mask[..., None], X, np.nan)
    starts = jax.jit(jax.vmap(lambda x, mask: jaxpca.tsne_init(x, weights=mask)))(padded, mask)
    reference = compute_reference(X[:25])
    scores = (X[:25] - reference.mean) @ reference.components[:2].T
    assert (
        compute_relative_error(abs(starts[1, :25]), abs(scores) / scores[:, 0].std() * 1e-4) < 1e-5
    )
    assert not np.any(starts[1, 25:])
    assert compute_relative_error(starts[0], jaxpca.tsne_init(X)) < 1e-5


def test_component_count_above_feature_count_raises():
    with pytest.raises(ValueError, match="n_components is 7"):
        jaxpca.tsne_init(X, 7)
