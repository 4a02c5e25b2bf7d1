"""The selection of a back end, by the platform that a program is compiled for.

A function is the parameter of one primitive, and is traced only when that is lowered. By then the
platform and the size of any `vmap` are known, and x64 can be enabled without a later trace undoing
it. Transformations see only the primitive, so the function is traced once.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo
from jax.interpreters import batching, mlir

from jaxpca._arrays.control_flow import differentiate_as, is_jit_disabled, is_traced
from jaxpca._arrays.namespace import is_numpy_active
from jaxpca._arrays.sharding import REPLICATED
from jaxpca._backends.cpu import CpuBackend
from jaxpca._backends.cpu_batched import BatchedCpuBackend
from jaxpca._backends.cpu_fusion import MIN_VECTORIZED_BATCH
from jaxpca._backends.default import Backend
from jaxpca._backends.gpu import GpuBackend
from jaxpca._backends.host import NumpyBackend
from jaxpca._backends.tpu import TpuBackend

T = TypeVar("T")
_FlatFunction = Callable[..., list[Array]]

BACKENDS: dict[str, Backend] = {
    "cpu": CpuBackend(),
    "cuda": GpuBackend(),
    "rocm": GpuBackend(may_use_tensor_cores=False),
    "tpu": TpuBackend(),
}
_REFERENCE, _NUMPY, _BATCHED_CPU = Backend(), NumpyBackend(), BatchedCpuBackend()

# Its value is part of the key of JAX's tracing caches.
_active_backend = jax.make_user_context(None)
_call_p = Primitive("call_on_platform")
_call_p.multiple_results = True


def get_backend() -> Backend:
    """The back end of the surrounding `call_on_platform`, or else the reference."""
    return _NUMPY if is_numpy_active() else _active_backend.value or _REFERENCE


def get_default_backend(tree: Any = None) -> Backend:
    """The back end that an eager call with these concrete arguments runs on."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Array)]
    device = next(iter(arrays[0].devices())) if arrays else jax.default_device.value
    platform = getattr(device, "platform", device) or jax.default_backend()
    return BACKENDS.get("cuda" if platform == "gpu" else platform, _REFERENCE)


def list_backends() -> list[Backend]:
    """Every back end that a traced program may be compiled with."""
    return [*BACKENDS.values(), _BATCHED_CPU]


def call_on_platform(
    function: Callable[..., T], shapes: Any, *args: Any, reduced_axes: tuple[Hashable, ...] = ()
) -> T:
    """`function(*args)`, within which `get_backend` is that of the platform. It has no derivative.

    The results are cast to `shapes`, a pytree of `jax.ShapeDtypeStruct`. `function` must not close
    over traced values. In `shard_map`, the results vary as `args` do, except along `reduced_axes`.
    """
    if is_numpy_active():
        return jax.tree.map(lambda r, s: np.asarray(r, s.dtype), function(*args), shapes)
    result_shapes, result_structure = jax.tree.flatten(shapes)
    leaves, structure = jax.tree.flatten(args)

    def call_flat(*leaves: Array) -> list[Array]:
        results = jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))
        return [r.astype(s.dtype) for r, s in zip(results, result_shapes, strict=True)]

    if (backend := _get_immediate_backend(leaves)) is not None:
        results = _call_with_backend(backend, call_flat, *leaves)
    else:
        results = _call_p.bind(
            *leaves,
            function=call_flat,
            shapes=tuple((s.shape, s.dtype) for s in result_shapes),
            reduced_axes=frozenset(reduced_axes),
            batch_size=1,
        )
    return jax.tree.unflatten(result_structure, results)


def call_tuned(function: Callable[..., T], *args: Any) -> T:
    """`call_on_platform`, with the shapes and derivatives that the reference back end gives."""
    if is_numpy_active():
        return function(*args)
    if (backend := _get_immediate_backend(jax.tree.leaves(args))) is not None:
        return _call_with_backend(backend, function, *args)

    def call_primitive(*args: Any) -> T:
        return call_on_platform(function, jax.eval_shape(function, *args), *args)

    return differentiate_as(function, call_primitive, *args)


def _get_immediate_backend(leaves: list[Any]) -> Backend | None:
    """The back end, if it is known without lowering."""
    if _active_backend.value is not None:
        return _active_backend.value
    is_eager = is_jit_disabled() and not is_traced(leaves)
    return get_default_backend(leaves) if is_eager else None


def _call_with_backend(backend: Backend, function: Callable[..., T], *args: Any) -> T:
    # The arguments' 32-bit integers meet the function's 64-bit ones.
    with (
        _active_backend(backend),
        jax.enable_x64(backend.has_float64 or jax.enable_x64.value),
        jax.numpy_dtype_promotion("standard"),
    ):
        return function(*args)


@_call_p.def_impl
def _run_eagerly(*operands: Array, **parameters: Any) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(partial(_call_p.bind, **parameters))(*operands)


@_call_p.def_abstract_eval
def _infer_types(*operands: Any, shapes: Any, reduced_axes: frozenset[Any], **_: Any) -> list[Any]:
    template = max(operands, key=lambda operand: operand.sharding.mesh.size)
    varying = frozenset().union(*(operand.manual_axis_type.varying for operand in operands))
    placement = {
        "sharding": template.sharding.update(spec=REPLICATED),
        "manual_axis_type": template.manual_axis_type.update(varying=varying - reduced_axes),
    }
    return [jax.core.ShapedArray(shape, dtype, **placement) for shape, dtype in shapes]


def _lower(
    platform: str, context: Any, *operands: Any, function: _FlatFunction, batch_size: int, **_: Any
) -> Any:
    backend = BACKENDS.get(platform, _REFERENCE)
    if type(backend) is CpuBackend and batch_size >= MIN_VECTORIZED_BATCH:
        backend = _BATCHED_CPU

    def lower_function() -> Any:
        # An export passes its platform index and symbolic sizes to each inner function, as the
        # default integer type, which x64 changes.
        sizes = [
            hlo.convert(
                ir.RankedTensorType.get([], mlir.dtype_to_ir_type(jnp.result_type(int))), size
            )
            for size in context.dim_var_values
        ]
        return mlir.lower_fun(function)(context.replace(dim_var_values=sizes), *operands)

    return _call_with_backend(backend, lower_function)


def _batch(axis_data: Any, operands: Any, axes: Any, **parameters: Any) -> Any:
    shapes, size = parameters["shapes"], axis_data.size
    if all(axis is None for axis in axes):
        return _call_p.bind(*operands, **parameters), [None] * len(shapes)
    parameters["function"] = jax.vmap(parameters["function"], in_axes=tuple(axes))
    parameters["shapes"] = tuple(((size, *shape), dtype) for shape, dtype in shapes)
    if not jax.export.is_symbolic_dim(size):
        parameters["batch_size"] = max(parameters["batch_size"], size)
    return _call_p.bind(*operands, **parameters), [0] * len(shapes)


mlir.register_lowering(_call_p, partial(_lower, "other"), inline=False)
for _platform in BACKENDS:
    mlir.register_lowering(_call_p, partial(_lower, _platform), platform=_platform, inline=False)
batching.fancy_primitive_batchers[_call_p] = _batch
