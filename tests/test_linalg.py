"""The numerical kernels, each against float64 NumPy or an identity."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpca._arrays import safe_math
from jaxpca._backends.dispatch import call_on_platform
from jaxpca._linalg.cholesky import compute_shifted_cholesky
from jaxpca._linalg.conjugate_gradient import solve_conjugate_gradient
from jaxpca._linalg.fixed_point import attach_fixed_point_derivative, find_fixed_point
from jaxpca._linalg.graded import compute_graded_eigh, compute_graded_svd
from jaxpca._linalg.orthogonalization import orthonormalize
from jaxpca._linalg.qr import compute_r_factor, merge_r_factors
from jaxpca._operators.dense import DenseMatrix
from jaxpca._operators.moments import compute_moments
from jaxpca.solvers.subspace_iteration import iterate_subspace
from tests.reference import compute_relative_error

EPS = np.finfo(np.float32).eps


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def run_with_backend(function, result_shape, *args):
    shape = jax.ShapeDtypeStruct(result_shape, np.float32)
    return np.asarray(jax.jit(lambda *args: call_on_platform(function, shape, *args))(*args))


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_norms_and_quotients_do_not_overflow(scale):
    x = jnp.array([3, 4], jnp.float32) * scale
    np.testing.assert_allclose(safe_math.safe_norm(x), 5 * scale, rtol=4 * EPS)
    np.testing.assert_allclose(jax.grad(safe_math.safe_hypot)(*x), 0.6, rtol=4 * EPS)
    np.testing.assert_allclose(
        jax.grad(safe_math.safe_divide, 1)(*x), -3 / 16 / scale, rtol=4 * EPS
    )
    assert safe_math.floor_to_power_of_two(x[0]) == 2.0 ** np.floor(np.log2(3 * scale))


def test_two_sum_is_exact():
    a, b = draw_normal(2, 100) * np.exp(5 * draw_normal(2, 100, seed=1))
    results = np.asarray(jax.jit(safe_math.two_sum)(a, b))
    for terms, parts in zip(np.transpose([a, b]).tolist(), results.T.tolist(), strict=True):
        assert sum(map(Fraction, terms)) == sum(map(Fraction, parts))


def test_orthonormalize_is_gram_schmidt_and_replaces_dependent_rows():
    rows = draw_normal(6, 50) * np.geomspace(1e-20, 1e20, 6, dtype="f4")[:, None]
    rows[4], rows[5] = rows[2], 0
    basis = np.asarray(jax.jit(orthonormalize)(rows))
    q, r = np.linalg.qr(rows[:4].T.astype(float))
    np.testing.assert_allclose(basis[:4], (q * np.sign(np.diag(r))).T, atol=8 * EPS)
    np.testing.assert_allclose(basis @ basis.T, np.eye(6), atol=8 * EPS)


def test_r_factors_preserve_cross_product_and_derivative_at_deficient_rank():
    rows, tangent = draw_normal(30, 5)[:, [0, 1, 1, 2, 3]], draw_normal(30, 5, seed=1)

    def compute_cross_product(rows):
        parts = jax.vmap(compute_r_factor)(rows.reshape(3, 10, 5))
        factor = merge_r_factors(lambda index: parts[index], 3)
        return jnp.matmul(factor.T, factor, precision="highest")

    value, derivative = jax.jit(lambda *args: jax.jvp(compute_cross_product, *args))(
        (rows,), (tangent,)
    )
    assert compute_relative_error(value, rows.T @ rows) < 16 * EPS
    assert compute_relative_error(derivative, rows.T @ tangent + tangent.T @ rows) < 16 * EPS


def test_shifted_cholesky_uses_near_minimal_shift():
    matrix = np.full((4, 4), 1, np.float32) - 1e-3 * np.eye(4, dtype="f4")
    upper, shift = jax.jit(compute_shifted_cholesky, static_argnums=1)(matrix, EPS)
    assert 1e-3 < shift < 8e-3
    assert compute_relative_error(upper.T @ upper, matrix + shift * np.eye(4)) < 8 * EPS


def test_graded_decompositions_resolve_small_columns():
    # Orthogonal columns have their norms as singular values, which weak mixing preserves to 1e-6.
    norms = np.random.default_rng(0).permutation(np.geomspace(1, 1e-9, 40))
    x = np.linalg.qr(draw_normal(80, 40).astype(float))[0] @ (
        np.eye(40) + 1e-4 * draw_normal(40, 40)
    )
    x = (x / np.linalg.norm(x, axis=0) * norms).astype(np.float32)
    covariance = (x.T @ x.astype(float)).astype(np.float32)
    singular_values = run_with_backend(lambda x: compute_graded_svd(x, 40)[0], (40,), x)
    eigenvalues = run_with_backend(
        lambda c: compute_graded_eigh(c, 40, np.float32).values, (40,), covariance
    )
    np.testing.assert_allclose(singular_values, np.sort(norms)[::-1], rtol=2e-4)
    np.testing.assert_allclose(eigenvalues, np.sort(norms)[::-1] ** 2, rtol=2e-5)


def test_subspace_iteration_reports_its_error():
    basis = np.linalg.qr(draw_normal(200, 200).astype(float))[0]

    def solve(matrix):
        values, _, error_bound = iterate_subspace(matrix, jnp.asarray(8), 16)
        return jnp.stack([values, error_bound])[:, :8]

    index = np.arange(200)
    spectra = [(index + 1.0) ** -1.2, 1 - index / 400, np.where(index < 100, 1, 0.25)]
    matrices = np.float32([basis * spectrum @ basis.T for spectrum in spectra])
    results = run_with_backend(jax.vmap(solve), (3, 2, 8), matrices)
    for (values, error_bound), spectrum in zip(results, spectra, strict=True):
        assert (abs(values - spectrum[:8]) <= error_bound + 8 * EPS).all()
        assert (error_bound < 32 * EPS).all()


def test_conjugate_gradient_solves_each_row_at_its_own_scale():
    factor = draw_normal(60, 20)
    matrix, right = factor.T @ factor, draw_normal(3, 20) * np.float32([[1e-20], [1], [1e20]])
    solution = jax.jit(lambda b: solve_conjugate_gradient(lambda x: x @ matrix, b, lambda x: x))(
        right
    )
    for row, expected in zip(
        np.asarray(solution), np.linalg.solve(matrix.astype(float), right.T).T, strict=True
    ):
        assert compute_relative_error(row, expected) < 1e-4


def test_fixed_point_has_the_implicit_derivative():
    def compute_square_root(a):
        def step(a, x):
            return x + (a - x**2) / 100

        constant = jax.lax.stop_gradient(a)
        point, _ = find_fixed_point(
            lambda x: step(constant, x), jnp.ones(1), lambda x, y: abs(x - y)[0] > 0, 1000
        )
        return attach_fixed_point_derivative(step, a, point, 1000)[0]

    np.testing.assert_allclose(
        jax.jit(jax.value_and_grad(compute_square_root))(9.0), [3, 1 / 6], rtol=1e-3
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_moments_are_accurate_with_offset_and_outlying_first_row(dtype, x64):
    x = (draw_normal(70_001, 4) * [1, 1e-3, 1e20, 0] + [1e4, 1, 0, 0.1]).astype(dtype)
    x[0, 0] = -1e4
    shift, offset, deviation = jax.jit(lambda x: compute_moments(DenseMatrix(x), None, dtype))(x)
    exact = x.astype(np.longdouble) - np.asarray(shift)
    np.testing.assert_allclose(deviation, exact.std(0).astype(float), rtol=16 * np.finfo(dtype).eps)
    assert (
        abs(np.asarray(offset) - exact.mean(0)) <= 16 * np.finfo(dtype).eps * exact.std(0)
    ).all()
