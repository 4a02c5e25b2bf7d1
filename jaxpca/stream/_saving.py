"""Streams as `.npz` files, from which they can be resumed."""

import os
from dataclasses import replace
from functools import partial
from typing import IO

import jax
import numpy as np

from jaxpca._arrays.control_flow import fetch_value, is_traced
from jaxpca._core.archive import Arrays, decode_names, encode_json, read_archive, write_archive
from jaxpca._core.serialization import name_leaves, require_x64
from jaxpca.stream._state import State, build_empty_state, check_state


def save(path: str | os.PathLike[str] | IO[bytes], state: State) -> None:
    """Write a stream to exactly `path`, as `jaxpca.save` writes a fit.

    >>> import io
    >>> jaxpca.stream.save(io.BytesIO(), jaxpca.stream.init(3))
    """

    def convert_to_arrays() -> Arrays:
        check_state(state, "state")
        if is_traced(state):
            raise TypeError("save runs on the host. Return state from the traced function first.")
        arrays = jax.tree.map(fetch_value, name_leaves(state))
        shape = np.array([state.rank, state.n_features])
        return {"stream": shape, "feature_names": encode_json(state.feature_names), **arrays}

    write_archive(path, convert_to_arrays)


def load(path: str | os.PathLike[str] | IO[bytes]) -> State:
    """Read what `save` wrote, bit for bit. A float64 stream needs x64 to be enabled.

    >>> import io
    >>> file = io.BytesIO()
    >>> jaxpca.stream.save(file, jaxpca.stream.init(3))
    >>> jaxpca.stream.load(io.BytesIO(file.getvalue()))
    State(n_features=3, rank=3)
    """
    arrays = read_archive(path)[1]
    if "stream" not in arrays:
        raise ValueError(f"{path} holds no stream. If it holds a fit, read it with jaxpca.load.")
    try:
        state = _build_state(arrays)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}. Save the stream again.") from error
    if state.status.dtype == np.float64:
        require_x64(f"{path} holds a stream")
    return jax.device_put(state)


def _build_state(arrays: Arrays) -> State:
    (rank, d), dtype = arrays["stream"].tolist(), arrays["status"].dtype.name
    template = jax.eval_shape(partial(build_empty_state, d, rank, np.dtype(np.float32)))
    leaves = []
    for name, expected in name_leaves(template).items():
        array = arrays[name]
        if array.shape != expected.shape or array.dtype.name != dtype or array.dtype.kind != "f":
            raise ValueError(f"{name} is {array.dtype}{list(array.shape)}")
        leaves.append(array.astype(dtype, copy=False))
    state = jax.tree.unflatten(jax.tree.structure(template), leaves)
    return replace(state, feature_names=decode_names(arrays, d))
