"""The alternatives. Each takes NumPy data, and returns a call on its own kind of array.

A call returns the kept variances, unless it says otherwise.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxpca
from benchmarks.timing import measure_medians, time_once

try:
    import torch
except ImportError:  # its CPU build trails the newest Python
    torch = None

ON_CPU = jax.default_backend() == "cpu"
# scikit-learn's default counts as a peer whatever its error.
DEFAULT = "scikit-learn default"
TOLERANCE = 1e-4


def to_tensor(x):
    if isinstance(x, jax.Array):
        return torch and torch.from_dlpack(x)
    return torch and torch.from_numpy(x).to("cpu" if ON_CPU else "cuda")


def choose_fastest(calls, compute_error, measure=measure_medians):
    """The name and error of the fastest call that is accurate enough."""
    errors = {name: compute_error(time_once(call)[1]) for name, call in calls.items()}
    names = [name for name in errors if errors[name] <= TOLERANCE or name == DEFAULT]
    names = names or [min(errors, key=lambda name: np.nan_to_num(errors[name], nan=np.inf))]
    name = names[int(np.argmin(measure([calls[name] for name in names], round_count=1)))]
    return name, errors[name]


def decompose_by_jaxpca(x, k):
    pca = jaxpca.fit(x, k)
    return pca.explained_variance, pca.components.T


def decompose_by_jnp_eigh(x, k):
    z = x - x.mean(-2, keepdims=True)
    zt = z.swapaxes(-1, -2)
    tall = z.shape[-2] >= z.shape[-1]
    values, vectors = jnp.linalg.eigh(
        jnp.matmul(*((zt, z) if tall else (z, zt)), precision="highest")
    )
    values, vectors = values[..., ::-1][..., :k], vectors[..., ::-1][..., :k]
    if not tall:
        vectors = jnp.matmul(zt, vectors, precision="highest") / jnp.sqrt(values)[..., None, :]
    return values / (x.shape[-2] - 1), vectors


def decompose_by_jnp_svd(x, k):
    _, s, vt = jnp.linalg.svd(x - x.mean(-2, keepdims=True), full_matrices=False)
    return s[..., :k] ** 2 / (x.shape[-2] - 1), vt[..., :k, :].swapaxes(-1, -2)


def decompose_by_torch_eigh(x, k):
    z = x - x.mean(-2, keepdim=True)
    values, vectors = torch.linalg.eigh(z.mT @ z)
    return values.flip(-1)[..., :k] / (x.shape[-2] - 1), vectors.flip(-1)[..., :k]


def decompose_by_lowrank(x, k, q, niter):
    _, s, v = torch.pca_lowrank(x, q=min(q, *x.shape[-2:]), niter=niter)
    return s[..., :k] ** 2 / (x.shape[-2] - 1), v[..., :k]


def list_differentiable(shape, k):
    """Peers written in JAX and in PyTorch, as functions from data to variances and vectors."""
    n, d = shape[-2:]
    in_jax, in_torch = {"jnp eigh": partial(decompose_by_jnp_eigh, k=k)}, {}
    if n * d * min(n, d) < 5e9 and (ON_CPU or len(shape) == 2):
        in_jax["jnp svd"] = partial(decompose_by_jnp_svd, k=k)
    if n >= d:
        in_torch["torch eigh"] = partial(decompose_by_torch_eigh, k=k)
    if 4 * k < min(n, d) and len(shape) == 2:
        for q, niter in [(2 * k + 10, 4), (2 * k + 10, 6), (3 * k + 10, 4)]:
            name = f"torch.pca_lowrank(q={q}, niter={niter})"
            in_torch[name] = partial(decompose_by_lowrank, k=k, q=q, niter=niter)
    return in_jax, in_torch if torch else {}


def bind_sklearn_fit(x, k, **options):
    from sklearn.decomposition import PCA

    return lambda: PCA(k, random_state=0, **options).fit(x).explained_variance_


def list_device_fits(x, k):
    """The ways to get `k` variances and components of `x` in JAX and PyTorch, by name."""
    in_jax, in_torch = list_differentiable(x.shape, k)
    on_device, as_tensor = jnp.asarray(x), to_tensor(x)
    calls = {name: partial(get_variances, jax.jit(f), on_device) for name, f in in_jax.items()}
    return calls | {name: partial(get_variances, f, as_tensor) for name, f in in_torch.items()}


def list_fits(x, k):
    """Those and scikit-learn's and pcax's."""
    calls, on_device = list_device_fits(x, k), jnp.asarray(x)
    if x.ndim == 2:
        import pcax

        calls[DEFAULT] = bind_sklearn_fit(x, k)
        if x.shape[1] <= min(len(x), 2048):
            calls["scikit-learn covariance_eigh"] = bind_sklearn_fit(
                x, k, svd_solver="covariance_eigh"
            )
        if 4 * k < min(x.shape):
            calls["scikit-learn arpack"] = bind_sklearn_fit(x, k, svd_solver="arpack")
        # It allocates an n × n matrix.
        if 4 * k < min(x.shape) and len(x) <= 10_000:
            randomized = partial(pcax.fit, on_device, k, "randomized", jax.random.key(0))
            calls["pcax randomized"] = lambda: randomized().explained_variance
    return calls


def get_variances(function, x):
    return jax.block_until_ready(function(x))[0]


def list_gradients(x, k, probe):
    """The same with the gradient of `compute_loss`."""
    in_jax, in_torch = list_differentiable(x.shape, k)
    as_tensor, probe_tensor = torch and to_tensor(x).requires_grad_(), to_tensor(probe)

    def backward(function):
        variances, vectors = function(as_tensor)
        torch.autograd.grad(compute_loss(variances, vectors, probe_tensor), as_tensor)
        return variances

    calls = {name: bind_gradient(f, x, probe) for name, f in in_jax.items()}
    return calls | {name: partial(backward, f) for name, f in in_torch.items()}


def compute_loss(variances, vectors, probe):
    """Depends on the variances and on the subspace, but not on signs."""
    return variances.sum() + ((probe @ vectors) ** 2).sum()


def add_gradient(function):
    def objective(x, probe):
        variances, vectors = function(x)
        return compute_loss(variances, vectors, probe), variances

    @jax.jit
    def both(x, probe):
        (value, variances), gradient = jax.value_and_grad(objective, has_aux=True)(x, probe)
        # A gradient that holds NaN disqualifies a peer.
        return variances + 0 * gradient[(0,) * x.ndim], value, gradient

    return both


def bind_gradient(function, x, probe):
    return partial(
        get_variances, partial(add_gradient(function), jnp.asarray(x)), jnp.asarray(probe)
    )
