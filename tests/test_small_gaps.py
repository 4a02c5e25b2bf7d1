"""Full gradients of rotation-dependent losses, against closed forms in float64 NumPy."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_digits

import jaxpca
from jaxpca.layers import Whitening
from jaxpca.solvers import describe_plan
from tests.reference import compute_reference, compute_relative_error, generate_with_spectrum

pytestmark = pytest.mark.usefixtures("strict")


def draw_normal(shape, seed):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def compute_component_loss(components, probes):
    """A loss that depends on each component and is invariant to its sign."""
    return ((components * probes).sum(1) ** 2).sum()


def pull_back_directions(x, reference, directions_cotangent):
    """The gradient in `x`, by first-order perturbation of the covariance's eigenvectors."""
    s, v, mean, _ = reference
    k, centered = len(directions_cotangent), x.astype(float) - mean
    gaps = s[:k, None] ** 2 - s[None, :] ** 2
    np.fill_diagonal(gaps, np.inf)
    subspace_cotangent = directions_cotangent @ v.T
    solved = (
        subspace_cotangent / gaps @ v
        + (directions_cotangent - subspace_cotangent @ v) / s[:k, None] ** 2
    )
    return (centered @ solved.T @ v[:k] + centered @ v[:k].T @ solved) / (len(x) - 1)


def compute_expected_gradient(x, probes):
    reference = compute_reference(x)
    v = reference.components[: len(probes)]
    return pull_back_directions(x, reference, 2 * (v * probes).sum(1, keepdims=True) * probes)


@jax.jit
@jax.grad
def compute_gradient(x, probes):
    return compute_component_loss(jaxpca.fit(x, len(probes)).components, probes)


@jax.jit
@jax.grad
def compute_svd_gradient(x, probes):
    vt = jnp.linalg.svd(x - x.mean(0, keepdims=True), full_matrices=False)[2]
    return compute_component_loss(vt[: len(probes)], probes)


def assert_gradient_accurate(gradient, x, probes, label):
    """Within 1e-3, or where rounding alone exceeds that, three times a float32 SVD's error."""
    expected = compute_expected_gradient(x, probes)
    error = compute_relative_error(gradient, expected)
    if not error < 1e-3:
        assert error < 3 * compute_relative_error(compute_svd_gradient(x, probes), expected), label


@cache
def get_digits_spectrum():
    deviations = compute_reference(load_digits().data).deviations
    return deviations[:50] / deviations[0]


def make_spectrum(name, count, k):
    index = np.arange(count)
    return {
        "flat": 1 - index / count / 2,
        "decaying": (index + 1.0) ** -0.6,
        "digits": np.interp(index, np.linspace(0, count - 1, 50), get_digits_spectrum()),
        "one dominant": np.where(index == 0, 25, (index + 1.0) ** -0.1),
        "steep": 0.003 ** np.minimum(index / k, 1) * np.minimum(k / np.maximum(index, 1), 1),
    }[name]


def generate_cases(n, d, k, name):
    """Yield data with one small eigengap: first, last retained, or at the truncation index."""
    for seed, gap in enumerate([1e-4, 1e-4, 1e-4, 1e-3, 1e-3, 1e-2, 1e-1]):
        deviations = make_spectrum(name, min(n - 1, d), k)
        index = [1, k - 2, k - 1, k - 1, 1, k - 1, k - 2][seed]
        deviations[index + 1 :] *= deviations[index] * (1 - gap) / deviations[index + 1]
        x = generate_with_spectrum(n, d, deviations, mean=0.3, seed=seed)
        yield x, draw_normal((k, d), seed), f"gap {gap} after index {index}"


PLANS = {
    (200, 12, 5): ["direct"],
    (60, 300, 6): ["direct"],
    (70, 300, 6): ["direct"],
    (600, 140, 8): ["direct"],
    (20_000, 64, 16): ["cross-product", "direct"],
    (50, 12_000, 14): ["cross-product", "direct"],
    (210, 1500, 6): ["cross-product", "direct"],
    (700, 400, 24): ["cross-product", "direct"],
    (1000, 900, 4): ["Krylov", "direct"],
    (1100, 1040, 4): ["Krylov"],
}
SPECTRA = ["flat", "decaying", "digits", "one dominant", "steep"]


def test_shapes_cover_the_plans_of_a_cpu():
    for (n, d, k), plan in PLANS.items():
        assert describe_plan(jax.ShapeDtypeStruct((n, d), "f4"), k) == tuple(plan)


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("shape", PLANS, ids=str)
def test_component_gradients_are_accurate_at_small_eigengaps(shape, spectrum):
    for x, probes, label in generate_cases(*shape, spectrum):
        assert_gradient_accurate(compute_gradient(x, probes), x, probes, label)


@pytest.mark.parametrize("shape", [(40, 6, 4), (100, 16, 4), (200, 48, 6), (24, 90, 4)], ids=str)
def test_component_gradients_are_accurate_in_large_vmap(shape):
    cases = [case for spectrum in SPECTRA for case in generate_cases(*shape, spectrum)]
    datasets, probes, _ = zip(*2 * cases, strict=True)
    gradients = jax.jit(jax.vmap(compute_gradient))(np.stack(datasets), np.stack(probes))
    for gradient, case in zip(np.asarray(gradients), cases, strict=False):
        assert_gradient_accurate(gradient, *case)


def test_score_gradient_is_accurate_on_gaussian_data():
    rng = np.random.default_rng(1)
    x, target = (rng.normal(size=(4096, width)).astype("f4") for width in (64, 16))
    gradient = jax.grad(lambda x: (jaxpca.transform(jaxpca.fit(x, 16), x) * target).sum())(x)
    _, v, mean, _ = reference = compute_reference(x)
    v = v[:16]
    signs = np.sign(v[np.arange(16), abs(v).argmax(1)])
    signed = (target - target.mean(0, dtype=float)) * signs
    expected = signed @ v + pull_back_directions(x, reference, signed.T @ (x - mean))
    assert compute_relative_error(gradient, expected) < 1e-3


def test_projector_gradient_is_accurate_on_gaussian_data():
    @jax.jit
    @jax.grad
    def compute_projector_gradient(x, probe):
        components = jaxpca.fit(x, 8).components
        return (jnp.matmul(components.T, components, precision="highest") * probe).sum()

    for seed in range(50):
        x, probe = draw_normal((2000, 50), seed), draw_normal((50, 50), seed + 50)
        reference = compute_reference(x)
        expected = pull_back_directions(x, reference, reference.components[:8] @ (probe + probe.T))
        assert compute_relative_error(compute_projector_gradient(x, probe), expected) < 1e-3, seed


def differentiate_numerically(function, x, step=1e-6):
    x = x.astype(float)
    steps = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(function(x + h) - function(x - h)) / (2 * step) for h in steps], x.shape)


multiply = partial(jnp.matmul, precision="highest")
GAPS = [0, 1e-6, 2e-5, 1e-4, 1e-3, 1e-2]


def test_loading_outer_product_gradient_is_accurate():
    probe = draw_normal((8, 8), 0)

    def compute_loss(x):
        loadings = jaxpca.fit(x, 4).loadings
        return (multiply(loadings, loadings.T) * probe).sum()

    def compute_expected_loss(x):
        s, v, *_ = compute_reference(x)
        return ((v[:4].T * s[:4] ** 2) @ v[:4] * probe).sum()

    differentiate = jax.jit(jax.grad(compute_loss))
    for gap in GAPS:
        x = generate_with_spectrum(30, 8, [3, 2 + 2 * gap, 2, 2 - 2 * gap, 1, 0.5, 0.2])
        expected = differentiate_numerically(compute_expected_loss, x)
        assert compute_relative_error(differentiate(x), expected) < 1e-3, gap


@jax.jit
def pull_back_svd(x, probe):
    """The gradients of the inner products of `probe` with `(u * s) @ vt` and with `u @ vt`."""

    def compute_losses(x):
        u, s, vt = jaxpca.svd(x)
        return jnp.stack([(multiply(left, vt) * probe).sum() for left in (u * s[None, :], u)])

    return jax.jacrev(compute_losses)(x)


@pytest.mark.parametrize(("n", "d", "tie_size"), [(100, 8, 2), (12, 100, 2), (300, 70, 3)])
def test_polar_factor_and_reconstruction_gradients_are_accurate(n, d, tie_size):
    for seed, gap in enumerate(GAPS):
        deviations = np.linspace(3, 1, min(n, d))
        deviations[1 : 1 + tie_size] = deviations[1] * (1 - gap * np.arange(tie_size))
        x = generate_with_spectrum(max(n, d), min(n, d), deviations, seed=seed)
        x, probe = x if n > d else x.T, draw_normal((n, d), seed + 10)
        u, s, vt = np.linalg.svd(x.astype(float), full_matrices=False)
        subspace_cotangent = u.T @ probe @ vt.T
        expected = (
            u @ ((subspace_cotangent - subspace_cotangent.T) / (s[:, None] + s[None, :])) @ vt
        )
        expected += (probe @ vt.T - u @ subspace_cotangent) / s @ vt + u / s @ (
            u.T @ probe - subspace_cotangent @ vt
        )
        reconstruction_gradient, polar_gradient = pull_back_svd(x, probe)
        assert compute_relative_error(reconstruction_gradient, probe) < 1e-3, gap
        assert compute_relative_error(polar_gradient, expected) < 1e-3, gap


@pytest.mark.parametrize(("n", "d"), [(2, 2), (100, 8), (12, 100)])
def test_all_triplets_reproduce_the_data_at_any_rank(n, d):
    probe = np.arange(1, n * d + 1, dtype=np.float32).reshape(n, d) % 7
    low_rank = draw_normal((n, 1), 0) @ draw_normal((1, d), 1)
    single_entry = np.pad(np.float32([[2]]), ((0, n - 1), (0, d - 1)))
    for x in single_entry, low_rank, 0 * low_rank, np.eye(n, d, dtype=np.float32):
        assert compute_relative_error(pull_back_svd(x, probe)[0], probe) < 1e-3


@pytest.mark.parametrize("value", [1e4, 9999999, 1e9])
def test_gradient_is_accurate_with_outlying_row(value):
    @jax.jit
    @jax.grad
    def compute_reconstruction_gradient(x):
        return jnp.sin(jaxpca.reconstruct(jaxpca.fit(x, 5), x[1:])).sum()

    x = draw_normal((1500, 40), 0)
    x[0] = value
    _, v, mean, _ = reference = compute_reference(x)
    v, centered = v[:5], x[1:] - mean
    cotangent = np.cos(centered @ v.T @ v + mean)
    projected = cotangent @ v.T @ v
    expected = pull_back_directions(
        x, reference, v @ (centered.T @ cotangent + cotangent.T @ centered)
    )
    expected += np.pad(projected, ((1, 0), (0, 0))) + (cotangent - projected).sum(0) / len(x)
    # From 1e7 on the other components are float32 roundoff, and an SVD has 6 to 30% error.
    tolerance = 1e-3 if value < 1e7 / 2 else 0.3
    assert compute_relative_error(compute_reconstruction_gradient(x), expected) < tolerance


def whiten_by_layer(x):
    layer = Whitening(eps=1e-5)
    return layer.apply(layer.init(x.shape[1]), x, training=True)[0]


@pytest.mark.parametrize(
    "whiten",
    [whiten_by_layer, lambda x: jaxpca.zca(jaxpca.fit(x), x, eps=1e-5)],
    ids=["layer", "zca"],
)
def test_whitening_gradient_handles_duplicated_column_with_eps_below_roundoff(whiten):
    probe = draw_normal((36, 3), 1)

    def compute_expected_loss(x):
        s, v, mean, _ = compute_reference(x)
        return ((x - mean) @ (v.T / np.sqrt(s**2 + 1e-5)) @ v * probe).sum()

    differentiate = jax.jit(jax.grad(lambda x: (whiten(x) * probe).sum()))
    for factor in 1, 30, 3000, 1e5:
        x = draw_normal((36, 2), 0)[:, [0, 1, 1]] * np.float32(factor)
        expected = differentiate_numerically(compute_expected_loss, x, step=1e-4)
        assert compute_relative_error(differentiate(x), expected) < 1e-3, factor
