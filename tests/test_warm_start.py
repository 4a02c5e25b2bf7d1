"""`initial` changes the time of a fit, and not the accuracy that its solver guarantees."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxpca
from jaxpca.solvers import Auto, Krylov, Randomized
from tests.reference import (
    assert_accurate,
    compute_reference,
    compute_relative_error,
    generate_decaying,
    generate_with_spectrum,
)
from tests.test_accuracy import DATA
from tests.test_small_gaps import compute_component_loss, compute_expected_gradient, draw_normal

pytestmark = pytest.mark.usefixtures("strict")

N, D, K = 500, 300, 6
ONE_PASS = Randomized(power_iterations=1)


def list_poor_initial_vectors(x):
    """Exact eigenvectors that omit some leading ones, and rows that do not form a basis."""
    vectors = compute_reference(x).components.astype(np.float32)
    return [
        vectors[1 : K + 1],
        np.delete(vectors[: K + 1], K - 1, axis=0),
        vectors[K : 2 * K],
        vectors[-K - 1 : -1],
        np.zeros((K, D), np.float32),
        np.full((K, D), np.nan, np.float32),
        draw_normal((K, D), 0) * np.float32(1e30),
    ]


@pytest.mark.parametrize(
    "data", ["decaying", "flat", "low peak", "many equal", "one giant", "close"]
)
def test_poor_initial_vectors_preserve_accuracy(data):
    deviations = np.arange(1.0, D + 1) ** -0.6
    deviations[K] = deviations[K - 1] * 0.999
    x = generate_with_spectrum(N, D, deviations) if data == "close" else DATA[data](N, D)
    expected = compute_reference(x)
    for start in list_poor_initial_vectors(x):
        assert_accurate(jaxpca.fit(x, K, solver=Krylov(), initial=start), expected)


def test_accurate_initial_vectors_converge_in_fewer_passes():
    x = generate_with_spectrum(N, D, np.r_[np.linspace(1, 0.5, K), np.linspace(0.35, 0.1, D - K)])
    drifted, solver = x + draw_normal(x.shape, 1) / 1e5, Krylov(max_iterations=4)
    previous = jaxpca.fit(x, K, solver=Krylov())
    assert_accurate(jaxpca.fit(drifted, K, solver=solver, initial=previous), drifted)
    with pytest.raises(ValueError, match="did not converge"):
        jaxpca.fit(drifted, K, solver=solver)


def test_one_pass_matches_subspace_iteration_and_reports_its_error():
    x = generate_decaying(N, D)
    expected, pca = compute_reference(x), jaxpca.fit(x + draw_normal(x.shape, 1) / 100, K)
    for start in list_poor_initial_vectors(x):
        result = jaxpca.fit(x, K, solver=ONE_PASS, initial=start)
        assert (
            abs(result.deviations - expected.deviations[:K].astype("f4")) <= 2 * result.error
        ).all()
        np.testing.assert_allclose(result.components @ result.components.T, np.eye(K), atol=1e-5)
    for _ in range(30):
        pca = jaxpca.fit(x, K, solver=ONE_PASS, initial=pca.components)
    assert_accurate(pca, expected, tolerance_factor=30)
    assert pca.error[0] < 1e-4


@pytest.mark.parametrize("solver", [Auto(), Krylov(), Randomized(power_iterations=8)], ids=str)
def test_warm_fit_is_differentiable_under_vmap_and_initial_is_a_constant(solver):
    x, probes = generate_decaying(N, D), draw_normal((K, D), 0)
    previous = jaxpca.fit(x + draw_normal(x.shape, 1) / 1000, K)

    def compute_loss(x, initial):
        return compute_component_loss(
            jaxpca.fit(x, K, solver=solver, initial=initial).components, probes
        )

    gradients, initial_gradients = jax.jit(jax.vmap(jax.grad(compute_loss, (0, 1)), (0, None)))(
        x[None], previous
    )
    assert compute_relative_error(gradients[0], compute_expected_gradient(x, probes)) < 1e-3
    assert not initial_gradients.components.any()


def test_svd_tracks_a_matrix_in_a_scan():
    x = generate_decaying(N, D, mean=0)
    step = partial(jaxpca.svd, x, K, solver=ONE_PASS)
    _, (u, s, vt) = jax.lax.scan(
        lambda vt, _: ((result := step(initial=vt))[2], result), jnp.eye(K, D), length=60
    )
    left, values, right = np.linalg.svd(x.astype(float), full_matrices=False)
    assert (
        compute_relative_error((u[-1] * s[-1:]) @ vt[-1], left[:, :K] * values[:K] @ right[:K])
        < 1e-3
    )


def test_initial_is_checked_and_matched_by_name():
    frame = pd.DataFrame(generate_decaying(50, 4), columns=list("abcd"))
    pca, solver = jaxpca.fit(frame, 2), Randomized(oversampling=0, power_iterations=1)
    assert_accurate(
        jaxpca.fit(frame.iloc[:, ::-1], 2, solver=solver, initial=pca), frame.iloc[:, ::-1]
    )
    with pytest.raises(ValueError, match=r"initial has components of shape \(2, 4\).* 3 features"):
        jaxpca.fit(frame.to_numpy()[:, :3], 2, initial=pca)
    with pytest.raises(TypeError, match="initial"):
        jaxpca.fit(frame, 2, initial="previous")
