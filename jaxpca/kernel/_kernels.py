"""The built-in kernels, with scikit-learn's definitions, and the wrapper of any other."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial, reduce
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxpca._arrays.control_flow import is_any_in_batch, is_traced
from jaxpca._arrays.products import matmul, matmul_nt
from jaxpca._arrays.safe_math import safe_divide, safe_norm
from jaxpca._inputs import validation

# Up to this many columns, differences are as fast as a product, and cancel no digits.
MAX_DIFFERENCED_FEATURES = 8
# `|a|² + |b|² - 2 a·b` has an error of a few eps of `|a|²`. Up to this `gamma |a|²`, that is below
# 1e-5 of a float32 kernel value. Guarded by tests/test_kernel.py.
_MAX_EXPANDED_EXPONENT = 30


class Kernel(ABC):
    """A pytree that maps `(m, d)` and `(n, d)` rows to their `(m, n)` inner products."""

    @abstractmethod
    def __call__(self, a: Array, b: Array) -> Array: ...

    def evaluate_about(self, mean: Array, a: Array, b: Array) -> Array:
        """The kernel of `mean + a` and `mean + b`, up to terms that depend on one of them only.

        Centering in feature space removes such terms. For a large mean they would cause
        cancellation, so the built-in kernels never form them.
        """
        return self(a + mean[None, :], b + mean[None, :])

    def is_known_semidefinite(self) -> bool | Array:
        """Whether it is positive semidefinite on any data, so that no test can overrule that."""
        return True

    def resolve_parameters(self, n_features: int, dtype: Any) -> Self:
        """The kernel with its defaults filled in, and its parameters checked and in `dtype`."""
        values: dict[str, Any] = {}
        for parameter in fields(self):  # type: ignore[arg-type]
            name, value = parameter.name, getattr(self, parameter.name)
            if name == "degree":
                values[name] = validation.check_integer(value, name, 1)
                continue
            value = 1 / n_features if name == "gamma" and value is None else value
            value = validation.check_number(value, name, -float("inf"))
            if name == "gamma" and not is_traced(value) and value <= 0:
                raise ValueError(f"gamma is {value}, but must be positive. None is 1 / n_features.")
            values[name] = jnp.asarray(value, dtype)
        return replace(self, **values)  # type: ignore[type-var]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RBF(Kernel):
    """`exp(-gamma * |a - b|²)`. `gamma=None` is `1 / d`."""

    gamma: Any = None

    def __call__(self, a: Array, b: Array) -> Array:
        return jnp.exp(self._compute_exponent(a, b))

    def evaluate_about(self, mean: Array, a: Array, b: Array) -> Array:
        return jnp.expm1(self._compute_exponent(a, b))

    def _compute_exponent(self, a: Array, b: Array) -> Array:
        gamma = _get_gamma(self.gamma, a.shape[1])
        if a.shape[1] <= MAX_DIFFERENCED_FEATURES:
            return -gamma * _sum_squared_differences(a.T, b.T)
        a_squares, b_squares = (a**2).sum(1), (b**2).sum(1)
        # Cancellation needs a large norm in both rows. If only one has it, the kernel value is 0.
        magnitude = gamma * jnp.minimum(a_squares.max(initial=0), b_squares.max(initial=0))
        has_cancellation = is_any_in_batch(magnitude > _MAX_EXPANDED_EXPONENT)
        distances_or_products = lax.cond(
            has_cancellation, _compute_squared_distances, matmul_nt, a, b
        )
        expanded = a_squares[:, None] + b_squares[None, :] - 2 * distances_or_products
        return -gamma * jnp.where(has_cancellation, distances_or_products, jnp.maximum(expanded, 0))


def _sum_squared_differences(a_columns: Array, b_columns: Array) -> Array:
    """`(d, m)` and `(d, n)` to `(m, n)`. Unrolled, the sum fuses into one loop."""
    pairs = zip(a_columns, b_columns, strict=True)
    return reduce(jnp.add, ((a[:, None] - b[None, :]) ** 2 for a, b in pairs))


def _compute_squared_distances(a: Array, b: Array) -> Array:
    """The squared distances from differences, a few columns at a time."""
    padding = (0, -a.shape[1] % MAX_DIFFERENCED_FEATURES), (0, 0)
    shape = -(-a.shape[1] // MAX_DIFFERENCED_FEATURES), MAX_DIFFERENCED_FEATURES
    groups = [jnp.pad(rows.T, padding).reshape(*shape, len(rows)) for rows in (a, b)]

    def add_group(total: Array, group: list[Array]) -> tuple[Array, None]:
        return total + jax.checkpoint(_sum_squared_differences, prevent_cse=False)(*group), None

    return lax.scan(add_group, 0 * a[:, :1] * b.T[:1], groups)[0]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Polynomial(Kernel):
    """`(gamma * a · b + coef0) ** degree`, for a static integer degree. `gamma=None` is `1 / d`."""

    degree: int = field(default=3, metadata={"static": True})
    gamma: Any = None
    coef0: Any = 1.0

    def __call__(self, a: Array, b: Array) -> Array:
        return (_get_gamma(self.gamma, a.shape[1]) * matmul_nt(a, b) + self.coef0) ** self.degree

    def is_known_semidefinite(self) -> Array:
        return self.coef0 >= 0

    def evaluate_about(self, mean: Array, a: Array, b: Array) -> Array:
        # The base is `constant + left + right + mixed`. Its powers are split in the same way, by
        # which of `a` and `b` each term depends on.
        constant = self.gamma * matmul(mean, mean) + self.coef0
        left, right = self.gamma * matmul(a, mean)[:, None], self.gamma * matmul(b, mean)[None, :]
        mixed = self.gamma * matmul_nt(a, b)
        constant_part, left_part, right_part, mixed_part = constant, left, right, mixed
        for _ in range(self.degree - 1):
            mixed_part = mixed_part * (constant + (left + right) + mixed) + constant_part * mixed
            mixed_part += left_part * (right + mixed) + right_part * (left + mixed)
            left_part = left_part * (constant + left) + constant_part * left
            right_part = right_part * (constant + right) + constant_part * right
            constant_part *= constant
        return mixed_part


# As dataclass pytrees, two kernels without fields would compare equal in `jit`'s cache.
@jax.tree_util.register_static
@dataclass(frozen=True)
class Cosine(Kernel):
    """`a · b / (|a| |b|)`, and 0 for a row of zeros."""

    def __call__(self, a: Array, b: Array) -> Array:
        return matmul_nt(*(safe_divide(rows, safe_norm(rows)[:, None]) for rows in (a, b)))

    def evaluate_about(self, mean: Array, a: Array, b: Array) -> Array:
        mean_norm = safe_norm(mean)
        mean_direction = safe_divide(mean, mean_norm)[None, :]

        def subtract_mean_direction(offsets: Array) -> Array:
            """The unit vector of each `mean + offsets`, minus that of `mean`."""
            rows = offsets + mean[None, :]
            row_norms = safe_norm(rows)[:, None]
            norm_difference = (
                offsets * safe_divide(rows + mean[None, :], row_norms + mean_norm)
            ).sum(1)[:, None]
            stable_difference = safe_divide(offsets - norm_difference * mean_direction, row_norms)
            return jnp.where(
                2 * row_norms > mean_norm,
                stable_difference,
                safe_divide(rows, row_norms) - mean_direction,
            )

        return matmul_nt(subtract_mean_direction(a), subtract_mean_direction(b))


@jax.tree_util.register_static
@dataclass(frozen=True)
class Linear(Kernel):
    """`a · b`, which gives ordinary PCA."""

    def __call__(self, a: Array, b: Array) -> Array:
        return matmul_nt(a, b)

    def evaluate_about(self, mean: Array, a: Array, b: Array) -> Array:
        return matmul_nt(a, b)


def _get_gamma(gamma: Any, n_features: int) -> Any:
    return 1 / n_features if gamma is None else gamma


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FunctionKernel(Kernel):
    """A caller's function, as a pytree whose leaves are its parameters."""

    function: Callable[[Array, Array], Array]

    def __call__(self, a: Array, b: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            return self.function(a, b).astype(a.dtype)

    def is_known_semidefinite(self) -> bool:
        return False


def prepare_kernel(kernel: Any, n_features: int, dtype: Any) -> Kernel:
    """`kernel` as a checked pytree of arrays."""
    if isinstance(kernel, FunctionKernel):
        return kernel
    if isinstance(kernel, Kernel):
        return kernel.resolve_parameters(n_features, dtype)
    if isinstance(kernel, type) or not callable(kernel):
        raise TypeError(
            f"kernel is {kernel!r:.60}, but must be an instance from jaxpca.kernel, such as RBF(), "
            "or a JAX function of two matrices of rows."
        )
    rows = [jax.ShapeDtypeStruct((count, n_features), dtype) for count in (1, 2, 3)]
    # A new function at each call, since `make_jaxpr` would cache stale closed-over values.
    traced = jax.make_jaxpr(lambda a, b: kernel(a, b))(*rows[1:])
    if (shapes := [result.shape for result in traced.out_avals]) != [(2, 3)]:
        raise ValueError(f"kernel maps 2 and 3 rows to the shapes {shapes}, but must give (2, 3).")
    if not is_traced(traced.consts):
        return FunctionKernel(Partial(kernel))
    # Traced values that it closes over must become arguments, for gradients to reach them.
    pair = jax.make_jaxpr(FunctionKernel(kernel).__call__)(rows[0], rows[0])
    return FunctionKernel(Partial(partial(_evaluate_pairs, pair.jaxpr), pair.consts))


def _evaluate_pairs(jaxpr: Any, constants: list[Array], a: Array, b: Array) -> Array:
    """The kernel matrix, from the `jaxpr` of one pair of rows."""

    def evaluate_pair(a_row: Array, b_row: Array) -> Array:
        variables = [*jaxpr.constvars, *jaxpr.invars]
        values = zip([*constants, a_row[None], b_row[None]], variables, strict=True)
        *hoisted, left, right = (jnp.asarray(value, v.aval.dtype) for value, v in values)
        return jax.core.eval_jaxpr(jaxpr, hoisted, left, right)[0][0, 0]

    return jax.vmap(jax.vmap(evaluate_pair, (None, 0)), (0, None))(a, b)
