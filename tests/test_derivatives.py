"""Derivatives against central differences of the same losses, reimplemented in NumPy."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_digits

import jaxpca
from jaxpca._linalg import conjugate_gradient
from jaxpca.solvers import SVD, Auto, Covariance, Gram, Krylov, Randomized
from tests.reference import (
    compute_reference,
    compute_relative_error,
    generate_decaying,
    generate_with_spectrum,
)

pytestmark = pytest.mark.usefixtures("strict")

K = 4


def generate_probe(shape):
    return np.random.default_rng(7).standard_normal(shape).astype(np.float32)


def compute_outputs(x, new, weights, scale_factor, *, k, scale, solver):
    """Return outputs invariant to the basis of a repeated eigenvalue, scaled to order 1."""
    pca = jaxpca.fit(x, k, scale=scale, weights=weights, solver=solver, key=jax.random.key(0))
    inner = 1 if scale else scale_factor
    scores, whitened = jaxpca.transform(pca, new) / inner, jaxpca.whiten(pca, new)
    return {
        "reconstruct": jaxpca.reconstruct(pca, new) / scale_factor,
        "zca": jaxpca.zca(pca, new),
        "scores": scores @ scores.T,
        "white": whitened @ whitened.T,
        "unwhiten": jaxpca.unwhiten(pca, jaxpca.transform(pca, new) / inner) / scale_factor,
        "variance": ((pca.deviations / inner) ** 2).sum(),
        "ratio": pca.explained_variance_ratio.sum(),
        "error": jaxpca.reconstruction_error(pca, new) / scale_factor / scale_factor,
    }


def compute_expected_outputs(x, new, weights, scale_factor, *, k, scale):
    s, v, mean, divisor = compute_reference(x, scale=scale, weights=weights)
    inner, total, s, v = 1 if scale else scale_factor, (s**2).sum(), s[:k], v[:k]
    scores = (new - mean) / divisor @ v.T
    reconstruction, whitened = scores @ v * divisor + mean, scores / s
    return {
        "reconstruct": reconstruction / scale_factor,
        "zca": whitened @ v,
        "scores": scores @ scores.T / inner**2,
        "white": whitened @ whitened.T,
        "unwhiten": ((scores / inner * s) @ v * divisor + mean) / scale_factor,
        "variance": (s**2).sum() / inner**2,
        "ratio": (s**2).sum() / total,
        "error": ((new - reconstruction) ** 2).sum(1) / scale_factor**2,
    }


@cache
def make_pullback(k, scale, solver):
    @jax.jit
    def run(x, new, weights, scale_factor, cotangent):
        function = partial(
            compute_outputs, scale_factor=scale_factor, k=k, scale=scale, solver=solver
        )
        return jax.vjp(function, x, new, weights)[1](cotangent)

    return run


def assert_gradients_accurate(
    x, *, k=K, scale=False, solver=Auto(), scale_factor=1.0, weights=None
):
    """Check each loss and argument along the gradient and along a random direction."""
    weights = np.ones(len(x), np.float32) if weights is None else weights
    args = [x, (x[:5] + generate_probe(x[:5].shape) * scale_factor / 3).astype(np.float32), weights]
    reference = partial(compute_expected_outputs, scale_factor=scale_factor, k=k, scale=scale)
    exact = [arg.astype(float) for arg in args]
    shapes = {name: np.shape(value) for name, value in reference(*exact).items()}
    for name, shape in shapes.items():
        cotangent = {
            other: generate_probe(s) * np.float32(other == name) for other, s in shapes.items()
        }
        gradients = make_pullback(k, scale, solver)(*args, np.float32(scale_factor), cotangent)
        for i, step in enumerate([1e-6 * scale_factor, 1e-6 * scale_factor, 1e-6]):
            gradient = np.asarray(gradients[i], float)
            size = np.linalg.norm(gradient)
            random = generate_probe(gradient.shape) / gradient.size**0.5
            for direction, fraction in (
                (gradient / max(size, 1e-300), 1),
                (random, gradient.size**-0.5 * 3),
            ):
                if (
                    scale and i == 0
                ):  # a constant column's scale is discontinuous under perturbation
                    direction = direction * (np.ptp(x, 0) > 0)
                endpoints = [
                    reference(*exact[:i], exact[i] + sign * step * direction, *exact[i + 1 :])
                    for sign in (1, -1)
                ]
                expected = (
                    (endpoints[0][name] - endpoints[1][name]) * generate_probe(shape)
                ).sum() / (2 * step)
                # The second term is the float32 rounding error of an exactly zero gradient.
                tolerance = 1e-3 * size * min(fraction, 1) + 1e-5 * (1e-6 / step)
                assert abs((gradient * direction).sum() - expected) <= tolerance, (name, i)


TAIL = list(0.5 * np.arange(1, 20) ** -0.7)
SPECTRA = {
    "distinct": [4, 3, 2, 1, *TAIL],
    "all kept equal": [2, 2, 2, 2, *TAIL],
    "dropped equal": [4, 3, 2, 1, *[0.5] * 19],
    "rank six": [4, 3, 2, 1, 0.5, 0.2],
    "rank four": [4, 3, 3, 1],
    "steep": [100, 10, 1, 0.3, 0.1, 0.01],
    **{
        f"gap {g}": [3, 2 + 2 * g, 2, 1, *TAIL]
        for g in (0, 1e-6, 1e-5, 1e-4, 2e-4, 4e-4, 1e-3, 0.1)
    },
}
ROUTES = [(60, 24, Auto()), (30, 90, Auto()), (70, 66, Auto()), (70, 66, Krylov())]


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize(("n", "d", "solver"), ROUTES, ids=str)
def test_gradients_are_accurate_at_repeated_eigenvalues_and_deficient_rank(n, d, solver, spectrum):
    assert_gradients_accurate(
        generate_with_spectrum(n, d, SPECTRA[spectrum], mean=1), solver=solver
    )


@pytest.mark.parametrize("solver", [SVD(), Covariance(), Gram(), Randomized()], ids=str)
def test_gradients_are_accurate_for_every_solver(solver):
    assert_gradients_accurate(generate_with_spectrum(60, 40, SPECTRA["gap 0"]), solver=solver)


@pytest.mark.parametrize("scale_factor", [1e-12, 1, 1e12])
@pytest.mark.parametrize("scale", [False, True])
def test_gradients_are_accurate_at_any_scale_with_weights_and_constant_column(scale_factor, scale):
    x = generate_decaying(60, 24) * np.float32(scale_factor)
    # A constant column has scale 1, which dominates finite differences at extreme `scale_factor`.
    if scale_factor == 1 or not scale:
        x[:, 3] = 0.1 * scale_factor
    assert_gradients_accurate(
        x, scale=scale, scale_factor=scale_factor, weights=np.linspace(0.5, 2, 60, dtype="f4")
    )


@pytest.mark.parametrize(("n", "d"), [(60, 7), (60, 40)])
def test_weighted_gradients_are_accurate_across_feature_counts(n, d):
    weights = np.linspace(0.5, 2, n, dtype="f4")
    assert_gradients_accurate(generate_decaying(n, d, mean=100), scale=True, weights=weights)


def test_gradients_are_accurate_for_flat_spectrum():
    assert_gradients_accurate(generate_probe((70, 66)), solver=Krylov())


def test_gradients_are_accurate_on_digits():
    assert_gradients_accurate(load_digits().data[:300].astype(np.float32), k=10, scale_factor=4.0)


def compute_residual_loss(x, k=K, **options):
    return jaxpca.reconstruction_error(jaxpca.fit(x, k, **options), x).sum()


def compute_expected_residual_gradient(x, k=K):
    _, v, mean, _ = compute_reference(x)
    return 2 * (x - mean - (x - mean) @ v[:k].T @ v[:k])


@pytest.mark.parametrize(
    "differentiate",
    [
        jax.grad,
        jax.jacfwd,
        lambda f: jax.jacrev(jax.checkpoint(f)),
        lambda f: lambda x: jax.vmap(jax.grad(f))(jnp.stack([x, 2 * x]))[0],
        lambda f: jax.grad(lambda x: jax.vmap(f)(jnp.stack([x] * 64)).mean()),
        lambda f: jax.grad(
            lambda x: jax.lax.scan(lambda c, s: (c + f(x * s), None), 0.0, jnp.ones(2))[0] / 2
        ),
    ],
)
def test_gradient_of_the_residual_is_twice_the_residual(differentiate):
    x = generate_decaying(12, 7)
    assert (
        compute_relative_error(
            jax.jit(differentiate(compute_residual_loss))(x), compute_expected_residual_gradient(x)
        )
        < 1e-4
    )


@pytest.mark.parametrize(("n", "d"), [(60, 16), (100, 40), (40, 100)])
def test_gradient_is_accurate_in_large_vmap(n, d):
    x = np.stack([generate_decaying(n, d, seed=seed) for seed in range(64)])
    gradients = jax.jit(jax.grad(lambda x: jax.vmap(compute_residual_loss)(x).sum()))(x)
    for i in 0, 63:
        assert compute_relative_error(gradients[i], compute_expected_residual_gradient(x[i])) < 1e-4


def test_large_gradient_stores_no_square_matrix_or_iterates():
    n, d = 300, 20_000
    compiled = jax.jit(jax.grad(compute_residual_loss)).lower(jnp.zeros((n, d))).compile()
    assert f"[{d},{d}]" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 12 * 4 * n * d


@pytest.mark.parametrize(("n", "d", "solver"), [(20, 8, Auto()), (70, 66, Krylov())], ids=str)
def test_second_derivatives_match_finite_differences(n, d, solver, x64):
    x, direction = generate_decaying(n, d, dtype=float), generate_probe((n, d)).astype(float)
    weights = np.linspace(1, 2, n)

    def compute_loss(x):
        pca = jaxpca.fit(x, 3, scale=True, weights=weights, solver=solver)
        return jnp.sin(jaxpca.zca(pca, x)).sum()

    def compute_expected_loss(t):
        perturbed = x + t * direction
        return np.sin(
            compute_expected_outputs(perturbed, perturbed, weights, 1, k=3, scale=True)["zca"]
        ).sum()

    def evaluate_along_direction(t):
        return compute_loss(x + t * direction)

    def difference(h):
        return (
            compute_expected_loss(h) - 2 * compute_expected_loss(0) + compute_expected_loss(-h)
        ) / h**2

    # A step small enough to need no extrapolation would be dominated by rounding error.
    expected = (4 * difference(1e-4) - difference(2e-4)) / 3
    for second in (
        jax.hessian(evaluate_along_direction),
        jax.grad(jax.grad(evaluate_along_direction)),
    ):
        assert float(jax.jit(second)(0.0)) == pytest.approx(expected, rel=1e-4)


DEGENERATE = {
    "zeros": [0],
    "k past the rank": [2, 1],
    "tie across the cut": [3, 2, 1, 1, 1, 0.5],
    "all equal": [1] * 65,
}


@cache
def make_derivative_functions(solver):
    def compute_loss(x):
        pca = jaxpca.fit(x, K, solver=solver)
        parts = pca.components, pca.singular_values, pca.noise_variance, jaxpca.whiten(pca, x)
        return sum((part * generate_probe(part.shape)).sum() for part in parts)

    return jax.jit(lambda x: jax.jvp(jax.grad(compute_loss), (x,), (generate_probe(x.shape),)))


@pytest.mark.parametrize("case", DEGENERATE)
@pytest.mark.parametrize("solver", [Auto(), Krylov()], ids=str)
def test_derivatives_are_bounded_at_nondifferentiable_points(solver, case):
    first, second = make_derivative_functions(solver)(
        generate_with_spectrum(70, 66, DEGENERATE[case])
    )
    assert abs(first).max() < 100
    assert jnp.isfinite(second).all()


def test_reconstruction_is_differentiable_beyond_rank():
    x = generate_with_spectrum(12, 7, [2, 1], mean=1)
    gradient = jax.grad(lambda y: (jaxpca.reconstruct(jaxpca.fit(y, K), y) * x).sum())(x)
    assert compute_relative_error(gradient, x) < 1e-4


def test_intermediate_values_contain_no_nan():
    x = generate_with_spectrum(12, 7, [1, 1])
    x[:, 0] = 0

    def compute_loss(x, weights):
        return jaxpca.zca(jaxpca.fit(x, K, weights=weights, scale=True), x).sum()

    with jax.debug_nans():
        for data in x, 0 * x:
            gradients = jax.grad(compute_loss, (0, 1))(data, np.arange(12, dtype=np.float32))
            assert all(jnp.isfinite(gradient).all() for gradient in gradients)


def test_padding_has_zero_gradient():
    x, mask = generate_decaying(12, 7), np.arange(12) < 9

    def compute_loss(x):
        return (jaxpca.fit_transform(x, K, weights=mask)[1] ** 2).sum()

    gradient = jax.grad(compute_loss)(np.where(mask[:, None], x, np.float32(np.nan)))
    assert not gradient[9:].any()
    assert (
        compute_relative_error(
            gradient[:9], 2 * (x[:9] - x[:9].mean(0)) - compute_expected_residual_gradient(x[:9])
        )
        < 1e-4
    )


def test_unconverged_backward_solve_is_nan(monkeypatch):
    monkeypatch.setattr(conjugate_gradient, "MAX_ITERATIONS", 1)

    def compute_loss(x):
        return jaxpca.fit(x, K, solver=Krylov()).components.sum()

    assert jnp.isnan(jax.grad(compute_loss)(generate_probe((71, 67)))).all()


def compute_expected_step(name, x):
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    if name == "svd":
        return (u[:, :K] * s[:K]) @ vt[:K]
    if name == "sketch":
        return u[:, :K] @ u[:, :K].T
    if name == "standardize":
        return (x - x.mean(0)) / x.std(0, ddof=1)
    left, _, right = np.linalg.svd(x[:K].T[:K] @ np.eye(K))
    return left @ right @ x[:K]


STEPS = {
    "svd": lambda x: (lambda u, s, vt: (u * s[None]) @ vt)(*jaxpca.svd(x, K)),
    "sketch": lambda x: (lambda q: q @ q.T)(jaxpca.sketch(x, K, key=jax.random.key(0))),
    "standardize": lambda x: jaxpca.standardize(x)[0],
    "align": lambda x: jaxpca.align(x[:K], jnp.eye(K, 7)),
}


@pytest.mark.parametrize("name", STEPS)
def test_building_block_derivatives_match_finite_differences(name):
    x = generate_with_spectrum(12, 7, [3, 2, 2, 2, 0.1, 0.05]).astype(float)
    if name == "align":
        x = np.eye(12, 7)[[1, 0, 3, 2, *range(4, 12)]]
    direction = generate_probe(x.shape)
    expected = (
        compute_expected_step(name, x + 1e-6 * direction)
        - compute_expected_step(name, x - 1e-6 * direction)
    ) / 2e-6
    assert (
        compute_relative_error(
            jax.jvp(STEPS[name], (x.astype(np.float32),), (direction,))[1], expected
        )
        < 1e-3
    )
