"""Each backend's kernels against float64 NumPy, and the accelerators' plans run on a CPU."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import lax

import jaxpca
from jaxpca._backends import accelerator, dispatch, lapack
from jaxpca._backends.cpu import CpuBackend
from jaxpca._backends.cpu_batched import BatchedCpuBackend
from jaxpca._backends.default import Backend, Layout, assemble_tiles
from jaxpca._backends.gpu import GpuBackend
from jaxpca._backends.qr_tree import compute_tree_svd
from jaxpca._backends.refinement import refine_svd
from jaxpca._backends.tpu import TpuBackend
from jaxpca.layers import Whitening
from jaxpca.sklearn import PCA
from jaxpca.solvers import SVD, Krylov, describe_plan
from tests.reference import (
    assert_accurate,
    commit_to_device,
    compute_reference,
    compute_relative_error,
    generate_decaying,
    generate_with_spectrum,
)
from tests.test_accuracy import DATA
from tests.test_derivatives import SPECTRA, assert_gradients_accurate
from tests.test_small_gaps import (
    assert_gradient_accurate,
    compute_component_loss,
    compute_expected_gradient,
    compute_gradient,
    draw_normal,
    generate_cases,
)

EPS = np.finfo(np.float32).eps
BACKENDS = [Backend(), CpuBackend(), BatchedCpuBackend(), GpuBackend(), TpuBackend()]
ACCELERATORS = [GpuBackend(), TpuBackend()]


def get_name(backend):
    return type(backend).__name__


@pytest.fixture
def use_backend(monkeypatch):
    """Compile for the default device with another backend."""

    def select(backend):
        for platform in dispatch.BACKENDS:
            monkeypatch.setitem(dispatch.BACKENDS, platform, backend)
        jax.clear_caches()

    yield select
    jax.clear_caches()


@pytest.mark.parametrize("backend", BACKENDS, ids=get_name)
@pytest.mark.parametrize("shape", [(50, 3), (40, 8), (9001, 130)], ids=str)
def test_data_pass_kernels_match_numpy(backend, shape):
    x, right = draw_normal(shape, 0) + 1, draw_normal((shape[1], 70), 1)
    # The layout of a larger matrix makes a backend use its tiled kernels.
    layout, large = (
        Layout(shape, x.size),
        Layout((shape[0] * (1000 if x.size > 1000 else 1), shape[1]), x.size),
    )

    @jax.jit
    def run_kernels(x, right):
        def get_terms(start, size):
            block = lax.dynamic_slice_in_dim(x, start, size)
            return block, block**2

        tiles = [backend.compute_tiles(m, axis, large, True) for axis, m in enumerate([x, x.T])]
        return (
            *backend.sum_columns(get_terms, layout),
            *map(assemble_tiles, tiles),
            backend.multiply_rows(x, right),
        )

    exact = x.astype(float)
    expected = exact.sum(0), (exact**2).sum(0), exact.T @ exact, exact.T @ exact, exact @ right
    for result, value in zip(run_kernels(x, right), expected, strict=True):
        assert compute_relative_error(result, value) < 16 * EPS


@pytest.mark.parametrize("backend", BACKENDS, ids=get_name)
def test_decompositions_match_numpy(backend):
    x = generate_decaying(60, 40)
    matrix = (x.T @ x.astype(float) / 60).astype(np.float32)
    expected = np.linalg.eigvalsh(matrix.astype(float))[::-1]
    values, vectors, error_bound = jax.jit(partial(backend.eigh, is_widened=False))(matrix)
    assert (abs(values - expected) <= 2 * error_bound).all()
    assert (error_bound < 16 * EPS * expected[0]).all()
    assert compute_relative_error(vectors.T * values @ vectors, matrix) < 32 * EPS
    u, s, vt = jax.jit(backend.svd)(x)
    np.testing.assert_allclose(s, np.linalg.svd(x.astype(float))[1], atol=8 * EPS * s[0])
    assert compute_relative_error(u * s @ vt, x) < 32 * EPS
    inverse = np.asarray(jax.jit(backend.invert_cholesky_factor)(matrix + np.eye(40, dtype="f4")))
    assert (
        compute_relative_error(inverse @ (matrix + np.eye(40)) @ inverse.T, np.eye(40)) < 32 * EPS
    )


@pytest.mark.parametrize("backend", BACKENDS, ids=get_name)
def test_sparse_product_matches_scipy(backend):
    matrix = scipy.sparse.csr_array(np.maximum(draw_normal((30, 20), 0), 0))
    right, segments = draw_normal((20, 3), 1), matrix.tocoo().row
    result = jax.jit(backend.multiply_sparse)(
        matrix.data, matrix.indices, segments, matrix.indptr, right
    )
    assert compute_relative_error(result, matrix @ right.astype(float)) < 4 * EPS


@pytest.mark.parametrize(("side", "count"), [(3, 3), (16, 4), (40, 5)])
def test_batched_eigensolvers_stay_within_their_error_bounds(side, count):
    data = draw_normal((64, 3 * side, side), 0) * np.geomspace(1, 0.1, side, dtype="f4")
    matrices = data.mT @ data
    values, vectors, error_bound = jax.jit(
        BatchedCpuBackend().get_batched_eigensolver(side, count)
    )(matrices)
    expected = np.linalg.eigvalsh(matrices.astype(float))[:, ::-1][:, :count]
    assert (abs(values - expected) <= error_bound + 48 * EPS * expected).all()
    assert compute_relative_error(vectors @ matrices, values[..., None] * vectors) < 32 * EPS


HARD_DATA = [
    "offset",
    "huge",
    "condition 1e6 in ten",
    "one giant",
    "many equal",
    "rank three",
    "binary",
    "mixed scales",
]


@pytest.mark.parametrize("backend", ACCELERATORS, ids=get_name)
@pytest.mark.parametrize(
    ("n", "d", "k"), [(300, 40, 40), (40, 300, 10), (2500, 250, 250), (1000, 700, 5)]
)
def test_accelerator_plans_meet_the_tolerances(backend, use_backend, n, d, k):
    use_backend(backend)
    fit = jax.jit(partial(jaxpca.fit, n_components=k))
    for name in HARD_DATA:
        x = DATA[name](n, d)
        assert_accurate(fit(x), x)


@pytest.mark.parametrize("backend", ACCELERATORS, ids=get_name)
@pytest.mark.parametrize(
    ("n", "d", "options"),
    [(200, 12, {}), (1000, 700, {}), (300, 100, {"solver": Krylov()})],
    ids=str,
)
def test_accelerator_plans_give_accurate_gradients(backend, use_backend, n, d, options):
    use_backend(backend)
    x, probes = generate_decaying(n, d), draw_normal((4, d), 0)
    gradient = jax.jit(
        jax.grad(lambda x: compute_component_loss(jaxpca.fit(x, 4, **options).components, probes))
    )(x)
    assert compute_relative_error(gradient, compute_expected_gradient(x, probes)) < 1e-3


def test_small_gaps_and_ties_are_resolved_without_float64(use_backend):
    use_backend(TpuBackend())
    for x, probes, label in generate_cases(600, 140, 8, "flat"):
        expected = compute_expected_gradient(x, probes)
        assert compute_relative_error(compute_gradient(x, probes), expected) < 1e-3, label
    for case in generate_cases(600, 140, 8, "steep"):
        assert_gradient_accurate(compute_gradient(*case[:2]), *case)
    for name in "rank four", "all kept equal", "gap 0.0001":
        assert_gradients_accurate(generate_with_spectrum(70, 66, SPECTRA[name], mean=1))


@pytest.mark.parametrize("backend", ACCELERATORS, ids=get_name)
def test_inexact_decompositions_are_refined(backend, use_backend, monkeypatch):
    def perturb(decompose):
        def add_error(factor):
            size = 600 * jnp.finfo(factor.dtype).eps * abs(factor).max() / len(factor) ** 0.5
            return factor + size * draw_normal(factor.shape, 0).astype(factor.dtype)

        return lambda *args: [add_error(factor) for factor in decompose(*args)]

    monkeypatch.setattr(lapack, "eigh", perturb(lapack.eigh))
    monkeypatch.setattr(lapack, "svd", perturb(lapack.svd))
    use_backend(backend)
    for name in "decaying", "condition 1e4":
        for shape, options in (
            ((300, 40), {}),
            ((300, 40), {"solver": SVD()}),
            ((30, 200), {"solver": SVD()}),
        ):
            x = DATA[name](*shape)
            assert_accurate(jaxpca.fit(jnp.asarray(x), 25, **options), x)


def test_float64_is_accurate_after_an_iteration_that_stops_early(use_backend, monkeypatch, x64):
    def decompose_roughly(matrix):
        """The SVD of a matrix whose entries differ by 1e-8 of the largest."""
        return svd(matrix + 1e-8 * abs(matrix).max() * draw_normal(matrix.shape, 0).astype(float))

    svd = lapack.svd
    monkeypatch.setattr(lapack, "svd", decompose_roughly)
    use_backend(TpuBackend())
    for name in "decaying", "condition 1e6 in ten":
        x = DATA[name](300, 40).astype(float)
        assert_accurate(jaxpca.fit(commit_to_device(x), solver=SVD()), x)


def test_refinement_is_finite_where_squares_underflow():
    matrix = np.float32([[1, 0], [0, 1e-35], [0, 1e-25]])
    u, s, vt = refine_svd(matrix, jnp.eye(3, 2), jnp.eye(2))
    np.testing.assert_allclose(u.T @ u, np.eye(2), atol=EPS)
    np.testing.assert_allclose(u * s[None, :] @ vt, matrix, atol=EPS)


@pytest.mark.parametrize("n", [1024, 1500, 70_000])
def test_tree_svd_is_accurate_on_repeated_rows(n):
    x = generate_decaying(5, 12)[np.arange(n) * 5 // n]
    u, s, vt = (np.float64(f) for f in jax.jit(partial(compute_tree_svd, lapack.svd))(x))
    np.testing.assert_allclose(s, np.linalg.svdvals(x.astype(float)), atol=16 * EPS * s[0])
    np.testing.assert_allclose(u.T @ u, np.eye(12), atol=1e-5)
    assert compute_relative_error(u * s @ vt, x) < 32 * EPS


def test_failed_decomposition_raises(monkeypatch):
    monkeypatch.setattr(lapack, "eigh", lambda matrix: (matrix[0] * np.nan, matrix * np.nan))
    with pytest.raises(ValueError, match="did not converge"):
        jaxpca.fit(generate_decaying(20, 4))


@dataclass(frozen=True)
class RoundingBackend(GpuBackend):
    """A backend whose float32 cross-products retain only `bit_count` bits of their operands."""

    bit_count: int = 10

    def estimate_costs(self, problem):
        return super().estimate_costs(problem)._replace(exact=1.0, lanczos_step=1.0, min_saving=0)

    def compute_tiles(self, block, *args):
        rounded = lax.reduce_precision(block, 8, self.bit_count)
        return super().compute_tiles(rounded if block.dtype == np.float32 else block, *args)


@pytest.mark.parametrize("bit_count", [10, 15])
@pytest.mark.parametrize("shape", [(400, 80), (80, 400)], ids=str)
def test_accuracy_check_detects_reduced_precision_products(use_backend, shape, bit_count):
    use_backend(RoundingBackend(bit_count=bit_count))
    assert describe_plan(jax.ShapeDtypeStruct(shape, "f4"), 30) == ("cross-product", "direct")
    for name in "decaying", "flat", "binary", "just past the edge":
        x = DATA[name](*shape)
        assert_accurate(jaxpca.fit(jnp.asarray(x), 30), x)


@pytest.mark.parametrize("max_bytes", [np.inf, 0])
def test_host_data_is_transferred_to_accelerator_without_callback(
    use_backend, monkeypatch, max_bytes
):
    monkeypatch.setattr(accelerator, "_MIN_BLOCK_ENTRIES", 2**17)
    monkeypatch.setattr(GpuBackend, "get_max_resident_bytes", lambda self: max_bytes)
    monkeypatch.delattr(jax, "pure_callback")
    use_backend(GpuBackend())
    transfers, device_put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x: transfers.append(np.size(x)) or device_put(x))
    x = generate_decaying(30_000, 20, dtype=float) + 1e8
    pca, scores = jaxpca.fit_transform(x, 3)
    assert_accurate(pca, x)
    assert (
        compute_relative_error(
            scores, (x - compute_reference(x).mean) @ np.asarray(pca.components).T
        )
        < 1e-5
    )
    assert sum(transfers) == x.size if max_bytes else max(transfers) < x.size / 3


def test_estimator_needs_no_float64_on_the_device(use_backend, monkeypatch):
    use_backend(TpuBackend())
    x, dtypes, fit = generate_decaying(300, 10, dtype=float) + 1e6, [], jaxpca.fit

    def record_fit(*args, **options):
        pca = fit(*args, **options)
        dtypes.append(pca.components.dtype)
        return pca

    monkeypatch.setattr(jaxpca, "fit", record_fit)
    model, expected = PCA(3), compute_reference(x)
    scores = model.fit_transform(x)
    assert dtypes == [np.float32]
    assert scores.dtype == model.components_.dtype == model.mean_.dtype == np.float64
    np.testing.assert_allclose(model.explained_variance_, expected.deviations[:3] ** 2, rtol=1e-5)
    assert (
        compute_relative_error(abs(scores), abs((x - expected.mean) @ expected.components[:3].T))
        < 1e-5
    )


def lower_for_cuda(function, *shape, dtype=jnp.float32):
    traced = jax.jit(function).trace(jax.ShapeDtypeStruct(shape, dtype))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def compute_fit_loss(x):
    return jnp.sin(jaxpca.zca(jaxpca.fit(x, 8), x)).sum()


def run_layer_step(x):
    layer = Whitening()

    def compute_loss(x):
        y, state = layer.apply(layer.init(x.shape[1]), x, training=True)
        return jnp.sin(y).sum(), state

    return jax.grad(compute_loss, has_aux=True)(x)


@pytest.mark.parametrize(
    ("function", "shape", "max_loop_count"),
    [
        (jaxpca.fit, (256, 64), 0),
        (jax.grad(compute_fit_loss), (256, 64), 0),
        (jax.grad(compute_fit_loss), (64, 256), 0),
        (run_layer_step, (256, 64), 0),
        (run_layer_step, (4096, 256), 0),
        (jax.vmap(jaxpca.fit), (4096, 256, 64), 1),
        (jax.vmap(partial(jaxpca.fit, n_components=4)), (4096, 100, 16), 1),
        (partial(jaxpca.fit, n_components=50), (600_000, 784), 5),
        (partial(jaxpca.fit, n_components=2), (600_000, 784), 5),
        (partial(jaxpca.fit, n_components=20), (100_000, 4000), 5),
    ],
)
def test_cuda_programs_have_few_loops_and_no_svd(function, shape, max_loop_count):
    text = lower_for_cuda(function, *shape)
    assert text.count("stablehlo.while") <= max_loop_count
    assert "gesvd" not in text


def test_large_cuda_products_use_tensor_cores_on_blocks_of_bfloat16_input():
    text = lower_for_cuda(partial(jaxpca.fit, n_components=256), 500_000, 768, dtype=jnp.bfloat16)
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert any("num_primitive_operations = 6" in line for line in products)
    assert not any("500000x768" in line for line in products)
