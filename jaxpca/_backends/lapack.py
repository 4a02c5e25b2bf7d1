"""JAX's decompositions of one matrix, made safe to call under `vmap` on a CPU.

Up to jaxlib 0.11.0, a batched LAPACK call divides its batch among XLA's thread pool, and blocks a
thread of that pool until the parts finish. If every thread is in such a call, as with two
independent fits or two CPU devices on two cores, none is left to run the parts.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxpca._arrays.namespace import is_numpy_active, xp
from jaxpca._arrays.products import matmul
from jaxpca._arrays.sharding import with_automatic_axes

T = TypeVar("T")

_CAN_DEADLOCK = jax.__version_info__ < (0, 11, 1)
# A batch of fewer estimated operations runs on the calling thread: `kMinWorkPerTask` in jaxlib's
# cpu/lapack_kernels.cc, which also has the estimates below.
_MIN_PARALLEL_FLOPS = 200_000


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues, and eigenvectors as columns, from the lower triangle."""
    if is_numpy_active():
        return xp.linalg.eigh(matrix)
    function = partial(jnp.linalg.eigh, symmetrize_input=False)
    return _call_in_chunks(function, 5 * len(matrix) ** 3, matrix)


def svd(matrix: Array, algorithm: lax.linalg.SvdAlgorithm | None = None) -> Any:
    """The thin SVD `u, s, vt`."""
    function = partial(lax.linalg.svd, full_matrices=False, algorithm=algorithm)
    return _call_in_chunks(function, 10 * matrix.size * min(matrix.shape), matrix)


def qr(matrix: Array, mode: str) -> Any:
    """`jnp.linalg.qr` of a matrix, or of a stack that holds one matrix for each device."""
    if is_numpy_active():
        return xp.linalg.qr(matrix, mode=mode)

    def factorize(matrix: Array) -> Any:
        if matrix.ndim == 3 and _CAN_DEADLOCK:
            # A loop over the stack would gather it. This leaves each device a batch of one.
            mesh = jax.typeof(matrix).sharding.mesh
            sharding = NamedSharding(mesh, PartitionSpec(mesh.auto_axes))
            matrix = lax.with_sharding_constraint(matrix, sharding)
        return jnp.linalg.qr(matrix, mode=mode)

    return _call_in_chunks(factorize, matrix.size * min(matrix.shape[-2:]), matrix)


def cholesky(matrix: Array) -> Array:
    """The lower factor, from the lower triangle. It holds NaN if there is none."""
    if is_numpy_active():
        try:
            return xp.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            return xp.full_like(matrix, np.nan)
    function = partial(lax.linalg.cholesky, symmetrize_input=False)
    return _call_in_chunks(function, len(matrix) ** 3 // 3, matrix)


def tridiagonalize(matrix: Array) -> Any:
    """`lax.linalg.tridiagonal`."""
    return _call_in_chunks(lax.linalg.tridiagonal, 4 * len(matrix) ** 3 // 3, matrix)


def solve_lower(lower: Array, right: Array) -> Array:
    """The solution of `lower @ x = right`. Unlike the functions above it is differentiable."""
    constant = lax.stop_gradient(lower)
    return lax.custom_linear_solve(
        partial(matmul, lower),
        right,
        lambda _, right: substitute(constant, right),
        lambda _, right: substitute(constant, right, transpose=True),
    )


def substitute(lower: Array, right: Array, *, transpose: bool = False) -> Array:
    """Forward substitution with `lower`, or back substitution with its transpose."""
    if is_numpy_active():  # which has no triangular solver, and raises where JAX gives NaN
        is_valid = np.isfinite(lower).all() and np.diagonal(lower).all()
        return (
            xp.linalg.solve(lower.T if transpose else lower, right) if is_valid else right * np.nan
        )
    function = partial(
        lax.linalg.triangular_solve, left_side=True, lower=True, transpose_a=transpose
    )
    return _call_in_chunks(function, len(lower) * right.size, lower, right)


def _call_in_chunks(function: Callable[..., T], flops: int, *matrices: Array) -> T:
    """`function(*matrices)`, which on a CPU `vmap` runs in chunks too small to be parallelized."""
    # In a function of over ten thousand operations, XLA's import can leave a LAPACK call untyped,
    # and the program then fails to load. `jit` gives it a function of its own.
    function = jax.jit(function)
    if not _CAN_DEADLOCK:
        return function(*matrices)
    # `custom_vmap` would pass the defaults of `function`'s own signature as further operands.
    wrapped = jax.custom_batching.custom_vmap(lambda *matrices: function(*matrices))

    def map_chunks(*batches: Array) -> T:
        size = len(batches[0])
        chunk_count = -(-size // max(_MIN_PARALLEL_FLOPS // (flops + 1), 1))
        chunk_size = -(-size // chunk_count)
        # An outer `vmap` multiplies the size of a chunk, so that is wrapped in turn.
        run_chunk = partial(_call_in_chunks, jax.vmap(function), flops * chunk_size)
        if chunk_count == 1:
            return run_chunk(*batches)
        indices = jnp.minimum(jnp.arange(chunk_count * chunk_size), size - 1)
        padded = batches if len(indices) == size else [batch[indices] for batch in batches]
        chunks = [batch.reshape(chunk_count, chunk_size, *batch.shape[1:]) for batch in padded]
        results = lax.map(lambda chunk: run_chunk(*chunk), chunks)
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:size], results)

    @wrapped.def_vmap
    def _(size: int, is_batched: list[bool], *operands: Array) -> tuple[T, Any]:
        axes = [0 if flag else None for flag in is_batched]
        batches = jax.vmap(lambda *leaves: leaves, axes)(*operands)
        spec = PartitionSpec(*tuple(jax.typeof(batches[0]).sharding.spec)[:1])
        on_cpu = partial(with_automatic_axes, map_chunks, out=spec)
        results = lax.platform_dependent(*batches, cpu=on_cpu, default=jax.vmap(function))
        return results, jax.tree.map(lambda _: True, results)

    return wrapped(*matrices)
