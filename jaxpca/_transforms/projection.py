"""Projection onto the components, and reconstruction from scores."""

from typing import Any

from jax import Array

from jaxpca._arrays.products import matmul, project_out
from jaxpca._arrays.safe_math import safe_divide, sum_along
from jaxpca._core.mean import add_mean
from jaxpca._core.result import PCA
from jaxpca._inputs import conversion, validation
from jaxpca._inputs.tables import FeatureNames
from jaxpca._operators.centered import CenteredMatrix
from jaxpca._transforms.application import apply_to_rows, apply_to_scores, compute_scores


def transform(pca: PCA, x: Any) -> Array:
    """The scores of `x`: `(..., d) -> (..., k)`.

    >>> pca = jaxpca.fit([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]], 1)
    >>> round(float(jaxpca.transform(pca, [6.0, 8.0])[0]), 4)
    5.0
    """
    return apply_to_rows(compute_scores, pca, x)


def inverse_transform(pca: PCA, scores: Any) -> Array:
    """The points that have these scores: `(..., k) -> (..., d)`.

    >>> pca = jaxpca.fit([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]], 1)
    >>> jaxpca.inverse_transform(pca, [10.0]).round().tolist()
    [9.0, 12.0]
    """
    return apply_to_scores(compute_points, pca, scores, "scores")


def reconstruct(pca: PCA, x: Any) -> Array:
    """`x` projected onto the fitted subspace: `(..., d) -> (..., d)`.

    >>> pca = jaxpca.fit([[0.0, 1.0], [2.0, 1.0], [4.0, 1.0]], 1)
    >>> jaxpca.reconstruct(pca, [3.0, 7.0]).round().tolist()
    [3.0, 1.0]
    """
    return apply_to_rows(_reconstruct, pca, x)


def reconstruction_error(pca: PCA, x: Any) -> Array:
    """The squared distance of each row from its reconstruction: `(..., d) -> (...)`.

    >>> pca = jaxpca.fit([[0.0, 1.0], [2.0, 1.0], [4.0, 1.0]], 1)
    >>> round(float(jaxpca.reconstruction_error(pca, [3.0, 7.0])), 3)
    36.0
    """
    return apply_to_rows(_compute_reconstruction_error, pca, x)


def remove_components(pca: PCA, x: Any) -> Array:
    """`x` minus its projection on the components, keeping the mean: `(..., d) -> (..., d)`.

    >>> pca = jaxpca.fit([[0.0, 1.0], [2.0, 1.0], [4.0, 1.0]], 1)
    >>> jaxpca.remove_components(pca, [3.0, 7.0]).round().tolist()
    [2.0, 7.0]
    """
    return apply_to_rows(_remove_components, pca, x)


def compute_points(pca: PCA, scores: Array) -> Array:
    return add_mean(matmul(scores, pca.components * pca.scale[None, :]), pca.mean_parts)


def compute_residuals(centered: Array, pca: PCA) -> Array:
    """The residuals of `centered` after projection onto the components, in scaled units."""
    return project_out(safe_divide(centered, pca.scale[None, :]), pca.components)


def _reconstruct(pca: PCA, rows: CenteredMatrix) -> Array:
    # Blockwise, so that adding the mean does not allocate a second array of the result's size.
    def reconstruct_block(centered: Array, pca: PCA) -> Array:
        return compute_points(
            pca, matmul(centered, safe_divide(pca.components.T, pca.scale[:, None]))
        )

    return rows.map_rows(reconstruct_block, pca)


def _remove_components(pca: PCA, rows: CenteredMatrix) -> Array:
    def remove_from_block(centered: Array, pca: PCA) -> Array:
        return add_mean(compute_residuals(centered, pca) * pca.scale[None, :], pca.mean_parts)

    return rows.map_rows(remove_from_block, pca)


def _compute_reconstruction_error(pca: PCA, rows: CenteredMatrix) -> Array:
    def compute_block_errors(centered: Array, pca: PCA) -> Array:
        return sum_along((compute_residuals(centered, pca) * pca.scale[None, :]) ** 2, 1)

    return rows.map_rows(compute_block_errors, pca)


def compute_affine_map(pca: PCA) -> tuple[Array, Array]:
    """The `(d, k)` weight and `(k,)` bias for which `x @ weight + bias` is `transform(pca, x)`."""
    weight = safe_divide(pca.components.T, pca.scale[:, None])
    return weight, -matmul(pca.mean, weight)


def apply_affine_map(
    weight: Array, bias: Array, x: Any, feature_names: FeatureNames | None
) -> Array:
    x = conversion.validate_dense_input(x, feature_names=feature_names).values
    validation.check_last_axis(x, len(weight), "x", "features of the fit")
    scores = matmul(x.astype(weight.dtype), weight)
    return scores + bias.reshape(*[1] * (scores.ndim - 1), -1)
