"""Fits inside models: sequences, named axes, export, and externally computed fits."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA

import jaxpca
from tests.reference import (
    assert_accurate,
    compute_reference,
    compute_relative_error,
    generate_decaying,
)

pytestmark = pytest.mark.usefixtures("strict")

X = generate_decaying(60, 6)
SEQUENCES, MASK = X.reshape(4, 15, 6), np.arange(15) < np.array([[15], [9], [0], [2]])
PADDED = np.where(MASK[..., None], SEQUENCES, np.float32(np.nan))


@pytest.mark.usefixtures("each_execution")
def test_fit_supports_multiple_sample_axes():
    pca, scores = jaxpca.fit_transform(PADDED, 3, sample_axes=(0, 1), weights=MASK)
    assert_accurate(pca, SEQUENCES[MASK])
    assert scores.shape == (4, 15, 3) and not scores[~MASK].any()
    assert_allclose(scores[MASK], jaxpca.transform(pca, SEQUENCES[MASK]), atol=1e-5)
    channels_first = PADDED.transpose(0, 2, 1)
    assert_accurate(
        jaxpca.fit(channels_first, sample_axes=(-1, 0), weights=MASK.T), X[MASK.ravel()]
    )
    with pytest.raises(ValueError, match=r"NaN at row \(1, 9\), column 0"):
        jaxpca.fit(PADDED, sample_axes=(0, 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "vmap.*sample_axes"),
        ({"sample_axes": 0}, "each axis except"),
        ({"sample_axes": (0, 0)}, "each axis except"),
        ({"sample_axes": (0, 3)}, "an entry of sample_axes is 3"),
        ({"sample_axes": (0, 1), "weights": MASK[0]}, r"must be \(4, 15\)"),
    ],
)
def test_invalid_sample_axes_raise(options, message):
    with pytest.raises(ValueError, match=message):
        jaxpca.fit(SEQUENCES, **options)


def test_vmap_pooled_fit_and_gradient_match_unbatched():
    def fit_pooled(x):
        def fit(x, mask):
            return jaxpca.fit(x, 3, weights=mask, axis_name="batch")

        pca = jax.vmap(fit, out_axes=None, axis_name="batch")(x, MASK)
        return pca.explained_variance.sum(), pca

    gradient, pca = jax.jit(jax.grad(fit_pooled, has_aux=True))(PADDED)
    rows = SEQUENCES[MASK]
    assert_accurate(pca, rows)
    _, v, mean, _ = compute_reference(rows)
    expected = 2 * (rows - mean) @ v[:3].T @ v[:3] / (len(rows) - 1)
    assert compute_relative_error(gradient[MASK], expected) < 1e-4


def evaluate_layer(pca, x):
    layer = jaxpca.layers.Whitening(3, reduce=True)
    return layer.apply(layer.init(6), x, training=False)[0]


@pytest.mark.parametrize(
    "function",
    [
        jaxpca.transform,
        jaxpca.whiten,
        jaxpca.zca,
        jaxpca.reconstruct,
        jaxpca.remove_components,
        jaxpca.reconstruction_error,
        jaxpca.hotelling_t2,
        jaxpca.log_likelihood,
        lambda pca, x: jaxpca.unwhiten(pca, x[..., :3]),
        evaluate_layer,
    ],
)
def test_export_supports_symbolic_leading_axes(function):
    pca = jaxpca.fit(X, 3, scale=True)
    for shape, x in ("n, 6", X), ("batch, length, 6", SEQUENCES):
        argument = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.float32)
        exported = jax.export.export(jax.jit(lambda x: function(pca, x)))(argument)
        assert_allclose(exported.call(x), function(pca, x), rtol=1e-4, atol=1e-5)
    if function is jaxpca.transform:
        assert re.findall(r"stablehlo\.(while|case|dot_general)", exported.mlir_module()) == [
            "dot_general"
        ]


@pytest.mark.usefixtures("each_execution")
def test_remove_components_subtracts_projection():
    _, v, mean, scale = compute_reference(X, scale=True)
    expected = X - (X - mean) / scale @ v[:2].T @ v[:2] * scale
    assert_allclose(jaxpca.remove_components(jaxpca.fit(X, 2, scale=True), X), expected, atol=1e-5)


def test_build_pca_accepts_sklearn_attributes():
    x = X.astype(float) + 1e4
    model = PCA(3, whiten=True, svd_solver="full").fit(x)
    options = {"total_variance": x.var(0, ddof=1).sum(), "n_samples": 60, "mean": model.mean_}
    pca = jaxpca.build_pca(model.components_, model.explained_variance_, **options)
    jaxpca.check(pca)
    assert_allclose(jaxpca.whiten(pca, x), model.transform(x), atol=1e-5)
    assert_allclose(pca.noise_variance, model.noise_variance_, rtol=1e-4)
    assert_allclose(pca.singular_values, model.singular_values_, rtol=1e-5)

    def compute_loss(variances):
        return jaxpca.hotelling_t2(jaxpca.build_pca(jnp.eye(2), variances), jnp.ones(2))

    assert_allclose(jax.grad(compute_loss)(jnp.array([4.0, 2.0])), [-1 / 16, -1 / 4], rtol=1e-5)


@pytest.mark.parametrize(
    ("components", "variances", "options", "message"),
    [
        ([[1, 1]], [1], {}, "from orthonormal"),
        (np.eye(2), [1, 2], {}, "descending"),
        (np.eye(2), [1], {}, r"explained_variance has shape \(1,\)"),
        (np.eye(2), [2, 1], {"scale": [1, 0]}, "scale holds 0"),
        (np.eye(2), [2, 1], {"mean": [1, np.nan]}, "mean holds NaN"),
        (np.eye(2), [2, 1], {"total_variance": 2}, "total_variance is 2"),
    ],
)
def test_build_pca_rejects_invalid_arguments(components, variances, options, message):
    with pytest.raises(ValueError, match=message):
        jaxpca.build_pca(components, variances, **options)


def test_batched_fit_supports_indexing():
    stack = jax.vmap(jax.vmap(jaxpca.fit))(X.reshape(2, 3, 10, 6))
    assert_accurate(stack[1, 2], X[50:])
    assert_accurate(stack[..., 1:][0][-1], X[20:30])
    assert_accurate(jax.jit(lambda index: stack[0, index])(1), X[10:20])
    assert len(list(stack)) == 2
    with pytest.raises(TypeError, match="not a stack"):
        stack[0, 0][0]


@pytest.mark.parametrize("optimizer", [optax.sgd(1e-2), optax.adam(1e-3), optax.adamw(1e-4)])
def test_check_rejects_fit_modified_by_optimizer(optimizer):
    pca = jaxpca.fit(X, 3)
    gradient = jax.grad(lambda pca: (jaxpca.transform(pca, X) ** 2).mean())(pca)
    with jax.numpy_dtype_promotion("standard"):  # for optax
        updated = optax.apply_updates(pca, optimizer.update(gradient, optimizer.init(pca), pca)[0])
    with pytest.raises(ValueError, match="trainable=True"):
        jaxpca.check(updated)
