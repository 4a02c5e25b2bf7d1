"""A fit over any iterable of batches."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxpca._arrays.control_flow import fetch_value, is_tracing
from jaxpca._arrays.namespace import use_numpy
from jaxpca._backends.dispatch import get_default_backend
from jaxpca._core.result import PCA, with_feature_names
from jaxpca._inputs import conversion, validation
from jaxpca._inputs.extras import require_extra
from jaxpca._inputs.tables import FeatureNames, Table
from jaxpca.stream._state import (
    MIN_WEIGHT,
    State,
    check_options,
    finalize,
    init,
    update,
    validate_batch,
)

# Each update refactorizes the state with the new rows, so a chunk should have several times the
# state's rows, up to this many entries. Above 32 MB, glibc would mmap new pages for each chunk.
_CHUNK_ENTRIES = 7 * 2**20
_MIN_CHUNK_ROWS = 2048


def fit_batches(
    iterable: Iterable[Any],
    n_components: int | None = None,
    *,
    center: bool = True,
    scale: bool = False,
    rank: int | None = None,
    weighted: bool = False,
    progress: bool = False,
) -> PCA:
    """`fit` on the rows of all the `(..., d)` batches, in one pass, on the host.

    Batches may have any sizes: they are regrouped, so at most one shape is compiled.
    With `weighted`, each item is a pair of a batch and its `(...)` weights or mask.
    `rank` bounds the memory, as in `stream.init`. `progress` shows a bar.

    >>> x = np.random.default_rng(0).normal(size=(100, 4))
    >>> int(jaxpca.fit_batches(np.array_split(x, 7), 2).n_samples)
    100
    """
    if len(getattr(iterable, "shape", ())) == 2:
        raise TypeError("iterable is one array. Pass it to jaxpca.fit, which reads it in blocks.")
    if validation.check_flag(progress, "progress"):
        with require_extra("progress"):
            from tqdm import tqdm
        iterable = tqdm(iterable, unit="batch")
    reader = _BatchReader(
        validation.check_flag(weighted, "weighted"), validation.check_flag(scale, "scale")
    )
    batches = map(reader.read, iterable)
    first_batch = next(batches, None)
    if first_batch is None:
        raise ValueError("iterable gave no batches. If it is a generator, it may be exhausted.")
    d = first_batch[0].shape[1]
    # The iterable is the caller's code, which must not run with NumPy active.
    uses_numpy = get_default_backend().shares_host_memory and not is_tracing()
    with use_numpy(uses_numpy):
        state = _cast_state(init(d, rank=rank), np.dtype(np.float32))
    check_options(state, n_components, center, scale)
    # The cost of an update is linear in its row count if exact, and quadratic at bounded rank.
    target_row_count = max(20 * d, _MIN_CHUNK_ROWS) if state.rank == d else max(4 * state.rank, 256)
    chunk_row_count, n = max(min(target_row_count, _CHUNK_ENTRIES // d), 2 * state.rank), 0
    chunks = _regroup_batches(itertools.chain([first_batch], batches), chunk_row_count)
    for chunk, weights, decay in _normalize_weights(chunks):
        row_count = int(np.count_nonzero(weights))
        n += row_count
        state = _cast_state(
            state, np.promote_types(state.status.dtype, conversion.get_working_dtype(chunk.dtype))
        )
        with use_numpy(uses_numpy):
            if uses_numpy:  # which needs no padding
                chunk, weights = chunk[:row_count], weights[:row_count] if weighted else None
            state = update(state, chunk, weights=weights, decay=decay)
    conversion.check_scalable(Table(np.atleast_2d(reader.magnitudes), reader.feature_names))
    if n:
        n_components = min(validation.check_n_components(n_components, (n, d)), state.rank)
    with use_numpy(uses_numpy):
        pca = finalize(state, n_components, center=center, scale=scale)
    return with_feature_names(jax.device_put(pca), reader.feature_names)


def _cast_state(state: State, dtype: np.dtype) -> State:
    return jax.tree.map(lambda leaf: leaf.astype(dtype, copy=False), state)


@dataclass
class _BatchReader:
    """Checks each batch, and matches its columns to those of the earlier ones."""

    weighted: bool
    scale: bool
    batch_count: int = 0
    n_features: int | None = None
    magnitudes: Any = 0  # with `scale`, the largest of each column
    feature_names: FeatureNames | None = None

    def read(self, item: Any) -> tuple[np.ndarray, np.ndarray]:
        """The `(m, d)` rows of positive weight, and their weights."""
        name, is_sequence = f"batch {self.batch_count}", isinstance(item, tuple | list)
        if self.weighted and not (is_sequence and len(item) == 2):
            raise TypeError(f"weighted is True, but {name} is not a pair of rows and weights.")
        if not self.weighted and is_sequence and any(np.ndim(part) > 1 for part in item[:1]):
            raise TypeError(
                f"{name} is a sequence of arrays. Pass the features without the labels, or pass "
                "weighted=True if they are weights."
            )
        values, weights = item if self.weighted else (item, None)
        table = conversion.validate_dense_input(values, name, self.feature_names)
        weights = validation.check_weights(weights, table, allow_empty=True)
        batch = rows = fetch_value(table.values)
        if batch.ndim > 2:
            rows = batch.reshape(math.prod(batch.shape[:-1]), batch.shape[-1])
        rows = validate_batch(rows, self.n_features, None, name).values
        validation.check_finite(batch, weights, name, table.feature_names)
        self.batch_count, self.n_features = self.batch_count + 1, rows.shape[1]
        self.feature_names = self.feature_names or table.feature_names
        if weights is not None:
            weights = fetch_value(weights).reshape(-1)
            rows, weights = rows[weights > 0], weights[weights > 0].astype(float)
        if self.scale and rows.dtype.kind == "f":
            self.magnitudes = np.maximum(self.magnitudes, abs(rows).max(0, initial=0))
        return rows, np.ones(len(rows)) if weights is None else weights


def _normalize_weights(
    chunks: Iterator[tuple[np.ndarray, np.ndarray]],
) -> Iterator[tuple[np.ndarray, Any, float]]:
    """Divide by the largest weight so far, and yield the decay that does so to earlier chunks."""
    scale = 0.0
    for chunk, weights in chunks:
        # A power of four has an exact square root, so decays add no rounding.
        previous, scale = scale, max(scale, 4.0 ** (math.log2(weights.max()) // 2))
        weights = np.where(weights > 0, np.maximum(weights / scale, MIN_WEIGHT), 0)
        yield chunk, weights, max(previous / scale, MIN_WEIGHT)


def _regroup_batches(
    batches: Iterator[tuple[np.ndarray, np.ndarray]], chunk_row_count: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield one reused buffer of `chunk_row_count` rows, and weights that are 0 for padding."""
    chunk, chunk_weights, filled_count = None, np.zeros(chunk_row_count), 0
    for batch, weights in batches:
        if chunk is None or batch.dtype != chunk.dtype:
            # A common dtype could round either side.
            if chunk is not None and filled_count:
                yield chunk, chunk_weights * (np.arange(chunk_row_count) < filled_count)
            chunk, filled_count = np.zeros((chunk_row_count, batch.shape[1]), batch.dtype), 0
        while len(batch):
            copy_count = min(chunk_row_count - filled_count, len(batch))
            target = slice(filled_count, filled_count + copy_count)
            chunk[target], batch = batch[:copy_count], batch[copy_count:]
            chunk_weights[target], weights = weights[:copy_count], weights[copy_count:]
            filled_count = (filled_count + copy_count) % chunk_row_count
            if not filled_count:
                yield chunk, chunk_weights
    if chunk is not None and filled_count:
        yield chunk, chunk_weights * (np.arange(chunk_row_count) < filled_count)
