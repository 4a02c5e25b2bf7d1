"""The public functions and their gradients lower for accelerators, at full precision."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.sparse import BCOO

import jaxpca
from jaxpca import stream
from jaxpca.solvers import Randomized


def apply_transforms(x):
    pca, scores = jaxpca.fit_transform(x, 5, scale=True, weights=x[:, 0] ** 2)
    whitened = jaxpca.whiten(jaxpca.truncate(pca, 4), x)
    return (
        jaxpca.inverse_transform(pca, scores),
        jaxpca.unwhiten(jaxpca.truncate(pca, 4), whitened),
        jaxpca.reconstruct(pca, x),
        jaxpca.reconstruction_error(pca, x),
        jaxpca.zca(pca, x),
    )


def run_building_blocks(x):
    key = jax.random.key(0)
    return (
        jaxpca.standardize(jaxpca.center(x)[0]),
        jaxpca.svd(x, 3, solver=Randomized(), key=key),
        jaxpca.sketch(x, 3, key=key),
        jaxpca.align(jaxpca.fix_signs(x[:3]), x[3:6]),
    )


def fit_stream(x):
    states = (stream.update(stream.init(x.shape[1], rank=rank), x) for rank in (None, 4))
    return [stream.finalize(stream.merge(state, state), 2) for state in states]


def fit_sparse(x):
    indices = jnp.arange(2 * len(x)).reshape(-1, 2) % 3001
    return jaxpca.fit_transform(BCOO((x[:, 0], indices), shape=(50_000, 20_000)), 3)


def fit_kernels(x):
    options = {"n_landmarks": 300, "key": jax.random.key(0), "kernel": jaxpca.kernel.Polynomial()}
    return jaxpca.kernel.fit_transform(x[:100], 3)[1], jaxpca.kernel.fit_transform(x, 3, **options)[
        1
    ]


CASES = {
    "kernel": (fit_kernels, (1000, 20)),
    "varimax": (lambda x: jaxpca.rotate_varimax(jaxpca.fit(x, 3)), (100, 8)),
    "tall": (apply_transforms, (100_000, 700)),
    "wide": (lambda x: jaxpca.fit(x, 5), (300, 50_000)),
    "many small": (jax.vmap(lambda x: jaxpca.fit(x, 2)), (1000, 30, 3)),
    "many of middling size": (jax.vmap(lambda x: jaxpca.fit(x, 2)), (64, 100, 40)),
    "steps": (run_building_blocks, (200, 40)),
    "stream": (fit_stream, (50, 10)),
    "sparse": (fit_sparse, (5000, 1)),
}


@pytest.mark.parametrize("case", CASES)
def test_no_product_runs_at_default_precision(case):
    function, shape = CASES[case]

    def compute_loss(x):
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(function(x)))

    compiled = jax.jit(jax.value_and_grad(compute_loss))
    for platform in "cuda", "tpu":
        exported = jax.export.export(compiled, platforms=[platform])
        text = exported(jax.ShapeDtypeStruct(shape, jnp.float32)).mlir_module()
        products = re.findall(r"stablehlo\.(?:dot_general|dot|convolution) .*", text)
        assert products
        full_precision = re.compile(r"\[HIGHEST, HIGHEST\]|num_primitive_operations = 6")
        assert [line for line in products if not full_precision.search(line)] == []


def test_one_export_holds_the_plan_of_each_platform():
    x = jax.random.normal(jax.random.key(0), (300, 70))
    fit = jax.jit(lambda x: jaxpca.fit(x, 3).deviations)
    exported = jax.export.export(fit, platforms=["cpu", "cuda", "tpu"])(x)
    assert "cusolver_syevd" in exported.mlir_module()
    assert jnp.allclose(exported.call(x), fit(x), rtol=1e-5)
