import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

import jaxpca
from jaxpca.solvers import Auto, Krylov
from tests.reference import assert_accurate, compute_reference, compute_relative_error


def generate_counts(n=1500, d=200, density=0.05, seed=0):
    """Counts with empty rows and columns."""
    rng = np.random.default_rng(seed)
    x = (rng.random((n, d)) < density) * rng.integers(1, 5, (n, d)) * np.arange(1, d + 1) ** -0.5
    x[[0, 7, -1]] = x[:, [0, 11, -1]] = 0
    return x.astype(np.float32)


def split_into_duplicates(x, seed=0):
    """Unsorted coordinates, with each entry stored as two halves."""
    row, column = np.tile(np.nonzero(x), 2)
    order = np.random.default_rng(seed).permutation(len(row))
    return x[row, column][order] / 2, row[order], column[order]


def make_duplicated_coo(x):
    values, row, column = split_into_duplicates(x)
    return scipy.sparse.coo_array((values, (row, column)), shape=x.shape)


def make_duplicated_bcoo(x):
    values, row, column = split_into_duplicates(x)
    indices = np.concatenate([np.stack([row, column], 1), [x.shape] * 3])
    return BCOO((jnp.pad(values, (0, 3)), jnp.asarray(indices)), shape=x.shape)


FORMATS = [
    scipy.sparse.csr_array,
    scipy.sparse.csc_matrix,
    scipy.sparse.lil_array,
    make_duplicated_coo,
    make_duplicated_bcoo,
    BCSR.fromdense,
    lambda x: BCSR.fromdense(x, nse=np.count_nonzero(x) + 5),
]


@pytest.mark.parametrize("convert", FORMATS)
def test_every_format_gives_the_dense_result(convert, strict):
    x = generate_counts()
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        matrix = convert(x)
    pca, scores = jaxpca.fit_transform(matrix, 5, solver=Krylov())
    assert_accurate(pca, x)
    assert (
        compute_relative_error(scores, (x - x.mean(0, dtype=float)) @ np.array(pca.components).T)
        < 1e-5
    )


@pytest.mark.parametrize("convert", [make_duplicated_bcoo, BCSR.fromdense])
def test_fit_accepts_traced_sparse_matrices(convert):
    x = generate_counts()
    x[:, 3] = 1e4 + x[:, 1]
    pca, scores = jax.jit(lambda m: jaxpca.fit_transform(m, 5, solver=Krylov()))(convert(x))
    assert_accurate(pca, x)
    assert compute_relative_error(scores, jaxpca.transform(pca, x)) < 1e-5


@pytest.mark.parametrize("solver", [Auto(), Krylov()])
def test_fit_supports_weights_scaling_and_offset_column(solver):
    x = generate_counts().astype(np.float64)
    x[:, 3], x[:, 4] = 1e9 + x[:, 1] + x[:, 2], 7
    weights = np.random.default_rng(1).random(len(x)) * (np.arange(len(x)) % 5 > 0)
    x[::5, 5], x[::5, 6], x[weights > 0, 6] = np.nan, 0, 0.3
    pca = jaxpca.fit(scipy.sparse.csr_array(x), 5, scale=True, weights=weights, solver=solver)
    assert_accurate(pca, x, scale=True, weights=weights)
    assert pca.scale[4] == pca.scale[6] == 1


@pytest.mark.parametrize("shape", [(40_000, 20), (20, 40_000)])
def test_full_fit_is_accurate_across_blocks(shape):
    x = generate_counts(*shape, density=0.3)
    assert_accurate(jaxpca.fit(scipy.sparse.csr_array(x)), x)


def test_long_columns_of_equal_entries_sum_exactly():
    rng = np.random.default_rng(0)
    x = (rng.random((200_000, 64)) < np.r_[0.99999, 0.9, np.full(62, 0.01)]) * np.float32(0.1)
    x[:, 0] *= 500
    weights = rng.random(len(x))
    pca = jaxpca.fit(scipy.sparse.csr_array(x), 2, weights=weights, solver=Krylov())
    assert_accurate(pca, x, weights=weights)
    reference = compute_reference(x, weights=weights)
    assert float(pca.total_variance) == pytest.approx((reference.deviations**2).sum(), rel=1e-5)


def test_large_matrix_is_fitted_without_densifying():
    n, d, rng = 300_000, 100_000, np.random.default_rng(0)
    row, column = rng.integers(n, size=200_000), rng.zipf(1.5, 200_000) % d
    x = scipy.sparse.csr_array((np.ones(len(row), np.float32), (row, column)), shape=(n, d))
    u, s, vt = jaxpca.svd(x, 3)
    expected = scipy.sparse.linalg.svds(x.astype(float), 3, return_singular_vectors=False, rng=0)
    np.testing.assert_allclose(s, np.sort(expected)[::-1], rtol=1e-5)
    assert compute_relative_error(u * s, x @ np.array(vt).T) < 1e-5
    with pytest.raises(ValueError, match="fewer components"):
        jaxpca.fit(x)


def test_gradient_of_stored_values_is_accurate():
    x = generate_counts(300, 80, 0.2)
    matrix = BCOO.fromdense(x)

    def compute_loss(x):
        return jnp.sin(jaxpca.zca(jaxpca.fit(x, 3, solver=Krylov()), x)).sum()

    gradient = jax.grad(lambda v: compute_loss(BCOO((v, matrix.indices), shape=x.shape)))(
        matrix.data
    )
    assert (
        compute_relative_error(gradient, np.array(jax.grad(compute_loss)(x))[np.nonzero(x)]) < 1e-3
    )


def test_fit_handles_zero_matrix():
    pca = jaxpca.fit(scipy.sparse.csr_array((10, 4)), 2)
    assert not pca.explained_variance.any()


def test_invalid_value_error_reports_index():
    x = generate_counts()
    x[9, 2] = x[5, 30] = np.inf
    with pytest.raises(ValueError, match="inf at row 5, column 30"):
        jaxpca.fit(scipy.sparse.csc_array(x), 5, solver=Krylov())
    with pytest.raises(TypeError, match="dense"):
        jaxpca.center(scipy.sparse.csr_array(x))


def test_dense_result_exceeding_memory_is_rejected():
    x = scipy.sparse.eye_array(20_000, 1_000_000, dtype=np.float32, format="csr")
    with pytest.raises(ValueError, match=r"n_components is 20000 .* 80 GB .* at most 1024"):
        jaxpca.fit(x)
    with pytest.raises(ValueError, match="k is 20000"):
        jaxpca.svd(x.T)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_failed_allocation_raises():
    script = """
import resource, jax, numpy as np, pytest, scipy.sparse, jaxpca
x = scipy.sparse.eye_array(3000, 1_000_000, dtype=np.float32, format="csr")
resource.setrlimit(resource.RLIMIT_AS, (2**34, 2**34))
with pytest.raises(jax.errors.JaxRuntimeError, match="(?i)memory"):
    jaxpca.fit(x, 1000)
"""
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], check=True, timeout=200, env=environment)
