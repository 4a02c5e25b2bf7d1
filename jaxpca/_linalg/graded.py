"""Decompositions that keep the small values of matrices whose columns differ in scale.

One decomposition resolves values to a few eps of the largest. Where smaller ones come from small
columns, the trailing block is decomposed again at its own scale, one level at a time. Call these
inside `call_on_platform`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxpca._arrays.control_flow import recompute_where, run_while_loop
from jaxpca._arrays.namespace import xp
from jaxpca._arrays.products import compute_squared_norm, get_diagonal, matmul, matmul_nt, matmul_tn
from jaxpca._arrays.safe_math import floor_to_power_of_two, get_machine_epsilon, safe_divide
from jaxpca._backends.default import Eigenpairs
from jaxpca._backends.dispatch import get_backend
from jaxpca._linalg.decompositions import compute_eigh, compute_svd
from jaxpca._linalg.qr import compute_r_factor

# Values below these fractions of a level's largest go to the next level. That keeps float32
# singular values to 2e-4 of themselves, and eigenvalues to 5e-4, or from float64 to 1e-8.
_SVD_LEVEL, _EIGH_LEVEL, _WIDENED_EIGH_LEVEL = 2e-3, 1e-3, 1e-7
_MAX_SVD_LEVELS, _MAX_EIGH_LEVELS, _MAX_WIDENED_EIGH_LEVELS = 6, 10, 4
# A level helps only if the columns of some vector are this much smaller than its largest value.
_MIN_SCALE_RATIO, _MIN_VARIANCE_RATIO = 8, 512


class _EighLevel(NamedTuple):
    eigenpairs: Eigenpairs
    threshold: Array  # the values below it go to the next level
    is_pending: Array


def compute_graded_eigh(
    matrix: Array,
    target_count: Array,
    dtype: DTypeLike,
    project: Callable[[Array], Array] | None = None,
    *,
    is_between_passes: bool = False,
) -> Eigenpairs:
    """The eigenpairs of a semidefinite matrix for results in `dtype`, in float64 if that is wider.

    The first `target_count` are resolved however small the columns that they come from.
    `project(vectors)` is `vectors @ matrix @ vectors.T` from a factor of `matrix`, which resolves
    small values whatever their columns.
    """
    backend, index = get_backend(), np.arange(len(matrix))
    is_widened, matrix = backend.can_widen(dtype), backend.widen(matrix)
    diagonal = abs(get_diagonal(matrix)) * (
        1 if project is None else get_machine_epsilon(matrix) ** 1.5
    )
    fraction = _WIDENED_EIGH_LEVEL if is_widened else _EIGH_LEVEL

    def find_pending(eigenpairs: Eigenpairs, largest: Array) -> _EighLevel:
        is_target = (eigenpairs.values < fraction * largest) & (index < target_count)
        can_improve = _MIN_VARIANCE_RATIO * matmul(eigenpairs.vectors**2, diagonal) < largest
        return _EighLevel(eigenpairs, fraction * largest, (is_target & can_improve).any())

    def solve_level(level: _EighLevel) -> _EighLevel:
        (values, vectors, error_bound), threshold, _ = level
        pending = values < threshold
        block = project(vectors) if project else matmul_nt(matmul(vectors, matrix), vectors)
        angles = _compute_coupling_angles(block, values, pending)
        # The Schur complement is what that rotation leaves of the trailing block.
        block = _isolate_block(block - matmul_tn(angles, block), pending)
        trailing = compute_eigh(block, is_widened=is_widened)
        values = xp.where(pending, xp.minimum(trailing.values, threshold), values)
        vectors = matmul(trailing.vectors, vectors + matmul(angles - angles.T, vectors))
        error_bound = xp.where(pending, trailing.error_bound, error_bound)
        return find_pending(
            Eigenpairs(values, vectors, error_bound), xp.where(pending, values, 0).max()
        )

    eigenpairs = compute_eigh(matrix, is_widened=is_widened, is_between_passes=is_between_passes)
    level_count = _MAX_WIDENED_EIGH_LEVELS if is_widened else _MAX_EIGH_LEVELS
    return _solve_levels(
        solve_level, find_pending(eigenpairs, eigenpairs.values[0]), level_count
    ).eigenpairs


class _SvdLevel(NamedTuple):
    u: Array
    s: Array
    vt: Array
    largest: Array  # for each value, the largest of the level that it came from
    is_pending: Array


def compute_graded_svd(matrix: Array, target_count: Array) -> tuple[Array, Array, Array]:
    """Singular values, right vectors as rows, and each value's rounding level.

    The first `target_count` values are resolved however small the columns that they come from.
    """
    index = np.arange(min(matrix.shape))
    # Householder QR is accurate for each column if the large ones come first.
    column_norms = xp.sqrt((matrix**2).sum(0))
    order = xp.argsort(-column_norms)
    matrix, column_norms = matrix[:, order], column_norms[order]
    if matrix.shape[0] >= matrix.shape[1]:
        matrix = compute_r_factor(matrix)

    def find_pending(u: Array, s: Array, vt: Array, largest: Array) -> _SvdLevel:
        is_small = s < _SVD_LEVEL * largest
        can_improve = _MIN_SCALE_RATIO * matmul(abs(vt), column_norms) < largest
        can_improve |= get_backend().stops_early(s.dtype)
        is_target = is_small & can_improve & (s > 0) & (index < target_count)
        return _SvdLevel(u, s, vt, largest, is_target.any())

    def solve_level(level: _SvdLevel) -> _SvdLevel:
        u, s, vt, largest, _ = level
        pending = s < _SVD_LEVEL * largest
        block = matmul_tn(u, matmul_nt(matrix, vt))
        angles = _compute_coupling_angles(block, s, pending)
        left, values, right = compute_svd(_isolate_block(block, pending))
        s = xp.where(pending, values, s)
        largest = xp.where(pending, xp.where(pending, s, 0).max(), largest)
        vt = matmul(right, vt + matmul(angles - angles.T, vt))
        return find_pending(matmul(u, left), s, vt, largest)

    u, s, vt = compute_svd(matrix)
    level = _solve_levels(
        solve_level, find_pending(u, s, vt, xp.full_like(s, s[0])), _MAX_SVD_LEVELS
    )
    return level.s, level.vt[:, xp.argsort(order)], 3 * get_machine_epsilon(s) * level.largest


def _solve_levels(solve_level: Callable[[Any], Any], level: Any, level_count: int) -> Any:
    """Apply `solve_level` while a value is pending, at most `level_count - 1` times."""

    def unroll(level: Any, count: int) -> Any:
        if count == 0:
            return level
        return recompute_where(
            level.is_pending, lambda: unroll(solve_level(level), count - 1), level
        )

    if get_backend().has_costly_loops:
        return unroll(level, level_count - 1)
    return run_while_loop(
        lambda state: state[0].is_pending & (state[1] < level_count),
        lambda state: (solve_level(state[0]), state[1] + 1),
        (level, np.int32(1)),
    )[0]


def _compute_coupling_angles(block: Array, values: Array, pending: Array) -> Array:
    """The rotations that remove each resolved vector from the pending ones."""
    is_coupling = ~pending[:, None] & pending[None, :]
    return xp.where(is_coupling, safe_divide(block, values[:, None]), 0)


def _isolate_block(block: Array, pending: Array) -> Array:
    """The pending block, after a diagonal that a decomposition returns first, unmixed and in order.

    This stands in for a smaller matrix, whose size would have to be static.
    """
    block = xp.where(pending[:, None] & pending[None, :], block, 0)
    bound = floor_to_power_of_two(xp.sqrt(compute_squared_norm(block)))
    placeholders = np.linspace(5, 3, len(block), dtype=block.dtype) * bound
    index = xp.arange(len(block))
    return xp.where(
        (index[:, None] == index[None, :]) & ~pending[:, None], placeholders[None, :], block
    )
