"""Cholesky factors of matrices that rounding may have made slightly indefinite."""

from jax import Array

from jaxpca._arrays.control_flow import run_while_loop
from jaxpca._arrays.namespace import xp
from jaxpca._backends import lapack

_SHIFT_GROWTH = 8


def compute_shifted_cholesky(matrix: Array, min_shift: float) -> tuple[Array, Array]:
    """An upper factor of `matrix + shift * I`, and the shift that made it positive definite.

    The diagonal of `matrix` must be near 1 or below. It has no derivative.
    """
    identity = xp.eye(len(matrix), dtype=matrix.dtype)

    def has_failed(state: tuple[Array, Array]) -> Array:
        return ~(state[0][-1, -1] > 0) & (state[1] < 1)

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        shift = _SHIFT_GROWTH * state[1]
        return lapack.cholesky(matrix + shift * identity).T, shift

    initial_state = 0 * matrix, xp.asarray(min_shift / _SHIFT_GROWTH, matrix.dtype)
    return run_while_loop(has_failed, retry, initial_state)
