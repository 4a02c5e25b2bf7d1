"""Error estimates of Ritz pairs, from their residuals `C v - s² v`."""

from typing import NamedTuple, Self

from jax import Array

from jaxpca._arrays.indexing import find_largest
from jaxpca._arrays.namespace import xp
from jaxpca._arrays.products import matmul, matmul_nt, mirror_lower, project_out
from jaxpca._arrays.safe_math import (
    get_machine_epsilon,
    safe_divide,
    safe_norm,
    safe_sqrt,
    sum_along,
)
from jaxpca._backends.default import Eigenpairs
from jaxpca._linalg.graded import compute_graded_eigh
from jaxpca._linalg.orthogonalization import reorthonormalize_rows
from jaxpca._operators.base import Operator
from jaxpca.solvers.base import Request, Spectrum, build_spectrum
from jaxpca.solvers.tolerances import compute_nearest_gaps, convert_variance_error

# Gradients need each vector to stay near the kept subspace, however close its neighbors are.
_MIN_EFFECTIVE_FRACTION = 1 / 8
# In eps of the terms of a product with the operator, its rounding (empirical; guarded by the tests
# of whitening at the numerical rank).
_PRODUCT_ROUNDING = 4


class Subspace(NamedTuple):
    """Orthonormal rows, and their products with the covariance."""

    basis: Array  # (m, d)
    products: Array  # (m, d)
    magnitudes: (
        Array  # (m,), of the terms that each product was summed from, which set its rounding
    )

    @classmethod
    def from_products(cls, basis: Array, products: Array) -> Self:
        return cls(basis, products, safe_norm(products))

    def combine(self, coefficients: Array) -> "Subspace":
        magnitudes = safe_norm(coefficients * self.magnitudes[None, :])
        return Subspace(
            matmul(coefficients, self.basis), matmul(coefficients, self.products), magnitudes
        )


class RitzEstimate(NamedTuple):
    deviations: Array  # (b,)
    residuals: Array  # (b,), their norms
    rounding: Array  # (b,), of the variances and residuals
    error_bound: Array  # (b,), of the deviations

    def compute_effective_residuals(self) -> Array:
        """The residual that would rotate each vector as far, if it lay along the nearest other.

        That is the worst case, which the tolerances allow for. But a Ritz vector's residual is
        orthogonal to its neighbors, and reaches them only at second order.
        """
        variances = self.deviations**2
        # The eigenvalues outside the block are taken to be below the geometric mean with its last.
        outside = self.deviations * self.deviations[-1]
        coupling = (
            compute_nearest_gaps(variances) * safe_divide(outside, variances) + self.residuals.max()
        )
        fraction = xp.clip(
            safe_divide(coupling, abs(variances - outside)), _MIN_EFFECTIVE_FRACTION, 1
        )
        return self.residuals * xp.where(variances > outside, fraction, 1)

    def build_spectrum(
        self, operator: Operator, request: Request, vectors: Array, converged: Array
    ) -> Spectrum:
        order = find_largest(self.deviations, request.vector_count)
        vectors, rank_tolerance = (
            reorthonormalize_rows(vectors[order]),
            safe_sqrt(2 * self.rounding[order]),
        )
        return build_spectrum(
            operator,
            request,
            self.deviations[order],
            vectors,
            self.error_bound[order],
            rank_tolerance,
            converged,
        )


def examine_ritz_vectors(ritz: Subspace, *, is_gap_known: bool) -> tuple[RitzEstimate, Array]:
    """The estimate from explicit residuals, and the vectors after the power step that they give."""
    vectors, products, magnitudes = ritz
    variances = safe_divide(sum_along(vectors * products, 1), sum_along(vectors**2, 1))
    residuals = project_out(products - variances[:, None] * vectors, vectors)
    estimate = estimate_ritz_errors(
        variances, safe_norm(residuals), magnitudes, is_gap_known=is_gap_known
    )
    # The step must not add more rounding than it removes error.
    helps = (estimate.residuals > 2 * estimate.rounding) & (estimate.residuals < 0.01 * variances)
    step_sizes = xp.where(helps, safe_divide(xp.ones_like(variances), variances), 0)
    return estimate, vectors + residuals * step_sizes[:, None]


def estimate_ritz_errors(
    variances: Array, residuals: Array, magnitudes: Array, *, is_gap_known: bool
) -> RitzEstimate:
    """`is_gap_known` takes the last variance for a bound on those outside the block."""
    rounding = (
        _PRODUCT_ROUNDING * get_machine_epsilon(magnitudes) * xp.maximum(magnitudes, variances)
    )
    variance_error = residuals
    if is_gap_known:
        # A Ritz value's error is of second order, once the gap exceeds the residual.
        variance_error = residuals * safe_divide(
            residuals, xp.maximum(residuals, (variances - variances[-1]) / 4)
        )
    deviations = safe_sqrt(variances)
    return RitzEstimate(
        deviations,
        residuals,
        rounding,
        convert_variance_error(deviations, variance_error + rounding),
    )


def diagonalize_graded_projection(basis: Array, products: Array, target_count: Array) -> Eigenpairs:
    """The eigenpairs of `products @ basis.T`, graded up to `target_count`."""
    # The lower triangle pairs each basis vector with a later product, which is more exact.
    eigenpairs = compute_graded_eigh(
        mirror_lower(matmul_nt(products, basis)), target_count, basis.dtype, is_between_passes=True
    )
    return Eigenpairs(*(leaf.astype(basis.dtype) for leaf in eigenpairs))
