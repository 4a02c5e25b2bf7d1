"""Frames of pandas, polars and pyarrow, and PyTorch's tensors."""

import datetime
import decimal

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxpca
from jaxpca import select, stream
from tests.compiles import count_compiles
from tests.reference import assert_accurate, compute_reference, generate_decaying

X = generate_decaying(50, 6)
NAMES = ("age", "höhe", "a b", "$x$", "", "7")
ORDER = [4, 2, 0, 5, 1, 3]
TIMESTAMPS = np.random.default_rng(0).integers(0, 200, 50)
EPOCH = 1_700_000_000_123_456_789
LIBRARIES = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "lazy polars": pl.LazyFrame,
    "pyarrow": pa.table,
    "record batch": pa.record_batch,
}
every_library = pytest.mark.parametrize("make_frame", LIBRARIES.values(), ids=LIBRARIES)


def get_columns(x=X, order=range(6)):
    return {NAMES[index]: np.ascontiguousarray(x[:, index]) for index in order}


@every_library
@pytest.mark.parametrize(
    "function",
    [
        jaxpca.transform,
        jaxpca.whiten,
        jaxpca.zca,
        jaxpca.reconstruct,
        jaxpca.reconstruction_error,
        jaxpca.hotelling_t2,
        jaxpca.log_likelihood,
        jaxpca.impute,
    ],
)
def test_columns_are_matched_by_name(function, make_frame):
    pca = jaxpca.fit(make_frame(get_columns()), 3)
    assert pca.feature_names == NAMES
    expected = function(jaxpca.fit(X, 3), X)
    assert_allclose(function(pca, make_frame(get_columns(order=ORDER))), expected, atol=1e-5)
    assert_allclose(function(pca, X), expected, atol=1e-5)


def test_pandas_row_is_matched_by_name():
    frame = pd.DataFrame(get_columns())
    pca, scores = jaxpca.fit_transform(frame, 3)
    assert_allclose(jaxpca.transform(pca, frame.iloc[7, ORDER]), scores[7], atol=1e-5)
    assert_allclose(jaxpca.transform(pca, [frame.iloc[7, ORDER]]), scores[7:8], atol=1e-5)
    with pytest.raises(ValueError, match="Transpose the table"):
        jaxpca.fit(frame.T, sample_axes=1)


@every_library
def test_mixed_boolean_and_numeric_columns_are_accepted(make_frame):
    columns = {"size": X[:, 0].copy(), "flag": X[:, 1] > X[:, 1].mean(), "count": TIMESTAMPS}
    assert_accurate(jaxpca.fit(make_frame(columns)), np.column_stack(list(columns.values())))


def test_default_labels_match_by_name_among_themselves_and_otherwise_by_position():
    pca, scores = jaxpca.fit_transform(pd.DataFrame(X), 3)
    reordered = pd.DataFrame(X)[ORDER]
    for frame in reordered, reordered.rename(columns=str), pd.DataFrame(get_columns()):
        assert_allclose(jaxpca.transform(pca, frame), scores, atol=1e-5)


def test_missing_unknown_and_ambiguous_names_raise():
    frame = pd.DataFrame(get_columns())
    pca = jaxpca.fit(frame, 3)
    with pytest.raises(ValueError, match=r"lacks columns \['age'\] and has the unknown .*'Age'"):
        jaxpca.transform(pca, frame.rename(columns={"age": "Age"}))
    with pytest.raises(ValueError, match=r"has the unknown columns \['label'\]"):
        jaxpca.transform(pca, frame.assign(label=1.0))
    duplicated = frame.set_axis(list("aabcde"), axis=1).astype({"e": "Float32"})
    pca, scores = jaxpca.fit_transform(duplicated, 3)
    assert_allclose(scores, jaxpca.fit_transform(X, 3)[1], atol=1e-5)
    with pytest.raises(ValueError, match="'a' is not unique"):
        jaxpca.transform(pca, duplicated.iloc[:, ::-1])


def test_every_fit_interface_preserves_feature_names(tmp_path):
    frame = pd.DataFrame(get_columns())
    pca = jaxpca.fit(frame, 3)
    jaxpca.save(tmp_path / "model", pca)
    fits = [
        jaxpca.load(tmp_path / "model"),
        jaxpca.truncate(pca, 2),
        jax.jit(lambda pca: pca)(pca),
        jaxpca.fit_missing(frame, 2),
        jaxpca.fit_robust(frame, 2, key=jax.random.key(0))[0],
    ]
    assert [fit.feature_names for fit in fits] == [NAMES] * len(fits)


def test_different_feature_names_do_not_recompile():
    jaxpca.fit_transform(pd.DataFrame(get_columns()), 3)
    with count_compiles() as compiles:
        jaxpca.fit_transform(pd.DataFrame(X, columns=list("uvwxyz")), 3)
    assert not compiles


@every_library
def test_streams_match_batches_by_name(make_frame):
    first, second = make_frame(get_columns(X[:25])), make_frame(get_columns(X[25:], ORDER))
    left, right = (stream.update(stream.init(6), batch) for batch in (first, second))
    states = stream.update(left, second), stream.merge(left, right)
    for pca in jaxpca.fit_batches([first, second]), *map(stream.finalize, states):
        assert pca.feature_names == NAMES
        assert_accurate(pca, X, tolerance_factor=10)
    with pytest.raises(ValueError, match="batch 1 lacks columns"):
        jaxpca.fit_batches([first, make_frame(get_columns(order=range(5)))])


def test_weights_are_aligned_with_the_index():
    frame = pd.DataFrame(get_columns(), index=[f"row {i}" for i in range(50)])
    weights = np.linspace(0, 1, 50) ** 4
    series = pd.Series(weights, frame.index).iloc[::-1]
    assert_accurate(jaxpca.fit(frame, 3, weights=series), X, weights=weights)
    assert_accurate(jaxpca.fit_missing(frame, 2, weights=series), X, weights=weights)
    state = stream.update(stream.init(6), frame, weights=series)
    assert_accurate(stream.finalize(state), X, tolerance_factor=10, weights=weights)
    expected = compute_reference(X, weights=weights)
    assert_allclose(jaxpca.center(frame, weights=series)[1], expected.mean, atol=1e-5)
    analysis = select.parallel_analysis(frame, key=jax.random.key(0), weights=series)
    assert_allclose(analysis.deviations, expected.deviations, rtol=1e-4)
    with pytest.raises(ValueError, match="weights lacks the row label 'row 0'"):
        jaxpca.fit(frame, 3, weights=pd.Series(weights))
    with pytest.raises(ValueError, match="duplicates"):
        jaxpca.fit(frame, 3, weights=series.set_axis(["row 0"] * 50))


DAYS = [datetime.datetime(2020, 1, day) for day in (1, 2, 4)]
DURATIONS = [day - DAYS[0] for day in DAYS]


@every_library
@pytest.mark.parametrize("column", [DAYS, [d.date() for d in DAYS], DURATIONS, list("123")])
def test_date_duration_and_string_errors_name_column(column, make_frame):
    with pytest.raises(TypeError, match=r"column 1 \('other'\) of x"):
        jaxpca.fit(make_frame({"number": [1.0, 2.0, 5.0], "other": column}))


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"other": pd.Categorical([1, 2, 2])}),
        pd.DataFrame({"other": pd.period_range("2020", periods=3, freq="D")}),
        pd.DataFrame({"other": [1j, 2, 3]}),
        pl.DataFrame({"other": pl.Series(list("122"), dtype=pl.Categorical)}),
        pl.DataFrame({"other": np.ones((3, 2))}),
        pa.table({"other": pa.array([1.0, None, 2.0]).dictionary_encode()}),
    ],
)
def test_categorical_and_unsupported_dtype_errors_name_column(frame):
    with pytest.raises(TypeError, match=r"column 0 \('other'\) of x"):
        jaxpca.fit(frame)


@every_library
def test_nulls_become_nan_and_errors_name_column(make_frame):
    columns = {
        "flag": [True, False, None, True],
        "count": [1, None, 3, 4],
        "price": [decimal.Decimal("1.5"), decimal.Decimal("2.0"), decimal.Decimal("0.5"), None],
    }
    with pytest.raises(ValueError, match=r"NaN at row 1, column 1 \('count'\)"):
        jaxpca.fit(make_frame(columns))
    expected = np.array([[1, 1, 1.5], [0, np.nan, 2], [np.nan, 3, 0.5], [1, 4, np.nan]])
    pca = jaxpca.fit(X[:, :3], 2)
    assert_array_equal(jaxpca.impute(pca, make_frame(columns)), jaxpca.impute(pca, expected))


@pytest.mark.parametrize("with_float_columns", [False, True])
@pytest.mark.parametrize(
    "make_frame",
    [*LIBRARIES.values(), lambda columns: pd.DataFrame(columns).convert_dtypes()],
    ids=[*LIBRARIES, "nullable pandas"],
)
def test_timestamps_preserve_low_order_digits(make_frame, with_float_columns):
    if with_float_columns and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("no NumPy dtype holds both int64 and float64 on this platform")
    other = X[:, 0].astype(float) * 50 if with_float_columns else TIMESTAMPS[::-1].copy()
    pca, scores = jaxpca.fit_transform(make_frame({"time": TIMESTAMPS + EPOCH, "other": other}))
    expected = compute_reference(np.column_stack([TIMESTAMPS, other]))
    assert_accurate(pca, expected)
    assert_allclose(scores.std(0, ddof=1), expected.deviations, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_pytorch_tensors_are_accepted(dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(X, dtype=getattr(torch, dtype), requires_grad=True)
    values = tensor.detach().double().numpy()
    for x in tensor, list(tensor):
        assert_accurate(jaxpca.fit(x, 3), values)
    weights = abs(tensor[:, 0])
    assert_accurate(jaxpca.fit(tensor, 3, weights=weights), values, weights=abs(values[:, 0]))
    assert_accurate(jaxpca.fit_batches(tensor.split(20), 3), values, tolerance_factor=10)


def test_integer_labels_of_other_columns_raise():
    frame = pd.DataFrame(np.random.default_rng(0).standard_normal((20, 5)))
    with pytest.raises(ValueError, match="lacks columns"):
        jaxpca.transform(jaxpca.fit(frame[[0, 1, 2, 3]], 2), frame[[4, 2, 1, 0]])


def test_align_matches_columns_by_name():
    components = pd.DataFrame([[0.8, -0.6]], columns=["a", "b"])
    aligned = jaxpca.align(components, components[["b", "a"]])
    np.testing.assert_allclose(aligned, components, rtol=1e-6)


def test_int128_columns_keep_their_digits():
    frame = pl.DataFrame({"a": pl.Series([2**60, 2**60 + 2, 2**60 + 4], dtype=pl.Int128)})
    np.testing.assert_allclose(jaxpca.fit(frame).deviations, [2])
