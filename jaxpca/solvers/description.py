"""Which solvers `Auto` takes for an input."""

import math
from typing import Any

import jax

from jaxpca._arrays.control_flow import fetch_value, is_traced
from jaxpca._backends.default import Layout
from jaxpca._backends.dispatch import get_default_backend
from jaxpca._backends.host import NumpyBackend
from jaxpca._inputs import conversion, validation
from jaxpca.solvers.auto import Auto, choose_plan
from jaxpca.solvers.base import Request, Solver
from jaxpca.solvers.block_lanczos import BudgetedKrylov, Krylov
from jaxpca.solvers.cross_product import CheckedCrossProduct
from jaxpca.solvers.direct import Direct
from jaxpca.solvers.svd import SVD

# From this width on, BLAS's symmetric product makes up for NumPy's unfused passes on tall data.
_MIN_VIEWED_WIDTH = 256
_STAGE_NAMES = {
    Direct: "direct",
    CheckedCrossProduct: "cross-product",
    BudgetedKrylov: "Krylov",
    Krylov: "Krylov",
    SVD: "SVD",
}


def describe_plan(x: Any, n_components: int | None = None) -> tuple[str, ...]:
    """The names of the stages that `Auto` would try for `x` on its device, in order.

    `x` is data as for `fit`, or a `jax.ShapeDtypeStruct` that stands for a JAX array. These are the
    stages of a traced fit. An eager one may try one more, and a large `vmap` may take others.

    >>> jaxpca.solvers.describe_plan(np.zeros((150, 4)), 2)
    ('direct in NumPy',)
    >>> jaxpca.solvers.describe_plan(jax.ShapeDtypeStruct((60_000, 784), "float32"), 50)
    ('cross-product', 'direct')
    """
    x = x if isinstance(x, jax.ShapeDtypeStruct) else conversion.validate_input(x).values
    k = validation.check_n_components(n_components, validation.check_table(x))
    dtype, request = conversion.get_working_dtype(x.dtype), Request(k, k)
    if isinstance(x, jax.ShapeDtypeStruct):
        layout, backend = Layout(x.shape, x.size), get_default_backend()
    else:
        data = conversion.prepare_input(choose_values(x, k, Auto()), allow_numpy=True)
        layout, backend = data.matrix.layout, NumpyBackend()
        if not data.uses_numpy:
            backend = get_default_backend(None if is_traced(data) else data)
    suffix = " in NumPy" * isinstance(backend, NumpyBackend)
    plan = choose_plan(request.describe_problem(layout, dtype), backend)
    return tuple(_STAGE_NAMES[type(solver)] + suffix for solver in plan)


def choose_values(x: Any, k: int, solver: Solver) -> Any:
    """`x`, or its NumPy view if a fit in NumPy is as fast as the compiled one."""
    layout = Layout((math.prod(x.shape[:-1]), x.shape[-1]), math.prod(x.shape))
    n, d = layout.shape
    if solver != Auto() or not _MIN_VIEWED_WIDTH <= d <= n or not conversion.can_view_on_host(x):
        return x
    problem = Request(k, k).describe_problem(layout, conversion.get_working_dtype(x.dtype))
    # Krylov's passes are faster compiled, where centering has all the cores.
    first_stage = choose_plan(problem, get_default_backend(x))[0]
    return x if isinstance(first_stage, Krylov | BudgetedKrylov) else fetch_value(x)
