"""The adapter, trained and saved with Equinox."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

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


def build_equinox_model(pca, seed):
    first, second = jax.random.split(jax.random.key(seed))
    return eqx.nn.make_with_state(eqx.nn.Sequential)(
        [
            jaxpca.equinox.Projection(pca),
            eqx.nn.Linear(20, 24, key=first),
            eqx.nn.Lambda(jax.nn.relu),
            jaxpca.equinox.Whitening(24, 16, reduce=True, axis_name="batch"),
            eqx.nn.Linear(16, 10, key=second),
        ]
    )


def test_equinox_trains_evaluates_and_restores(tmp_path):
    pca = fit_projection()
    model, state = build_equinox_model(pca, 0)
    moments = OPTIMIZER.init(eqx.filter(model, eqx.is_array))

    def compute_loss(model, state, x, labels):
        logits, state = jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)
        return compute_cross_entropy(logits, labels), state

    @eqx.filter_jit(donate="all")
    def run_step(model, state, moments, x, labels):
        gradient, state = eqx.filter_grad(compute_loss, has_aux=True)(model, state, x, labels)
        updates, moments = OPTIMIZER.update(gradient, moments, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state, moments

    @eqx.filter_jit
    def predict(model, state):
        return jax.vmap(eqx.nn.inference_mode(model), (0, None), (0, None))(X[1500:], state)[0]

    for rows in BATCHES:
        model, state, moments = run_step(model, state, moments, X[rows], LABELS[rows])
    logits = predict(model, state)
    assert_learned(logits, state.get(model[3].index))
    assert_same(state.get(model[0].index), replace(pca, effective_n_samples=None))

    eqx.tree_serialise_leaves(tmp_path / "model.eqx", (model, state))
    reinitialized = build_equinox_model(jax.tree.map(jnp.zeros_like, pca), 1)
    assert_same(
        predict(*eqx.tree_deserialise_leaves(tmp_path / "model.eqx", reinitialized)), logits
    )


def test_equinox_mode_flags_match_pure_layer():
    x = generate_decaying(40, 12)
    layer, state = eqx.nn.make_with_state(jaxpca.equinox.Whitening)(12, inference=True)
    expected, pure_state = PURE.apply(PURE.init(12), x, training=True)
    y, state = layer(x, state, inference=False)
    assert_same(y, expected)
    y, state = layer(x[0], state)
    assert_same(y, PURE.apply(pure_state, x[0], training=False)[0])
    assert_same(state.get(layer.index), pure_state)


def test_projection_requires_fitted_pca():
    with pytest.raises(TypeError, match=r"jaxpca\.fit"):
        jaxpca.equinox.Projection(X)


def test_trainable_projection_is_initialized_from_fit():
    pca = jaxpca.fit(X, 5, scale=True)
    model = eqx.nn.Sequential([jaxpca.equinox.Projection(pca, trainable=True)])
    np.testing.assert_allclose(jax.vmap(model)(X), jaxpca.transform(pca, X), atol=1e-4)
    gradients = eqx.filter_grad(lambda model: jax.vmap(model)(X).sum())(model)[0]
    np.testing.assert_allclose(gradients.bias, len(X))
    np.testing.assert_allclose(gradients.weight[:, 0], X.sum(0))
