"""The CPU under a large `vmap`: the batch lies along the vector registers, in slices.

XLA's kernels and LAPACK take small matrices one by one, and spend most of their time on set-up.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxpca._arrays.batching import stack_arguments, with_vmap_rule
from jaxpca._arrays.indexing import Start
from jaxpca._backends import cpu_bisection, cpu_jacobi
from jaxpca._backends.cpu import CpuBackend
from jaxpca._backends.cpu_fusion import MIN_VECTORIZED_BATCH, map_in_slices, sum_in_one_loop
from jaxpca._backends.default import Costs, Eigenpairs, Layout, Pair, Problem, multiply_strips

T = TypeVar("T")

# A slice of the batch's data stays in cache.
_DATA_SLICE_ENTRIES = 2**20
# A slice this small stays with one core. Shared, it would move between caches at each step.
_MATRIX_SLICE_ENTRIES = 2**14
# So few columns are summed fastest in one loop over the rows.
_MAX_UNROLLED_COLUMNS = 4


@dataclass(frozen=True)
class BatchedCpuBackend(CpuBackend):
    min_iterated_side: ClassVar[int] = cpu_bisection.SIZES.stop
    min_accumulated_entries: ClassVar[int] = 2**15

    def estimate_costs(self, problem: Problem) -> Costs:
        side = min(problem.layout.shape)
        if self.get_batched_eigensolver(side, side if problem.is_complete else problem.k):
            return Costs(exact=2, cross_product=1, lanczos_step=math.inf)
        costs = super().estimate_costs(problem)
        return costs._replace(min_saving=costs.cross_product / 4)

    def tile_batch(self, function: Callable[..., T], layout: Layout) -> Callable[..., T]:
        return map_in_slices(function, max(_DATA_SLICE_ENTRIES // layout.entry_count, 1))

    def sum_columns(self, get_terms: Callable[[Start, int], Pair], layout: Layout) -> Pair:
        if not _is_tiny(layout):
            return super().sum_columns(get_terms, layout)
        terms = get_terms(0, layout.shape[0])
        if layout.shape[1] > _MAX_UNROLLED_COLUMNS:
            first, second = sum_in_one_loop(list(terms))
        else:
            sums = sum_in_one_loop([column for term in terms for column in term.T])
            first, second = jnp.stack(sums).reshape(2, -1)
        return first, second

    def compute_tiles(self, block: Array, axis: int, layout: Layout, use_symmetry: bool) -> Any:
        if axis or not (use_symmetry and _is_tiny(layout)):
            return super().compute_tiles(block, axis, layout, use_symmetry)
        terms, structure = jax.tree.flatten(multiply_strips(list(block.T), jnp.multiply))
        return jax.tree.unflatten(structure, [sum[None, None] for sum in sum_in_one_loop(terms)])

    def get_batched_eigensolver(
        self, side: int, count: int
    ) -> Callable[[Array], Eigenpairs] | None:
        if side in cpu_bisection.SIZES and 2 * count <= side:
            return partial(cpu_bisection.compute_eigenpairs, count=count)
        if side <= cpu_jacobi.MAX_SIZE:
            return partial(cpu_jacobi.compute_eigenpairs, count=count)
        return None

    def vectorize(self, batched: Callable[..., T], unbatched: Callable[..., T], side: int) -> Any:
        def call_batched(batch_size: int, call: Callable[..., Any], batch: list[Any]) -> T:
            if batch_size < MIN_VECTORIZED_BATCH:
                return jax.vmap(call)(batch)
            return batched(stack_arguments(call, batch)[0])

        register_count = max(_MATRIX_SLICE_ENTRIES // side**2 // MIN_VECTORIZED_BATCH, 1)
        function = with_vmap_rule(unbatched, call_batched)
        return map_in_slices(function, register_count * MIN_VECTORIZED_BATCH)


def _is_tiny(layout: Layout) -> bool:
    """Whether plain loops are faster than XLA's kernels."""
    n, d = layout.shape
    is_small = n <= 8192 if d <= _MAX_UNROLLED_COLUMNS else d <= 8 and n * d <= 512
    return is_small and layout.shard_count == 1
