"""Tests that need several devices. test_devices.py runs them in a process that has four."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxpca
from jaxpca import stream
from jaxpca.solvers import Auto, Krylov
from tests.reference import (
    assert_accurate,
    compute_relative_error,
    generate_decaying,
    generate_with_spectrum,
)

N = 40_028  # no other dimension equals this or the shard size
both_axis_types = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


def shard_array(x, kind):
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(kind,))
    return jax.device_put(x, NamedSharding(mesh, P("rows")))


def assert_never_gathered(compiled):
    """Assert that no array has the global row count and no collective transfers a row shard."""
    text = compiled.as_text()
    assert not re.search(rf"[\[,]{N}[\],]", text)
    for line in text.splitlines():
        if re.search(r" (all-gather|all-to-all|all-reduce|collective-permute)[-a-z]*\(", line):
            assert str(N // 4) not in line.split("metadata")[0]


@both_axis_types
@pytest.mark.parametrize(("d", "solver"), [(12, Auto()), (70, Krylov())], ids=str)
def test_sharded_fit_and_gradient_are_accurate_without_gathering(kind, d, solver):
    def compute_loss(x, weights):
        pca, scores = jaxpca.fit_transform(x, 3, weights=weights, solver=solver)
        return jnp.sin(jaxpca.zca(pca, x)).sum(), (pca, scores)

    function = jax.jit(jax.grad(compute_loss, has_aux=True))
    weights = np.linspace(0, 1, N, dtype=np.float32)
    compiled = None
    # The second case triggers the fallback solver.
    for x in generate_decaying(N, d, mean=100), generate_with_spectrum(N, d, [1, 0.1, 1e-3, 1e-4]):
        args = shard_array(x, kind), shard_array(weights, kind)
        with jax.set_mesh(args[0].sharding.mesh):
            compiled = compiled or function.lower(*args).compile()
            gradient, (pca, scores) = compiled(*args)
        assert_accurate(pca, x, weights=weights)
        assert scores.sharding.shard_shape(scores.shape) == (N // 4, 3)
        assert compute_relative_error(gradient, function(x, weights)[0]) < 1e-3
    assert_never_gathered(compiled)


@both_axis_types
def test_eager_calls_work_outside_mesh_context(kind):
    x = generate_decaying(N, 12)
    rows = shard_array(x, kind)
    pca = jaxpca.fit(rows, 3)
    assert_accurate(pca, x)
    u = jaxpca.svd(rows, 3)[0]
    reconstruction = jaxpca.inverse_transform(pca, jaxpca.transform(pca, rows))
    for out in u, reconstruction, jaxpca.center(rows)[0]:
        assert out.sharding.shard_shape(out.shape)[0] == N // 4
    assert compute_relative_error(reconstruction, jaxpca.reconstruct(pca, x)) < 1e-5
    assert "explained" in repr(jaxpca.truncate(pca, 2))
    assert_accurate(stream.finalize(stream.update(stream.init(12), rows)), x)


@both_axis_types
def test_vmap_fits_sharded_datasets(kind):
    datasets = np.stack([generate_decaying(50, 6, seed=seed) for seed in range(64)])
    batched_pca = jax.jit(jax.vmap(lambda x: jaxpca.fit(x, 2)))(shard_array(datasets, kind))
    assert_accurate(jax.tree.map(lambda leaf: np.asarray(leaf)[50], batched_pca), datasets[50])


@pytest.mark.parametrize("solver", [Auto(), Krylov()], ids=str)
def test_shard_map_computes_per_device_fits(solver):
    x = shard_array(generate_decaying(400, 70), AxisType.Auto)

    def fit_local_shard(x):
        return jax.value_and_grad(lambda x: jaxpca.fit(x, 2, solver=solver).components.sum())(x)[1]

    mapped = jax.shard_map(
        fit_local_shard, mesh=x.sharding.mesh, in_specs=P("rows"), out_specs=P("rows")
    )
    assert (
        compute_relative_error(
            np.asarray(jax.jit(mapped)(x))[:100], fit_local_shard(np.asarray(x)[:100])
        )
        < 1e-3
    )


@pytest.mark.parametrize("d", [6, 40])
def test_pooled_fit_and_gradient_match_unsharded(d):
    x = generate_with_spectrum(100, d, np.geomspace(1, 1e-3, d), mean=100)
    # The first device has no row, and the others unequal weights.
    weights = (np.arange(100) // 25 * np.linspace(1, 2, 100)).astype(np.float32)
    probe = np.random.default_rng(0).standard_normal((3, d)).astype(np.float32)

    def fit(x, weights, axis_name=None):
        pca = jaxpca.fit(x, 3, weights=weights, axis_name=axis_name)
        return ((pca.components * probe).sum(1) ** 2).sum() + pca.mean.sum(), pca

    rows = shard_array(x, AxisType.Auto)
    pooled = partial(fit, axis_name="rows")
    mapped = jax.shard_map(pooled, mesh=rows.sharding.mesh, in_specs=P("rows"), out_specs=P())
    gradient, pca = jax.jit(jax.grad(mapped, has_aux=True))(rows, weights)
    assert_accurate(pca, x, weights=weights)
    assert (
        compute_relative_error(gradient, jax.jit(jax.grad(fit, has_aux=True))(x, weights)[0]) < 1e-3
    )
    if d == 6:
        copies = jax.pmap(pooled, axis_name="rows")(x.reshape(4, -1, d), weights.reshape(4, -1))[1]
        assert_accurate(jax.device_get(copies)[3], x, weights=weights)


def apply_layer(x):
    layer = jaxpca.layers.Whitening(axis_name="rows")
    return layer.apply(layer.init(8), x, training=True, mask=x[:, 0] > 0)[0]


def test_masked_layer_pools_unequal_shards():
    x = generate_decaying(100, 8, mean=0)
    x = x[np.argsort(x[:, 0])]
    rows = shard_array(x, AxisType.Auto)
    mapped = jax.shard_map(
        apply_layer, mesh=rows.sharding.mesh, in_specs=P("rows"), out_specs=P("rows")
    )
    y = np.asarray(jax.jit(mapped)(rows))[x[:, 0] > 0]
    np.testing.assert_allclose(np.cov(y.T), np.eye(8), atol=2e-3)
    np.testing.assert_allclose(y.mean(0), 0, atol=1e-5)


KEY = jax.random.key(0)
LOCAL_FUNCTIONS = {
    "stream": lambda x: stream.finalize(
        stream.merge(stream.init(8), stream.update(stream.init(8), x))
    ),
    "wide stream": lambda x: stream.update(stream.init(40), jnp.tile(x, 5)),
    "bounded stream": lambda x: stream.update(stream.init(8, rank=3), x),
    "svd": lambda x: jaxpca.svd(x, 3),
    "sketch": lambda x: jaxpca.sketch(x, 3, key=KEY),
    "missing": lambda x: jaxpca.impute(jaxpca.fit_missing(x, 2), x),
    "robust": lambda x: jaxpca.fit_robust(x, 2, key=KEY),
    "parallel analysis": lambda x: jaxpca.select.parallel_analysis(x, key=KEY),
    "cross-validation": lambda x: jaxpca.select.cross_validation(x, 3, key=KEY),
    "rules": lambda x: jaxpca.select.minka(jaxpca.fit(x)),
    "varimax": lambda x: jaxpca.rotate_varimax(jaxpca.fit(x, 3)),
    "kernel": lambda x: jaxpca.kernel.fit_transform(x, 3),
    "Nyström": lambda x: jaxpca.kernel.fit_transform(x, 3, n_landmarks=280, key=KEY),
    "t-SNE": jaxpca.tsne_init,
}


@pytest.mark.parametrize("name", LOCAL_FUNCTIONS)
def test_functions_trace_inside_shard_map(name):
    """Tracing alone detects type errors in branches and loops, so nothing is compiled."""

    def run(x):
        return jax.tree.map(lambda leaf: leaf[None], LOCAL_FUNCTIONS[name](x))

    rows = shard_array(generate_decaying(1200, 8), AxisType.Auto)
    mapped = jax.shard_map(run, mesh=rows.sharding.mesh, in_specs=P("rows"), out_specs=P("rows"))
    assert all(leaf.shape[0] == 4 for leaf in jax.tree.leaves(jax.jit(mapped).lower(rows).out_info))


@pytest.mark.parametrize("solver", [Auto(), jaxpca.solvers.SVD()], ids=str)
def test_no_collective_exceeds_one_square_matrix(solver):
    x = np.random.default_rng(0).standard_normal((400, 150), np.float32)
    compiled = (
        jax.jit(partial(jaxpca.fit, solver=solver)).lower(shard_array(x, AxisType.Auto)).compile()
    )
    assert_accurate(compiled(shard_array(x, AxisType.Auto)), x)
    collectives = re.findall(
        r"= (.*) (?:all-gather|all-to-all|all-reduce)[-a-z]*\(", compiled.as_text()
    )
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(collectives))
    assert max(np.prod([int(size) for size in shape.split(",")]) for shape in shapes) <= 150**2
