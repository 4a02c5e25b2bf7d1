"""Soft-impute (Mazumder, Hastie and Tibshirani, 2010), as the start of EM.

If entries are missing in blocks or bands, EM from column means stops in local optima that join the
blocks with wrong signs. A nuclear norm penalty is convex, and a falling one avoids most of them.
"""

from jax import Array

from jaxpca._arrays.control_flow import run_for_loop
from jaxpca._arrays.hashing import generate_hashed_uniform
from jaxpca._arrays.namespace import xp
from jaxpca._arrays.products import matmul, matmul_nt, matmul_tn
from jaxpca._arrays.safe_math import safe_divide, safe_sqrt
from jaxpca._linalg.orthogonalization import orthonormalize

# All are empirical, and guarded by the test of structured gaps in tests/test_missing.py.
_OVERSAMPLING, _MAX_MOMENTUM = 4, 0.9
# The threshold falls from this fraction of the first deviation to that fraction of the k-th.
_INITIAL_THRESHOLD, _FINAL_THRESHOLD = 0.5, 0.05
# The steps for gaps at random, and the further ones from this second eigenvalue of the mask on.
_MIN_STEP_COUNT, _MAX_EXTRA_STEP_COUNT, _STRUCTURED_EIGENVALUE = 6, 250, 0.36
_POWER_STEP_COUNT = 8


def run_soft_impute(
    z: Array, observed: Array, weights: Array, k: int
) -> tuple[Array, Array, Array]:
    """The filled and centered rows, their mean, and their approximate `(k, d)` components.

    `z` is `(n, d)`, with zeros where `observed` is 0. It has no derivative.
    """
    d, missing = z.shape[1], 1 - observed
    fractions = safe_divide(weights, weights.sum())
    structure = xp.minimum(_estimate_second_eigenvalue(observed) / _STRUCTURED_EIGENVALUE, 1)
    step_count = xp.floor(_MIN_STEP_COUNT + _MAX_EXTRA_STEP_COUNT * structure**2)

    def fill(estimate: Array) -> tuple[Array, Array]:
        filled = z + missing * estimate
        mean = matmul(fractions, filled)
        return filled - mean[None, :], mean

    def step(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        basis, estimate, previous = state
        count = xp.asarray(index, z.dtype)
        momentum = xp.minimum(count / (count + 3), _MAX_MOMENTUM)
        centered, mean = fill(estimate + momentum * (estimate - previous))
        basis = orthonormalize(matmul_tn(matmul_nt(centered, basis) * fractions[:, None], centered))
        scores = matmul_nt(centered, basis)
        deviations, progress = safe_sqrt(matmul(fractions, scores**2)), count / step_count
        threshold = (_INITIAL_THRESHOLD * deviations[0]) ** (1 - progress)
        threshold *= (_FINAL_THRESHOLD * deviations[k - 1]) ** progress
        shrinkage = xp.maximum(1 - safe_divide(threshold, deviations), 0)
        return basis, matmul(scores, basis * shrinkage[:, None]) + mean[None, :], estimate

    # Inside `shard_map`, the carry has to vary with the data from the start.
    zeros = 0 * z * fractions[:, None]
    basis = generate_hashed_uniform((min(k + _OVERSAMPLING, d), d), z.dtype) + zeros[:1]
    basis, estimate, _ = run_for_loop(step_count.astype(int), step, (basis, zeros, zeros))
    return *fill(estimate), basis[:k]


def _estimate_second_eigenvalue(observed: Array) -> Array:
    """That of a random walk between the columns, by way of the rows that observe them.

    It is near 0 for gaps at random, and near 1 if groups of columns share few rows.
    """
    row_counts, column_counts = observed.sum(1), observed.sum(0)
    stationary = safe_divide(column_counts, column_counts.sum())

    def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        row_means = safe_divide(matmul(observed, state[0]), row_counts)
        vector = safe_divide(matmul(row_means, observed), column_counts)
        vector -= matmul(stationary, vector)
        norm = safe_sqrt(matmul(stationary, vector**2))
        return safe_divide(vector, norm), norm

    zero = 0 * stationary[0]
    vector = generate_hashed_uniform((1, len(stationary)), observed.dtype)[0] + zero
    return run_for_loop(_POWER_STEP_COUNT, step, (vector, zero))[1]
