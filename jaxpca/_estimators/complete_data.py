"""`fit` and `fit_transform`, of data with no missing entry."""

import math
from collections.abc import Hashable
from typing import Any

from jax import Array

from jaxpca._arrays.named_axes import count_rows, get_axis_names
from jaxpca._arrays.sharding import with_automatic_axes
from jaxpca._backends.compilation import ProgramSize, jit_within_budget
from jaxpca._core.fit import (
    Settings,
    check_initial,
    check_result_size,
    check_solver,
    fit_operator,
    raise_if_failed,
    run_fit,
)
from jaxpca._core.result import PCA, with_feature_names
from jaxpca._inputs import conversion, validation
from jaxpca._inputs.conversion import PreparedInput
from jaxpca._inputs.tables import Table
from jaxpca._statistics.pooling import standardize_pooled_input
from jaxpca._transforms.application import apply_to_rows, compute_scores
from jaxpca.solvers import Auto, Solver
from jaxpca.solvers.description import choose_values


def fit(
    x: Any,
    n_components: int | None = None,
    *,
    center: bool = True,
    scale: bool = False,
    weights: Any = None,
    solver: Solver = Auto(),
    key: Array | None = None,
    initial: PCA | None = None,
    sample_axes: int | tuple[int, ...] | None = None,
    axis_name: Hashable | None = None,
) -> PCA:
    """The principal components of `x`.

    Args:
        x: `(n, d)`, a row for each observation: any array, table or sparse matrix.
            The column names of a table are kept, and new tables are matched to them.
        n_components: a static integer; `None` keeps `min(n, d)`.
        center: subtract the column means. Without it this is a truncated SVD.
        scale: divide each column by its standard deviation, for PCA of the correlations.
        weights: `(n,)` weights or a mask. A row of weight 0 is ignored, whatever its values.
        solver: one of `jaxpca.solvers`.
        key: a PRNG key, for `Randomized`.
        initial: an earlier fit of similar data, as a warm start for iterative solvers. It affects
            the run time, but not the solver's accuracy tolerance. It has no derivative.
        sample_axes: all the axes of `x` but that of the features, such as `(0, 1)` for
            `(batch, sequence, d)`. `weights` then has the shape of those axes.
        axis_name: the axis, or tuple of axes, of `shard_map`, `pmap` or `vmap` that holds more
            rows. The result is that of all of them, and is replicated.

    Invalid values raise `ValueError`. Under a trace the fit is NaN, and `check` reports the cause.

    >>> x = [[2.5, 2.4], [0.5, 0.7], [2.2, 2.9], [1.9, 2.2], [3.1, 3.0], [1.7, 1.6]]
    >>> jaxpca.fit(x, 1)
    PCA(n_components=1, n_features=2, dtype=float32, explained=96.6%)
    """
    table = _validate_samples(x, sample_axes)
    settings = _check_settings(table, axis_name, n_components, center, scale, solver)
    return _fit_table(
        table, settings, weights=weights, key=key, initial=initial, axis_name=axis_name
    )[0]


def fit_transform(
    x: Any,
    n_components: int | None = None,
    *,
    center: bool = True,
    scale: bool = False,
    weights: Any = None,
    solver: Solver = Auto(),
    key: Array | None = None,
    initial: PCA | None = None,
    sample_axes: int | tuple[int, ...] | None = None,
    axis_name: Hashable | None = None,
) -> tuple[PCA, Array]:
    """`fit`, and the `(n, k)` scores of the same rows, with any `sample_axes` in front.

    A row of weight 0 is scored like any other, or is all zeros if it is not finite.

    >>> pca, scores = jaxpca.fit_transform(jnp.eye(5, 3), 2)
    >>> scores.shape
    (5, 2)
    """
    table = _validate_samples(x, sample_axes)
    settings = _check_settings(table, axis_name, n_components, center, scale, solver)
    pca, data = _fit_table(
        table, settings, weights=weights, key=key, initial=initial, axis_name=axis_name
    )
    # `prepare_input` removes the rows of weight 0 from sparse input.
    reusable_data = None if data.matrix.layout.is_sparse else data
    return pca, apply_to_rows(
        compute_scores, pca, table, is_padded=weights is not None, data=reusable_data
    )


def _check_settings(
    table: Table, axis_name: Any, n_components: Any, center: Any, scale: Any, solver: Any
) -> Settings:
    *sample_shape, d = table.values.shape
    shape = count_rows(math.prod(sample_shape), get_axis_names(axis_name)), d
    settings = Settings(
        validation.check_n_components(n_components, shape),
        validation.check_flag(center, "center"),
        validation.check_flag(scale, "scale"),
        check_solver(solver),
    )
    check_result_size(table, settings.k, d, "n_components")
    return settings


def _fit_table(
    table: Table, settings: Settings, *, weights: Any, key: Any, initial: Any, axis_name: Any
) -> tuple[PCA, PreparedInput]:
    axis_names = get_axis_names(axis_name)
    weights = validation.check_weights(weights, table, allow_empty=bool(axis_names))
    key = None if key is None else validation.check_key(key)
    initial_vectors = check_initial(initial, table)
    if settings.scale:
        conversion.check_scalable(table)
    data = conversion.prepare_input(
        table.values if axis_names else choose_values(table.values, settings.k, settings.solver),
        None if weights is None else weights.reshape(-1),
        center=settings.center,
        rescale_weights=not axis_names,
        allow_numpy=not axis_names,
    )
    if axis_names:
        pca = _fit_pooled(data, settings, axis_names, key, initial_vectors)
    else:
        pca = run_fit(data, settings, key, initial_vectors)
    raise_if_failed(pca.status, table, weights)
    return with_feature_names(pca, table.feature_names), data


def _validate_samples(x: Any, sample_axes: Any) -> Table:
    """`x` with its sample axes first, in the order given."""
    table = conversion.validate_input(x)
    values = table.values
    if sample_axes is None:
        validation.check_table(values, sequence_hint=True)
        return table
    requested_axes = sample_axes if isinstance(sample_axes, tuple | list) else (sample_axes,)
    axes = [
        validation.check_integer(axis, "an entry of sample_axes", -values.ndim, values.ndim - 1)
        % values.ndim
        for axis in requested_axes
    ]
    feature_axes = [axis for axis in range(values.ndim) if axis not in axes]
    if len(feature_axes) != 1 or len(axes) != values.ndim - 1 or not axes or 0 in values.shape:
        raise ValueError(
            f"sample_axes is {sample_axes} for x of shape {values.shape}, but must name each axis "
            "except that of the features once, and no axis may be empty."
        )
    order = [*axes, *feature_axes]
    if order == sorted(order):
        return table
    if table.feature_names is not None:
        raise ValueError(
            f"sample_axes is {sample_axes}, but a table's samples are rows. Transpose the table."
        )
    return conversion.validate_input(values.transpose(order))


@jit_within_budget(ProgramSize.MEDIUM, static_argnums=(1, 2))
def _fit_pooled(
    data: PreparedInput,
    settings: Settings,
    axis_names: tuple[Hashable, ...],
    *solver_inputs: Array | None,
) -> PCA:
    def run(data: PreparedInput, *solver_inputs: Array | None) -> PCA:
        pooled = standardize_pooled_input(
            data, axis_names, center=settings.center, scale=settings.scale
        )
        return fit_operator(*pooled, settings, *solver_inputs)

    return with_automatic_axes(run, data, *solver_inputs)
