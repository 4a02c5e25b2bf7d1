"""Fits as `.npz` files without pickle. docs/analysis.md describes the format."""

import json
import os
from dataclasses import fields, replace
from typing import IO, Any

import jax
import numpy as np

from jaxpca._arrays.control_flow import fetch_value, is_traced
from jaxpca._core.archive import Arrays, decode_names, encode_json, read_archive, write_archive
from jaxpca._core.result import PCA, check_pca
from jaxpca._core.serialization import require_x64
from jaxpca._core.status import Status
from jaxpca.kernel import RBF, Cosine, KernelPCA, Linear, Polynomial

_BUILT_IN_KERNELS = {
    kernel_type.__name__: kernel_type for kernel_type in (RBF, Polynomial, Cosine, Linear)
}

# The float arrays of the format, with a letter or a size for each axis. A change here needs a new
# version. The first of each gives the dtype and the batch axes.
_PCA_AXES: dict[str, tuple[str | int, ...]] = {
    "components": ("k", "d"),
    "deviations": ("k",),
    "error": ("k",),
    "noise_floor": ("k",),
    "scale": ("d",),
    "mean_parts": (3, "d"),
    "n_samples": (),
    "effective_n_samples": (),
    "total_deviation": (),
    "residual_deviation": (),
    "status": (),
}
_KERNEL_AXES: dict[str, tuple[str | int, ...]] = {
    "basis": ("m", "d"),
    "coefficients": ("m", "k"),
    "column_means": ("m",),
    "deviations": ("k",),
    "mean_parts": (3, "d"),
    "n_samples": (),
    "status": (),
}


def save(path: str | os.PathLike[str] | IO[bytes], pca: PCA | KernelPCA) -> None:
    """Write a fit, a kernel fit or a stack of them to exactly `path`, or to a binary file object.

    A file that is already at `path` is replaced only once the new one is complete.

    >>> import io
    >>> jaxpca.save(io.BytesIO(), jaxpca.fit([[0.0, 1.0], [2.0, 1.0], [4.0, 1.0]], 1))
    """
    write_archive(path, lambda: _convert_to_arrays(pca))


def load(path: str | os.PathLike[str] | IO[bytes]) -> Any:
    """Read the `PCA` or `KernelPCA` that `save` wrote, bit for bit. float64 needs x64.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = f"{directory}/model.npz"
    ...     jaxpca.save(path, jaxpca.fit([[0.0, 1.0], [2.0, 1.0], [4.0, 1.0]], 1))
    ...     jaxpca.load(path)
    PCA(n_components=1, n_features=2, dtype=float32, explained=100.0%)
    """
    version, arrays = read_archive(path)
    if "stream" in arrays:
        raise ValueError(f"{path} holds a stream. Read it with jaxpca.stream.load.")
    try:
        model = _build_model(_migrate_version_1(arrays) if version == 1 else arrays)
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}. Save the fit again.") from error
    if model.status.dtype == np.float64:
        require_x64(f"{path} holds a fit")
    return jax.device_put(model)


def _convert_to_arrays(model: Any) -> Arrays:
    if not isinstance(model, KernelPCA):
        check_pca(model, stacked=True)
    if is_traced(model):
        raise TypeError("save runs on the host. Return pca from the traced function first.")
    if isinstance(model, KernelPCA):
        arrays = _convert_kernel(model.kernel)
        arrays |= {name: fetch_value(getattr(model, name)) for name in _KERNEL_AXES}
    else:
        if model.effective_n_samples is None:
            model = replace(model, effective_n_samples=model.n_samples)
        arrays = {name: fetch_value(getattr(model, name)) for name in _PCA_AXES}
    arrays["feature_names"] = encode_json(model.feature_names)
    try:
        _build_model(arrays)
    except ValueError as error:
        raise ValueError(f"pca cannot be saved: {error}. Pass the result of a fit.") from error
    return arrays


def _convert_kernel(kernel: Any) -> Arrays:
    name = type(kernel).__name__
    if _BUILT_IN_KERNELS.get(name) is not type(kernel):
        raise ValueError(
            "pca has a kernel function of its own, which cannot be saved without pickle. "
            f"The kernels that can are {', '.join(_BUILT_IN_KERNELS)}."
        )
    parameters = dict(vars(kernel))
    description = {"name": name, "degree": parameters.pop("degree", None)}
    return {"kernel": encode_json(description)} | jax.tree.map(fetch_value, parameters)


def _migrate_version_1(arrays: Arrays) -> Arrays:
    """Version 1 has no names, and counts each row of positive weight as one."""
    added_arrays = {"feature_names": encode_json(None)}
    if "n_samples" in arrays:
        added_arrays["effective_n_samples"] = arrays["n_samples"]
    return arrays | added_arrays


def _build_model(arrays: Arrays) -> PCA | KernelPCA:
    """The model, of NumPy arrays. `ValueError` is raised if `arrays` is not a valid model."""
    if "kernel" not in arrays:
        values = _select_arrays(arrays, _PCA_AXES)
        *batch, k, d = values["components"].shape
        values["coupling"] = np.zeros((*batch, k, k), values["status"].dtype)
        return PCA(**values, feature_names=decode_names(arrays, d))
    description = json.loads(arrays["kernel"].tobytes())
    if not isinstance(description, dict) or str(description.get("name")) not in _BUILT_IN_KERNELS:
        raise ValueError("its kernel is unknown")
    kernel_type: Any = _BUILT_IN_KERNELS[description["name"]]
    names = [parameter.name for parameter in fields(kernel_type)]
    values = _select_arrays(arrays, _KERNEL_AXES | {name: () for name in names if name != "degree"})
    if "degree" in names and not isinstance(
        values.setdefault("degree", description.get("degree")), int
    ):
        raise ValueError("its degree is not an integer")
    kernel = kernel_type(**{name: values.pop(name) for name in names})
    return KernelPCA(
        kernel, **values, feature_names=decode_names(arrays, values["basis"].shape[-1])
    )


def _select_arrays(arrays: Arrays, axes: dict[str, tuple[str | int, ...]]) -> dict[str, Any]:
    """The arrays that `axes` names, checked, and in the native byte order."""
    if missing := [name for name in axes if name not in arrays]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    first_name = next(iter(axes))
    first_array = arrays[first_name]
    if first_array.ndim < 2 or first_array.dtype.name not in ("float32", "float64"):
        raise ValueError(f"{first_name} is {first_array.dtype}{list(first_array.shape)}")
    sizes: dict[str | int, int] = {3: 3}
    for name, labels in axes.items():
        array = arrays[name]
        for label, size in zip(labels[::-1], array.shape[::-1], strict=False):
            sizes.setdefault(label, size)
        expected = [*first_array.shape[:-2], *(sizes.get(label, label) for label in labels)]
        if list(array.shape) != expected or array.dtype.name != first_array.dtype.name:
            raise ValueError(
                f"{name} is {array.dtype}{list(array.shape)}, not {first_array.dtype}{expected}"
            )
    if not np.isin(arrays["status"], list(Status)).all():
        raise ValueError("its status is unknown")
    return {name: arrays[name].astype(first_array.dtype.name, copy=False) for name in axes}
