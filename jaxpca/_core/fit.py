"""What every kind of fit shares: the operator, the solver, the derivative rule and the signs."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxpca._arrays.control_flow import fetch_value, is_traced, is_tracing
from jaxpca._arrays.namespace import is_numpy_active, prevent_constant_folding, xp
from jaxpca._arrays.safe_math import safe_sqrt
from jaxpca._arrays.sharding import with_automatic_axes
from jaxpca._backends.compilation import ProgramSize, jit_within_budget
from jaxpca._backends.dispatch import get_default_backend
from jaxpca._backends.host import NumpyBackend
from jaxpca._core.derivative import decompose
from jaxpca._core.mean import stack_mean_parts
from jaxpca._core.result import PCA
from jaxpca._core.signs import compute_signs
from jaxpca._core.status import Status, fill_with_nan, raise_for_status
from jaxpca._inputs import conversion, sparse_arrays
from jaxpca._inputs.conversion import PreparedInput
from jaxpca._inputs.tables import Table
from jaxpca._operators.base import Operator
from jaxpca._operators.standardization import ColumnStatistics, build_standardized_operator
from jaxpca._operators.standardized import StandardizedOperator
from jaxpca._operators.summary import summarize
from jaxpca.solvers import Auto, Solver
from jaxpca.solvers.auto import choose_plan
from jaxpca.solvers.base import MAX_SIDE, Request
from jaxpca.solvers.cross_product import CheckedCrossProduct


class Settings(NamedTuple):
    """The static arguments of a fit."""

    k: int
    center: bool
    scale: bool
    solver: Solver
    # Whether an unconverged fit keeps its values, for the next stage to start from.
    is_provisional: bool = False


def check_solver(solver: Any) -> Solver:
    if not isinstance(solver, Solver):
        raise TypeError(
            f"solver is {solver!r}, but must be an instance from jaxpca.solvers, such as "
            "Auto() or SVD()."
        )
    return solver


def check_result_size(table: Table, k: int, length: int, name: str) -> None:
    """Refuse `k` dense vectors of this `length` that a sparse input gives no reason to expect."""
    if sparse_arrays.is_sparse(table.values) and k * length > MAX_SIDE**2:
        raise ValueError(
            f"{name} is {k} for sparse x of shape {table.values.shape}, so the dense result "
            f"takes {4 * k * length / 1e9:,.0f} GB or more. Ask for fewer components, at most "
            f"{MAX_SIDE**2 // length}."
        )


def raise_if_failed(status: Array, table: Table, weights: Any, name: str = "x") -> None:
    """Raise for a failure as far as values can be seen, naming the entry that caused it."""
    if is_traced(status):
        if isinstance(table.values, np.ndarray):
            conversion.check_finite(table, weights, name)
    elif fetch_value(status):
        conversion.check_finite(table, weights, name)
        raise_for_status(status)


def check_initial(initial: Any, table: Table) -> Array | None:
    """The `(m, d)` vectors of a warm start, from a fit or from an array of rows."""
    if initial is None:
        return None
    if isinstance(initial, PCA):
        initial = Table(initial.components, initial.feature_names)
    vectors = conversion.validate_dense_input(initial, "initial", table.feature_names).values
    if vectors.ndim != 2 or vectors.shape[1] != table.values.shape[-1] or not len(vectors):
        raise ValueError(
            f"initial has components of shape {vectors.shape}, but they must be rows with the "
            f"{table.values.shape[-1]} features of x. For a stack of fits, use jax.vmap."
        )
    return vectors


def run_fit(
    data: PreparedInput, settings: Settings, key: Array | None, initial_vectors: Array | None
) -> PCA:
    """`fit_data`, compiled or in NumPy.

    An eager call waits for its result anyway. So it runs the solvers of `Auto` one at a time, and
    neither compiles a fallback nor reserves its memory until that is needed.
    """
    if settings.solver != Auto() or is_tracing():
        return _fit_stage(data, settings, key, initial_vectors)
    request = Request(settings.k, settings.k, initial_vectors=initial_vectors)
    Auto().check_request(data.matrix.shape, request)
    problem = request.describe_problem(data.matrix.layout, data.dtype)
    backend = NumpyBackend() if data.uses_numpy else get_default_backend(data)
    *first_stages, last_stage = choose_plan(problem, backend, is_eager=True)
    for solver in first_stages:
        pca = _fit_stage(
            data, settings._replace(solver=solver, is_provisional=True), None, initial_vectors
        )
        if fetch_value(pca.status) != Status.NOT_CONVERGED:
            return pca
        initial_vectors = pca.components
    return _fit_stage(data, settings._replace(solver=last_stage), None, initial_vectors)


@jit_within_budget(ProgramSize.MEDIUM, static_argnums=1)
def _fit_stage(data: PreparedInput, settings: Settings, *starts: Array | None) -> PCA:
    return with_automatic_axes(
        lambda data, *starts: fit_data(data, settings, *starts), data, *starts
    )


def fit_data(
    data: PreparedInput,
    settings: Settings,
    key: Array | None = None,
    initial_vectors: Array | None = None,
) -> PCA:
    """`fit`, for prepared input, inside compiled code or in NumPy."""
    n, d = data.matrix.shape
    with_scatter = settings.center and settings.solver == CheckedCrossProduct() and n >= d
    operator, statistics, status = standardize_input(
        data, center=settings.center, scale=settings.scale, with_scatter=with_scatter
    )
    mean_parts = stack_mean_parts(data.origin, *statistics.moments[:2])
    return fit_operator(operator, statistics, mean_parts, status, settings, key, initial_vectors)


def fit_operator(
    operator: Operator,
    statistics: ColumnStatistics,
    mean_parts: Array,
    status: Array,
    settings: Settings,
    key: Array | None = None,
    initial_vectors: Array | None = None,
) -> PCA:
    """Decompose an operator, and convert the result to the data's units."""
    scale_factor = statistics.scale_factor
    if initial_vectors is not None:
        # A failed fit is as good a start as any.
        initial_vectors = xp.nan_to_num(initial_vectors.astype(operator.dtype), posinf=0, neginf=0)
    result = decompose(settings.solver, operator, settings.k, key, initial_vectors)
    signs = compute_signs(result.eigenvectors)
    final_status = xp.where(
        (status == 0) & (result.converged == 0), int(Status.NOT_CONVERGED), status
    )
    pca = PCA(
        components=result.eigenvectors * signs,
        deviations=result.deviations * scale_factor,
        error=result.error_bound * scale_factor,
        scale=statistics.scale,
        n_samples=statistics.n_samples,
        mean_parts=mean_parts,
        noise_floor=result.rank_tolerance * scale_factor,
        coupling=result.coupling * signs * signs.T,
        total_deviation=safe_sqrt((operator.column_norms**2).sum()) * scale_factor,
        residual_deviation=safe_sqrt(result.discarded_variance) * scale_factor,
        status=status,
        effective_n_samples=statistics.effective_n_samples,
    )
    has_failed = (status if settings.is_provisional else final_status) != 0
    return replace(fill_with_nan(pca, has_failed), status=final_status.astype(operator.dtype))


def standardize_input(
    data: PreparedInput, *, center: bool, scale: bool, with_scatter: bool = False
) -> tuple[StandardizedOperator, ColumnStatistics, Array]:
    """The operator of the data, its column statistics, and the `Status` of the input.

    `with_scatter` says that the covariance will be formed, which NumPy then does in the same pass.
    """
    weights = (
        None if data.weights is None else prevent_constant_folding(data.weights).astype(data.dtype)
    )
    matrix = data.matrix
    if is_numpy_active():
        matrix = summarize(matrix, weights, data.dtype, with_scatter=with_scatter)
    operator, statistics = build_standardized_operator(
        matrix,
        weights,
        data.dtype,
        center=center,
        scale=scale,
        origin_magnitude=data.origin_magnitude,
    )
    is_finite = ~(~xp.isfinite(operator.column_norms + statistics.moments.deviation)).any()
    status = xp.where(is_finite, int(Status.OK), int(Status.NOT_FINITE))
    if weights is not None:
        status = xp.where(statistics.n_samples > 0, status, int(Status.NO_ROWS))
        are_valid = (xp.isfinite(weights) & (weights >= 0)).all()
        status = xp.where(are_valid, status, int(Status.BAD_WEIGHTS))
    return operator, statistics, status
