"""The singular triplets of data, from its uncentered fit.

`s` is a vector, so its tangent cannot represent the coupling between repeated singular values, or a
perturbation of the data between two null vectors. Under differentiation `s` is therefore shifted,
within its tolerance, to values at which the tangents of `u` and `vt` can. docs/gradients.md lists
the limits.
"""

from jax import Array

from jaxpca._arrays.control_flow import define_custom_jvp
from jaxpca._arrays.namespace import stop_gradient, xp
from jaxpca._arrays.products import matmul, matmul_nt, project_out
from jaxpca._arrays.safe_math import get_machine_epsilon, safe_divide
from jaxpca._core.derivative import are_tied
from jaxpca._core.result import PCA
from jaxpca._linalg.orthogonalization import orthonormalize
from jaxpca._operators.centered import CenteredMatrix
from jaxpca._transforms.application import compute_scores

# In eps, the relative tolerance of a deviation, and so the maximum shift of a repeated value.
_MAX_SHIFT = 80
# Rotating a separated cluster of m values multiplies the rounding error of a loss by the inverse
# gap. That stays below 1e-3 of the gradient of a dense loss with `_MIN_ENTRIES_PER_TIE * (m - 1)⁴`
# entries. More entries along the longer axis do not reduce the relative error. Both are empirical;
# guarded by tests/test_small_gaps.py.
_MIN_ENTRIES_PER_TIE, _MAX_ENTRIES_PER_COMPONENT = 320, 80


def compute_triplets(pca: PCA, rows: CenteredMatrix) -> tuple[Array, Array, Array]:
    """`u`, `s` and `vt`."""
    (n, d), k = rows.matrix.shape, pca.n_components
    s, vt, scores = pca.singular_values, pca.components, compute_scores(pca, rows)
    u = safe_divide(scores, xp.where(pca.resolved, s, 0)[None, :])
    # This corrects the rounding error of small components, and completes `u` beyond the rank.
    u = orthonormalize(stop_gradient(u).T).T + _extract_tangent(u)
    entry_count = float(
        k * min(max(n, d) if k == min(n, d) else min(n, d), _MAX_ENTRIES_PER_COMPONENT)
    )
    u, s, vt = _separate_ties(u, s, vt, pca.coupling, pca.resolved, entry_count)
    if k < min(n, d):
        return u, s, vt

    # With all components `(u * s) @ vt` is the data, also where a perturbation increases the rank.
    s = xp.where(pca.resolved, s, _clamp_above_zero(s))
    divisor = stop_gradient(xp.where(pca.resolved, 0, s))
    u += safe_divide(_extract_tangent(scores), divisor[None, :])
    if n >= d:
        return u, s, vt
    data = rows.matrix.shift_and_scale(rows.shift, xp.ones_like(rows.shift), None)
    products = _extract_tangent(data.rmatmat(stop_gradient(u)))
    return u, s, vt + safe_divide(project_out(products, stop_gradient(vt)), divisor[:, None])


def _extract_tangent(x: Array) -> Array:
    """Zeros with the derivative of `x`."""
    return x - stop_gradient(x)


@define_custom_jvp
def _separate_ties(
    u: Array, s: Array, vt: Array, coupling: Array, resolved: Array, entry_count: float
) -> tuple[Array, Array, Array]:
    """The identity. Under differentiation, small clusters of repeated values are separated."""
    return u, s, vt


@_separate_ties.defjvp
def _(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[tuple[Array, Array, Array], tuple[Array, Array, Array]]:
    u, s, vt, _, resolved, entry_count = primals
    u_dot, s_dot, vt_dot, coupling_dot, *_ = tangents
    values = stop_gradient(s)
    is_tied_to_previous = (
        are_tied(values[:-1] - values[1:], values[:-1] + values[1:]) & resolved[1:]
    )
    cluster = xp.pad(~is_tied_to_previous, (1, 0)).cumsum()
    same_cluster = cluster[:, None] == cluster[None, :]
    other_count = same_cluster.sum(1, dtype=s.dtype) - 1
    index_in_cluster = xp.tril(same_cluster, -1).sum(1, dtype=s.dtype)
    is_separable = (other_count > 0) & (_MIN_ENTRIES_PER_TIE * other_count**4 <= entry_count)
    shift = xp.where(is_separable, 1 - 2 * safe_divide(index_in_cluster, other_count), 0)
    shift = (values + values * shift * (_MAX_SHIFT * get_machine_epsilon(s))) - values

    row, column = values[:, None], values[None, :]
    gap = (row - column) + (shift[:, None] - shift[None, :])
    # The coupling in the units of `s`, which a rotation of both `u` and `vt` now produces.
    cluster_coupling = xp.where(same_cluster & is_separable[:, None], coupling_dot, 0)
    cluster_coupling *= safe_divide(row, row + column)
    rotation = xp.triu(cluster_coupling * safe_divide(column, xp.where(gap > 0, gap, 0)), 1)
    rotation -= rotation.T
    u_dot += matmul_nt(u, rotation) - matmul(u, cluster_coupling)
    return (u, s + shift, vt), (u_dot, s_dot, vt_dot + matmul(rotation, vt))


@define_custom_jvp
def _clamp_above_zero(s: Array) -> Array:
    """`s`, which under differentiation is at least a rounding error of its largest entry."""
    return s


@_clamp_above_zero.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (s,) = primals
    min_singular_value = xp.where(
        s[0] > 0, get_machine_epsilon(s) * s[0], get_machine_epsilon(s) ** 2
    )
    return xp.maximum(s, stop_gradient(min_singular_value)), tangents[0]
