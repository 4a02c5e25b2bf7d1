"""The one derivative rule: that of `C v = s² v`, whichever solver found `s` and `v`.

docs/gradients.md has the derivation.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._arrays.control_flow import define_custom_jvp
from jaxpca._arrays.namespace import stop_gradient, xp
from jaxpca._arrays.products import get_diagonal, matmul, matmul_nt
from jaxpca._arrays.safe_math import get_machine_epsilon
from jaxpca._core.spectrum import compute_spectrum
from jaxpca._core.sylvester import solve_outside_subspace
from jaxpca._operators.base import Operator
from jaxpca.solvers.base import Request, Solver, Spectrum

# In sqrt(eps), the relative gap below which two kept deviations are tied: 4e-5 in float32. A
# rotation multiplies the rounding of a basis-independent loss by 1 / gap, and `coupling` does not.
_KEPT_TIE = 1 / 8


class Decomposition(NamedTuple):
    """The kept part of a spectrum. The last three fields are constants."""

    deviations: Array  # (k,)
    eigenvectors: Array  # (k, d)
    # (k, k), the correlations between scores. They are zero, but within a tie their derivative is
    # not: it carries the change that a rotation of the eigenvectors cannot.
    coupling: Array
    discarded_variance: Array
    error_bound: Array  # (k,)
    rank_tolerance: Array  # (k,)
    converged: Array  # 0 or 1, since a boolean has no tangent that could vary across devices


def decompose(
    solver: Solver,
    operator: Operator,
    k: int,
    key: Array | None = None,
    initial_vectors: Array | None = None,
) -> Decomposition:
    """The leading `k` deviations and eigenvectors of `operator`."""
    request = Request(k, k, key=key, initial_vectors=stop_gradient(initial_vectors))
    return _decompose(solver, operator, request)


def decompose_completely(
    solver: Solver, operator: Operator, k: int
) -> tuple[Decomposition, Spectrum]:
    """`decompose`, and the constant spectrum of all `min(n, d)` components."""
    return _decompose_with_spectrum(solver, operator, Request(k, min(operator.shape), True))


def _compute_decomposition(solver: Solver, operator: Operator, request: Request) -> Decomposition:
    return _compute_with_spectrum(solver, operator, request)[0]


def _compute_with_spectrum(
    solver: Solver, operator: Operator, request: Request
) -> tuple[Decomposition, Spectrum]:
    spectrum, k = compute_spectrum(solver, operator, request), request.k
    deviations = spectrum.deviations[:k]
    return Decomposition(
        deviations=deviations,
        eigenvectors=spectrum.eigenvectors[:k],
        # Made from the data, so that `vmap` batches it as it does its derivative.
        coupling=0 * deviations[:, None] * deviations[None, :],
        discarded_variance=spectrum.discarded_variance,
        error_bound=spectrum.error_bound[:k],
        rank_tolerance=spectrum.rank_tolerance[:k],
        # A decomposition that fails to converge returns NaN.
        converged=xp.where(xp.isnan(deviations).any(), 0, spectrum.converged),
    ), spectrum


_decompose = define_custom_jvp(_compute_decomposition, nondiff_argnums=(0,))
_decompose_with_spectrum = jax.custom_jvp(_compute_with_spectrum, nondiff_argnums=(0,))


@_decompose.defjvp
def _(solver: Solver, primals: tuple[Operator, Request], tangents: tuple[Operator, Any]) -> Any:
    """A derivative needs more of the spectrum than a fit does."""
    operator, request = primals
    vector_count = solver.count_derivative_vectors(operator.shape, request)
    request = replace(request, vector_count=vector_count, for_derivative=True)
    (result, _), (result_dot, _) = _differentiate(solver, (operator, request), tangents)
    return result, result_dot


def _differentiate(
    solver: Solver, primals: tuple[Operator, Request], tangents: tuple[Operator, Any]
) -> Any:
    (operator, request), operator_dot = primals, tangents[0]
    # Calling the differentiable function makes this rule differentiable in turn.
    result, spectrum = _decompose_with_spectrum(solver, operator, request)
    s, v, k, constants = (
        result.deviations,
        result.eigenvectors,
        request.k,
        lax.stop_gradient(spectrum),
    )
    products_dot = operator.compute_covariance_tangent(operator_dot, v)  # the rows of V dC
    projected_dot = matmul_nt(products_dot, v)
    projected_dot = (projected_dot + projected_dot.T) / 2

    is_resolved = s > constants.rank_tolerance[:k]
    inverse = jnp.where(is_resolved, 1 / jnp.where(is_resolved, s, 1), 0)
    low_parts = constants.low_parts[:k]
    gaps, sums = (
        (s[:, None] - s[None, :]) + (low_parts[:, None] - low_parts[None, :]),
        s[:, None] + s[None, :],
    )
    is_tied = are_tied(gaps, sums) | ~(is_resolved[:, None] | is_resolved[None, :])
    rotation = jnp.where(
        is_tied, 0, projected_dot / jnp.where(is_tied, 1, sums) / jnp.where(is_tied, 1, gaps)
    )
    v_dot = matmul(rotation, v)
    if k < operator.shape[1]:
        forms_product = partial(
            solver.forms_cross_product, request.describe_problem(operator.layout, operator.dtype)
        )
        v_dot += solve_outside_subspace(
            operator, constants, v, inverse, products_dot, forms_product
        )
    is_coupled = is_tied & ~jnp.eye(k, dtype=bool)
    total_dot = 2 * (operator.column_norms * operator_dot.column_norms).sum()
    result_dot, spectrum_dot = jax.tree.map(jnp.zeros_like, (result, spectrum))
    result_dot = result_dot._replace(
        deviations=get_diagonal(projected_dot) * inverse / 2,
        eigenvectors=v_dot,
        coupling=jnp.where(is_coupled, projected_dot * inverse[:, None] * inverse[None, :], 0),
        discarded_variance=jnp.where(
            k < operator.max_rank, total_dot - get_diagonal(projected_dot).sum(), 0
        ),
    )
    return (result, spectrum), (result_dot, spectrum_dot)


_decompose_with_spectrum.defjvp(_differentiate)


def are_tied(gap: Array, total: Array) -> Array:
    """Whether two kept deviations with this difference and this sum do not rotate."""
    return abs(gap) <= _KEPT_TIE * get_machine_epsilon(gap) ** 0.5 * total / 2
