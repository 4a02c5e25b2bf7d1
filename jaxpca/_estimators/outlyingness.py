"""Projection pursuit for outliers, which gives a robust fit its initial subset of rows."""

from functools import partial

import numpy as np
from jax import Array

from jaxpca._arrays.control_flow import run_while_loop
from jaxpca._arrays.hashing import generate_hashed_uniform
from jaxpca._arrays.indexing import find_largest
from jaxpca._arrays.namespace import xp
from jaxpca._arrays.products import matmul, matmul_nt
from jaxpca._arrays.safe_math import get_machine_epsilon, safe_divide, safe_norm
from jaxpca._core.fit import Settings, standardize_input
from jaxpca._inputs.conversion import PreparedInput
from jaxpca.solvers.randomized import POWER_ITERATIONS, run_power_steps

# Sorting is slow, so the initial medians come from samples. With 25% outliers, the median of
# 63 rows is an outlier with probability about 1e-5.
_COLUMN_SAMPLE_SIZE = 63
_PROJECTION_SAMPLE_SIZE = 255
_OVERSAMPLING = 10
# With a fifth of the rows in one cluster, none of 64 anchors is in it with probability 6e-7.
_SUBSET_COUNT = 64
# In eps of a row's norm, the distance from an exact subspace that is attributed to rounding and
# solver error. Empirical; guarded by tests/test_robust.py.
SUBSPACE_ROUNDING_ERROR = 256


def compute_outlyingness(
    data: PreparedInput, row_mask: Array, seed: Array, max_outliers: Array, settings: Settings
) -> Array:
    """Stahel-Donoho outlyingness: each row's largest robust z-score over many projections."""
    x = data.matrix.to_dense().astype(data.dtype)
    # Masked rows sort last, and are sampled only if there are too few other rows.
    priorities = xp.where(row_mask, generate_hashed_uniform((1, len(x)), np.float32, seed)[0], -2)
    sample = find_largest(priorities, min(len(x), _PROJECTION_SAMPLE_SIZE))
    column_sample = sample[:_COLUMN_SAMPLE_SIZE]
    z = xp.where(
        row_mask[:, None],
        x - compute_median(x[column_sample], row_mask[column_sample])[None, :],
        0,
    )
    if settings.scale:
        robust_scale = compute_median(abs(z[column_sample]), row_mask[column_sample])
        z = safe_divide(z, xp.where(robust_scale > 0, robust_scale, abs(z).max(0))[None, :])

    # The difference of an inlier and an outlier points toward the outlier's cluster. A cluster that
    # larger variances mask appears among the components of the normalized rows (spherical PCA).
    row_norms = safe_norm(z)[:, None]
    operator = standardize_input(
        PreparedInput(safe_divide(z, row_norms), None, None, x.dtype), center=False, scale=False
    )[0]
    basis_size = min(settings.k + _OVERSAMPLING, *x.shape)
    pair_differences = z[sample[:-1:2]] - z[sample[1::2]]
    random_rows = generate_hashed_uniform((basis_size, x.shape[1]), x.dtype, seed + 1)
    basis = run_power_steps(operator, random_rows, POWER_ITERATIONS)
    row_count = row_mask[sample].sum()
    outlier_count = (max_outliers * row_count.astype(x.dtype)).astype(row_count.dtype)
    # Rows beyond k + 1 improve the conditioning of a subset at large k.
    subset_size = xp.minimum(min(settings.k + 1 + settings.k // 4, basis_size), row_count // 2)
    normals = _compute_subset_normals(
        matmul_nt(z[sample], basis), row_mask[sample], seed + 2, subset_size, outlier_count
    )
    directions = xp.concat(
        [
            matmul(normals, basis),
            safe_divide(pair_differences, safe_norm(pair_differences)[:, None]),
            basis,
        ]
    )
    projections = xp.concat([matmul_nt(z, directions), row_norms], axis=1)
    compute_sample_median = partial(compute_median, row_mask=row_mask[sample])
    absolute_deviations = abs(projections - compute_sample_median(projections[sample])[None, :])

    # Along a normal, its subset projects to one value, and so does a cluster that has a row in
    # the subset. That would implode the median absolute deviation, so both are skipped, as far
    # as the order statistic remains an inlier's.
    tie_count = xp.clip(row_count - 2 * outlier_count - subset_size - 2, 0, outlier_count)
    is_normal = xp.arange(absolute_deviations.shape[1]) < _SUBSET_COUNT
    order = (row_count + xp.where(is_normal, subset_size + tie_count, 0)) // 2
    sorted_deviations = xp.sort(
        xp.where(row_mask[sample, None], absolute_deviations[sample], xp.inf), 0, stable=False
    )
    robust_scale = xp.take_along_axis(sorted_deviations, order[None, :], 0)
    return safe_divide(
        absolute_deviations,
        xp.maximum(
            robust_scale,
            SUBSPACE_ROUNDING_ERROR
            * get_machine_epsilon(z)
            * compute_sample_median(row_norms[sample])[0],
        ),
    ).max(1)


def _compute_subset_normals(
    points: Array, row_mask: Array, seed: Array, subset_size: Array, neighbor_count: Array
) -> Array:
    """Unit normals to the affine hulls of random row subsets: `(m, p) -> (_SUBSET_COUNT, p)`.

    A direction that is only nearly orthogonal to the inliers' subspace has their large variances
    in its projections, which masks a cluster. The hull of `k + 1` or more inliers contains that
    subspace up to the noise, so the normal toward the farthest row does not. The rows with
    `row_mask` set must come first.
    """
    subsets, (m, p) = xp.arange(_SUBSET_COUNT), points.shape
    anchors = points[subsets % xp.maximum(row_mask.sum(), 1)]
    # A subset avoids its anchor's neighbors. If the anchor is in a compact cluster, the subset
    # then has no row of that cluster, which is unlikely by chance at large k.
    distances = xp.where(row_mask[None, :], safe_norm(points[None] - anchors[:, None]), np.inf)
    is_eligible = row_mask[None, :] & (distances >= xp.sort(distances)[:, neighbor_count][:, None])
    priorities = generate_hashed_uniform((_SUBSET_COUNT, m), np.float32, seed)
    members = xp.argsort(-xp.where(is_eligible, priorities, -2), stable=True)
    differences = points[None] - points[members[:, :1]]

    def project_out_member(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """One step of Gram-Schmidt with reorthogonalization, on the complements' projectors."""
        projectors, index = state
        rows = differences[subsets, members[:, index]][:, None, :]
        residuals = matmul(matmul(rows, projectors), projectors)
        norms = safe_norm(residuals)[:, :, None]
        tolerance = SUBSPACE_ROUNDING_ERROR * get_machine_epsilon(points) * safe_norm(rows)
        unit_vectors = xp.where(norms > tolerance[:, :, None], safe_divide(residuals, norms), 0)
        return projectors - unit_vectors.mT * unit_vectors, index + 1

    # Inside `shard_map`, the carry has to vary with the data from the start.
    identities = xp.eye(p, dtype=points.dtype)[None] + 0 * differences[:, :1]
    projectors = run_while_loop(
        lambda state: state[1] < subset_size, project_out_member, (identities, xp.asarray(1))
    )[0]
    residuals = matmul(differences, projectors)
    farthest = xp.where(row_mask[None, :], safe_norm(residuals), -1).argmax(1)
    normals = matmul(residuals[subsets, farthest][:, None, :], projectors)[:, 0]
    return safe_divide(normals, safe_norm(normals)[:, None])


def compute_median(values: Array, row_mask: Array) -> Array:
    """The upper median along the first axis, of the rows in `row_mask`."""
    mask = row_mask.reshape(-1, *[1] * (values.ndim - 1))
    return xp.sort(xp.where(mask, values, xp.inf), axis=0, stable=False)[row_mask.sum() // 2]
