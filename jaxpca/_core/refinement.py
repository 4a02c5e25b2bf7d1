"""Rayleigh-Ritz beyond float32, for the derivatives of components that are separated by small gaps.

An error `e` in the deviations rotates two eigenvectors by `e / gap`, and changes their derivative
by the same fraction. The accuracy tolerances allow a tenth at a relative gap of 1e-4.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._arrays.batching import recompute_batch_elements
from jaxpca._arrays.indexing import Start
from jaxpca._arrays.products import get_diagonal, matmul, matmul_nt
from jaxpca._arrays.safe_math import (
    cast_to_float64,
    floor_to_power_of_two,
    get_machine_epsilon,
    safe_divide,
    safe_norm,
    safe_sqrt,
    split_rounded,
    two_sum,
)
from jaxpca._backends.dispatch import get_backend
from jaxpca._backends.refinement import compute_rotation_angles
from jaxpca._linalg.decompositions import compute_eigh
from jaxpca._operators.base import Operator
from jaxpca._operators.blocks import concatenate_blocks
from jaxpca._operators.standardized import StandardizedOperator
from jaxpca.solvers.base import Spectrum, get_block_size

# Gradients are promised to 1e-3, and `error_bound` is at least twice the true error (empirical;
# guarded by tests/test_small_gaps.py).
_MIN_GAP_TO_ERROR_RATIO = 1000
# In eps, the least relative error that is assumed. Krylov's residuals do not show the rounding that
# mixes two of its Ritz vectors (empirical; guarded by the same tests).
_MIN_RELATIVE_ERROR = 64
# Above this fraction of the largest deviation, a float64 `eigh` errs by under a tenth of float32's
# eps, relative: 2.2e-16 / 1.5e-4² = 1e-8.
_MIN_DEVIATION_RATIO = 1.5e-4
# Without float64: Newton steps, and the rotation beyond which a pair is left as a cluster.
_NEWTON_STEP_COUNT, _MAX_ANGLE = 2, 0.1
# Products of unit vectors on this grid, and their partial sums, are exact in float32.
_GRID = 2.0**11


class _RitzPairs(NamedTuple):
    deviations: Array  # (p,)
    low_parts: Array  # (p,)
    eigenvectors: Array  # (p, d)
    left_vectors: Array | None  # (p, n)


def refine_small_gaps(spectrum: Spectrum, operator: Operator, k: int) -> Spectrum:
    """`spectrum`, with close pairs among or next to the first `k` resolved to float32's eps."""
    count, product = min(len(spectrum.deviations), get_block_size(k)), spectrum.cross_product
    if count < 2 or not (get_backend().has_float64 or isinstance(operator, StandardizedOperator)):
        return spectrum
    pairs = _RitzPairs(*spectrum[:3], None if product is None else product.left_vectors)
    leading = jax.tree.map(lambda leaf: leaf[:count], pairs)
    deviations, error_bound = leading.deviations, spectrum.error_bound[:count]
    is_resolved = deviations > jnp.maximum(
        spectrum.rank_tolerance[:count], _MIN_DEVIATION_RATIO * deviations[0]
    )
    is_active = jnp.arange(count) < jnp.where(is_resolved, count, jnp.arange(count)).min()
    error_bound = jnp.maximum(
        error_bound, _MIN_RELATIVE_ERROR * get_machine_epsilon(deviations) * deviations
    )
    is_close = deviations[:-1] - deviations[1:] < _MIN_GAP_TO_ERROR_RATIO * error_bound[:-1]
    is_needed = (is_close & is_active[1:])[:k].any()
    refine = _compute_ritz_pairs if get_backend().has_float64 else _correct_ritz_pairs
    leading = recompute_batch_elements(is_needed, refine, leading, operator, leading, is_active)
    pairs = jax.tree.map(lambda new, old: jnp.concat([new, old[count:]]), leading, pairs)
    product = None if product is None else product._replace(left_vectors=pairs.left_vectors)
    return Spectrum(*pairs[:3], *spectrum[3:-1], product)  # type: ignore[call-arg]


def _compute_ritz_pairs(operator: Operator, pairs: _RitzPairs, is_active: Array) -> _RitzPairs:
    """Diagonalize the covariance of the scores along the active vectors, which come first."""
    deviations, _, vectors, left_vectors = cast_to_float64(pairs)
    identity, are_active = jnp.eye(len(vectors)), is_active[:, None] & is_active[None, :]
    # The inverse square root of the Gram matrix, to first order in its distance from the identity.
    correction = identity - jnp.where(are_active, matmul_nt(vectors, vectors) - identity, 0) / 2
    projected = matmul(
        correction, matmul(operator.project_covariance(pairs.eigenvectors), correction)
    )
    # Negative placeholders keep the other vectors last and unmixed.
    placeholders = -identity * deviations[0] ** 2
    variances, rotation, _ = compute_eigh(
        jnp.where(are_active, projected, placeholders), is_widened=True
    )
    rotation = jnp.where(are_active, matmul(rotation, correction), identity)
    high_parts, low_parts = split_rounded(
        jnp.where(is_active, safe_sqrt(variances), deviations), np.float32
    )
    rotated = jax.tree.map(partial(matmul, rotation), (vectors, left_vectors))
    return jax.tree.map(
        lambda leaf: leaf.astype(np.float32), _RitzPairs(high_parts, low_parts, *rotated)
    )


def _correct_ritz_pairs(
    operator: StandardizedOperator, pairs: _RitzPairs, is_active: Array
) -> _RitzPairs:
    """The same by Newton's method (Ogita and Aishima, 2018), which needs no wider dtype."""
    are_active = is_active[:, None] & is_active[None, :]

    def step(_: Array, pairs: _RitzPairs) -> _RitzPairs:
        s, _, vectors, left_vectors = pairs
        unit_scores = safe_divide(_compute_scores(operator, vectors).T, s[:, None])
        score_error, vector_error = (
            jnp.where(are_active, _compute_gram_error(rows), 0) for rows in (unit_scores, vectors)
        )
        corrections = s * (get_diagonal(score_error) - get_diagonal(vector_error)) / 2
        row, column = s[:, None], s[None, :]
        gaps = ((row - column) + (corrections[:, None] - corrections[None, :])) * (row + column)
        couplings = row * column * score_error - (row**2 + column**2) / 2 * vector_error
        angles = jnp.triu(compute_rotation_angles(couplings, gaps, _MAX_ANGLE), 1)
        angles -= angles.T
        # The exponential of the angles, to fourth order, so that the vectors stay orthonormal.
        rotation = angles / 4
        for order in 3, 2, 1:
            rotation = (angles + matmul(angles, rotation)) / order
        vectors += matmul(rotation - vector_error / 2, vectors)
        if left_vectors is not None:
            left_vectors += matmul(rotation, left_vectors)
        return _RitzPairs(*two_sum(s, corrections), vectors, left_vectors)

    return lax.fori_loop(0, _NEWTON_STEP_COUNT, step, pairs)


def _compute_scores(operator: StandardizedOperator, vectors: Array) -> Array:
    """`operator.matmat(vectors)`. Its sums would round at the scale of the largest component."""

    def multiply_block(start: Start, size: int) -> Array:
        block = operator.get_block(start, size)
        scale = 2 * floor_to_power_of_two(safe_norm(block))[:, None]
        return jnp.add(*_multiply_in_parts(block / scale, vectors)) * scale

    if operator.layout.is_sparse:
        return operator.matmat(vectors)
    return concatenate_blocks(operator.layout, multiply_block)


def _compute_gram_error(rows: Array) -> Array:
    """`rows @ rows.T - I` of nearly orthonormal rows, with an error far below eps."""
    exact, remainder = _multiply_in_parts(rows, rows)
    return (exact - jnp.eye(len(rows), dtype=rows.dtype)) + remainder


def _multiply_in_parts(a: Array, b: Array) -> tuple[Array, Array]:
    """`a @ b.T` as an exact part and a small remainder, for rows of norm up to about 1."""
    a_high, b_high = (jnp.round(rows * _GRID) / _GRID for rows in (a, b))
    return matmul_nt(a_high, b_high), matmul_nt(a - a_high, b) + matmul_nt(a_high, b - b_high)
