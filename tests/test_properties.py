"""Random spectra, offsets, scales, weights and solvers against float64.

The default is a quick, fixed sample. `JAXPCA_EXAMPLES=2000` draws a larger, random one.
"""

import os

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpca
from jaxpca.solvers import SVD, Auto, Krylov
from tests.reference import assert_accurate, compute_reference, generate_with_spectrum

EXAMPLES = int(os.environ.get("JAXPCA_EXAMPLES", "0"))

# The list is short because each combination triggers a compilation.
PROBLEMS = [
    (2, 1, 1, Auto(), False),
    (25, 7, 7, Auto(), True),
    (7, 25, 3, Auto(), False),
    (130, 67, 5, Krylov(), False),
    (67, 130, 5, SVD(), True),
]
if EXAMPLES:
    PROBLEMS += [
        (n, d, k, solver, scale)
        for n, d, k in [(3, 3, 3), (9000, 5, 4), (1300, 900, 7), (1500, 420, 30), (230, 3000, 9)]
        for solver in (Auto(), Krylov())
        for scale in (False, True)
    ]


@settings(max_examples=EXAMPLES or 150, derandomize=not EXAMPLES, deadline=None, database=None)
@given(
    problem=st.sampled_from(PROBLEMS),
    decades=st.floats(0, 7),
    levels=st.integers(1, 40),
    rank_fraction=st.floats(0.05, 1),
    column_decades=st.sampled_from([0, 0, 1, 6]),
    offset=st.sampled_from([0, 1, 1e3, 1e6]),
    exponent=st.integers(-20, 20),
    weight_decades=st.sampled_from([0, 1, 8]),
    zero_weight_fraction=st.sampled_from([0, 0.3, 0.9]),
    dtype=st.sampled_from([np.float32, np.float64]),
    seed=st.integers(0, 2**32 - 1),
)
def test_fit_meets_accuracy_tolerances(
    problem,
    decades,
    levels,
    rank_fraction,
    column_decades,
    offset,
    exponent,
    weight_decades,
    zero_weight_fraction,
    dtype,
    seed,
):
    n, d, k, solver, scale = problem
    rng = np.random.default_rng(seed)
    rank = max(int(rank_fraction * min(n - 1, d)), 1)
    # Few levels make clusters of equal variances.
    deviations = np.sort(rng.choice(10 ** -rng.uniform(0, decades, levels), rank))[::-1]
    x = generate_with_spectrum(
        n, d, deviations / deviations[0], mean=offset, seed=seed, dtype=float
    )
    x = (x * 10 ** (exponent + rng.uniform(-column_decades, column_decades, d))).astype(dtype)
    weights = 10 ** -rng.uniform(0, weight_decades, n) * (rng.random(n) >= zero_weight_fraction)
    weights[rng.integers(n)] = 1
    x[weights == 0] = np.nan

    pca = jaxpca.fit(x, k, scale=scale, weights=weights, solver=solver)

    expected = compute_reference(x, scale=scale, weights=weights)
    if scale:
        # A column that varies by under eps of its mean counts as constant.
        fractions = weights / weights.sum()
        population_deviations = expected.scale * np.sqrt(1 - fractions @ fractions)
        is_noise = population_deviations <= np.finfo(dtype).eps * abs(expected.mean)
        is_noise &= expected.scale != 1
        expected = compute_reference(np.where(is_noise, 0, x), scale=scale, weights=weights)
    assert_accurate(pca, expected)
    assert (np.diff(pca.deviations) <= 0).all()
    assert np.isfinite(jaxpca.whiten(pca, x[weights > 0])).all()
    np.testing.assert_array_equal(jaxpca.fix_signs(pca.components), pca.components)
