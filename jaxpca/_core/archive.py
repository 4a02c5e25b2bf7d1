"""Versioned `.npz` files of named arrays, written atomically and read without pickle."""

import json
import os
import shutil
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from jaxpca._inputs.tables import FeatureNames

Arrays = dict[str, np.ndarray]

_VERSION_KEY, _VERSION = "jaxpca_format", 2


def write_archive(path: Any, get_arrays: Callable[[], Arrays]) -> None:
    """`get_arrays` is called once `path` is known to be of a valid type."""
    target = path if hasattr(path, "write") else _check_path(path).resolve()
    arrays: dict[str, Any] = {_VERSION_KEY: np.asarray(_VERSION), **get_arrays()}
    if not isinstance(target, Path):
        np.savez(target, **arrays)
        return
    if not target.parent.is_dir():
        raise FileNotFoundError(f"path is {path}, but its directory does not exist. Create it.")
    temporary_path = target.with_name(f".jaxpca-{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if target.is_file():
                shutil.copymode(target, temporary_path)
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_archive(path: Any) -> tuple[int, Arrays]:
    """The format version, and the arrays."""
    with nullcontext(path) if hasattr(path, "read") else _check_path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                version = np.asarray(archive.get(_VERSION_KEY, 0)).item()
                is_supported_version = version in range(1, _VERSION + 1)
                arrays = {
                    name: np.asarray(archive[name]) for name in archive if is_supported_version
                }
        # A corrupt file raises one of many exception types in zipfile and NumPy's parser.
        except Exception as error:
            raise ValueError(
                f"{path} is truncated, damaged or not an .npz file of numbers ({error})."
            ) from error
    if isinstance(version, int) and version > _VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than the version {_VERSION} that this "
            "release reads. Upgrade jaxpca."
        )
    if not is_supported_version:
        raise ValueError(f"{path} is an .npz file, but not one that jaxpca.save wrote.")
    return int(version), arrays


def _check_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"path is {path!r:.60}, but must be a file name or a binary file, and comes first."
        )
    return Path(path)


def encode_json(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def decode_names(arrays: Arrays, n_features: int) -> FeatureNames | None:
    """The entry `feature_names`. `ValueError` is raised if it is missing or invalid."""
    if "feature_names" not in arrays:
        raise ValueError("it lacks feature_names")
    names = json.loads(arrays["feature_names"].tobytes())
    if names is None:
        return None
    is_valid = isinstance(names, list) and all(isinstance(name, str | int) for name in names)
    if not is_valid or len(names) != n_features:
        raise ValueError(f"feature_names is not valid: expected {n_features} strings or integers")
    return tuple(names)
