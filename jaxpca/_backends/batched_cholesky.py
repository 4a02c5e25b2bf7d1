"""Cholesky factors of many small matrices, with the batch on the last axis."""

from jax import Array

from jaxpca._arrays.control_flow import run_for_loop
from jaxpca._arrays.namespace import xp


def compute_batched_cholesky(matrices: Array) -> Array:
    """Upper factors `r` of `(d, d, batch)`, which end in NaN or 0 unless positive definite.

    Columns beyond `d` are returned multiplied by the inverse of `r.T`.
    """
    d, index = len(matrices), xp.arange(matrices.shape[1])[:, None]

    def get_pivot_row(j: Array | int, rows: Array) -> Array:
        return xp.where(index >= j, rows[j], 0) / xp.sqrt(rows[j, j])[None, :]

    # `pivot_row` is in the loop state so that XLA computes it once, not for each entry.
    def eliminate(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, pivot_row = state
        rows = xp.where(
            index[:d, None] == j, pivot_row[None], rows - pivot_row[:d, None] * pivot_row[None, :]
        )
        return rows, get_pivot_row(xp.minimum(j + 1, d - 1), rows)

    return run_for_loop(d, eliminate, (matrices, get_pivot_row(0, matrices)))[0]
