"""The whitening layer."""

import math
from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxpca._arrays.control_flow import fetch_value, is_traced, recompute_where, select_tree
from jaxpca._arrays.hashing import generate_hashed_uniform
from jaxpca._arrays.named_axes import count_rows, get_axis_names
from jaxpca._arrays.products import matmul, matmul_nt
from jaxpca._arrays.safe_math import safe_sqrt
from jaxpca._arrays.sharding import REPLICATED, get_row_spec, with_automatic_axes
from jaxpca._backends.compilation import ProgramSize, jit_within_budget
from jaxpca._core.mean import round_mean
from jaxpca._core.serialization import reduce_with_x64_check
from jaxpca._core.status import fill_with_nan
from jaxpca._inputs import conversion, validation
from jaxpca._inputs.conversion import PreparedInput
from jaxpca._linalg.orthogonalization import orthonormalize
from jaxpca._statistics.sufficient_statistics import (
    SufficientStatistics,
    build_operator_from_statistics,
    create_empty_statistics,
    decay_statistics,
    merge_statistics,
)
from jaxpca.layers._batch import Batch, compute_pooled_batch
from jaxpca.layers._whitener import Whitener, build_whitener, compute_nearest_basis, whiten_batch
from jaxpca.solvers.base import MAX_SIDE

# The evaluation matrix is recomputed once the batches added since its last update have this
# fraction of the running weight. That adds a sixth to the lag of the running average.
_MAX_STALE_WEIGHT_FRACTION = 0.3
# A long averaging window lags behind the network's weights, and a short one is noisy: an estimate
# from m rows overshoots by about k / m. The default window has this many rows per component.
_ROWS_PER_COMPONENT = 40
_MOMENTUM_RANGE = 0.9, 0.99


class WhiteningState(NamedTuple):
    """What `Whitening` carries between steps: float arrays, to be excluded from optimization.

    Attributes:
        statistics: the running mean and covariance, in the same form as in a stream.
        matrix: `(d, d)`, or `(d, k)` with `reduce`. Evaluation gives `(x - mean) @ matrix`.
        basis: `(k, d)`, the axes of the reduced output; `None` if it is not reduced.
        unseen: the fraction of the running weight added after `matrix` was computed.
    """

    statistics: SufficientStatistics
    matrix: Array
    basis: Array | None
    unseen: Array

    @property
    def mean(self) -> Array:
        """`(d,)`, the running mean."""
        return round_mean(self.statistics.mean)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_with_x64_check(self, self._asdict())


@dataclass(frozen=True)
class Whitening:
    """Batch normalization that also decorrelates: `zca` of the leading components.

    Args:
        n_components: how many directions to keep; `None` keeps all.
        reduce: return `n_components` features, in a basis that rotates minimally between steps.
        momentum: the factor on the weight of earlier batches at each step. 1 means no decay.
            `None` is 0.9, or up to 0.99 if batches have under twice as many rows as components.
        eps: added to each variance. `None` is 1e-5, times the total variance if that is under 1.
        axis_name: the axis, or tuple of axes, of `shard_map`, `pmap` or `vmap` to pool over.

    >>> layer = jaxpca.layers.Whitening(2, reduce=True)
    >>> x = jax.random.normal(jax.random.key(0), (64, 5))
    >>> y, state = layer.apply(layer.init(5), x, training=True)
    >>> bool(jnp.allclose(jnp.cov(y.T), jnp.eye(2), atol=1e-3))
    True
    >>> layer.apply(state, x[0], training=False)[0].shape
    (2,)
    """

    n_components: int | None = None
    _: KW_ONLY
    reduce: bool = False
    momentum: float | None = None
    eps: float | None = None
    axis_name: Hashable | None = None

    def __post_init__(self) -> None:
        set_field = partial(object.__setattr__, self)
        for name, value, upper_bound in [
            ("momentum", self.momentum, 1),
            ("eps", self.eps, math.inf),
        ]:
            if is_traced(value):
                raise TypeError(f"{name} is traced, but must be a static number.")
            if value is not None:
                set_field(name, validation.check_number(value, name, 0, upper_bound))
        set_field("reduce", validation.check_flag(self.reduce, "reduce"))
        if self.n_components is not None:
            set_field(
                "n_components", validation.check_integer(self.n_components, "n_components", 1)
            )
        if isinstance(self.axis_name, list):
            set_field("axis_name", tuple(self.axis_name))

    def init(self, n_features: int, dtype: DTypeLike = float) -> WhiteningState:
        """The state before any training. The layer computes in `dtype`, or at least float32."""
        reason = ", since the state holds a square matrix of that side"
        d = validation.check_integer(n_features, "n_features", 1, MAX_SIDE, reason)
        k = validation.check_integer(self.n_components or d, "n_components", 1, d, ", the features")
        dtype = conversion.get_working_dtype(np.dtype(dtype))
        statistics, stale_fraction = create_empty_statistics(d, d, dtype), jnp.zeros((), dtype)
        if not (self.reduce and k < d):
            return WhiteningState(statistics, jnp.eye(d, dtype=dtype), None, stale_fraction)
        # A generic basis has a unique nearest one in any subspace. The feature axes may not.
        basis = _generate_generic_basis(k, d, dtype)
        return WhiteningState(statistics, basis.T, basis, stale_fraction)

    def apply(
        self, state: WhiteningState, x: Any, *, training: bool, mask: Any = None
    ) -> tuple[Array, WhiteningState]:
        """Whiten `x`: `(..., d) -> (..., d)`, or `(..., k)` with `reduce`. Also the next state.

        Training uses the statistics of all the leading axes, with gradients through them.
        Evaluation uses the running ones. Under a trace, a training batch that is not finite
        gives NaN and leaves the state unchanged.

        Where the boolean `(...)` `mask` is false, `x` is ignored, whatever its values, and the
        output is zero. A batch with fewer than two unmasked rows leaves the state unchanged.
        """
        training = validation.check_flag(training, "training")
        self._check_state(state)
        table = conversion.validate_dense_input(x)
        x = table.values
        validation.check_last_axis(x, len(state.matrix), "x", "features of the layer")
        if training and count_rows(math.prod(x.shape[:-1]), get_axis_names(self.axis_name)) < 2:
            raise ValueError(
                f"x has shape {x.shape}, but training needs at least two rows. Pass a batch, "
                "give the layer the axis_name of a surrounding vmap, or switch to evaluation."
            )
        origin = None if training else state.statistics.mean
        mask = _check_mask(mask, x.shape[:-1])
        flat_mask = None if mask is None else mask.reshape(-1)
        data = conversion.prepare_input(x, flat_mask, dtype=state.matrix.dtype, origin=origin)
        dtype = x.dtype.newbyteorder("=") if jnp.issubdtype(x.dtype, np.floating) else data.dtype
        output_dtype = jax.dtypes.canonicalize_dtype(dtype)
        y, updated, is_finite = _apply(self, training, x.shape[:-1], output_dtype, state, data)
        if not (is_traced(is_finite) or fetch_value(is_finite)):
            conversion.check_finite(table, mask)
        return y, state if updated is None else updated

    def refresh(self, state: WhiteningState) -> WhiteningState:
        """Recompute `matrix` from the current statistics. Training does so every few steps."""
        self._check_state(state)
        return _refresh(self, state)

    def _check_state(self, state: Any) -> None:
        if not isinstance(state, WhiteningState):
            raise TypeError(f"state is a {type(state).__name__}, but must come from layer.init.")
        d = state.matrix.shape[-2]
        k = self.n_components or d
        if k > d or state.matrix.shape != (d, k if self.reduce else d):
            raise ValueError(
                f"state has a matrix of shape {state.matrix.shape}, which does not fit {self}. "
                "Use this layer's init, and jax.vmap for a stack of states."
            )


def _check_mask(mask: Any, shape: tuple[int, ...]) -> Any:
    if mask is None:
        return None
    mask = validation.as_array(mask, "mask")
    if mask.shape != shape:
        raise ValueError(
            f"mask has shape {mask.shape}, but must be {shape}: that of the rows of x."
        )
    if not is_traced(mask) and not np.isin(fetch_value(mask), (0, 1)).all():
        raise ValueError("mask holds values other than 0 and 1. Weights are not supported.")
    return mask.astype(bool)


@jax.jit(static_argnums=(0, 1, 2))
def _generate_generic_basis(k: int, d: int, dtype: np.dtype) -> Array:
    return orthonormalize(generate_hashed_uniform((k, d), dtype))


@jit_within_budget(ProgramSize.MEDIUM, static_argnums=(0, 1, 2, 3))
def _apply(
    layer: Whitening,
    training: bool,
    leading_shape: tuple[int, ...],
    dtype: np.dtype,
    state: WhiteningState,
    data: PreparedInput,
) -> tuple[Array, WhiteningState | None, Array]:
    def run(
        state: WhiteningState, data: PreparedInput
    ) -> tuple[Array, WhiteningState | None, Array]:
        state_dtype = state.matrix.dtype
        state, updated = _cast_tree(lax.stop_gradient(state), data.dtype), None
        mask = None if data.weights is None else data.weights.astype(bool)
        if training:
            y, updated, is_finite = _train(layer, state, replace(data, weights=mask))
        else:
            y = data.center(state.statistics.mean).matmat(state.matrix)
            y = y if mask is None else jnp.where(mask[:, None], y, 0)
            is_finite = jnp.isfinite(y.sum())
        return (
            y.reshape(*leading_shape, y.shape[1]).astype(dtype),
            _cast_tree(updated, state_dtype),
            is_finite,
        )

    output_specs = (get_row_spec(data.values), REPLICATED, REPLICATED)
    return with_automatic_axes(run, state, data, out=output_specs)


def _cast_tree(tree: Any, dtype: DTypeLike) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(dtype), tree)


def _train(
    layer: Whitening, state: WhiteningState, data: PreparedInput
) -> tuple[Array, WhiteningState, Array]:
    batch = compute_pooled_batch(data, layer.axis_name)
    n = count_rows(len(batch.centered), get_axis_names(layer.axis_name))
    d = batch.centered.shape[1]
    whitener = build_whitener(
        batch.operator, batch.scale_factor, min(n - 1, d), layer.n_components, layer.eps
    )
    y = whiten_batch(whitener, batch.centered, state.basis, layer.n_components)
    is_finite = jnp.isfinite(batch.operator.column_norms.sum())
    # Under `shard_map`, the state must vary over the same axes as the batch.
    state = select_tree(is_finite, state, state)
    statistics, whitener = lax.stop_gradient((_build_batch_statistics(batch, whitener), whitener))
    updated = _update_state(
        layer, _compute_momentum(layer, batch.row_count, d), state, statistics, whitener
    )
    return (
        fill_with_nan(y, ~is_finite),
        select_tree(is_finite & (batch.row_count > 1), updated, state),
        is_finite,
    )


def _build_batch_statistics(batch: Batch, whitener: Whitener) -> SufficientStatistics:
    count = jnp.stack([batch.row_count, jnp.zeros_like(batch.row_count)])
    return SufficientStatistics(
        factor=whitener.factor * safe_sqrt(batch.row_count - 1),
        discarded=count[1],
        mean=batch.mean_parts,
        weight=count,
        n_samples=count,
        typical_weight=jnp.ones_like(count[1]),
        magnitude=batch.magnitude,
    )


def _compute_momentum(layer: Whitening, n: Array, d: int) -> Array:
    if layer.momentum is not None:
        return jnp.asarray(layer.momentum, n.dtype)
    # This moving average has the variance of an unweighted mean of 2 n / (1 - momentum) rows.
    target_momentum = 1 - 2 * n / (_ROWS_PER_COMPONENT * (layer.n_components or d))
    return jnp.clip(target_momentum, *_MOMENTUM_RANGE)


def _update_state(
    layer: Whitening,
    momentum: Array,
    state: WhiteningState,
    batch: SufficientStatistics,
    whitener: Whitener,
) -> WhiteningState:
    """Average the covariances, since an average of whitening matrices does not whiten."""
    decayed = decay_statistics(state.statistics, momentum)
    statistics = merge_statistics(decayed, batch)
    batch_fraction, is_only_batch = (
        batch.weight.sum() / statistics.weight.sum(),
        decayed.weight.sum() == 0,
    )
    state = state._replace(
        statistics=statistics, unseen=(1 - batch_fraction) * state.unseen + batch_fraction
    )

    def compute_from_batch() -> tuple[Any, ...]:
        return _update_evaluation_matrix(whitener, state)[1:]

    def compute_from_statistics() -> tuple[Any, ...]:
        return _refresh(layer, state)[1:]

    evaluation_fields = recompute_where(is_only_batch, compute_from_batch, state[1:])
    evaluation_fields = recompute_where(
        ~is_only_batch & (state.unseen >= _MAX_STALE_WEIGHT_FRACTION),
        compute_from_statistics,
        evaluation_fields,
    )
    return WhiteningState(statistics, *evaluation_fields)


@jit_within_budget(ProgramSize.MEDIUM, static_argnums=0)
def _refresh(layer: Whitening, state: WhiteningState) -> WhiteningState:
    def run(state: WhiteningState) -> WhiteningState:
        operator, column_statistics, _ = build_operator_from_statistics(state.statistics)
        whitener = build_whitener(
            operator,
            column_statistics.scale_factor,
            len(state.matrix),
            layer.n_components,
            layer.eps,
        )
        return select_tree(
            column_statistics.n_samples > 0, _update_evaluation_matrix(whitener, state), state
        )

    return with_automatic_axes(run, state)


def _update_evaluation_matrix(whitener: Whitener, state: WhiteningState) -> WhiteningState:
    """Directions in which training never varied give 0, and not `1 / sqrt(eps)` times the input."""
    output_map, basis = whitener.resolved_components, state.basis
    if basis is not None:
        nearest = compute_nearest_basis(whitener, basis)
        output_map = matmul_nt(output_map, nearest)
        # Outputs outside the span of the resolved components keep their previous direction.
        basis = nearest + basis - matmul(matmul_nt(nearest, nearest), basis)
    matrix = matmul(whitener.whiten(whitener.components.T), output_map)
    return WhiteningState(state.statistics, matrix, basis, jnp.zeros_like(state.unseen))
