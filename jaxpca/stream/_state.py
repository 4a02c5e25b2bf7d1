"""The state of a stream, and the four functions on it."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxpca._arrays.control_flow import (
    define_custom_jvp,
    fetch_value,
    is_concrete,
    is_traced,
    recompute_where,
    select_tree,
)
from jaxpca._arrays.namespace import is_numpy_active, xp
from jaxpca._arrays.safe_math import safe_divide, safe_hypot, safe_sqrt
from jaxpca._arrays.sharding import with_automatic_axes
from jaxpca._backends.compilation import ProgramSize, jit_within_budget
from jaxpca._core.fit import Settings, check_solver, fit_operator, raise_if_failed
from jaxpca._core.result import PCA, with_feature_names
from jaxpca._core.serialization import reduce_with_x64_check
from jaxpca._core.status import Status, raise_for_status
from jaxpca._inputs import conversion, validation
from jaxpca._inputs.conversion import PreparedInput
from jaxpca._inputs.tables import FeatureNames, Table, find_column_order
from jaxpca._linalg.qr import compute_r_factor
from jaxpca._statistics.scatter import MIN_FEATURES, ScatterAccumulator, accumulate_batch
from jaxpca._statistics.sufficient_statistics import (
    Batch,
    SufficientStatistics,
    build_operator_from_statistics,
    compute_batch_statistics,
    create_empty_statistics,
    decay_statistics,
    merge_moments,
    merge_statistics,
    stack_statistics,
)
from jaxpca.solvers import Auto, Solver
from jaxpca.solvers.base import MAX_SIDE

# Two-level summation: rounding error accumulates over updates, and a small batch could be lost
# entirely. An exact stream accumulates at least this many in `recent`, then flushes to `settled`.
_MIN_UPDATES_PER_FLUSH = 256
# With weights from this to its reciprocal, sums over 1e12 rows and their low parts fit float32.
MIN_WEIGHT = 1e-25


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class State:
    """The sufficient statistics of the rows so far: a pytree whose shapes never change."""

    recent: SufficientStatistics
    settled: SufficientStatistics | None  # None if the rank is bounded
    # The scatter that is in neither factor; only for exact streams of at least `MIN_FEATURES`.
    squares: ScatterAccumulator | None
    gathered: Array  # updates in `recent`
    status: Array
    # Those of the first table among the batches.
    feature_names: FeatureNames | None = field(default=None, metadata={"static": True})

    @property
    def n_features(self) -> int:
        return self.recent.factor.shape[-1]

    @property
    def rank(self) -> int:
        return self.recent.factor.shape[-2]

    @property
    def n_samples(self) -> Array:
        """The number of rows of positive weight."""
        count = self.recent.n_samples.sum(-1)
        return count if self.settled is None else count + self.settled.n_samples.sum(-1)

    @property
    def discarded_variance(self) -> Array:
        """The variance that a bounded rank has truncated. It bounds each variance's error."""
        return safe_divide(self.recent.discarded, safe_sqrt(self.recent.degrees_of_freedom)) ** 2

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_with_x64_check(self, vars(self))

    def __repr__(self) -> str:
        return f"State(n_features={self.n_features}, rank={self.rank})"


def init(n_features: int, *, rank: int | None = None) -> State:
    """An empty stream: exact in `O(d²)` memory, or of bounded `rank` in `O(rank · d)`.

    >>> jaxpca.stream.init(1000, rank=20)
    State(n_features=1000, rank=20)
    """
    d = validation.check_integer(n_features, "n_features", 1)
    rank = d if rank is None else min(validation.check_integer(rank, "rank", 1), d)
    if rank > MAX_SIDE:
        raise ValueError(
            f"This stream needs a {rank} x {d} matrix, {4 * rank * d / 1e9:,.0f} GB of memory, "
            f"and the limit is {MAX_SIDE} rows. Pass a smaller rank for an online SVD."
        )
    return build_empty_state(d, rank, conversion.get_working_dtype(np.float64))


def build_empty_state(d: int, rank: int, dtype: np.dtype) -> State:
    flushed = create_empty_statistics(d, d, dtype) if rank == d else None
    scatter = ScatterAccumulator.create_empty(d, dtype) if rank == d >= MIN_FEATURES else None
    zeros = xp.zeros((), dtype), xp.zeros((), dtype)
    return State(create_empty_statistics(rank, d, dtype), flushed, scatter, *zeros)


def update(state: State, batch: Any, *, weights: Any = None, decay: float | Array = 1.0) -> State:
    """Add the `(m, d)` rows of `batch`, after multiplying all earlier weights by `decay`.

    The first table's column names are kept, and later tables are matched to them.

    >>> state = jaxpca.stream.update(jaxpca.stream.init(3), jnp.eye(5, 3))
    >>> int(state.n_samples)
    5
    """
    check_state(state, "state")
    table = validate_batch(batch, state.n_features, state.feature_names, "batch")
    batch, feature_names = table.values, state.feature_names or table.feature_names
    weights = validation.check_weights(weights, table, allow_empty=True)
    decay = validation.check_number(decay, "decay", 0, 1)
    dtype = state.status.dtype
    _check_weight_range(weights, dtype)
    if len(batch) == 0:
        batch, weights = np.zeros((1, state.n_features), dtype), np.zeros(1, dtype)
    data = conversion.prepare_input(
        batch, weights, dtype=dtype, rescale_weights=False, allow_numpy=is_numpy_active()
    )
    state, status = _update(replace(state, feature_names=None), replace(data, dtype=dtype), decay)
    raise_if_failed(status, table, weights, "batch")
    return replace(state, feature_names=feature_names)


def _check_weight_range(weights: Any, dtype: np.dtype) -> None:
    """Batches cannot be rescaled one by one, since their weights are compared."""
    if weights is None or dtype != np.float32 or not is_concrete(weights):
        return
    max_weight = float(fetch_value(weights).max(initial=0))
    if max_weight and not MIN_WEIGHT <= max_weight <= 1 / MIN_WEIGHT:
        raise ValueError(
            f"weights reach {max_weight:.1e}, but in a float32 stream a batch's maximum must be "
            f"from {MIN_WEIGHT:.0e} to {1 / MIN_WEIGHT:.0e}. Divide all batches' by one constant."
        )


def validate_batch(
    batch: Any, n_features: int | None, feature_names: FeatureNames | None, name: str
) -> Table:
    table = conversion.validate_dense_input(batch, name, feature_names)
    batch = table.values
    if batch.ndim != 2 or batch.shape[1] != (n_features or batch.shape[1]):
        hint = " Pass a single row as row[None]." * (batch.ndim == 1)
        raise ValueError(
            f"{name} has shape {batch.shape}, but must be (rows, {n_features or 'features'}).{hint}"
        )
    return table


@jit_within_budget(ProgramSize.LARGE)
def _update(state: State, data: PreparedInput, decay: Array) -> tuple[State, Array]:
    def run(state: State, data: PreparedInput, decay: Array) -> tuple[State, Array]:
        decay = xp.asarray(decay, data.dtype)
        # Only a derivative reads the factor beside a scatter, and NumPy would compute it anyway.
        needs_factor = state.squares is None or not is_numpy_active()
        batch = compute_batch_statistics(data, needs_factor=needs_factor)
        status = xp.where((decay >= 0) & (decay <= 1), batch.status, int(Status.BAD_WEIGHTS))
        # Under `shard_map`, the state must vary over the same axes as the batch.
        state = select_tree(batch.status >= 0, state, state)
        recent, scatter = decay_statistics(state.recent, decay), state.squares
        if scatter is None:
            recent = merge_statistics(recent, batch.statistics)
        else:
            recent, scatter = _add_batch(recent, scatter.decay(decay), batch)
        flushed = None if state.settled is None else decay_statistics(state.settled, decay)
        first_failure = xp.where(state.status == 0, status.astype(data.dtype), state.status)
        state = State(recent, flushed, scatter, state.gathered + 1, first_failure)
        return _flush_if_due(state), status

    return with_automatic_axes(run, state, data, decay)


@define_custom_jvp
def _add_batch(
    recent: SufficientStatistics, scatter: ScatterAccumulator, batch: Batch
) -> tuple[SufficientStatistics, ScatterAccumulator]:
    merged = merge_moments(recent, batch.statistics)
    scatter, factor = accumulate_batch(
        scatter, recent.factor, batch.operator, batch.scale_factor, merged.factor[0]
    )
    return merged._replace(factor=factor), scatter


@_add_batch.defjvp
def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    """Under differentiation, rows are added by QR, whose derivative is valid at any rank."""

    def add_by_qr(
        recent: SufficientStatistics, scatter: ScatterAccumulator, batch: Batch
    ) -> tuple[SufficientStatistics, ScatterAccumulator]:
        return merge_statistics(recent, batch.statistics), scatter

    return jax.jvp(add_by_qr, primals, tangents)


def _flush_if_due(state: State) -> State:
    flushed = state.settled
    if flushed is None:
        return state

    def flush() -> State:
        # The scatter is flushed too, so its rounding error does not grow with the update count.
        flushed = _collect_statistics(state)
        recent, scatter = jax.tree.map(xp.zeros_like, (state.recent, state.squares))
        flushed = flushed._replace(factor=compute_r_factor(flushed.factor))
        return replace(
            state, recent=recent, settled=flushed, squares=scatter, gathered=0 * state.gathered
        )

    # The flush interval grows with the stream, which balances the two levels' rounding errors.
    should_flush = state.gathered >= _MIN_UPDATES_PER_FLUSH
    should_flush &= state.gathered * state.recent.weight.sum() >= flushed.weight.sum()
    return recompute_where(should_flush, flush, state)


def merge(a: State, b: State) -> State:
    """The stream of the rows of both.

    >>> half = jaxpca.stream.update(jaxpca.stream.init(3), jnp.eye(5, 3))
    >>> int(jaxpca.stream.merge(half, half).n_samples)
    10
    """
    check_state(a, "a")
    check_state(b, "b")
    if (a.n_features, a.rank, a.status.dtype) != (b.n_features, b.rank, b.status.dtype):
        raise ValueError(
            f"a is {a} in {a.status.dtype} and b is {b} in {b.status.dtype}, but they must "
            "come from equal calls of init."
        )
    order = find_column_order(b.feature_names, a.feature_names, "b")
    unnamed = (replace(state, feature_names=None) for state in (a, b))
    merged = _merge(*unnamed, None if order is None else np.array(order))
    return replace(merged, feature_names=a.feature_names or b.feature_names)


@jit_within_budget(ProgramSize.MEDIUM)
def _merge(a: State, b: State, order: Array | None) -> State:
    """`order` puts the columns of `b` in the order of those of `a`."""

    def run(a: State, b: State) -> State:
        a = select_tree(b.status >= 0, a, a)  # under `shard_map`, it must vary like `b`
        status, other = xp.where(a.status == 0, b.status, a.status), _collect_statistics(b)
        if order is not None:
            other = other._replace(
                factor=other.factor[:, order],
                mean=other.mean[:, order],
                magnitude=other.magnitude[order],
            )
        recent = merge_statistics(a.recent, other)
        return _flush_if_due(replace(a, recent=recent, gathered=a.gathered + 1, status=status))

    return with_automatic_axes(run, a, b)


def finalize(
    state: State,
    n_components: int | None = None,
    *,
    center: bool = True,
    scale: bool = False,
    solver: Solver = Auto(),
    key: Array | None = None,
) -> PCA:
    """The PCA of the rows so far. `None` keeps `state.rank` components. `state` stays usable.

    >>> state = jaxpca.stream.update(jaxpca.stream.init(2), [[0.0, 0.0], [6.0, 8.0]])
    >>> jaxpca.stream.finalize(state, 1)
    PCA(n_components=1, n_features=2, dtype=float32, explained=100.0%)
    """
    check_state(state, "state")
    k = check_options(state, n_components, center, scale)
    key = None if key is None else validation.check_key(key)
    settings = Settings(k, bool(center), bool(scale), check_solver(solver))
    pca = _finalize(replace(state, feature_names=None), settings, key)
    if not is_traced(pca.status):
        raise_for_status(pca.status)
    return with_feature_names(pca, state.feature_names)


def check_options(state: State, n_components: Any, center: Any, scale: Any) -> int:
    validation.check_flag(center, "center")
    if validation.check_flag(scale, "scale") and state.settled is None:
        raise ValueError(
            f"scale is True, but a stream of rank {state.rank} has discarded the directions of "
            "low-variance columns. Scale the batches first, or use an exact stream."
        )
    return validation.check_n_components(n_components, (state.rank, state.n_features))


@jit_within_budget(ProgramSize.MEDIUM, static_argnums=1)
def _finalize(state: State, settings: Settings, key: Array | None) -> PCA:
    center, scale = settings.center, settings.scale

    def run(state: State, key: Array | None) -> PCA:
        statistics = _collect_statistics(state)
        operator, column_statistics, status = build_operator_from_statistics(
            statistics, center=center, scale=scale
        )
        status = xp.where(state.status == 0, status, state.status.astype(status.dtype))
        discarded = safe_divide(statistics.discarded, safe_sqrt(statistics.degrees_of_freedom))
        mean = statistics.mean if center else xp.zeros_like(statistics.mean)
        pca = fit_operator(operator, column_statistics, mean, status, settings, key)
        return replace(
            pca,
            error=pca.error + (safe_hypot(pca.deviations, discarded) - pca.deviations),
            total_deviation=safe_hypot(pca.total_deviation, discarded),
            residual_deviation=safe_hypot(pca.residual_deviation, discarded),
        )

    return with_automatic_axes(run, state, key)


def _collect_statistics(state: State) -> SufficientStatistics:
    statistics = (
        state.recent if state.settled is None else stack_statistics(state.settled, state.recent)
    )
    if state.squares is None:
        return statistics
    return statistics._replace(
        factor=xp.concat([statistics.factor, state.squares.compute_factor()])
    )


def check_state(state: Any, name: str) -> None:
    if not isinstance(state, State):
        raise TypeError(f"{name} is a {type(state).__name__}, but must come from stream.init.")
    if state.status.ndim:
        raise ValueError(f"{name} is a stack of streams. Call this function under jax.vmap.")
