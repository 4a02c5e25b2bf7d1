"""Compilation counts, program sizes and cache eviction."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer

import jaxpca
from jaxpca._backends import compilation
from jaxpca.sklearn import PCA
from jaxpca.solvers import describe_plan
from tests.compiles import count_compiles
from tests.reference import assert_accurate, compute_reference, compute_relative_error


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_small_numpy_input_triggers_no_compilation(dtype):
    rng = np.random.default_rng(0)
    with count_compiles() as compiles:
        for _ in range(40):
            n, d = rng.integers(2, 200, 2)
            k, scale = int(rng.integers(1, min(n, d) + 1)), bool(rng.integers(2))
            x = (rng.normal(size=(n, d)) * rng.lognormal(3, size=d) + 100).astype(dtype)
            weights = rng.random(n) if rng.integers(2) else None
            pca, scores = jaxpca.fit_transform(x, k, scale=scale, weights=weights)
            expected = compute_reference(x, scale=scale, weights=weights)
            assert_accurate(pca, expected)
            centered = (x - expected.mean) / expected.scale
            assert compute_relative_error(scores, centered @ np.asarray(pca.components).T) < 1e-5
            assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((pca, scores)))
            for function in jaxpca.zca, jaxpca.reconstruct, jaxpca.log_likelihood:
                assert function(pca, x).dtype == np.float32
    assert not compiles


def test_estimator_triggers_no_compilation_for_small_input():
    x = load_breast_cancer().data
    with count_compiles() as compiles:
        for n_components in 1, 7, 0.9, None:
            model = PCA(n_components, whiten=True)
            model.inverse_transform(model.fit_transform(x))
            model.score(x)
    assert not compiles


def count_memory_maps():
    return len(Path("/proc/self/maps").read_text().splitlines())


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_programs_are_released_when_budget_is_exhausted(monkeypatch):
    monkeypatch.setattr(compilation, "_MAX_MAP_COUNT", compilation.ProgramSize.MEDIUM)
    datasets = [jax.device_put(np.eye(n, 3, dtype=np.float32)) for n in range(10, 18)]
    counts = []
    for x in datasets:
        assert_accurate(jaxpca.fit(x), x)
        counts.append(count_memory_maps())
    program_size = max(np.diff(counts))
    assert max(counts[-2:]) - counts[0] < 3 * program_size


# Lines of StableHLO for the gradient of a fit and its `zca`, about 10% above the measured count.
LINE_BUDGETS = {
    ("direct",): ((1797, 64), 16, 1550),
    ("cross-product", "direct"): ((2048, 512), 16, 3200),
    ("Krylov",): ((8192, 2048), 16, 4650),
    ("Krylov", "direct"): ((60_000, 784), 2, 5150),
}


@pytest.mark.parametrize("plan", LINE_BUDGETS, ids=", ".join)
def test_each_plan_stays_within_its_program_size(plan):
    shape, k, max_line_count = LINE_BUDGETS[plan]
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    assert describe_plan(x, k) == plan
    gradient = jax.jit(jax.grad(lambda x: jnp.sin(jaxpca.zca(jaxpca.fit(x, k), x)).sum()))
    assert len(gradient.lower(x).as_text().splitlines()) <= max_line_count


def test_constant_mask_is_reduced_at_run_time():
    mask = np.arange(5000) > 5
    fit = jax.jit(lambda x: jaxpca.fit(x, 2, weights=mask))
    text = fit.lower(jax.ShapeDtypeStruct((len(mask), 4), jnp.float32)).compile().as_text()
    # The index of the heaviest row is the only `argmax`, which reduces a pair of arrays.
    assert re.search(r"= \(f32\[\], s\d+\[\]\) reduce\(", text)
