"""The whitening transform of one covariance: that of a batch, or the running one."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._arrays.products import matmul, matmul_nt
from jaxpca._arrays.safe_math import safe_sqrt
from jaxpca._core.derivative import decompose_completely
from jaxpca._core.matrix_functions import ScoreCovariance, differentiate_past_rank, whiten_scores
from jaxpca._core.signs import align
from jaxpca._operators.base import Operator
from jaxpca.solvers.auto import Auto
from jaxpca.solvers.svd import SVD

# The value that batch normalization has in Flax, Equinox and PyTorch.
_DEFAULT_EPS = 1e-5


class Whitener(NamedTuple):
    """The leading `r` components of an operator, and their whitening transform."""

    components: Array  # (r, d)
    score_covariance: ScoreCovariance
    ridge: Array  # the square root of eps
    factor: Array  # `factor.T @ factor` is the covariance

    def whiten(self, scores: Array) -> Array:
        return whiten_scores(self.score_covariance, self.ridge, scores)

    @property
    def resolved(self) -> Array:
        return self.score_covariance.deviations > self.score_covariance.noise_floor

    @property
    def resolved_components(self) -> Array:
        """The components, with zeros for those whose variance is only rounding."""
        return jnp.where(self.resolved[:, None], self.components, 0)


def build_whitener(
    operator: Operator,
    scale_factor: Array,
    max_rank: int,
    n_components: int | None,
    eps: float | None,
) -> Whitener:
    k, (n, d) = min(n_components or max_rank, max_rank), operator.shape
    decomposition, spectrum = decompose_completely(Auto() if n >= d else SVD(), operator, k)
    ridge = jnp.asarray((eps or 0) ** 0.5, scale_factor.dtype)
    if eps is None:
        ridge = _DEFAULT_EPS**0.5 * jnp.minimum(
            safe_sqrt((operator.column_norms**2).sum()) * scale_factor, 1
        )
    return Whitener(
        components=decomposition.eigenvectors,
        score_covariance=ScoreCovariance(
            decomposition.deviations * scale_factor,
            decomposition.rank_tolerance * scale_factor,
            decomposition.coupling,
        ),
        ridge=ridge,
        factor=spectrum.eigenvectors * (spectrum.deviations * scale_factor)[:, None],
    )


def whiten_batch(
    whitener: Whitener, centered: Array, basis: Array | None, n_components: int | None
) -> Array:
    v = whitener.components
    (n, d), r = centered.shape, len(v)
    output_map = (
        v
        if basis is None
        else matmul_nt(whitener.resolved_components, compute_nearest_basis(whitener, basis))
    )

    def whiten_rows(
        score_covariance: ScoreCovariance,
        ridge: Array,
        centered: Array,
        v: Array,
        output_map: Array,
        resolved: Array,
    ) -> Array:
        whiten = partial(whiten_scores, score_covariance, ridge)
        if r < d == (n_components or d):
            # The rows lie in the span of `v`. If they are rank deficient, a perturbation can leave
            # that span, into directions that are scaled like the last, unresolved component.
            last_unit_vector = jnp.eye(1, r, r - 1, v.dtype)
            null_space_scale = lax.stop_gradient(
                jnp.where(resolved[-1], 0, whiten(last_unit_vector)[0, -1])
            )
            scores = matmul_nt(centered, v)
            return (
                matmul(whiten(scores) - null_space_scale * scores, v) + null_space_scale * centered
            )
        if n < d:
            return matmul(whiten(matmul_nt(centered, v)), output_map)
        input_map, output_width = whiten(v.T), output_map.shape[1]
        if (n + r) * d * output_width < n * r * (d + output_width):
            return matmul(centered, matmul(input_map, output_map))
        return matmul(matmul(centered, input_map), output_map)

    operands = centered, v, output_map, whitener.resolved
    return differentiate_past_rank(
        whiten_rows, whitener.score_covariance, whitener.ridge, *operands
    )


def compute_nearest_basis(whitener: Whitener, basis: Array) -> Array:
    v = whitener.resolved_components
    return align(jnp.pad(v, ((0, len(basis) - len(v)), (0, 0))), basis)
