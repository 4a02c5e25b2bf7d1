"""The pure layer, against ZCA in float64 NumPy."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpca.layers import Whitening
from tests.compiles import count_compiles
from tests.devices.test_devices import ROOT, build_cpu_environment
from tests.reference import compute_relative_error, generate_decaying, generate_with_spectrum

pytestmark = pytest.mark.usefixtures("strict")

D, K, EPS = 12, 4, 1e-3
FULL, RANK, REDUCED = (
    Whitening(eps=EPS),
    Whitening(K, eps=EPS),
    Whitening(K, reduce=True, eps=EPS),
)
DEFAULT = Whitening()
every_layer = pytest.mark.parametrize("layer", [FULL, RANK, REDUCED], ids=["all", "rank", "reduce"])


def compute_expected_matrix(covariance, layer, basis=None):
    values, vectors = np.linalg.eigh(covariance)
    k = layer.n_components or D
    values, vectors = values[-k:], vectors[:, -k:]
    whitening_factor = vectors / np.sqrt(np.maximum(values, 0) + (layer.eps or 0))
    if basis is None:
        return whitening_factor @ vectors.T
    varying = values > 1e-12
    u, _, vt = np.linalg.svd(vectors[:, varying].T @ np.float64(basis).T, full_matrices=False)
    return whitening_factor[:, varying] @ u @ vt


def compute_expected_output(x, layer, basis=None):
    x = np.asarray(x, np.float64)
    return (x - x.mean(0)) @ compute_expected_matrix(np.cov(x.T), layer, basis)


def run_training(layer, *batches):
    state = layer.init(D)
    for x in batches:
        y, state = layer.apply(state, x, training=True)
    return y, state


def run_evaluation(layer, state, x):
    return np.asarray(layer.apply(state, x, training=False)[0])


def zero_columns(x, count):
    return x * (np.arange(D) % (D - 1) * 5 % D >= count).astype(x.dtype)


BATCHES = {
    "plain": generate_decaying(40, D),
    "ties": generate_with_spectrum(40, D, [2, 2, 1, 1] + [0.5] * 8),
    "dead units": zero_columns(5 * generate_decaying(40, D), 3),
    "low rank": generate_with_spectrum(40, D, [1, 0.8, 0.6, 0.5, 0.3]),
    "ill-conditioned": generate_with_spectrum(40, D, np.geomspace(30, 0.1, D)),
    "short": generate_decaying(10, D),
    "short and dead": zero_columns(generate_decaying(10, D), 6),
    "wide": generate_decaying(6, D),
    "wide and tied": generate_with_spectrum(6, D, [1, 1, 1, 1, 0.5]),
    "wide and dead": zero_columns(generate_decaying(6, D), 7),
}


@partial(jax.jit, static_argnums=0)
def compute_vjp(layer, state, x, cotangent):
    y, pullback = jax.vjp(lambda x: layer.apply(state, x, training=True)[0], x)
    return y, pullback(cotangent)[0]


def assert_value_and_gradient(layer, x):
    state = layer.init(D)
    cotangent = np.random.default_rng(1).standard_normal((len(x), state.matrix.shape[1]), "f")
    y, gradient = compute_vjp(layer, state, x, cotangent)

    def compute_loss(x):
        return (compute_expected_output(x, layer, state.basis) * cotangent).sum()

    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    expected = np.reshape(
        [(compute_loss(x + h) - compute_loss(x - h)) / 2e-6 for h in steps], x.shape
    )
    assert compute_relative_error(y, compute_expected_output(x, layer, state.basis)) < 1e-4
    assert compute_relative_error(gradient, expected) < 1e-3


@every_layer
@pytest.mark.parametrize("name", BATCHES)
def test_training_output_and_gradient_match_zca(layer, name):
    assert_value_and_gradient(layer, BATCHES[name])


@every_layer
@pytest.mark.parametrize(("name", "padding_count"), [("plain", 20), ("short", 50), ("wide", 0)])
def test_masked_rows_do_not_affect_statistics(layer, name, padding_count):
    x = BATCHES[name][: len(BATCHES[name]) - (padding_count == 0)]
    padded = np.vstack([np.full((max(padding_count, 1), D), np.nan, "f4"), x])
    mask, state = np.isfinite(padded[:, 0]), layer.init(D)
    cotangent = np.random.default_rng(1).standard_normal((len(padded), state.matrix.shape[1]), "f")

    @jax.jit
    def run_step(x, mask, cotangent):
        step = partial(layer.apply, state, training=True, mask=mask)
        y, pull_back, updated = jax.vjp(step, x, has_aux=True)
        return y, pull_back(cotangent)[0], updated

    y, gradient, updated = run_step(padded, mask, cotangent)
    expected, expected_gradient = compute_vjp(layer, state, x, cotangent[mask])
    assert compute_relative_error(y[mask], expected) < 1e-4
    assert compute_relative_error(gradient[mask], expected_gradient) < 1e-3
    assert not y[~mask].any() and not gradient[~mask].any()
    evaluated = layer.apply(updated, padded, training=False, mask=mask)[0]
    assert compute_relative_error(evaluated, y) < 1e-4
    y, _, unchanged = run_step(padded, np.zeros_like(mask), cotangent)
    assert not y.any()
    jax.tree.map(np.testing.assert_array_equal, unchanged, state)


def test_reduction_handles_fewer_rows_than_components():
    assert_value_and_gradient(Whitening(8, reduce=True, eps=EPS), BATCHES["wide"])


@every_layer
def test_constant_batch_gives_zeros_and_a_finite_gradient(layer):
    state = layer.init(D)
    cotangent = generate_decaying(40, state.matrix.shape[1])
    y, gradient = compute_vjp(layer, state, np.full((40, D), 0.1, "f"), cotangent)
    assert not np.any(y) and np.isfinite(gradient).all()


@every_layer
def test_evaluation_after_one_step_matches_training(layer):
    x = BATCHES["dead units"]
    y, state = run_training(layer, x)
    np.testing.assert_allclose(run_evaluation(layer, state, x), y, atol=1e-4)
    np.testing.assert_allclose(run_evaluation(layer, state, x[3]), y[3], atol=1e-4)


@every_layer
def test_running_statistics_match_exponentially_weighted_rows(layer):
    x = generate_decaying(400, D)
    x = x[np.argsort(x[:, 0])]
    state = layer.refresh(run_training(layer, *x.reshape(10, 40, D))[1])
    weights = np.repeat(0.9 ** np.arange(9.0, -1, -1), 40)
    matrix = compute_expected_matrix(np.cov(x.T, aweights=weights), layer, state.basis)
    mean = np.average(x, 0, weights)
    np.testing.assert_allclose(state.mean, mean, atol=1e-6)
    assert compute_relative_error(run_evaluation(layer, state, x), (x - mean) @ matrix) < 1e-4


def test_evaluation_whitens_after_wide_batches():
    x = generate_decaying(60, D)
    state = run_training(FULL, *np.tile(x.reshape(10, 6, D), (6, 1, 1)))[1]
    assert abs(np.cov(run_evaluation(FULL, state, x).T) - np.eye(D)).max() < 0.15


def test_evaluation_does_not_amplify_null_space():
    x = generate_decaying(40, D)
    state = run_training(DEFAULT, *[zero_columns(x[:6], 2)] * 3)[1]
    assert abs(run_evaluation(DEFAULT, state, x)).max() < 10


def test_evaluation_runs_no_decomposition_and_preserves_state():
    state = REDUCED.init(D)
    step = partial(REDUCED.apply, training=False)
    assert "lapack" not in jax.jit(step).lower(state, jnp.ones(D)).as_text()
    assert step(state, jnp.ones(D))[1] is state


def test_reduced_basis_is_stable_at_repeated_eigenvalues():
    x = generate_with_spectrum(2400, D, [3] * K + [0.3] * (D - K))
    state = run_training(REDUCED, x[:40])[1]
    first = run_evaluation(REDUCED, state, x)
    for batch in x.reshape(-1, 40, D):
        y, state = REDUCED.apply(state, batch, training=True)
        assert (
            compute_relative_error(y, run_evaluation(REDUCED, state, batch)) < 0.6
        )  # a sign flip gives 1
    assert compute_relative_error(run_evaluation(REDUCED, state, x), first) < 0.4


@pytest.mark.parametrize("n", [40, 6])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * np.float32(1e25),
        lambda x: x * np.float32(1e-25),
        lambda x: np.round(100 * x) + np.float32(1e6),
        lambda x: x.astype(np.float64) + 1e9,
        lambda x: (1000 * x).astype(np.int64) + 10**15,
    ],
    ids=["huge", "tiny", "offset", "float64 offset", "timestamps"],
)
def test_accuracy_at_extreme_scales_and_offsets(change, n):
    x = change(generate_decaying(2 * n, D, power=0.3))
    y, state = run_training(DEFAULT, x[:n], x[n:])
    x64 = np.float64(x - x[0])
    spectrum = np.linalg.eigvalsh(np.cov(np.asarray(y).T))[-min(n - 1, D) :]
    np.testing.assert_allclose(spectrum, 1, atol=2e-3)
    weights = np.repeat([{40: 0.9, 6: 0.975}[n], 1], n)
    whitened = run_evaluation(DEFAULT, state, x)
    spectrum = np.linalg.eigvalsh(np.cov(whitened.T, aweights=weights))
    np.testing.assert_allclose(spectrum[-np.linalg.matrix_rank(x64) :], 1, atol=2e-3)
    np.testing.assert_allclose(np.average(whitened, 0, weights), 0, atol=2e-3)


def test_whitening_handles_badly_scaled_features():
    x = generate_decaying(40, D) * np.float32(10) ** (np.arange(D, dtype="f") * 5 % D / 2)
    y, state = run_training(FULL, x, x)
    assert compute_relative_error(y, compute_expected_output(x, FULL)) < 1e-3
    assert compute_relative_error(run_evaluation(FULL, state, x), y) < 1e-2


@pytest.mark.parametrize("condition", [1e2, 1e3, 1e4])
def test_ill_conditioned_batch_is_whitened_in_training_and_in_evaluation(condition):
    x = generate_with_spectrum(40, D, np.geomspace(condition, 1, D), mean=1)
    y, state = run_training(FULL, x, x, x)
    assert compute_relative_error(y, compute_expected_output(x, FULL)) < 1e-3
    weights = np.repeat([0.81, 0.9, 1], 40)
    matrix = compute_expected_matrix(np.cov(np.tile(x, (3, 1)).T, aweights=weights), FULL)
    expected = (x - x.mean(0, dtype=float)) @ matrix
    assert compute_relative_error(run_evaluation(FULL, FULL.refresh(state), x), expected) < 2e-3


def test_state_recovers_from_large_magnitude_batch():
    x = BATCHES["plain"]
    layer = Whitening(momentum=0.1)
    state = run_training(layer, x * np.float32(1e30), *[x] * 80)[1]
    np.testing.assert_allclose(np.cov(run_evaluation(layer, state, x).T), np.eye(D), atol=0.02)


def test_leading_axes_are_pooled_and_bfloat16_is_preserved():
    x = jnp.asarray(BATCHES["plain"], jnp.bfloat16).reshape(5, 8, D)
    y, state = run_training(FULL, x)
    assert (y.shape, y.dtype, state.matrix.dtype) == (x.shape, jnp.bfloat16, jnp.float32)
    assert (
        compute_relative_error(y.reshape(40, D), compute_expected_output(x.reshape(40, D), FULL))
        < 2**-8
    )
    assert run_evaluation(FULL, state, x).dtype == jnp.bfloat16


def test_float64_input_is_supported(x64):
    x = generate_decaying(40, D, dtype=np.float64)
    y, state = run_training(REDUCED, x)
    assert (
        compute_relative_error(y, compute_expected_output(x, REDUCED, REDUCED.init(D).basis))
        < 1e-12
    )
    assert compute_relative_error(run_evaluation(REDUCED, state, x), y) < 1e-12


@pytest.mark.parametrize("n", [40, 6])
def test_invalid_batch_preserves_state_and_other_vmap_elements(n):
    x = np.stack([generate_decaying(n, D, seed=seed) for seed in range(3)])
    state = run_training(FULL, x[2])[1]
    x[0, 0, 2], x[1, 4, 2] = np.nan, np.inf
    y, after = jax.vmap(partial(FULL.apply, state, training=True))(x)
    assert np.isnan(y[:2]).all()
    assert compute_relative_error(y[2], compute_expected_output(x[2], FULL)) < 1e-4
    for old, new in zip(jax.tree.leaves(state), jax.tree.leaves(after), strict=True):
        np.testing.assert_array_equal(new[:2], [old, old])
    with pytest.raises(ValueError, match="inf at row 4, column 2"):
        FULL.apply(state, x[1], training=True)


def test_second_step_does_not_recompile():
    x = jnp.asarray(BATCHES["plain"])
    state = run_training(REDUCED, x)[1]
    with count_compiles() as compiles:
        Whitening(K, reduce=True, eps=EPS).apply(state, x, training=True)
    assert not compiles


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Whitening(0), ValueError, "n_components is 0"),
        (lambda: Whitening(0.9), TypeError, "n_components is 0.9"),
        (lambda: Whitening(momentum=1.5), ValueError, "momentum is 1.5"),
        (lambda: Whitening(eps=-1), ValueError, "eps is -1"),
        (lambda: Whitening(reduce=4), TypeError, "reduce is 4"),
        (lambda: RANK.init(3), ValueError, "n_components is 4"),
        (lambda: FULL.init(10**6), ValueError, "n_features is 1000000"),
        (lambda: run_training(FULL, np.ones((4, 3))), ValueError, "12 features"),
        (lambda: run_training(FULL, np.ones(D)), ValueError, "at least two rows"),
        (lambda: run_evaluation(REDUCED, FULL.init(D), np.ones(D)), ValueError, "does not fit"),
        (lambda: run_evaluation(FULL, np.ones(D), FULL.init(D)), TypeError, "layer.init"),
        (lambda: FULL.apply(FULL.init(D), np.ones(D), training=1), TypeError, "training is 1"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_pooling_over_devices_matches_unsharded_batch():
    command = [sys.executable, "-m", "tests.layers.pooling"]
    subprocess.run(command, cwd=ROOT, env=build_cpu_environment(2), check=True)


def test_vmap_updates_ensemble_states_independently():
    x = np.stack([generate_decaying(40, D, seed=seed) for seed in range(3)])
    state = run_training(REDUCED, x[0])[1]

    def compute_loss(x):
        y, after = jax.vmap(partial(REDUCED.apply, state, training=True))(x)
        return (y**3).sum(), after

    after = jax.grad(compute_loss, has_aux=True)(x)[1]
    assert (
        compute_relative_error(after.matrix[2], run_training(REDUCED, x[0], x[2])[1].matrix) < 1e-4
    )
