"""The adapter, trained and saved with Flax NNX."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxpca
from tests.layers.training import (
    BATCHES,
    LABELS,
    OPTIMIZER,
    PURE,
    X,
    assert_learned,
    assert_same,
    compute_cross_entropy,
    fit_projection,
)
from tests.reference import generate_decaying


def build_nnx_model(pca, seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(
        jaxpca.nnx.Projection(pca),
        nnx.Linear(20, 24, rngs=rngs),
        jax.nn.relu,
        jaxpca.nnx.Whitening(24, 16, reduce=True),
        nnx.Linear(16, 10, rngs=rngs),
    )


def test_nnx_trains_evaluates_and_restores(tmp_path):
    pca = fit_projection()
    model = build_nnx_model(pca, 0)
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def run_step(model, optimizer, x, labels):
        optimizer.update(
            model, nnx.grad(lambda model: compute_cross_entropy(model(x), labels))(model)
        )

    for rows in BATCHES:
        run_step(model, optimizer, X[rows], LABELS[rows])
    model.eval()
    logits = model(X[1500:])
    assert_learned(logits, model.layers[3].state)
    assert_same(model.layers[0].pca, replace(pca, effective_n_samples=None))

    reinitialized = build_nnx_model(jax.tree.map(jnp.zeros_like, pca), 1)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(model))
        checkpointer.wait_until_finished()
        nnx.update(
            reinitialized, checkpointer.restore(tmp_path / "model", nnx.state(reinitialized))
        )
    assert_same(nnx.view(reinitialized, use_running_average=True)(X[1500:]), logits)


def test_nnx_mode_flags_match_pure_layer():
    x, layer = generate_decaying(40, 12), jaxpca.nnx.Whitening(12)
    y, state = PURE.apply(PURE.init(12), x, training=True)
    layer.eval()
    layer.train()
    assert_same(layer(x), y)
    assert_same(layer(x[0], use_running_average=True), PURE.apply(state, x[0], training=False)[0])
    assert_same(layer.state, state)
    assert_same(nnx.state(layer, nnx.BatchStat), nnx.state(layer))


def test_projection_requires_fitted_pca():
    with pytest.raises(TypeError, match=r"jaxpca\.fit"):
        jaxpca.nnx.Projection(X)


def test_trainable_projection_is_initialized_from_fit():
    pca = jaxpca.fit(X, 5, scale=True)
    layer = jaxpca.nnx.Projection(pca, trainable=True)
    np.testing.assert_allclose(layer(X), jaxpca.transform(pca, X), atol=1e-4)
    gradients = nnx.grad(lambda layer: layer(X).sum())(layer)
    np.testing.assert_allclose(gradients.bias[...], len(X))
    np.testing.assert_allclose(gradients.kernel[...][:, 0], X.sum(0))
