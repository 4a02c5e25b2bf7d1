"""Input containers, dtypes and validation errors."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxpca
from jaxpca.solvers import SVD, Auto, Covariance, Gram, Krylov, Randomized
from tests.reference import (
    assert_accurate,
    compute_relative_error,
    generate_decaying,
    get_batch_element,
)

pytestmark = pytest.mark.usefixtures("each_execution")

X = generate_decaying(50, 6)
COUNTS = np.random.default_rng(0).integers(0, 200, (50, 6))


def make_read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        pd.DataFrame,
        lambda x: pd.DataFrame(x).astype({0: "Float64", 1: object}),
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x.astype(">f4"),
        np.ma.masked_invalid,
        make_read_only,
        lambda x: list(jnp.asarray(x)),
    ],
)
def test_containers_give_the_same_result(convert):
    pca, scores = jaxpca.fit_transform(convert(X), 3)
    assert_allclose(pca.components, jaxpca.fit(X, 3).components, atol=1e-5)
    assert_allclose(scores, jaxpca.fit_transform(X, 3)[1], atol=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.bool_, jnp.bfloat16, np.float16, np.int32])
@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_narrow_dtypes_are_computed_in_float32(dtype, array, strict):
    x = (COUNTS > 99 if dtype == np.bool_ else COUNTS).astype(dtype)
    pca, scores = jaxpca.fit_transform(array(x), 3)
    assert scores.dtype == pca.components.dtype == np.float32
    assert_accurate(pca, x)


@pytest.mark.parametrize(
    "x",
    [
        COUNTS + 1e8,
        COUNTS + 1_700_000_000_123_456_789,
        COUNTS.astype(np.uint64) + np.uint64(2**64 - 1000),
        (COUNTS + 1_700_000_001).astype(np.int32),
    ],
    ids=lambda x: str(x.dtype),
)
def test_wide_dtypes_are_shifted_before_downcast(x):
    small, expected = jaxpca.fit_transform(COUNTS, 3)
    for input_array in [x, jnp.asarray(x)] if x.dtype == np.int32 else [x]:
        pca, scores = jaxpca.fit_transform(input_array, 3)
        assert_accurate(pca, COUNTS)
        assert compute_relative_error(scores, expected) < 1e-4
    assert_allclose(pca.mean, x.mean(0), rtol=1e-7)
    traced = jax.jit(lambda pca: jaxpca.transform(pca, x))(pca)
    assert compute_relative_error(traced, expected) < 1e-4
    assert_allclose(jaxpca.center(x)[0], COUNTS - np.asarray(small.mean), atol=2e-3)


def test_timestamps_retain_precision_with_x64(x64):
    assert_accurate(jaxpca.fit(COUNTS + 1_700_000_000_123_456_789, 3), COUNTS)
    assert jaxpca.fit(X, 3).components.dtype == np.float32


def test_constant_fit_inside_jit_preserves_mean_residual():
    x = X + np.float32(1e5)
    pca = jaxpca.fit(x, 3)
    assert_allclose(jax.jit(lambda x: jaxpca.transform(pca, x))(x).mean(0), 0, atol=1e-6)


def test_inputs_are_not_modified():
    x, weights = X.astype(float) + 1e8, np.arange(50.0) * 1e40
    jaxpca.fit_transform(x, 3, weights=weights)
    chex.assert_trees_all_equal((x, weights), (X.astype(float) + 1e8, np.arange(50.0) * 1e40))


def fit_default_pca():
    return jaxpca.fit(X, 3)


INVALID_CALLS = [
    (lambda x: jaxpca.fit(x[0]), ValueError, r"x has shape \(6,\).*reshape"),
    (lambda x: jaxpca.fit(x[None]), ValueError, "vmap"),
    (lambda x: jaxpca.fit(x[:0]), ValueError, "at least one row"),
    (lambda x: jaxpca.fit(x * 1j), TypeError, "complex"),
    (lambda x: jaxpca.fit(x, 7), ValueError, "n_components is 7.*from 1 to 6"),
    (lambda x: jaxpca.fit(x, 0), ValueError, "n_components is 0"),
    (lambda x: jaxpca.fit(x, 0.9), TypeError, "select.by_variance"),
    (lambda x: jaxpca.fit(x, True), TypeError, "integer"),
    (lambda x: jaxpca.fit(x, scale="yes"), TypeError, "scale is 'yes'"),
    (lambda x: jaxpca.fit(x, solver="svd"), TypeError, "solver is 'svd'"),
    (lambda x: jaxpca.fit(x, solver=Randomized()), ValueError, "needs a key"),
    (lambda x: jaxpca.fit(x, solver=Randomized(), key=0), TypeError, "key is 0"),
    (lambda x: jaxpca.fit(x, weights=x[:, :1]), ValueError, r"weights has shape \(50, 1\)"),
    (lambda x: jaxpca.fit(x, weights=1.0), ValueError, "weights has shape"),
    (lambda x: jaxpca.transform(fit_default_pca(), x[:, :1]), ValueError, "6 features"),
    (lambda x: jaxpca.transform(x, x), TypeError, "result of jaxpca.fit"),
    (lambda x: jaxpca.inverse_transform(fit_default_pca(), x), ValueError, "3 components"),
    (lambda x: jaxpca.whiten(fit_default_pca(), x, eps=-1), ValueError, "eps is -1"),
    (lambda x: jaxpca.truncate(fit_default_pca(), 4), ValueError, "k is 4"),
    (lambda x: jaxpca.sketch(x, 7, key=jax.random.key(0)), ValueError, "size is 7"),
    (lambda x: jaxpca.align(x[:2], x[:3]), ValueError, "reference has shape"),
    (lambda x: Krylov(max_iterations=0), ValueError, "max_iterations"),
    (lambda x: Randomized(oversampling=-1), ValueError, "oversampling"),
]


@pytest.mark.parametrize(("call", "kind", "message"), INVALID_CALLS)
def test_invalid_calls_raise_eagerly_and_while_tracing(call, kind, message):
    for function in call, jax.jit(call):
        with pytest.raises(kind, match=message):
            function(X)


@pytest.mark.parametrize(
    ("x", "kind", "message"),
    [
        ([[1, 2], [3]], ValueError, "rectangular"),
        (
            pd.DataFrame({"a": [1, 2], "b": ["3", "4"]}),
            TypeError,
            r"column 1 \('b'\) of x holds '3' at row 0",
        ),
        (np.zeros((2, 2), "datetime64[s]"), TypeError, "datetime"),
        (np.ma.masked_equal([[1, 2], [3, 4]], 3), ValueError, "masked at row 1, column 0"),
        ([np.ma.masked_equal([1, 2], 2), [3, 4]], ValueError, "masked at row 0, column 1"),
        (X.astype(float) * 1e50, ValueError, "too large"),
        (X.astype(float) * 1e-50, ValueError, "too small"),
    ],
)
def test_unsupported_containers_raise(x, kind, message):
    with pytest.raises(kind, match=message):
        jaxpca.fit(x, 3 if len(x) > 2 else 1)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: jaxpca.fit(x, 3),
        lambda x: jaxpca.fit(jnp.asarray(x), 3),
        lambda x: jaxpca.fit(x.astype(float), 3),
        lambda x: jaxpca.svd(x, 3),
        lambda x: jaxpca.whiten(fit_default_pca(), x),
        jaxpca.standardize,
    ],
)
def test_nonfinite_value_error_reports_index(call, value):
    x = X.copy()
    x[7, 4] = x[20, 1] = value
    with pytest.raises(ValueError, match="row 7, column 4"):
        call(x)


def test_invalid_weight_error_reports_index():
    with pytest.raises(ValueError, match=r"-1\.0 at row 3"):
        jaxpca.fit(X, weights=np.where(np.arange(50) == 3, -1.0, 1))
    with pytest.raises(ValueError, match="0 for every row"):
        jaxpca.fit(X, weights=np.zeros(50))


@pytest.mark.parametrize("solver", [Auto(), SVD(), Gram(), Krylov(), Randomized()], ids=str)
def test_traced_failure_affects_only_its_batch_element(solver):
    x = generate_decaying(80, 70, power=2)
    datasets, weights = np.stack([x] * 5), np.ones((5, 80), np.float32)
    datasets[1, 3, 2], datasets[2, 0, 0], weights[3, 5], weights[4] = np.nan, np.inf, -1, 0
    key = jax.random.key(0)
    batched_pca = jax.vmap(lambda x, w: jaxpca.fit(x, 2, weights=w, solver=solver, key=key))(
        datasets, weights
    )
    first, *failed = (get_batch_element(batched_pca, i) for i in range(5))
    assert_accurate(first, x)
    for pca, reason in zip(failed, ["NaN", "inf", "negative", "zero"], strict=True):
        assert jnp.isnan(pca.components).all()
        assert jnp.isnan(pca.explained_variance_ratio).all()
        assert jnp.isnan(jaxpca.whiten(pca, x)).all()
        with pytest.raises(ValueError, match=reason):
            jaxpca.check(pca)
    with pytest.raises(ValueError, match="4 of 5 fits failed, first at index 1"):
        jaxpca.check(batched_pca)
    with pytest.raises(ValueError, match="stack of fits"):
        jaxpca.transform(batched_pca, x)


@pytest.mark.parametrize(
    ("shape", "solver", "route"),
    [((10, 10**6), Covariance(), "Gram"), ((10**6, 10), Gram(), "Covariance")],
)
def test_matrix_exceeding_memory_is_rejected(shape, solver, route):
    with pytest.raises(ValueError, match=route):
        jax.eval_shape(lambda x: jaxpca.fit(x, 2, solver=solver), jax.ShapeDtypeStruct(shape, "f4"))


def test_traced_count_out_of_range_is_not_clipped():
    batched_pca = jax.vmap(lambda k: jaxpca.truncate(fit_default_pca(), k, keep_shape=True))(
        jnp.array([-1, 2, 4])
    )
    assert jnp.isnan(batched_pca.deviations).any(1).tolist() == [True, False, True]
    with pytest.raises(ValueError, match="truncate"):
        jaxpca.check(batched_pca)


def test_importing_has_no_side_effects():
    script = """
import sys, jax
before, settings = set(sys.modules), dict(jax.config.values)
import jaxpca
from jax._src import xla_bridge
loaded = {name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
assert loaded <= {"jaxpca", "jax", "jaxlib", "numpy"}, loaded
assert not xla_bridge.backends_are_initialized()
assert dict(jax.config.values) == settings
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("dtype", "factor"), [(np.float64, 1e-50), (np.float32, 1e-41)])
@pytest.mark.parametrize(
    "function",
    [
        jaxpca.standardize,
        lambda x: jaxpca.fit(x, scale=True),
        lambda x: jaxpca.fit_batches([x[:5], x[5:]], scale=True),
        lambda x: jaxpca.fit_missing(x, 1, scale=True),
        lambda x: jaxpca.fit_robust(x, 1, scale=True, key=jax.random.key(0)),
    ],
)
def test_scaling_refuses_a_column_that_underflows(function, dtype, factor):
    x = (np.random.default_rng(0).standard_normal((50, 3)) * [1, factor, 1]).astype(dtype)
    with pytest.raises(ValueError, match=r"column 1 of x .* too small for float32"):
        function(x)
    assert_accurate(jaxpca.fit(x), x)


@pytest.mark.parametrize(
    "function",
    [
        jaxpca.transform,
        jaxpca.impute,
        lambda _, x: jaxpca.fit(x),
        lambda _, x: jaxpca.fit_robust(x, 1, missing=True, key=jax.random.key(0)),
    ],
)
def test_entry_that_overflows_is_named(function):
    x = np.random.default_rng(0).standard_normal((50, 3))
    pca, x[3, 2] = jaxpca.fit(x, 2), 1e300
    with pytest.raises(ValueError, match=r"1e\+300 at row 3, column 2. That is too large"):
        function(pca, x)
