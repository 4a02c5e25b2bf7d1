"""Options and transformations together."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO

import jaxpca
from jaxpca import stream
from tests.reference import assert_accurate, generate_decaying, get_batch_element

X = generate_decaying(60, 6, mean=10)
WEIGHTS = np.random.default_rng(0).poisson(1.0, (3, 60)).astype(np.float32)


def test_vmap_supports_weighted_scaled_sparse_fits():
    x = np.where(generate_decaying(60, 6, mean=0, seed=1) > 0, X, 0)
    matrix = BCOO.fromdense(x)

    def fit(factor, weights):
        scaled = BCOO((matrix.data * factor, matrix.indices), shape=x.shape)
        return jaxpca.fit(scaled, 2, scale=True, weights=weights)

    batched_pca = jax.vmap(fit)(jnp.array([1.0, 2.0, 4.0]), WEIGHTS)
    assert_accurate(get_batch_element(batched_pca, 2), 4 * x, scale=True, weights=WEIGHTS[2])


def test_vmap_supports_weighted_scaled_streams():
    def fit(weights):
        return stream.finalize(stream.update(stream.init(6), X, weights=weights), 2, scale=True)

    assert_accurate(get_batch_element(jax.vmap(fit)(WEIGHTS), 1), X, scale=True, weights=WEIGHTS[1])


def test_nested_vmap_maps_over_data_and_weights():
    datasets = np.stack([generate_decaying(60, 6, seed=seed) for seed in range(64)])

    def fit_all(weights):
        return jax.vmap(lambda x: jaxpca.fit(x, 2, weights=weights))(datasets)

    assert_accurate(
        get_batch_element(jax.vmap(fit_all)(WEIGHTS), (2, 9)), datasets[9], weights=WEIGHTS[2]
    )


def test_large_stream_batches_use_covariance_only_when_accurate():
    @jax.jit
    def fit(x):
        return stream.finalize(stream.update(stream.init(40), x))

    for power in 0.3, 1, 3:
        x = generate_decaying(400, 40, power)
        x[:, 7] = 1
        assert_accurate(fit(x), x, tolerance_factor=10)
    gradient = jax.grad(lambda x: fit(x).total_variance)(x)
    np.testing.assert_allclose(gradient, 2 * (x - x.mean(0, dtype=float)) / 399, atol=1e-7)
