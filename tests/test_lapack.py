"""The decompositions, under nested `vmap`s whose batches are split into uneven chunks."""

import jax
import numpy as np
import pytest

from jaxpca._backends import lapack

FACTORS = np.random.default_rng(0).standard_normal((3, 23, 30, 30)) / 30 + np.eye(30)
MATRICES = (FACTORS @ FACTORS.mT).astype(np.float32)
CASES = {
    "eigh": (lambda a: lapack.eigh(a)[0], np.linalg.eigvalsh),
    "svd": (lambda a: lapack.svd(a)[1], np.linalg.svdvals),
    "qr": (lambda a: abs(lapack.qr(a, "r")), lambda a: abs(np.linalg.qr(a, "r"))),
    "cholesky": (lapack.cholesky, np.linalg.cholesky),
    "solve": (
        lambda a: lapack.solve_lower(lapack.cholesky(a), a),
        lambda a: np.linalg.cholesky(a).mT,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_nested_batches_match_numpy(name):
    function, compute_expected = CASES[name]
    actual = jax.jit(jax.vmap(jax.vmap(function)))(MATRICES)
    np.testing.assert_allclose(actual, compute_expected(MATRICES.astype(float)), atol=1e-5)
