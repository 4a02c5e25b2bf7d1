"""Saved models load bit-identically or raise an error."""

import io
import os
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxpca
from tests.reference import assert_accurate, compute_reference, generate_decaying

X = generate_decaying(20, 4, dtype=float) + 1e8


@pytest.fixture
def path(tmp_path):
    """A file that contains a fit of `X`."""
    jaxpca.save(tmp_path / "model", jaxpca.fit(X, 2, scale=True))
    return tmp_path / "model"


def assert_same(a, b):
    jax.tree.map(lambda p, q: np.testing.assert_array_equal(p, q, strict=True), a, b)


def rewrite_archive(path, **changes):
    with np.load(path) as archive:
        arrays = {**archive, **changes}
    with path.open("wb") as file:
        np.savez(file, **{name: array for name, array in arrays.items() if array is not None})


def test_transforms_are_bit_identical(path):
    pca, loaded = jaxpca.fit(X, 2, scale=True), jaxpca.load(str(path))
    assert_same(loaded, pca)
    for function in (jaxpca.transform, jaxpca.zca, jaxpca.log_likelihood):
        assert function(loaded, X).tobytes() == function(pca, X).tobytes()
    assert os.listdir(path.parent) == ["model"]


def test_save_and_load_accept_file_objects(path):
    pca, buffer = jaxpca.load(path), io.BytesIO()
    jaxpca.save(buffer, pca)
    assert_same(jaxpca.load(io.BytesIO(buffer.getvalue())), pca)
    with path.open("rb") as file:
        assert_same(jaxpca.load(file), pca)
        assert not file.closed


def test_batched_fit_preserves_failed_elements(path):
    stack = jax.vmap(jaxpca.fit)(np.stack([X - 1e8, X * np.nan]).astype(np.float32))
    jaxpca.save(path, stack)
    assert_same(jaxpca.load(path).components, stack.components)
    with pytest.raises(ValueError, match="first at index 1"):
        jaxpca.check(jaxpca.load(path))


def test_float64_is_never_rounded(path):
    with jax.enable_x64():
        pca = jaxpca.fit(X, 2)
    jaxpca.save(path, pca)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jaxpca.load(path)
    with jax.enable_x64():
        assert_same(jaxpca.load(path), pca)


@pytest.mark.parametrize(
    "build",
    [
        lambda: jaxpca.fit(X, 2),
        lambda: jaxpca.stream.update(jaxpca.stream.init(4), X),
        lambda: jaxpca.layers.Whitening().init(4),
    ],
    ids=["fit", "stream", "layer"],
)
def test_float64_pickle_is_never_rounded(build):
    single = build()
    assert_same(pickle.loads(pickle.dumps(single)), single)
    with jax.enable_x64():
        double = build()
        assert_same(pickle.loads(pickle.dumps(double)), double)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        pickle.loads(pickle.dumps(double))


def test_version_1_file_loads():
    """The file contains `fit(x + 1e8, 1, scale=True)`, in float32."""
    x = np.array([[2.5, 2.4], [0.5, 0.7], [2.2, 2.9], [1.9, 2.2], [3.1, 3.0], [1.7, 1.6]])
    s, v, mean, scale = compute_reference(x, scale=True)
    pca = jaxpca.load(Path(__file__).with_name("saved_version_1.npz"))
    expected = (x - mean) / scale @ abs(v[:1].T) / s[0]
    np.testing.assert_allclose(jaxpca.whiten(pca, x + 1e8), expected, atol=1e-6)
    np.testing.assert_allclose(pca.noise_variance, s[1] ** 2, rtol=1e-4)
    assert pca.feature_names is None
    assert pca.effective_n_samples == 6


def test_version_0_1_0_pickles_load():
    """The file contains a fit, a stream and a layer's state, each of the first three rows."""
    x = np.float32([[2.5, 2.4], [0.5, 0.7], [2.2, 2.9], [1.9, 2.2], [3.1, 3.0], [1.7, 1.6]])
    pca, stream, state = pickle.loads(Path(__file__).with_name("states_0_1_0.pickle").read_bytes())
    assert_accurate(pca, x[:3])
    assert jaxpca.select.by_variance(pca, 0.5) == 1
    assert_accurate(
        jaxpca.stream.finalize(jaxpca.stream.update(stream, x[3:])), x, tolerance_factor=10
    )
    whitened = jaxpca.layers.Whitening().apply(state, x[:3], training=False)[0]
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(2), atol=1e-3)


def test_non_native_byte_order_loads(path):
    pca = jaxpca.load(path)
    rewrite_archive(
        path, components=np.asarray(pca.components).astype(np.dtype("f4").newbyteorder())
    )
    assert_same(jaxpca.load(path), pca)


def test_truncated_files_are_rejected(path):
    contents = path.read_bytes()
    for size in range(0, len(contents), 37):
        path.write_bytes(contents[:size])
        with pytest.raises(ValueError, match="truncated"):
            jaxpca.load(path)


def test_corrupted_byte_never_alters_loaded_fit(path):
    pca, contents, rejected_count = jaxpca.load(path), path.read_bytes(), 0
    for i in range(0, len(contents), 7):
        path.write_bytes(contents[:i] + bytes([contents[i] ^ 0x41]) + contents[i + 1 :])
        try:
            assert_same(jaxpca.load(path), pca)
        except ValueError:
            rejected_count += 1
    assert rejected_count > len(contents) / 14


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"jaxpca_format": 3}, "version 3, newer .* Upgrade"),
        ({"jaxpca_format": None}, "not one that jaxpca.save wrote"),
        ({"scale": None}, "lacks scale"),
        ({"scale": np.ones(3, np.float32)}, r"scale is float32\[3\], not float32\[4\]"),
        ({"scale": np.ones(4)}, "scale is float64"),
        ({"scale": np.array([{}])}, "not an .npz file of numbers"),
        ({"status": np.float32(99)}, "status is unknown"),
        ({"feature_names": np.frombuffer(b'["a"]', np.uint8)}, "feature_names is not valid"),
    ],
)
def test_unrecognized_files_are_rejected(path, changes, message):
    rewrite_archive(path, **changes)
    with pytest.raises(ValueError, match=message):
        jaxpca.load(path)


def test_failed_write_preserves_existing_file(path, monkeypatch):
    def raise_disk_full(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        jaxpca.save(path, jaxpca.load(path))
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == ["model"]


def test_save_preserves_links_and_permissions(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    path.chmod(0o640)
    jaxpca.save(link, jaxpca.truncate(jaxpca.load(path), 1))
    assert jaxpca.load(path).n_components == 1
    assert path.stat().st_mode & 0o777 == 0o640


def test_invalid_arguments_raise_descriptive_error(path):
    pca = jaxpca.load(path)
    with pytest.raises(TypeError, match="comes first"):
        jaxpca.save(pca, path)
    with pytest.raises(TypeError, match="on the host"):
        jax.jit(lambda pca: jaxpca.save(path, pca))(pca)
    with pytest.raises(FileNotFoundError, match="directory does not exist"):
        jaxpca.save(path.parent / "nowhere" / "model", pca)
    with pytest.raises(FileNotFoundError):
        jaxpca.load(path.parent / "nothing")
