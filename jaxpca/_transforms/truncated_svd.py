"""The leading singular triplets and the leading range of a matrix, which is not centered."""

from typing import Any

from jax import Array

from jaxpca._arrays.sharding import REPLICATED, get_row_spec, with_automatic_axes
from jaxpca._backends.compilation import ProgramSize, jit_within_budget
from jaxpca._core.fit import (
    Settings,
    check_initial,
    check_result_size,
    check_solver,
    raise_if_failed,
    run_fit,
    standardize_input,
)
from jaxpca._core.result import PCA
from jaxpca._core.status import fill_with_nan
from jaxpca._inputs import conversion, validation
from jaxpca._inputs.conversion import PreparedInput
from jaxpca._linalg.orthogonalization import orthonormalize
from jaxpca._operators.centered import CenteredMatrix
from jaxpca._transforms.singular_triplets import compute_triplets
from jaxpca.solvers.auto import Auto
from jaxpca.solvers.base import Solver
from jaxpca.solvers.description import choose_values
from jaxpca.solvers.randomized import POWER_ITERATIONS, compute_leading_basis


def svd(
    x: Any,
    k: int | None = None,
    *,
    solver: Solver = Auto(),
    key: Array | None = None,
    initial: Any = None,
) -> tuple[Array, Array, Array]:
    """The leading `k` singular triplets of `x`, not centered: `(n, k)`, `(k,)` and `(k, d)`.

    `initial` is the `vt` of a similar matrix, for a warm start as in `fit`.

    >>> u, s, vt = jaxpca.svd([[3.0, 0.0], [0.0, 2.0], [0.0, 0.0]], 1)
    >>> u.shape, round(float(s[0]), 3), vt.shape
    ((3, 1), 3.0, (1, 2))
    """
    table = conversion.validate_input(x)
    shape = validation.check_table(table.values)
    k = validation.check_n_components(k, shape, "k")
    check_result_size(table, k, max(shape), "k")
    key = None if key is None else validation.check_key(key)
    initial_vectors = check_initial(initial, table)
    values = choose_values(table.values, k, check_solver(solver))
    data = conversion.prepare_input(values, center=False, allow_numpy=True)
    pca = run_fit(data, Settings(k, False, False, solver), key, initial_vectors)
    raise_if_failed(pca.status, table, None)
    return _compute_triplets(data, pca)


@jit_within_budget(ProgramSize.SMALL)
def _compute_triplets(data: PreparedInput, pca: PCA) -> tuple[Array, Array, Array]:
    out_specs = (get_row_spec(data.values), REPLICATED, REPLICATED)
    return with_automatic_axes(
        lambda data, pca: compute_triplets(pca, data.center(pca.mean_parts)),
        data,
        pca,
        out=out_specs,
    )


def sketch(x: Any, size: int, *, key: Array, power_iterations: int = POWER_ITERATIONS) -> Array:
    """An orthonormal `(n, size)` basis `q` of the leading range of `x`, so `x ≈ q @ q.T @ x`.

    >>> x = jnp.outer(jnp.arange(6.0), jnp.arange(4.0))
    >>> q = jaxpca.sketch(x, 2, key=jax.random.key(0))
    >>> bool(jnp.allclose(q @ (q.T @ x), x, atol=1e-4))
    True
    """
    table = conversion.validate_input(x)
    shape = validation.check_table(table.values)
    size = validation.check_integer(size, "size", 1, min(shape), f" for data of shape {shape}")
    check_result_size(table, size, max(shape), "size")
    power_iterations = validation.check_integer(power_iterations, "power_iterations", 0)
    key = validation.check_key(key)
    data = conversion.prepare_input(table.values, center=False, allow_numpy=True)
    basis, status = _sketch(data, key, size, power_iterations)
    raise_if_failed(status, table, None)
    return basis


@jit_within_budget(ProgramSize.MEDIUM, static_argnums=(2, 3))
def _sketch(
    data: PreparedInput, key: Array, size: int, power_iterations: int
) -> tuple[Array, Array]:
    def compute_range_basis(data: PreparedInput, key: Array) -> tuple[Array, Array]:
        operator, _, status = standardize_input(data, center=False, scale=False)
        right_basis = (
            compute_leading_basis(operator, size, key, power_iterations)
            * operator.power_of_two_scale[None, :]
        )
        range_sample = CenteredMatrix(operator.matrix, operator.shift, operator.offset).matmat(
            right_basis.T
        )
        return fill_with_nan(orthonormalize(range_sample.T).T, status != 0), status

    return with_automatic_axes(
        compute_range_basis, data, key, out=(get_row_spec(data.values), REPLICATED)
    )
