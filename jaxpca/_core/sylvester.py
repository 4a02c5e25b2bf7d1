"""The Sylvester equation for the part of the eigenvectors' derivative that leaves their span."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._arrays.control_flow import is_any_in_batch
from jaxpca._arrays.products import matmul, matmul_nt, project_out
from jaxpca._arrays.safe_math import get_machine_epsilon
from jaxpca._backends.default import Backend
from jaxpca._backends.dispatch import call_on_platform, get_backend
from jaxpca._linalg.conjugate_gradient import solve_conjugate_gradient
from jaxpca._operators.base import Operator
from jaxpca._operators.standardized import StandardizedOperator
from jaxpca.solvers.base import CrossProduct, Spectrum
from jaxpca.solvers.tolerances import (
    MIN_CROSS_PRODUCT_RATIO,
    compute_deviation_tolerance,
    find_close_neighbors,
)

# In eps, the relative gap at the truncation index below which solvers cannot order two deviations.
_TRUNCATION_TIE = 64
# A solver whose relative error exceeds this is approximate, and its error is the width of a tie.
_APPROXIMATE_ERROR = 1e-3
# In eps, the angle by which a solver may miss a dominant component: twice the largest seen.
_PROJECTION_ERROR = 32


class _System(NamedTuple):
    """`(1 - weightsᵢ P C P) xᵢ = bᵢ`, where `P` projects out `kept`."""

    kept: Array  # (k, d)
    known: Array  # (m, d), the first of the discarded eigenvectors
    weights: Array  # (k,)
    inverse_diagonal: Array  # (k, m), the system's inverse along `known`, and 0 in a tie
    is_deflated: Array  # (k, m), the known eigenvectors that the iteration leaves out

    def multiply(self, apply_covariance: Callable[[Array], Array], x: Array) -> Array:
        products = apply_covariance(project_out(x, self.kept))
        return x - self.weights[:, None] * project_out(products, self.kept)

    def scale_known(self, factors: Array, x: Array) -> Array:
        """The part of each row along `known`, times its row of `factors`."""
        return matmul(matmul_nt(x, self.known) * factors, self.known)

    def deflate(self, x: Array) -> Array:
        return x - self.scale_known(self.is_deflated.astype(x.dtype), x)

    def iterate(self, apply_covariance: Callable[[Array], Array], b: Array) -> Array:
        """The solution outside the deflated eigenvectors, for a deflated `b`."""
        # The preconditioner is the exact inverse on the known eigenvectors.
        factors = jnp.where(self.is_deflated, 0, self.inverse_diagonal) - 1
        return solve_conjugate_gradient(
            lambda x: self.deflate(self.multiply(apply_covariance, x)),
            b,
            lambda x: x + self.scale_known(factors, x),
        )


def solve_outside_subspace(
    operator: Operator,
    spectrum: Spectrum,
    kept: Array,
    inverse_deviations: Array,
    products_dot: Array,
    forms_cross_product: Callable[[Backend], bool],
) -> Array:
    """Solve `(sᵢ² - P C P) xᵢ = P products_dotᵢ`, where `P` projects out `kept`."""
    k, is_complete = len(kept), len(spectrum.deviations) == min(operator.shape)
    system = _build_system(operator, spectrum, kept, inverse_deviations, is_complete)

    def solve_on_platform(
        b: Array,
        operator: Operator,
        system: _System,
        deviations: Array,
        product: CrossProduct | None,
    ) -> Array:
        return _solve_iteratively(
            b, operator, system, deviations, product if forms_cross_product(get_backend()) else None
        )

    def solve(_: object, b: Array) -> Array:
        if is_complete:
            return b + system.scale_known(system.inverse_diagonal - 1, b)
        arguments = b, operator, system, spectrum.deviations[:k], spectrum.cross_product
        shape = jax.ShapeDtypeStruct(b.shape, b.dtype)
        return call_on_platform(
            solve_on_platform, shape, *arguments, reduced_axes=operator.reduced_axes
        )

    right = system.weights[:, None] * project_out(products_dot, kept)
    multiply = partial(system.multiply, operator.apply_covariance)
    return project_out(lax.custom_linear_solve(multiply, right, solve, symmetric=True), kept)


def _build_system(
    operator: Operator, spectrum: Spectrum, kept: Array, inverse: Array, is_complete: bool
) -> _System:
    k, eps, norms = len(kept), get_machine_epsilon(kept), lax.stop_gradient(operator.column_norms)
    s, discarded, low_parts = spectrum.deviations[:k], spectrum.deviations[k:], spectrum.low_parts
    gaps = (s[:, None] - discarded[None, :]) + (low_parts[:k, None] - low_parts[None, k:])
    error_bound, vectors = spectrum.error_bound[:k], spectrum.eigenvectors[:k]
    is_approximate = error_bound > _APPROXIMATE_ERROR * s + compute_deviation_tolerance(s, s[0])
    rounding = eps * (_TRUNCATION_TIE * s + jnp.sqrt(matmul(vectors**2, norms**2)))
    is_tied = is_deflated = gaps <= jnp.where(is_approximate, error_bound, rounding)[:, None]
    damping = (inverse > 0).astype(s.dtype)
    if not is_complete:
        # A tie that runs past the known eigenvectors cannot be projected out, so it is damped.
        is_unbounded = is_tied[:, -1] if len(discarded) else is_approximate
        damping = jnp.where(is_unbounded, damping / 2, damping)
        # What `P` leaves of a far larger component must not outweigh the variance of this one.
        leakage = (_PROJECTION_ERROR * eps * matmul(abs(vectors), norms) * inverse) ** 2
        damping = jnp.where(leakage > 1, damping / (1 + leakage), damping)
        # Conjugate gradients would see a small gap only through the rounding of the operator.
        is_deflated = is_tied | find_close_neighbors(s, discarded)
    # `1 - weights * discarded²`, without cancellation.
    relative_gaps = (gaps * inverse[:, None]) * (
        (s[:, None] + discarded[None, :]) * inverse[:, None]
    )
    diagonal = 1 - damping[:, None] + damping[:, None] * relative_gaps
    inverse_diagonal = jnp.where(is_tied, 0, 1 / jnp.where(is_tied, 1, diagonal))
    return _System(
        kept, spectrum.eigenvectors[k:], damping * inverse**2, inverse_diagonal, is_deflated
    )


def _solve_iteratively(
    b: Array, operator: Operator, system: _System, deviations: Array, product: CrossProduct | None
) -> Array:
    """Close neighbors directly, and the rest by conjugate gradients."""
    direct = system.scale_known(jnp.where(system.is_deflated, system.inverse_diagonal, 0), b)
    apply_to_data, b = operator.apply_covariance, system.deflate(b)
    if product is None:
        return direct + system.iterate(apply_to_data, b)
    is_steep = deviations[-1] < MIN_CROSS_PRODUCT_RATIO * deviations[0]
    needs_data, apply_formed = (
        is_any_in_batch((product.is_accurate == 0) | is_steep),
        partial(matmul, b=product.matrix),
    )
    if product.left_vectors is None:
        return direct + system.iterate(
            lambda x: lax.cond(needs_data, apply_to_data, apply_formed, x), b
        )
    k, left_vectors = len(b), product.left_vectors

    def solve_through_gram(b: Array) -> Array:
        """For wide data `z @ x` solves the same system, with `z @ z.T` in place of `C`."""
        assert isinstance(operator, StandardizedOperator)
        left = system._replace(kept=left_vectors[:k], known=left_vectors[k:])
        scores = left.iterate(
            apply_formed, left.deflate(project_out(operator.matmat(b).T, left.kept))
        )
        return b + system.weights[:, None] * project_out(operator.rmatmat(scores), system.kept)

    return direct + lax.cond(
        needs_data, partial(system.iterate, apply_to_data), solve_through_gram, b
    )
