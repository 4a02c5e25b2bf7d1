"""`eigh` of a float64 cross-product: the whole solver for small problems, and the fallback.

For float32 input it meets the accuracy tolerances with digits to spare, and needs no test.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from jax import Array

from jaxpca._arrays.namespace import xp
from jaxpca._arrays.products import project_out
from jaxpca._arrays.safe_math import safe_divide, safe_sqrt, split_rounded
from jaxpca._backends.default import Backend, Problem
from jaxpca._backends.dispatch import get_backend
from jaxpca._linalg.graded import compute_graded_eigh
from jaxpca._linalg.orthogonalization import orthonormalize, orthonormalize_by_reflections
from jaxpca._operators.base import Operator
from jaxpca._operators.standardized import StandardizedOperator
from jaxpca.solvers.base import CrossProduct, Request, Solver, Spectrum, sum_discarded_variances

# The rounding of the cross-product adds this multiple of the error of `eigh` (empirical; guarded by
# the tests of indicator columns).
_CROSS_PRODUCT_ERROR = 2
# In eps of a deviation, the rounding of the operator's scaling and of the result.
_ROUNDING_ERROR = 4
# From this size on, Cholesky QR saves more time than its loop takes to compile.
_MIN_CHOLESKY_ENTRIES = 2**18


@dataclass(frozen=True)
class Direct(Solver):
    is_exact: ClassVar[bool] = True

    def forms_cross_product(self, problem: Problem, backend: Backend) -> bool:
        return True

    def solve(self, operator: Operator, request: Request) -> Spectrum:
        (n, d), dtype, k, p = operator.shape, operator.dtype, request.k, request.vector_count
        # One more than `k`, for the discarded variance.
        target_count = xp.minimum(k + 1, operator.max_rank)
        if n >= d:
            matrix = operator.compute_covariance(widen=True)
            eigenpairs = compute_graded_eigh(matrix, target_count, dtype)
            vectors = eigenpairs.vectors[:p]
        else:
            assert isinstance(operator, StandardizedOperator)
            widened = operator.widen()
            compute_gram = partial(widened.compute_cross_product, 1, use_symmetry=False)
            matrix = compute_gram()
            eigenpairs = compute_graded_eigh(
                matrix, target_count, dtype, lambda u: compute_gram(basis=u)
            )
            vectors = _normalize_rows(widened.rmatmat(eigenpairs.vectors[:p]), k if p == n else p)
        deviations = safe_sqrt(eigenpairs.values)
        discarded = sum_discarded_variances(operator, deviations, k)
        variance_error = _CROSS_PRODUCT_ERROR * eigenpairs.error_bound[:p]
        rounding = safe_divide(variance_error, deviations[:p] + safe_sqrt(variance_error))
        deviations, low_parts = split_rounded(deviations[:p], dtype)
        error_bound = rounding + _ROUNDING_ERROR * float(np.finfo(dtype).eps) * deviations
        cross_product = CrossProduct(
            matrix, eigenpairs.vectors[:p] if n < d else None, xp.asarray(True)
        )
        return Spectrum(
            deviations,
            low_parts,
            vectors,
            error_bound,
            rounding,
            discarded,
            xp.asarray(True),
            cross_product,
        )


def _normalize_rows(rows: Array, orthogonal_count: int) -> Array:
    """Unit rows, of which the leading ones are made orthogonal, also past the rank."""
    is_small = orthogonal_count * rows.shape[1] < _MIN_CHOLESKY_ENTRIES
    use_reflections = is_small or get_backend().has_costly_loops
    leading = (orthonormalize_by_reflections if use_reflections else orthonormalize)(
        rows[:orthogonal_count]
    )
    leading *= xp.where((leading * rows[:orthogonal_count]).sum(1, keepdims=True) < 0, -1, 1)
    if orthogonal_count == len(rows):
        return leading
    trailing = project_out(rows[orthogonal_count:], leading)
    return xp.concat([leading, safe_divide(trailing, xp.sqrt((trailing**2).sum(1, keepdims=True)))])
