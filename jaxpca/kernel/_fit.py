"""Fitting: the exact method (Schölkopf, Smola and Müller, 1998), and Nyström's."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxpca._arrays.control_flow import fetch_value, is_traced
from jaxpca._arrays.hashing import derive_seed, generate_hashed_uniform
from jaxpca._arrays.indexing import find_largest
from jaxpca._arrays.namespace import is_numpy_active, stop_gradient, xp
from jaxpca._arrays.products import matmul, matmul_nt
from jaxpca._arrays.safe_math import (
    floor_to_power_of_two,
    get_machine_epsilon,
    safe_divide,
    safe_norm,
    safe_sqrt,
)
from jaxpca._arrays.sharding import with_automatic_axes
from jaxpca._backends import lapack
from jaxpca._backends.compilation import ProgramSize, jit_even_in_numpy, jit_within_budget
from jaxpca._core.derivative import decompose
from jaxpca._core.fit import raise_if_failed, standardize_input
from jaxpca._core.matrix_functions import ScoreCovariance, whiten_scores
from jaxpca._core.mean import round_mean, stack_mean_parts
from jaxpca._core.signs import compute_signs
from jaxpca._core.status import Status, fill_with_nan
from jaxpca._inputs import conversion, validation
from jaxpca._inputs.conversion import PreparedInput
from jaxpca._linalg.cholesky import compute_shifted_cholesky
from jaxpca._operators.centered import CenteredMatrix
from jaxpca._operators.standardization import compute_degrees_of_freedom
from jaxpca.kernel._blocks import KernelMatrix
from jaxpca.kernel._kernels import RBF, Kernel, prepare_kernel
from jaxpca.kernel._model import KernelPCA, compute_scores
from jaxpca.kernel._operators import KernelCovariance, KernelSolver
from jaxpca.solvers.base import MAX_SIDE

# The exact method tests semidefiniteness, and estimates the operator's norm, on this many rows.
_SAMPLE_SIZE = 256
# In eps of the norm of the landmarks' kernel matrix, the least that is added to its diagonal.
_LANDMARK_RIDGE = 16
# In eps of the operator's norm, the rounding of a product with it. Whitening the landmarks
# amplifies that of Nyström's. Both are empirical, and guarded by the tests past the rank.
_EXACT_PRODUCT_ERROR, _NYSTROM_PRODUCT_ERROR = 4, 32


def fit(
    x: Any,
    n_components: int,
    *,
    kernel: Any = RBF(),
    weights: Any = None,
    n_landmarks: int | None = None,
    key: Array | None = None,
) -> KernelPCA:
    """The principal components of the rows of `x` in the feature space of `kernel`.

    Args:
        x: `(n, d)`, a dense array or table.
        n_components: a static integer.
        kernel: one of `jaxpca.kernel`, or a JAX function from `(m, d)` and `(n, d)` to `(m, n)`.
        weights: `(n,)` weights or a mask, as for `jaxpca.fit`.
        n_landmarks: use the Nyström method, with this many random rows. It takes time linear in
            `n`, where the exact method takes `n²`.
        key: a PRNG key, for the landmarks.

    >>> x = jax.random.normal(jax.random.key(0), (100, 3))
    >>> jaxpca.kernel.fit(x, 2)
    KernelPCA(kernel=RBF, n_components=2, n_features=3, dtype=float32)
    """
    table = conversion.validate_dense_input(x)
    n, d = validation.check_table(table.values)
    weights = validation.check_weights(weights, table)
    if n_landmarks is None:
        k = validation.check_integer(n_components, "n_components", 1, n, ", the number of rows")
        seed = None
    else:
        n_landmarks = _check_landmarks(n_landmarks, n, weights, key)
        k = validation.check_integer(
            n_components, "n_components", 1, n_landmarks, ", the landmarks"
        )
        seed = derive_seed(validation.check_key(key))
    if k * (n_landmarks or n) > MAX_SIDE**2 // 8:
        raise ValueError(
            f"n_components is {k} for {n_landmarks or n} rows, which takes over 4 GB of memory. "
            "Ask for fewer components, or pass a small n_landmarks."
        )
    data = conversion.prepare_input(
        conversion.view_on_host(table.values), weights, allow_numpy=True
    ).load_whole()
    model = _fit(k, n_landmarks, data, prepare_kernel(kernel, d, data.dtype), seed)
    raise_if_failed(model.status, table, weights)
    return replace(model, feature_names=table.feature_names)


def fit_transform(
    x: Any,
    n_components: int,
    *,
    kernel: Any = RBF(),
    weights: Any = None,
    n_landmarks: int | None = None,
    key: Array | None = None,
) -> tuple[KernelPCA, Array]:
    """`fit`, and the `(n, k)` scores of the same rows.

    A row of weight 0 is scored like any other, or is all zeros if it is not finite.

    >>> model, scores = jaxpca.kernel.fit_transform(jnp.eye(5, 3), 2)
    >>> scores.shape
    (5, 2)
    """
    table = conversion.validate_dense_input(x)
    model = fit(
        table, n_components, kernel=kernel, weights=weights, n_landmarks=n_landmarks, key=key
    )
    return model, compute_scores(model, table, padded=weights is not None)


def _check_landmarks(n_landmarks: Any, row_count: int, weights: Any, key: Any) -> int:
    hint = ", the number of rows"
    if weights is not None and not is_traced(weights):
        row_count, hint = int(np.count_nonzero(fetch_value(weights))), f"{hint} of positive weight"
    if row_count > MAX_SIDE:
        row_count, hint = MAX_SIDE, ", since their kernel matrix is formed"
    n_landmarks = validation.check_integer(n_landmarks, "n_landmarks", 1, row_count, hint)
    if key is None:
        raise ValueError("n_landmarks needs a key to choose them: pass key=jax.random.key(0).")
    return n_landmarks


@jit_within_budget(ProgramSize.MEDIUM, static_argnums=(0, 1))
def _fit(
    k: int, n_landmarks: int | None, data: PreparedInput, kernel: Kernel, seed: Array | None
) -> KernelPCA:
    return with_automatic_axes(partial(_fit_data, k, n_landmarks), data, kernel, seed)


def _fit_data(
    k: int, n_landmarks: int | None, data: PreparedInput, kernel: Kernel, seed: Array | None
) -> KernelPCA:
    standardized, statistics, status = standardize_input(data, center=True, scale=False)
    n, (shift, offset, _) = standardized.shape[0], stop_gradient(statistics.moments)
    parts = stack_mean_parts(stop_gradient(data.origin), shift, offset)
    weights = xp.ones(n, data.dtype) if standardized.weights is None else standardized.weights
    rows = CenteredMatrix(standardized.matrix, shift, offset).to_dense()
    rows = xp.where((weights > 0)[:, None] & (status == 0), rows, 0)
    fractions = safe_divide(weights, weights.sum())

    sample = _draw_sample(kernel, round_mean(parts), rows, fractions, n_landmarks, seed)
    basis, basis_fractions = (rows, fractions) if seed is None else (sample.rows, sample.fractions)
    matrix = KernelMatrix(kernel, round_mean(parts), rows, basis, 0 * basis_fractions)

    gram_norm = floor_to_power_of_two(safe_norm(stop_gradient(sample.gram).ravel()))
    scale_factor = xp.sqrt(floor_to_power_of_two(gram_norm * sample.fractions.max()))
    whitener, is_semidefinite = None, xp.array(True)
    if seed is not None or kernel.is_known_semidefinite() is not True:
        whitener, is_semidefinite = _compute_whitener(sample.gram / gram_norm)
        whitener = None if seed is None else whitener / xp.sqrt(gram_norm)

    row_weights = (
        safe_divide(fractions, compute_degrees_of_freedom(fractions, xp.ones_like(scale_factor)))
        / scale_factor**2
    )
    error = _EXACT_PRODUCT_ERROR if seed is None else _NYSTROM_PRODUCT_ERROR
    product_error, rank = (
        error * get_machine_epsilon(scale_factor) + 0 * scale_factor,
        (basis_fractions > 0).sum() - 1,
    )
    operator, growth = KernelCovariance.build(
        matrix, row_weights, basis_fractions, whitener, rank, product_error
    ).center(k, sample.gram)
    matrix = operator.kernel_matrix
    status = _find_status(status, kernel, matrix, is_semidefinite | kernel.is_known_semidefinite())
    # NaN stops the solver at once.
    operator = replace(operator, column_norms=fill_with_nan(operator.column_norms, status != 0))
    result = decompose(KernelSolver(), operator, k)
    is_resolved = result.deviations > result.rank_tolerance
    deviations = xp.where(is_resolved, safe_sqrt(result.deviations**2 - product_error), 0)
    coefficients = xp.where(
        deviations[None, :] > 0, operator.compute_coefficients(result.eigenvectors).T, 0
    )
    if seed is None:
        # An eigenvector of the kernel matrix stands for a direction as long as its deviation.
        spreads = ScoreCovariance(deviations, xp.zeros_like(deviations), result.coupling)
        coefficients = whiten_scores(spreads, None, coefficients)
    coefficients *= compute_signs(coefficients.T).T

    is_unconverged = (status == 0) & (result.converged == 0)
    status = xp.where(is_unconverged, int(Status.NOT_CONVERGED), status)
    coefficients, deviations = fill_with_nan(
        (coefficients, deviations * (scale_factor * growth)), status != 0
    )
    return KernelPCA(
        kernel=kernel,
        basis=basis,
        coefficients=coefficients,
        column_means=matrix.column_means,
        deviations=deviations,
        mean_parts=parts,
        n_samples=statistics.n_samples,
        status=status.astype(data.dtype),
    )


class _Sample(NamedTuple):
    rows: Array  # (m, d)
    fractions: Array  # (m,), equal, and 0 for absent rows if there are too few others
    gram: Array  # (m, m), their kernel matrix, centered at their own mean


def _draw_sample(
    kernel: Kernel,
    mean: Array,
    rows: Array,
    fractions: Array,
    n_landmarks: int | None,
    seed: Array | None,
) -> _Sample:
    """Rows drawn by weight without replacement: the landmarks, or else a fixed choice."""
    n = len(rows)
    uniform = (generate_hashed_uniform((1, n), rows.dtype, 0 if seed is None else seed)[0] + 1) / 2
    # The first arrivals of exponential clocks whose rates are the weights.
    arrivals = -xp.log1p(-uniform) / stop_gradient(fractions)
    priorities = xp.where(fractions > 0, -arrivals, -xp.inf)
    indices = find_largest(priorities, n_landmarks or min(n, _SAMPLE_SIZE))
    is_present = (fractions[indices] > 0).astype(rows.dtype)
    rows, fractions = rows[indices], safe_divide(is_present, is_present.sum())
    gram = _evaluate_gram(kernel, mean, rows)
    gram -= matmul(fractions, gram)[None, :]
    gram -= matmul(gram, fractions)[:, None]
    return _Sample(rows, fractions, gram * is_present[:, None] * is_present[None, :])


@jit_even_in_numpy
def _evaluate_gram(kernel: Kernel, mean: Array, rows: Array) -> Array:
    return kernel.evaluate_about(mean, rows, rows)


def _compute_whitener(gram: Array) -> tuple[Array, Array]:
    """`w` with `w.T @ w = (gram + ridge)⁻¹`, and whether `gram` is semidefinite up to rounding.

    `gram` has a norm near 1. The ridge is the least that makes its Cholesky factorization succeed.
    """
    constant, identity = stop_gradient(gram), xp.eye(len(gram), dtype=gram.dtype)
    ridged = constant + _LANDMARK_RIDGE * get_machine_epsilon(gram) * identity
    upper, shift = compute_shifted_cholesky(ridged, 2 * get_machine_epsilon(gram))
    whitener = lapack.substitute(upper.T, identity)
    if not is_numpy_active():
        # Any rotation of the features gives the same fit, so the derivative is the symmetric one.
        change = matmul_nt(matmul(whitener, gram - constant), whitener)
        whitener -= matmul(change, whitener) / 2 - 3 * matmul(change, matmul(change, whitener)) / 8
    tolerance = get_machine_epsilon(gram) ** 0.5
    return whitener, (shift <= tolerance) & (abs(constant - constant.T).max() <= tolerance)


def _find_status(
    status: Array, kernel: Kernel, matrix: KernelMatrix, is_semidefinite: Array
) -> Array:
    failures = [
        (Status.BAD_GAMMA, ~xp.asarray(getattr(kernel, "gamma", 1) > 0)),
        (Status.KERNEL_NOT_FINITE, ~xp.isfinite(matrix.column_means).all()),
        (Status.NOT_SEMIDEFINITE, ~is_semidefinite),
    ]
    for code, has_failed in failures:
        status = xp.where((status == 0) & has_failed, int(code), status)
    return status
