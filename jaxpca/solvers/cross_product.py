"""Eigenvectors of a cross-product, which is fast, but squares the condition number."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from jax import Array

from jaxpca._arrays.namespace import xp
from jaxpca._arrays.products import get_diagonal, matmul_nt
from jaxpca._arrays.safe_math import get_machine_epsilon, safe_divide, safe_sqrt
from jaxpca._backends.default import Backend, Eigenpairs, Problem
from jaxpca._backends.dispatch import get_backend
from jaxpca._linalg.decompositions import compute_widened_eigh
from jaxpca._linalg.orthogonalization import orthonormalize
from jaxpca._operators.base import Operator
from jaxpca._operators.standardized import StandardizedOperator
from jaxpca.solvers.base import CrossProduct, Request, Solver, Spectrum, build_spectrum, check_side
from jaxpca.solvers.subspace_iteration import get_iteration_block_size, iterate_subspace
from jaxpca.solvers.tolerances import convert_variance_error, meets_tolerances

# In eps of itself, the rounding of an eigenvalue, and that of a Gram matrix's entries. Both are
# empirical, and guarded by tests/test_accuracy.py.
_RELATIVE_ERROR, _GRAM_ENTRY_ERROR = 48, 8


class _CrossProductSolver(Solver):
    # Whether a result that may miss the accuracy tolerances has not converged.
    is_checked: ClassVar[bool] = False

    @abstractmethod
    def get_axis(self, shape: tuple[int, int]) -> int:
        """The axis that is summed over: 0 for the covariance, and 1 for the Gram matrix."""

    def check_request(self, shape: tuple[int, int], request: Request) -> None:
        axis = self.get_axis(shape)
        other = "Covariance" if axis else "Gram"
        check_side(self, shape[1 - axis], f"Use Auto(), or {other}() or Krylov() by name.")

    def forms_cross_product(self, problem: Problem, backend: Backend) -> bool:
        n, d = problem.layout.shape
        return self.get_axis((n, d)) == (n < d)

    def solve(self, operator: Operator, request: Request) -> Spectrum:
        k, p = request.k, request.vector_count
        is_gram = self.get_axis(operator.shape) == 1
        matrix, diagonal = _form_gram(operator) if is_gram else _form_covariance(operator)
        eigenpairs = _compute_eigenpairs(matrix, request, request.count_targets(operator))
        deviations, vectors = safe_sqrt(eigenpairs.values), eigenpairs.vectors
        variance_error = _estimate_variance_error(operator, matrix, diagonal, eigenpairs)
        error_bound = convert_variance_error(deviations, variance_error)
        if is_gram:
            vectors = _compute_right_vectors(operator, vectors)
        converged = xp.asarray(True)
        if self.is_checked:
            converged = meets_tolerances(operator, deviations[:k], vectors[:k], error_bound[:k])
        spectrum = build_spectrum(
            operator,
            request,
            deviations,
            vectors,
            error_bound,
            safe_sqrt(2 * variance_error),
            converged,
        )
        return spectrum._replace(
            cross_product=CrossProduct(
                matrix, eigenpairs.vectors[:p] if is_gram else None, converged
            )
        )


@dataclass(frozen=True)
class Covariance(_CrossProductSolver):
    """`eigh` of the `d × d` covariance, for tall data.

    In float32, deviations below a twentieth of the largest lose digits. `pca.error` says how many.
    """

    def get_axis(self, shape: tuple[int, int]) -> int:
        return 0


@dataclass(frozen=True)
class Gram(_CrossProductSolver):
    """`eigh` of the `n × n` inner products of the rows, for wide data.

    It loses the same digits as `Covariance`, and reports them likewise.
    """

    def get_axis(self, shape: tuple[int, int]) -> int:
        return 1


@dataclass(frozen=True)
class CheckedCrossProduct(_CrossProductSolver):
    """The smaller of the two, with the acceptance test."""

    is_checked: ClassVar[bool] = True

    def get_axis(self, shape: tuple[int, int]) -> int:
        return int(shape[0] < shape[1])


def _form_covariance(operator: Operator) -> tuple[Array, Array | None]:
    """The matrix, and its diagonal as it is known independently."""
    return operator.compute_covariance(), operator.column_norms**2


def _form_gram(operator: Operator) -> tuple[Array, Array | None]:
    assert isinstance(operator, StandardizedOperator)
    diagonal = operator.compute_squared_row_norms() if get_backend().has_inexact_products else None
    return operator.compute_cross_product(1), diagonal


def _compute_eigenpairs(matrix: Array, request: Request, target_count: Array) -> Eigenpairs:
    backend, side, p = get_backend(), len(matrix), request.vector_count

    def solve(matrix: Array, target_count: Array) -> Eigenpairs:
        block_size = max(get_iteration_block_size(request.k), p)
        if backend.should_iterate(side, block_size):
            return iterate_subspace(matrix, target_count, block_size).take_leading(p)
        return compute_widened_eigh(matrix).take_leading(p)

    if (solve_batch := backend.get_batched_eigensolver(side, p)) is None:
        return solve(matrix, target_count)
    return backend.vectorize(solve_batch, solve, side)(matrix, target_count)


def _estimate_variance_error(
    operator: Operator, matrix: Array, exact_diagonal: Array | None, eigenpairs: Eigenpairs
) -> Array:
    """The eigensolver's error, and the rounding of `matrix`, as measured on its diagonal."""
    eps, diagonal = get_machine_epsilon(matrix), get_diagonal(matrix)
    total = (operator.column_norms**2).sum()
    # The relative error that the entries share does not cancel in an eigenvalue.
    bias = safe_divide(abs(diagonal.sum() - total), total)
    if exact_diagonal is None:
        entry_errors = (2 * bias + _GRAM_ENTRY_ERROR * eps) * diagonal
    else:
        # One entry's own error may be small by chance.
        errors = abs(diagonal - exact_diagonal)
        entry_errors = xp.maximum(errors, 2 * safe_divide(errors.sum(), total) * diagonal)
    used_errors, used_variances = matmul_nt(
        xp.stack([entry_errors, diagonal]), eigenpairs.vectors**2
    )
    # The norm of the product of a vector and a matrix of independent rounding errors.
    independent = eps * xp.sqrt(used_variances * total)
    relative = (_RELATIVE_ERROR * eps + 2 * bias) * abs(eigenpairs.values)
    return eigenpairs.error_bound + relative + 2 * used_errors + independent


def _compute_right_vectors(operator: Operator, left_vectors: Array) -> Array:
    assert isinstance(operator, StandardizedOperator)
    # Past the rank a row would be a dependent one, which costs a second pass.
    is_possible = np.arange(len(left_vectors))[:, None] < operator.max_rank
    rows = operator.rmatmat(xp.where(is_possible, left_vectors, 0))
    return get_backend().tile_batch(orthonormalize, operator.layout)(rows)
