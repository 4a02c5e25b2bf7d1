"""The estimator, compared with `sklearn.decomposition.PCA`."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
from sklearn import config_context, datasets, decomposition, get_config
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxpca
from jaxpca.sklearn import PCA
from tests.reference import compute_relative_error, generate_decaying

IRIS, SPECIES = datasets.load_iris(return_X_y=True)
ATTRIBUTES = [
    "components_",
    "explained_variance_",
    "explained_variance_ratio_",
    "singular_values_",
    "mean_",
    "noise_variance_",
    "n_components_",
    "n_samples_",
    "n_features_in_",
]


def make_sklearn_pca(*args, **options):
    return decomposition.PCA(*args, svd_solver="full", **options)


def assert_close(actual, expected):
    assert np.asarray(actual).dtype == np.asarray(expected).dtype
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-11)


def test_estimator_passes_sklearn_checks():
    check_estimator(PCA(), on_skip=None)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(
    ("x", "n_components"),
    [*((IRIS, k) for k in (None, 2, 0.99, "mle")), (generate_decaying(1000, 40, dtype=float), 3)],
)
def test_float64_results_match_with_x64_off(x, n_components, whiten, strict):
    jaxpca_estimator, sklearn_estimator = (
        PCA(n_components, whiten=whiten),
        make_sklearn_pca(n_components, whiten=whiten),
    )
    scores = sklearn_estimator.fit_transform(x)
    assert_close(jaxpca_estimator.fit_transform(x), scores)
    assert_close(jaxpca_estimator.transform(x), scores)
    assert_close(
        jaxpca_estimator.inverse_transform(scores), sklearn_estimator.inverse_transform(scores)
    )
    for name in ATTRIBUTES:
        assert_close(getattr(jaxpca_estimator, name), getattr(sklearn_estimator, name))
    sklearn_estimator.set_params(whiten=False)
    assert_close(jaxpca_estimator.score_samples(x), sklearn_estimator.score_samples(x))
    assert_close(jaxpca_estimator.get_covariance(), sklearn_estimator.get_covariance())
    assert_close(jaxpca_estimator.get_precision(), sklearn_estimator.get_precision())
    assert not jax.config.jax_enable_x64


def test_zero_components_give_isotropic_model():
    jaxpca_estimator = PCA(0).fit(IRIS)
    assert jaxpca_estimator.transform(IRIS).shape == (150, 0)
    assert_close(jaxpca_estimator.score(IRIS), make_sklearn_pca(0).fit(IRIS).score(IRIS))


def test_mle_retains_one_component_of_noise():
    x = np.random.default_rng(0).standard_normal(IRIS.shape)
    assert PCA("mle").fit(x).n_components_ == make_sklearn_pca("mle").fit(x).n_components_ == 1


def test_float32_stays_float32_and_accurate():
    x = (IRIS + 1e4).astype(np.float32)
    pca = PCA(2).fit(x)
    assert pca.transform(x).dtype == pca.components_.dtype == pca.mean_.dtype == np.float32
    assert (
        compute_relative_error(pca.transform(x), make_sklearn_pca(2).fit_transform(x.astype(float)))
        < 1e-5
    )


def test_pickle_round_trip_is_bit_identical():
    pca = PCA(2).fit(IRIS)
    assert (
        pickle.loads(pickle.dumps(pca)).transform(IRIS).tobytes() == pca.transform(IRIS).tobytes()
    )


def test_estimator_accepts_sparse_input():
    x = scipy.sparse.csr_array(np.where(IRIS > 3, IRIS, 0))
    assert_close(PCA(2).fit_transform(x), make_sklearn_pca(2).fit_transform(x.toarray()))


def test_estimator_supports_pipeline_grid_search():
    def run_grid_search(pca):
        pipeline = make_pipeline(pca, StandardScaler(copy=False), RidgeClassifier())
        grid = GridSearchCV(pipeline, {"pca__n_components": [1, 2, 0.99]}, error_score="raise")
        return grid.fit(IRIS, SPECIES).cv_results_["mean_test_score"]

    assert_close(
        run_grid_search(PCA(svd_solver="randomized", random_state=0)),
        run_grid_search(make_sklearn_pca()),
    )


def test_estimator_supports_pandas_input_and_output():
    table = pd.DataFrame(IRIS, columns=list("abcd"), index=range(300, 450))
    jaxpca_estimator, sklearn_estimator = (
        pca.set_output(transform="pandas") for pca in (PCA(2), make_sklearn_pca(2))
    )
    pd.testing.assert_frame_equal(
        jaxpca_estimator.fit_transform(table), sklearn_estimator.fit_transform(table)
    )
    with pytest.raises(ValueError, match="feature names"):
        jaxpca_estimator.transform(table[list("dcba")])


def test_edited_attributes_take_effect():
    jaxpca_estimator, sklearn_estimator = PCA(2).fit(IRIS), make_sklearn_pca(2).fit(IRIS)
    for pca in (jaxpca_estimator, sklearn_estimator):
        pca.components_ = -pca.components_
        pca.mean_[0] = 0
    assert_close(jaxpca_estimator.transform(IRIS), sklearn_estimator.transform(IRIS))


def select_components(pca, index):
    pca.components_ = pca.components_[index]
    pca.explained_variance_ = pca.explained_variance_[index]


EDITS = {
    "slice": lambda pca: select_components(pca, slice(2)),
    "reorder": lambda pca: select_components(pca, [2, 0, 1]),
    "variances": lambda pca: np.add(pca.explained_variance_, 0.5, out=pca.explained_variance_),
    "noise": lambda pca: setattr(pca, "noise_variance_", 0.05),
    "mean": lambda pca: setattr(pca, "mean_", np.zeros(4)),
    "sparsify": lambda pca: np.putmask(pca.components_, abs(pca.components_) < 0.3, 0),
}


def assert_methods_match(actual, expected, x):
    scores = expected.transform(x)
    assert_close(actual.transform(x), scores)
    assert_close(actual.inverse_transform(scores), expected.inverse_transform(scores))
    assert list(actual.get_feature_names_out()) == list(expected.get_feature_names_out())
    expected.set_params(whiten=False)
    assert_close(actual.score_samples(x), expected.score_samples(x))
    assert_close(actual.get_precision(), expected.get_precision())


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_attribute_edits_match_scikit_learn(edit, whiten):
    actual, expected = PCA(3, whiten=whiten).fit(IRIS), make_sklearn_pca(3, whiten=whiten).fit(IRIS)
    EDITS[edit](actual)
    EDITS[edit](expected)
    assert_methods_match(actual, expected, IRIS)


def test_noise_variance_bounds_edited_variances():
    pca = PCA(3).fit(IRIS)
    pca.noise_variance_ = 0.5
    expected = make_sklearn_pca(3).fit(IRIS)
    expected.noise_variance_ = 0.5
    density = scipy.stats.multivariate_normal(expected.mean_, expected.get_covariance())
    assert_close(pca.score_samples(IRIS), density.logpdf(IRIS))


def test_attributes_copied_from_scikit_learn_suffice():
    actual, expected = PCA(whiten=True), make_sklearn_pca(2, whiten=True).fit(IRIS)
    actual.components_, actual.mean_ = expected.components_, expected.mean_
    actual.explained_variance_ = expected.explained_variance_
    assert_close(actual.transform(IRIS), expected.transform(IRIS))
    vars(actual).update({name: getattr(expected, name) for name in ATTRIBUTES})
    assert_methods_match(actual, expected, IRIS)


def test_public_attributes_determine_state():
    x = (np.c_[IRIS, IRIS[:, 0]] + 1e4).astype(np.float32)
    fitted, copied = PCA(whiten=True).fit(x), PCA()
    vars(copied).update({name: v for name, v in vars(fitted).items() if name[0] != "_"})
    np.testing.assert_array_equal(copied.transform(x), fitted.transform(x))
    np.testing.assert_array_equal(copied.score_samples(x), fitted.score_samples(x))


def test_assigned_mean_supersedes_its_residual():
    pca = PCA(2).fit((IRIS + 1e4).astype(np.float32))
    pca.mean_ = np.zeros(4, np.float32)
    assert not pca.transform(np.zeros((1, 4), np.float32)).any()


@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 0), (np.float32, 1e4)])
def test_whitening_is_zero_beyond_rank(dtype, offset):
    x = (np.c_[IRIS, IRIS[:, 0] + IRIS[:, 1]] + offset).astype(dtype)
    pca = PCA(whiten=True).fit(x)
    assert pca.explained_variance_[4] == 0
    assert np.isfinite(pca.score_samples(x)).all()
    np.testing.assert_allclose(pca.components_ @ pca.components_.T, np.eye(5), atol=1e-5)
    select_components(pca, [4, 0, 3])
    scores = pca.transform(x)
    assert not scores[:, 0].any()
    np.testing.assert_allclose(scores[:, 1:].std(0, ddof=1), 1, rtol=1e-4)


def test_small_components_of_unscaled_columns_are_whitened():
    x = datasets.load_breast_cancer().data.astype(np.float32)
    np.testing.assert_allclose(PCA(whiten=True).fit_transform(x).std(0, ddof=1), 1, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_version_0_1_0_estimator_pickle_loads():
    x = (np.c_[IRIS, IRIS[:, 0]] + 1e4).astype(np.float32)
    # The file contains `PCA(whiten=True).fit(x)`.
    pca = pickle.loads(Path(__file__).with_name("estimator_0_1_0.pickle").read_bytes())
    scores = pca.transform(x)
    assert (
        compute_relative_error(
            scores[:, :4], make_sklearn_pca(4, whiten=True).fit_transform(x.astype(float))
        )
        < 1e-5
    )
    assert not scores[:, 4].any()
    assert vars(pca).keys() == vars(PCA().fit(x)).keys()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("fraction", "expected"), [(0.25, 2), (0.499, 2), (0.5, 3), (0.75, 4)])
def test_explained_fraction_is_strictly_exceeded(fraction, expected, dtype):
    x = np.r_[np.eye(4), -np.eye(4)].astype(dtype)
    assert PCA(fraction).fit(x).n_components_ == expected
    assert (
        decomposition.PCA(fraction, svd_solver="covariance_eigh")
        .fit(
            np.r_[x, np.zeros((1, 4), dtype)]  # Dividing by n - 1 = 8 is exact.
        )
        .n_components_
        == expected
    )


@pytest.mark.parametrize(
    ("x", "n_components"),
    [
        *((IRIS, k) for k in (None, 2, 0.99, "mle")),
        (generate_decaying(1000, 40, dtype=float), 3),
        (generate_decaying(12, 40, dtype=float), 3),
    ],
)
def test_integer_weights_equal_repeated_rows(x, n_components):
    counts = np.arange(len(x)) % 4
    actual, expected = PCA(n_components, whiten=True), make_sklearn_pca(n_components, whiten=True)
    scores = actual.fit_transform(x, sample_weight=counts)
    expected.fit(x.repeat(counts, axis=0))
    assert_close(scores, expected.transform(x))
    for name in ATTRIBUTES:
        assert_close(getattr(actual, name), getattr(expected, name))
    assert_methods_match(actual, expected, x)


def test_mle_counts_weights_as_rows():
    x = np.random.default_rng(0).standard_normal(IRIS.shape) * [1.5, 1.2, 1, 1]
    expected = make_sklearn_pca("mle").fit(x.repeat(100, axis=0)).n_components_
    assert expected > make_sklearn_pca("mle").fit(x).n_components_
    assert PCA("mle").fit(x, sample_weight=100).n_components_ == expected


@pytest.mark.parametrize("scale", [1, 1 / 75, 1e-200])
def test_weights_up_to_one_are_reliability_weights(scale):
    weights = np.random.default_rng(0).random(len(IRIS))
    pca = PCA().fit(IRIS, sample_weight=weights * scale)
    assert_close(pca.get_covariance(), np.cov(IRIS.T, aweights=weights))
    assert pca.n_samples_ == len(IRIS)


def test_fractional_and_integer_weights_mix():
    weights = np.resize([0.25, 3, 0], len(IRIS))
    expected = np.cov(IRIS.T, fweights=np.ceil(weights), aweights=np.minimum(weights, 1))
    assert_close(PCA().fit(IRIS, sample_weight=weights).get_covariance(), expected)


def test_large_weights_do_not_allocate_a_full_basis():
    x = generate_decaying(12, 400, dtype=float)
    pca = PCA().fit(x, sample_weight=1e6)
    assert_close(pca.components_ @ pca.components_.T, np.eye(48))
    assert_close(pca.explained_variance_.sum(), x.var(0).sum() * 12e6 / (12e6 - 1))


def test_pandas_weights_are_positional():
    table = pd.DataFrame(IRIS, columns=list("abcd"), index=range(300, 450))
    counts = pd.Series(np.arange(150) % 4, index=table.index[::-1], dtype="Int64")
    actual = PCA(2).set_output(transform="pandas")
    expected = (
        make_sklearn_pca(2)
        .set_output(transform="pandas")
        .fit(table.iloc[np.arange(150).repeat(counts)])
    )
    scores = actual.fit_transform(table, sample_weight=counts)
    pd.testing.assert_frame_equal(scores, expected.transform(table))
    assert list(actual.feature_names_in_) == list("abcd")


def test_pipeline_routes_weights():
    counts = np.arange(len(IRIS)) % 4
    expected = make_sklearn_pca(2).fit(IRIS.repeat(counts, axis=0)).components_
    pipeline = make_pipeline(PCA(2), RidgeClassifier())
    assert_close(pipeline.fit(IRIS, SPECIES, pca__sample_weight=counts)[0].components_, expected)
    # scikit-learn 1.10 requests `sample_weight` automatically, unless this option is off.
    options = dict.fromkeys({"enable_metadata_auto_requests"} & get_config().keys(), False)
    with config_context(enable_metadata_routing=True, **options):
        pipeline[1].set_fit_request(sample_weight=True)
        with pytest.warns(UserWarning, match="sample_weight"):
            pipeline.fit(IRIS, SPECIES, sample_weight=counts)
        assert_close(pipeline[0].components_, make_sklearn_pca(2).fit(IRIS).components_)
        pipeline[0].set_fit_request(sample_weight=True)
        assert_close(pipeline.fit(IRIS, SPECIES, sample_weight=counts)[0].components_, expected)


@pytest.mark.parametrize("weights", [-np.ones(150), np.full(150, np.nan), np.ones(3)])
def test_invalid_weights_raise(weights):
    with pytest.raises(ValueError, match="sample_weight"):
        PCA().fit(IRIS, sample_weight=weights)


def test_uncentered_ratio_is_about_the_origin(x64):
    pca = jaxpca.fit(IRIS, 2, center=False)
    singular_values = decomposition.TruncatedSVD(2, random_state=0).fit(IRIS).singular_values_
    assert_close(pca.singular_values, singular_values)
    assert_close(pca.explained_variance_ratio, singular_values**2 / (IRIS**2).sum())


def test_invalid_input_raises_descriptive_error():
    with pytest.raises(ValueError, match="n_components=5 must be between 0 and"):
        PCA(5).fit(IRIS)
    with pytest.raises(ValueError, match="'n_components' parameter"):
        PCA(1.5).fit(IRIS)
    pca = PCA()
    with pytest.raises(ValueError, match="NaN at row 0, column 1"):
        pca.fit(np.where(IRIS == 3.5, np.nan, IRIS))
    with pytest.raises(NotFittedError):
        pca.transform(IRIS)
