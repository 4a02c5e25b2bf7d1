"""QR, then the SVD of its factor."""

from dataclasses import dataclass

import numpy as np
from jax import Array

from jaxpca._arrays.namespace import xp
from jaxpca._arrays.products import get_diagonal, matmul
from jaxpca._arrays.safe_math import get_machine_epsilon, safe_sqrt
from jaxpca._backends.dispatch import get_backend
from jaxpca._backends.refinement import compute_rotation_angles
from jaxpca._linalg.graded import compute_graded_svd
from jaxpca._linalg.orthogonalization import reorthonormalize_rows
from jaxpca._operators.base import Operator
from jaxpca.solvers.base import Request, Solver, Spectrum, check_side, sum_discarded_variances

# In eps of a deviation and of its rounding level, its error (empirical; guarded by
# tests/test_accuracy.py).
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 32, 4
# Rotations up to this keep the vectors orthonormal to rounding.
_MAX_ANGLE = 2e-4


@dataclass(frozen=True)
class SVD(Solver):
    """The thin SVD: accurate on any data, in `O(n d min(n, d))` time.

    Tall data is first reduced to a triangular factor, a block of rows at a time.
    """

    def check_request(self, shape: tuple[int, int], request: Request) -> None:
        check_side(self, min(shape), "Ask for fewer components, from Auto() or Krylov().")

    def count_derivative_vectors(self, shape: tuple[int, int], request: Request) -> int:
        return min(shape)

    def solve(self, operator: Operator, request: Request) -> Spectrum:
        (n, d), p = operator.shape, request.vector_count
        target_count = xp.minimum(request.k + 1, operator.max_rank)
        deviations, vectors, rounding = compute_graded_svd(operator.compute_factor(), target_count)
        if n > d and operator.dtype == np.float32 and not get_backend().has_float64:
            deviations, vectors = _refine_against_data(operator, vectors)
        discarded = sum_discarded_variances(operator, deviations, request.k)
        deviations, vectors, rounding = deviations[:p], vectors[:p], rounding[:p]
        if n < d:
            # Along many copies of a column, the rounding of the reflections adds up.
            vectors = reorthonormalize_rows(vectors)
        error_bound = (
            _RELATIVE_ERROR * get_machine_epsilon(deviations) * deviations
            + _ABSOLUTE_ERROR * rounding
        )
        return Spectrum(
            deviations, 0 * deviations, vectors, error_bound, rounding, discarded, xp.asarray(True)
        )


def _refine_against_data(operator: Operator, vectors: Array) -> tuple[Array, Array]:
    """A Newton step against the rounding of a float32 QR, which equal terms make systematic."""
    projected = operator.project_covariance(vectors)
    variances = get_diagonal(projected)
    vectors += matmul(
        compute_rotation_angles(projected, variances[:, None] - variances[None, :], _MAX_ANGLE),
        vectors,
    )
    deviations = safe_sqrt(get_diagonal(operator.project_covariance(vectors)))
    order = xp.argsort(-deviations)
    return deviations[order], vectors[order]
