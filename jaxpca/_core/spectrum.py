"""A solver's spectrum on the platform, with its numerical rank, refined for a derivative."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpca._arrays.namespace import xp
from jaxpca._arrays.products import matmul
from jaxpca._arrays.safe_math import get_machine_epsilon
from jaxpca._backends.dispatch import call_on_platform, get_backend, list_backends
from jaxpca._core.refinement import refine_small_gaps
from jaxpca._operators.base import Operator
from jaxpca.solvers.base import CrossProduct, Request, Solver, Spectrum

# In eps of the columns that a vector uses, the rounding of its scores: of their root mean square,
# and of their sum. Both are empirical, and guarded by the tests of whitening at the numerical rank.
_INDEPENDENT_ROUNDING, _CORRELATED_ROUNDING = 16, 2
# In eps, the entry of an eigenvector in a constant column that is taken for rounding.
_NEGLIGIBLE_ENTRY = 16


def compute_spectrum(solver: Solver, operator: Operator, request: Request) -> Spectrum:
    """The spectrum, all in the operator's dtype. It has no derivative."""
    (n, d), p = operator.shape, request.vector_count
    solver.check_request((n, d), request)
    describe = partial(jax.ShapeDtypeStruct, dtype=operator.dtype)
    vector, scalar = describe((p,)), describe(())
    shapes: Any = Spectrum(vector, vector, describe((p, d)), vector, vector, scalar, scalar)  # type: ignore[arg-type]
    # The platform is not known yet, so there is room for a cross-product if any would form one.
    problem = request.describe_problem(operator.layout, operator.dtype)
    keeps_product = request.for_derivative and not problem.is_complete
    keeps_product = keeps_product and any(
        solver.forms_cross_product(problem, backend) for backend in list_backends()
    )
    if keeps_product:
        product = describe((min(n, d),) * 2), describe((p, n)) if n < d else None, scalar
        shapes = shapes._replace(cross_product=CrossProduct._make(product))

    def solve(operator: Operator, request: Request) -> Spectrum:
        backend, spectrum = get_backend(), solver.solve(operator, request)
        if not (keeps_product and solver.forms_cross_product(problem, backend)):
            zeros = jax.tree.map(
                lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes.cross_product
            )
            spectrum = spectrum._replace(cross_product=zeros)
        spectrum = _mark_rank(
            jax.tree.map(lambda leaf: leaf.astype(operator.dtype), spectrum), operator
        )
        if request.for_derivative and solver.refines_small_gaps(problem, backend):
            return refine_small_gaps(spectrum, operator, request.k)
        return spectrum

    return call_on_platform(solve, shapes, operator, request, reduced_axes=operator.reduced_axes)


def _mark_rank(spectrum: Spectrum, operator: Operator) -> Spectrum:
    """Zero what is past `max_rank`, and raise each rank tolerance to the rounding."""
    norms, eps = operator.column_norms, get_machine_epsilon(spectrum.deviations)
    is_possible = np.arange(len(spectrum.deviations)) < operator.max_rank
    squares = spectrum.eigenvectors**2
    # Data of low rank with a large mean was rounded when it was stored. That is noise too.
    variances = (_INDEPENDENT_ROUNDING * norms) ** 2 + operator.storage_rounding**2
    rounding = xp.sqrt(matmul(squares, variances)) + _CORRELATED_ROUNDING * matmul(
        abs(spectrum.eigenvectors), norms
    )
    # A constant column takes no part in a component, whatever its units.
    is_negligible = (norms == 0)[None, :] & (squares < (_NEGLIGIBLE_ENTRY * eps) ** 2)
    return spectrum._replace(
        deviations=xp.where(is_possible, spectrum.deviations, 0),
        eigenvectors=xp.where(is_negligible, 0, spectrum.eigenvectors),
        error_bound=xp.where(is_possible, spectrum.error_bound, 0),
        rank_tolerance=xp.maximum(spectrum.rank_tolerance, eps * rounding),
    )
