"""Data to time on, and its float64 variances."""

import numpy as np


def generate_decaying(n, d, power=0.6, *, batch=(), mean=1.0, seed=0):
    """float32 rows with a mean, and standard deviations i^-power in a random basis."""
    rng = np.random.default_rng(seed)
    rank = min(n, d)
    basis = np.linalg.qr(rng.standard_normal((*batch, d, rank), np.float32))[0]
    x = rng.standard_normal((*batch, n, rank), np.float32)
    x *= np.arange(1, rank + 1, dtype=np.float32) ** -power
    x = x @ basis.swapaxes(-1, -2)
    x += mean * rng.standard_normal((*batch, 1, d), np.float32)
    return x


def generate_sparse(n, d, entries, power=0.6, seed=0):
    """A sparse matrix whose columns' standard deviations fall as i^-power."""
    import scipy.sparse

    rng = np.random.default_rng(seed)
    x = scipy.sparse.random_array((n, d), density=entries / (n * d), format="csr", rng=rng)
    x.data *= rng.permutation(np.arange(1, d + 1) ** -power)[x.indices]
    return x.astype(np.float32)


def compute_reference_variances(x, k):
    """The leading variances of dense or sparse data, in float64."""
    x = x.astype(np.float64)
    n, d = x.shape[-2:]
    if not isinstance(x, np.ndarray):
        from sklearn.decomposition import PCA

        return PCA(k, svd_solver="arpack").fit(x).explained_variance_
    x -= x.mean(-2, keepdims=True)
    product = x.swapaxes(-1, -2) @ x if n >= d else x @ x.swapaxes(-1, -2)
    return np.linalg.eigvalsh(product)[..., ::-1][..., :k] / (n - 1)
