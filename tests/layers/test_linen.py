"""The Linen adapter, and fits under Flax's serialization."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, serialization

import jaxpca
from tests.layers.training import PURE, X, assert_same
from tests.reference import generate_decaying

KEY = jax.random.key(0)


def test_whitening_equals_the_pure_layer():
    x, mask = generate_decaying(40, 12).reshape(4, 10, 12), np.arange(40).reshape(4, 10) % 10 < 7
    layer = jaxpca.linen.Whitening()
    variables = layer.init(KEY, x, use_running_average=False)
    y, variables = layer.apply(variables, x, False, mask=mask, mutable="batch_stats")
    expected, state = PURE.apply(PURE.init(12), x, training=True, mask=mask)
    assert_same(y, expected)
    restored = serialization.from_bytes(variables, serialization.to_bytes(variables))
    assert_same(layer.apply(restored, x, True), PURE.apply(state, x, training=False)[0])


@pytest.mark.parametrize(("trainable", "collection"), [(False, "frozen"), (True, "params")])
def test_projection_matches_functional_api(trainable, collection):
    pca = jaxpca.fit(X, 5, scale=True)
    model = linen.Sequential([jaxpca.linen.Projection(pca, trainable=trainable)])
    variables = model.init(KEY, X)
    assert list(variables) == [collection]
    np.testing.assert_allclose(
        jax.jit(model.apply)(variables, X), jaxpca.transform(pca, X), atol=1e-4
    )
    gradients = jax.tree.leaves(jax.grad(lambda v: model.apply(v, X).sum())(variables))
    assert all(gradient.any() == trainable for gradient in gradients)


def test_fit_round_trips_through_flax_serialization():
    pca = jaxpca.fit(X, 5)
    zeros = jax.tree.map(jnp.zeros_like, {"fit": pca})
    assert_same(serialization.from_bytes(zeros, serialization.to_bytes({"fit": pca}))["fit"], pca)
