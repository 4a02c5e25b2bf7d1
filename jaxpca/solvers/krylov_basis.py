"""The Krylov basis of block Lanczos, and the leading Ritz vectors within it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import jax
from jax import Array

from jaxpca._arrays.control_flow import run_for_loop
from jaxpca._arrays.indexing import slice_rows, write_block
from jaxpca._arrays.namespace import xp
from jaxpca._arrays.products import matmul, matmul_nt, mirror_lower, project_out
from jaxpca._backends.cpu_fusion import materialize
from jaxpca._backends.dispatch import get_backend
from jaxpca._linalg.orthogonalization import orthonormalize_within
from jaxpca.solvers.ritz import (
    RitzEstimate,
    Subspace,
    diagonalize_graded_projection,
    estimate_ritz_errors,
)
from jaxpca.solvers.subspace_iteration import choose_filter, compute_ritz_pairs, filter_subspace

# The filter that updates the Ritz vectors gains more than a Lanczos step does: exp(5) = 150.
_TRACKING_LOG_GAIN, _MAX_TRACKING_DEGREE, _MAX_TRACKING_ROUNDS = 5, 24, 6


class KrylovBasis(NamedTuple):
    """A subspace of `m` rows, of which the first `row_count` are in use. A step adds `b`."""

    subspace: Subspace
    projected: Array  # (m, m), the covariance in its coordinates, which is block tridiagonal
    ritz_values: Array  # (b,)
    ritz_coefficients: Array  # (b, m)
    residual_block: Array  # (b, d), the next block before it is orthonormalized
    row_count: Array

    @classmethod
    def from_vectors(cls, vectors: Array, m: int) -> Self:
        (b, d), create_zeros = vectors.shape, partial(xp.zeros, dtype=vectors.dtype)
        subspace = Subspace(create_zeros((m, d)), create_zeros((m, d)), create_zeros(m))
        return cls(
            subspace,
            create_zeros((m, m)),
            create_zeros(b),
            create_zeros((b, m)),
            vectors,
            xp.asarray(0),
        )


def extend_krylov_basis(
    basis: KrylovBasis, apply_covariance: Callable[[Array], Array]
) -> KrylovBasis:
    """Add the residual block, at the cost of one pass over the data."""
    subspace, projected, values, coefficients, residual_block, row_count = basis
    b, m = coefficients.shape

    def project_out_basis(rows: Array) -> Array:
        if get_backend().has_costly_loops:
            return project_out(rows, xp.where(xp.arange(m)[:, None] < row_count, subspace.basis, 0))
        return run_for_loop(
            row_count // b,
            lambda i, rows: project_out(rows, slice_rows(subspace.basis, i * b, b)),
            rows,
        )

    block = orthonormalize_within(residual_block, project_out_basis)
    # A sparse product ends in a transposition, which each of its users would repeat.
    added = Subspace.from_products(block, materialize(apply_covariance(block)))
    subspace = jax.tree.map(lambda old, new: write_block(old, new, row_count), subspace, added)
    # The new products are orthogonal to all but the last two blocks.
    start = xp.maximum(row_count - b, 0)
    recent = slice_rows(subspace.basis, start, 2 * b)
    overlaps = xp.where(
        start + xp.arange(2 * b)[None, :] < row_count + b, matmul_nt(added.products, recent), 0
    )
    projected = write_block(xp.where(row_count == 0, 0, projected), overlaps, row_count, start)
    coefficients = xp.where(row_count == 0, xp.eye(b, m, dtype=coefficients.dtype), coefficients)
    residual_block = added.products - matmul(overlaps, recent)
    # The lower triangle pairs each basis vector with a later product, which is more exact.
    return KrylovBasis(
        subspace, mirror_lower(projected), values, coefficients, residual_block, row_count + b
    )


def update_ritz_vectors(
    basis: KrylovBasis, target_count: Array
) -> tuple[KrylovBasis, RitzEstimate]:
    """Bring the Ritz pairs up to date, and estimate their errors from the Lanczos recurrence.

    Iterating from the previous pairs is much cheaper than decomposing the projected matrix.
    """
    subspace, projected, values, coefficients, residual_block, row_count = basis
    b, m = coefficients.shape
    is_unused = xp.arange(m)[None, :] >= row_count
    cutoff, degree = choose_filter(values, target_count, _TRACKING_LOG_GAIN, _MAX_TRACKING_DEGREE)
    # The first block is the whole basis, and needs no filter.
    degree = xp.where(row_count == b, 0, degree)
    coefficients = filter_subspace(
        projected,
        coefficients,
        cutoff,
        degree,
        _MAX_TRACKING_ROUNDS,
        lambda rows: xp.where(is_unused, 0, rows),
    )
    (values, coefficients, _), products = compute_ritz_pairs(
        projected, coefficients, partial(diagonalize_graded_projection, target_count=target_count)
    )
    outside = matmul(slice_rows(coefficients, row_count - b, b, axis=1), residual_block)
    inside = products - values[:, None] * coefficients
    residuals = xp.sqrt((inside**2).sum(1) + (outside**2).sum(1))
    magnitudes = xp.sqrt(matmul(coefficients**2, subspace.magnitudes**2))
    estimate = estimate_ritz_errors(values, residuals, magnitudes, is_gap_known=True)
    return basis._replace(ritz_values=values, ritz_coefficients=coefficients), estimate
