"""Kernel PCA, against scikit-learn and float64 NumPy."""

import io
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.decomposition import KernelPCA
from sklearn.metrics.pairwise import rbf_kernel

import jaxpca
from jaxpca import kernel
from jaxpca._arrays.indexing import allocate_aligned
from jaxpca.kernel import RBF, Cosine, Linear, Polynomial
from tests.reference import compute_relative_error, get_batch_element

pytestmark = pytest.mark.usefixtures("strict")

KEY, K = jax.random.key(0), 4
KERNELS = {
    "rbf": (RBF(), {"kernel": "rbf"}),
    "wide rbf": (RBF(1e-5), {"kernel": "rbf", "gamma": 1e-5}),
    "narrow rbf": (RBF(2.0), {"kernel": "rbf", "gamma": 2.0}),
    "polynomial": (Polynomial(), {"kernel": "poly"}),
    "cosine": (Cosine(), {"kernel": "cosine"}),
    "linear": (Linear(), {"kernel": "linear"}),
}
# Rows, columns and landmarks: an explicit kernel matrix, Krylov, and Nyström with every row.
METHODS = [(100, 5, None), (400, 12, None), (100, 5, 100)]
every_method = pytest.mark.parametrize(("n", "d", "n_landmarks"), METHODS)


def draw_rows(n, d, seed=0):
    rows = np.random.default_rng(seed).standard_normal((n, d)) * np.arange(1, d + 1) ** -0.6
    return rows.astype(np.float32)


def assert_same_scores(actual, expected, tolerance=1e-4):
    actual = np.asarray(actual, np.float64)
    actual = actual * np.sign((actual * expected).sum(0))
    np.testing.assert_allclose(actual, expected, atol=tolerance * abs(expected).max(), rtol=0)


def compute_expected_scores(x, new, gamma, weights=None, k=K):
    """The scores of `new`, and the deviations, from the weighted and centered kernel matrix."""
    x, new = np.asarray(x, float), np.asarray(new, float)
    fractions = np.ones(len(x)) if weights is None else np.asarray(weights, float)
    fractions = fractions / fractions.sum()
    gram = rbf_kernel(x, gamma=gamma)

    def center(matrix):
        matrix = matrix - fractions @ gram
        return matrix - (matrix @ fractions)[:, None]

    singular_values = np.sqrt(fractions / (1 - fractions @ fractions))
    variances, vectors = np.linalg.eigh(center(gram) * np.outer(singular_values, singular_values))
    deviations, vectors = np.sqrt(variances[: -k - 1 : -1]), vectors[:, : -k - 1 : -1]
    coefficients = singular_values[:, None] * vectors / deviations
    return center(rbf_kernel(new, x, gamma=gamma)) @ coefficients, deviations


@pytest.mark.parametrize("name", KERNELS)
@every_method
def test_scores_match_sklearn(n, d, n_landmarks, name):
    function, options = KERNELS[name]
    for offset in 0, 300:
        x = draw_rows(n + 20, d) + np.float32(offset)
        model, scores = kernel.fit_transform(
            x[:n], K, kernel=function, n_landmarks=n_landmarks, key=KEY
        )
        baseline = KernelPCA(K, eigen_solver="dense", **options).fit(x[:n].astype(float))
        expected = baseline.transform(x.astype(float))
        assert_same_scores(np.vstack([scores, kernel.transform(model, x[n:])]), expected)
        deviations = np.sqrt(baseline.eigenvalues_ / (n - 1))
        np.testing.assert_allclose(model.deviations, deviations, rtol=1e-4)


@pytest.mark.parametrize("load", [load_wine, load_breast_cancer])
def test_scores_are_accurate_for_rows_many_bandwidths_from_mean(load):
    x = load().data.astype(np.float32)
    expected = compute_expected_scores(x, x, 1 / x.shape[1], k=2)[0]
    assert_same_scores(kernel.fit_transform(x, 2)[1], expected)


def test_scores_and_gradient_are_accurate_for_distant_clusters():
    x = draw_rows(40, 10)
    x[:20, 0] += 3e3
    assert_same_scores(kernel.fit_transform(x, 3)[1], compute_expected_scores(x, x, 0.1, k=3)[0])
    gradient = jax.grad(lambda gamma: kernel.fit(x, 3, kernel=RBF(gamma)).deviations.sum())(0.1)
    up, down = (compute_expected_scores(x, x, gamma, k=3)[1].sum() for gamma in (0.1001, 0.0999))
    assert float(gradient) == pytest.approx((up - down) / 2e-4, rel=1e-3)


def test_float64_input_is_accurate_with_large_offset():
    x = draw_rows(100, 5).astype(float)
    expected = compute_expected_scores(x, x, 0.2)[0]
    assert_same_scores(kernel.fit_transform(x + 1e9, K)[1], expected)
    with jax.enable_x64():
        assert_same_scores(kernel.fit_transform(x, K)[1], expected, 1e-11)


@pytest.mark.parametrize(("n", "d", "n_landmarks"), [*METHODS[:2], (100, 5, 80)])
def test_fit_supports_weights_and_masks(n, d, n_landmarks):
    x, weights = draw_rows(n, d), np.linspace(0.2, 2, n, dtype="f4") * (np.arange(n) % 5 > 0)
    padded = np.where(weights[:, None] > 0, x, np.float32(np.nan))
    model, scores = kernel.fit_transform(
        padded, K, weights=weights, n_landmarks=n_landmarks, key=KEY
    )
    expected, deviations = compute_expected_scores(x, x, 1 / d, weights)
    assert_same_scores(scores, expected * (weights[:, None] > 0))
    np.testing.assert_allclose(model.deviations, deviations, rtol=1e-4)
    assert model.n_samples == 0.8 * n


def test_few_landmarks_approximate_the_exact_scores():
    x = draw_rows(1500, 3)
    scores = kernel.fit_transform(x, K, n_landmarks=300, key=KEY)[1]
    assert_same_scores(scores, compute_expected_scores(x, x, 1 / 3)[0], 1e-2)


@pytest.mark.parametrize(("n", "n_landmarks"), [(100, None), (400, None), (400, 300)])
def test_components_beyond_rank_are_zero(n, n_landmarks):
    fit_transform = partial(kernel.fit_transform, n_landmarks=n_landmarks, key=KEY, kernel=Linear())
    x = draw_rows(n, 2)
    model, scores = fit_transform(x, K)
    assert_same_scores(scores[:, :2], np.asarray(jaxpca.fit_transform(x)[1], float))
    assert not model.deviations[2:].any() and not scores[:, 2:].any()
    model, scores = fit_transform(0 * x + 3, K)
    assert not model.deviations.any() and not scores.any()


def test_vmap_maps_over_datasets_and_gamma():
    datasets = np.stack([draw_rows(300, 5, seed) for seed in range(3)])
    gammas = np.float32([0.05, 0.5, -1])
    fit_transform = jax.vmap(lambda x, gamma: kernel.fit_transform(x, K, kernel=RBF(gamma)))
    models, scores = jax.jit(fit_transform)(datasets, gammas)
    for index in 0, 1:
        x = datasets[index]
        assert_same_scores(scores[index], compute_expected_scores(x, x, float(gammas[index]))[0])
    assert np.isnan(scores[2]).all()
    with pytest.raises(ValueError, match="gamma is not positive"):
        jaxpca.check(get_batch_element(models, 2))


def make_circles(n):
    """Two concentric circles. Their symmetry gives eigenvalues of multiplicity 2."""
    angles = np.linspace(0, 2 * np.pi, n // 2, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    return np.vstack([circle, 0.4 * circle]).astype(np.float32)


def compute_rbf(gamma, a, b):
    return jnp.exp(-gamma * ((a[:, None] - b[None]) ** 2).sum(-1))


@pytest.mark.parametrize(
    ("n", "n_landmarks", "make_kernel"),
    [
        (60, None, RBF),
        (300, None, RBF),
        (12, 12, RBF),  # few enough that the ridge on their kernel matrix has no effect
        (60, None, lambda gamma: partial(compute_rbf, gamma)),
    ],
    ids=["formed", "Krylov", "Nyström", "closure"],
)
def test_gradients_are_accurate_at_zero_and_small_eigengaps(n, n_landmarks, make_kernel):
    new, probe = draw_rows(6, 2, 1) / 2, draw_rows(6, 6, 2)

    def compute_losses(scores):
        """Only the first loss is invariant to the basis of a repeated eigenvalue."""
        products = (scores[:, None] * scores[None]).sum(-1)
        return (products * probe).sum(), ((scores * probe[:, :3]).sum(0) ** 2 * probe[0, :3]).sum()

    @jax.jit
    @partial(jax.jacrev, argnums=(0, 1, 2))
    def differentiate(x, gamma, weights):
        options = {"weights": weights, "n_landmarks": n_landmarks, "key": KEY}
        model = kernel.fit(x, 3, kernel=make_kernel(gamma), **options)
        return jnp.stack(compute_losses(kernel.transform(model, new)))

    for perturbation, loss_index in (0, 0), (1e-5, 0), (1e-3, 0), (1e-3, 1), (0.2, 1):
        arguments = (
            make_circles(n) * np.float32([1 + perturbation, 1]),
            np.float32(1.5),
            np.ones(n, "f4"),
        )
        for index, gradients in enumerate(differentiate(*arguments)):
            gradient = np.asarray(gradients[loss_index], float)
            direction = gradient / np.linalg.norm(gradient)
            direction = direction + draw_rows(gradient.size, 1, 3).reshape(gradient.shape) / n**0.5

            def evaluate(step):
                x, gamma, weights = (
                    argument + (step * direction if i == index else np.float64(0))  # noqa: B023
                    for i, argument in enumerate(arguments)  # noqa: B023
                )
                scores = compute_expected_scores(x, new, float(gamma), weights, k=3)[0]
                return compute_losses(scores)[loss_index]  # noqa: B023

            expected = (evaluate(1e-6) - evaluate(-1e-6)) / 2e-6
            actual = (gradient * direction).sum()
            assert actual == pytest.approx(expected, rel=1e-3), (perturbation, loss_index, index)


def test_exact_method_and_gradient_allocate_no_square_matrix():
    def compute_loss(x):
        return (kernel.fit_transform(x, K)[1] ** 4).sum()

    x = jax.ShapeDtypeStruct((50_000, 10), jnp.float32)
    memory = jax.jit(jax.grad(compute_loss)).lower(x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 5e8


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"kernel": RBF(0)}, ValueError, "gamma is 0.0, but must be positive"),
        ({"kernel": Polynomial(gamma=-1)}, ValueError, "gamma is -1.0"),
        ({"kernel": Polynomial(1.5)}, TypeError, "degree is 1.5"),
        ({"kernel": "rbf"}, TypeError, "kernel is 'rbf'"),
        ({"kernel": lambda a, b: a}, ValueError, r"must give \(2, 3\)"),
        ({"kernel": lambda a, b: jnp.tanh(a @ b.T)}, ValueError, "positive semidefinite"),
        ({"kernel": Polynomial(coef0=-1)}, ValueError, "positive semidefinite"),
        ({"kernel": Polynomial(gamma=1e20)}, ValueError, "kernel gives NaN or inf"),
        ({"n_landmarks": 101, "key": KEY}, ValueError, "n_landmarks is 101.*number of rows"),
        ({"n_landmarks": 3, "key": KEY}, ValueError, "n_components is 4.*landmarks"),
        ({"n_landmarks": 50}, ValueError, "needs a key"),
    ],
)
def test_invalid_options_raise_descriptive_error(options, kind, message):
    with pytest.raises(kind, match=message):
        kernel.fit(draw_rows(100, 5), K, **options)


@pytest.mark.parametrize("function", [RBF(), Polynomial(), Linear()], ids=repr)
def test_models_support_serialization_and_dataframes(function):
    frame, buffer = pd.DataFrame(draw_rows(100, 5), columns=list("abcde")), io.BytesIO()
    model, scores = kernel.fit_transform(frame, K, kernel=function)
    jaxpca.save(buffer, model)
    loaded = jaxpca.load(io.BytesIO(buffer.getvalue()))
    np.testing.assert_array_equal(kernel.transform(loaded, frame.iloc[:, ::-1]), scores)
    frame.iloc[7, 2] = np.nan
    for call in (
        partial(kernel.transform, model),
        partial(kernel.fit, n_components=K, kernel=function),
    ):
        with pytest.raises(ValueError, match=r"row 7, column 2 \('c'\)"):
            call(frame)


def test_callable_kernel_is_supported_but_not_serializable():
    x = draw_rows(100, 5)
    model, scores = kernel.fit_transform(x, K, kernel=partial(compute_rbf, 0.2))
    assert compute_relative_error(scores, kernel.fit_transform(x, K)[1]) < 1e-4
    with pytest.raises(ValueError, match="kernel function of its own"):
        jaxpca.save(io.BytesIO(), model)


def test_kernels_without_parameters_have_different_tree_structures():
    assert jax.tree.structure(kernel.Linear()) != jax.tree.structure(kernel.Cosine())


@pytest.mark.parametrize(
    ("name", "factor"), [("polynomial", 50), ("polynomial", 1e4), ("linear", 1e5)]
)
def test_outlier_beyond_the_sample_is_fitted(name, factor):
    kernel_function, options = KERNELS[name]
    for row in range(4):
        x = np.random.default_rng(0).standard_normal((700, 40), np.float32)
        x[row] *= factor
        expected = KernelPCA(1, eigen_solver="dense", **options).fit_transform(x.astype(float))
        assert_same_scores(kernel.fit_transform(x, 2, kernel=kernel_function)[1][:, :1], expected)


def test_outlier_beyond_the_landmarks_gives_the_variance_of_its_scores():
    x = np.random.default_rng(0).standard_normal((2000, 10), np.float32)
    x[7] *= 100
    model, scores = kernel.fit_transform(x, 1, kernel=Polynomial(), n_landmarks=400, key=KEY)
    np.testing.assert_allclose(model.deviations, np.std(np.float64(scores), 0, ddof=1), rtol=1e-3)
    assert abs(scores[:, 0]).argmax() == 7


def test_input_may_be_overwritten_after_a_weighted_call():
    data, weights = draw_rows(2000, 20), np.ones(2000)
    expected = np.asarray(kernel.fit_transform(data, 2, weights=weights)[1])
    for _ in range(10):
        x = allocate_aligned(data.shape, data.dtype)  # which the device reads in place
        x[:] = data
        scores = kernel.fit_transform(x, 2, weights=weights)[1]
        x[:] = 0
        np.testing.assert_array_equal(scores, expected)


def test_landmarks_handle_kernel_values_near_overflow():
    x = draw_rows(400, 20) * np.float32([[3e5 if column == 2 else 1 for column in range(20)]])
    expected = KernelPCA(1, kernel="poly", eigen_solver="dense").fit_transform(x.astype(float))
    scores = kernel.fit_transform(x, 1, kernel=Polynomial(), n_landmarks=300, key=KEY)[1]
    assert_same_scores(scores, expected)
