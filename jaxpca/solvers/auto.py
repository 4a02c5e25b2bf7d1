"""The cheapest solver for the shapes and the platform, an acceptance test, and one fallback."""

import math
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxpca._arrays.batching import recompute_batch_elements
from jaxpca._backends.default import Backend, Problem
from jaxpca._backends.dispatch import get_backend
from jaxpca._operators.base import Operator
from jaxpca.solvers.base import MAX_SIDE, Request, Solver, Spectrum, can_iterate
from jaxpca.solvers.block_lanczos import BudgetedKrylov, Krylov
from jaxpca.solvers.cross_product import CheckedCrossProduct
from jaxpca.solvers.direct import Direct
from jaxpca.solvers.svd import SVD

# The passes that block Lanczos takes if deviations fall as a moderate power: a constant, plus a
# multiple of the part of its block that is kept. From a warm start it takes about the constant.
_MIN_LANCZOS_PASSES, _LANCZOS_PASSES_PER_BLOCK = 4, 5
# A float64 `eigh` takes the memory of this many float32 matrices of its side.
_EIGH_MEMORY = 8
_NEGLIGIBLE_ENTRIES = 2**23


@dataclass(frozen=True)
class Auto(Solver):
    """Full accuracy by the fastest method. It needs no key."""

    def check_request(self, shape: tuple[int, int], request: Request) -> None:
        (Krylov() if can_iterate(shape, request.k) else SVD()).check_request(shape, request)

    def forms_cross_product(self, problem: Problem, backend: Backend) -> bool:
        return choose_plan(problem, backend)[0].forms_cross_product(problem, backend)

    def refines_small_gaps(self, problem: Problem, backend: Backend) -> bool:
        return choose_plan(problem, backend)[0].refines_small_gaps(problem, backend)

    def solve(self, operator: Operator, request: Request) -> Spectrum:
        problem = request.describe_problem(operator.layout, operator.dtype)
        first, *fallback = choose_plan(problem, get_backend())
        spectrum = first.solve(operator, request)
        if not fallback:
            return spectrum
        current = spectrum._replace(cross_product=None)
        dtypes = jax.tree.map(lambda leaf: leaf.dtype, current)

        def fall_back(operator: Operator) -> Spectrum:
            result = fallback[0].solve(operator, replace(request, key=None, initial_vectors=None))
            return jax.tree.map(
                lambda leaf, dtype: leaf.astype(dtype), result._replace(cross_product=None), dtypes
            )

        result = recompute_batch_elements(~spectrum.converged, fall_back, current, operator)
        return result._replace(cross_product=spectrum.cross_product)


def choose_plan(
    problem: Problem, backend: Backend, *, is_eager: bool = False
) -> tuple[Solver, ...]:
    """The solvers to try in order: at most two, unless each is compiled only when it is needed."""
    layout, costs = problem.layout, backend.estimate_costs(problem)
    (n, d), side = layout.shape, min(layout.shape)
    exact = Direct() if backend.can_widen(problem.dtype) else SVD()
    iterates = can_iterate(layout.shape, problem.k) and not problem.is_complete
    # The Gram matrix of sharded rows would gather them.
    if iterates and (side > MAX_SIDE // 2 or (n < d and layout.shard_count > 1)):
        return (Krylov(),)
    pass_count = (
        _MIN_LANCZOS_PASSES
        + (not problem.is_warm) * _LANCZOS_PASSES_PER_BLOCK * problem.k / problem.block_size
    )
    lanczos_cost = pass_count * costs.lanczos_step if iterates else math.inf
    if costs.exact <= min(costs.cross_product, lanczos_cost) + costs.min_saving:
        return (exact,)
    if costs.cross_product <= lanczos_cost + costs.min_saving / 2:
        if is_eager and lanczos_cost < costs.exact:
            return CheckedCrossProduct(), BudgetedKrylov(costs.exact / costs.lanczos_step), exact
        return CheckedCrossProduct(), exact
    if is_eager:
        return (
            BudgetedKrylov(costs.cross_product / costs.lanczos_step),
            CheckedCrossProduct(),
            exact,
        )
    # A program reserves its fallback's memory. Float32's tolerances are within reach without one.
    is_affordable = _EIGH_MEMORY * side**2 <= max(layout.entry_count, _NEGLIGIBLE_ENTRIES)
    if problem.dtype == np.float32 and not is_affordable:
        return (Krylov(),)
    return BudgetedKrylov(costs.exact / costs.lanczos_step), exact
