"""Plots of a fit. Each is drawn on the Matplotlib axes `ax`, or new ones, which it returns.

They run on the host, and count components from 0 in arguments and from 1 in plots.
"""

import math
from typing import Any

import numpy as np

from jaxpca._core.result import PCA, check, check_pca
from jaxpca._inputs import conversion, validation
from jaxpca._inputs.extras import require_extra
from jaxpca._inputs.tables import align_series
from jaxpca._transforms.projection import transform
from jaxpca._transforms.whitening import whiten

with require_extra("plot"):
    import matplotlib.pyplot as plt
    from matplotlib import dates
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator, PercentFormatter

__all__ = ["biplot", "components", "scores", "scree"]

_MARKERS = "os^DvPX"
# More labels than this, in a legend or along an axis, are illegible.
_MAX_LABEL_COUNT = 40
# A label's height as a fraction of the longest arrow, and the widest angle between labels.
_LABEL_HEIGHT, _MAX_LABEL_GAP = 0.14, 0.3
_SPREAD_STEP_COUNT = 100


def scree(pca: PCA, *, null: Any = None, ax: Axes | None = None) -> Axes:
    """Each component's explained variance ratio, and the cumulative sum.

    `null` is the result of `select.parallel_analysis`, or variances to compare with.

    >>> jaxpca.plot.scree(jaxpca.fit(jnp.eye(5, 3))).get_ylabel()
    'Share of the variance'
    """
    _check_fit(pca)
    ratios = np.asarray(pca.explained_variance_ratio)
    component_numbers = np.arange(1, len(ratios) + 1)
    null = None if null is None else _compute_null_ratios(pca, null)
    ax = _resolve_axes(ax)
    ax.bar(component_numbers, ratios, color="C0", label="each")
    ax.plot(component_numbers, ratios.cumsum(), ".-", color="C1", label="cumulative")
    if null is not None:
        ax.plot(component_numbers, null, "--", color="C3", label="null")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set(xlabel="Component", ylabel="Share of the variance", xlim=(0.4, len(ratios) + 0.6))
    ax.legend()
    return ax


def scores(
    pca: PCA,
    x: Any,
    labels: Any = None,
    *,
    pair: tuple[int, int] = (0, 1),
    rotation: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The rows of `x`, `(n, d)`, on a `pair` of components.

    `labels`, `(n,)`, color the points: classes get a legend, and measurements or dates a color bar.
    With the `rotation` from `rotate_varimax`, the points are whitened scores on the rotated axes.

    >>> x = jnp.array([[2.0, 0.0], [-2.0, 0.0], [0.0, 1.0], [0.0, -1.0]])
    >>> jaxpca.plot.scores(jaxpca.fit(x), x, ["a", "a", "b", "b"]).get_xlabel()
    'PC1 (80.0%)'
    """
    component_indices = _check_pair(pca, pair)
    table = conversion.validate_input(x)
    loadings = _rotate_loadings(pca, rotation)
    points = np.asarray((transform if rotation is None else whiten)(pca, table))
    points = points if rotation is None else points @ np.asarray(rotation)
    points = points[..., component_indices].reshape(-1, 2)
    if labels is not None:
        labels = np.asarray(align_series(labels, table.index, "labels"))
        if labels.shape != (len(points),):
            raise ValueError(
                f"labels has shape {labels.shape}, but must be ({len(points)},): one for each "
                "row of x."
            )
    ax = _resolve_axes(ax)
    style: dict[str, Any] = {"s": 24 if len(points) < 500 else 8, "linewidths": 0, "alpha": 0.8}
    if labels is None:
        ax.scatter(points[:, 0], points[:, 1], **style)
    elif labels.dtype.kind == "M":
        collection = ax.scatter(points[:, 0], points[:, 1], c=dates.date2num(labels), **style)
        ticks = dates.AutoDateLocator()
        plt.colorbar(collection, ax=ax, ticks=ticks, format=dates.AutoDateFormatter(ticks))
    elif _is_continuous(labels):
        plt.colorbar(ax.scatter(points[:, 0], points[:, 1], c=labels, **style), ax=ax)
    else:
        _scatter_classes(ax, points, labels, style)
    ratios = (loadings**2).sum(0) / (float(pca.total_deviation) or 1) ** 2
    prefix = "PC" if rotation is None else "RC"
    xlabel, ylabel = (f"{prefix}{i + 1} ({ratios[i]:.1%})" for i in component_indices)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def biplot(
    pca: PCA,
    x: Any,
    labels: Any = None,
    *,
    feature_names: Any = None,
    pair: tuple[int, int] = (0, 1),
    max_features: int = 15,
    rotation: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """`scores`, with arrows along the `max_features` longest loadings.

    One factor scales all arrows to the extent of the scores. The names default to those of
    the fit or of the table, or else to the column indices.

    >>> x = jnp.array([[2.0, 0.0], [-2.0, 0.0], [0.0, 1.0], [0.0, -1.0]])
    >>> ax = jaxpca.plot.biplot(jaxpca.fit(x), x, feature_names=["width", "height"])
    >>> [text.get_text() for text in ax.texts]
    ['width', 'height']
    """
    component_indices = _check_pair(pca, pair)
    x = conversion.validate_input(x)
    names = (pca.feature_names or x.feature_names) if feature_names is None else feature_names
    names = _check_names(pca, range(pca.n_features) if names is None else names)
    max_features = validation.check_integer(max_features, "max_features", 1)
    ax = scores(pca, x, labels, pair=pair, rotation=rotation, ax=ax)
    loadings = _rotate_loadings(pca, rotation)[:, component_indices]
    lengths = np.hypot(*loadings.T)
    shown_features = np.sort(np.argsort(-lengths, kind="stable")[:max_features])
    shown_features = shown_features[lengths[shown_features] > 0]
    max_arrow_length = 2.5 * (
        float(pca.deviations[min(component_indices)]) if rotation is None else 1
    )
    tips = loadings[shown_features] * (max_arrow_length / lengths.max() if lengths.max() > 0 else 0)
    origin = np.zeros(len(tips))
    ax.quiver(origin, origin, *tips.T, angles="xy", scale_units="xy", scale=1, width=0.003)
    for feature, (tip_x, tip_y) in zip(shown_features, _spread_labels(tips), strict=True):
        angle = math.degrees(math.atan2(tip_y, tip_x)) + (180 if tip_x < 0 else 0)
        text_options: dict[str, Any] = {"ha": "right" if tip_x < 0 else "left", "va": "center"}
        text_options |= {"rotation": angle, "rotation_mode": "anchor", "size": "small"}
        ax.text(1.02 * tip_x, 1.02 * tip_y, names[feature], parse_math=False, **text_options)
    ax.update_datalim(1.8 * tips)
    ax.autoscale_view()
    # Angles between arrows are meaningful only if both axes have the same scale.
    ax.set_aspect("equal", adjustable="datalim")
    return ax


def _spread_labels(tips: np.ndarray) -> np.ndarray:
    """The `(m, 2)` tips, rotated about the origin until labels along their rays do not overlap."""
    radii, angles = np.hypot(*tips.T), np.arctan2(tips[:, 1], tips[:, 0])
    order = np.argsort(angles)
    # Two labels meet first where the outer one starts.
    outer_radii = np.maximum(radii[order], np.roll(radii[order], -1))
    min_gaps = np.minimum(_LABEL_HEIGHT * radii.max(initial=0) / outer_radii, _MAX_LABEL_GAP)
    for _ in range(_SPREAD_STEP_COUNT if len(tips) > 1 else 0):
        gaps = np.diff(angles[order], append=angles[order[0]] + 2 * np.pi)
        overlaps = np.maximum(min_gaps - gaps, 0)
        angles[order] += (np.roll(overlaps, 1) - overlaps) / 3
    return radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)


def components(
    pca: PCA,
    n_components: int | None = None,
    *,
    image_shape: tuple[int, ...] | None = None,
    positions: Any = None,
    feature_names: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The leading components as curves, by default up to 5, or as images, up to 16.

    Curves run over `positions`, `(d,)`, such as wavelengths, and `feature_names` label their
    axis. `image_shape` is `(height, width)` or `(height, width, 3)`; each image is scaled by
    its largest magnitude, with zero in the middle of the colors.

    >>> len(jaxpca.plot.components(jaxpca.fit(jnp.eye(5, 4)), 2, image_shape=(2, 2)).images)
    1
    """
    _check_fit(pca)
    if n_components is None:
        n_components = min(pca.n_components, 5 if image_shape is None else 16)
    k = validation.check_integer(n_components, "n_components", 1, pca.n_components, " for this fit")
    rows = np.asarray(pca.components)[:k]
    if image_shape is not None:
        if positions is not None or feature_names is not None:
            raise ValueError(
                "positions and feature_names are for curves. Drop them or image_shape."
            )
        return _draw_images(
            rows.reshape(k, *_check_image_shape(pca, image_shape)), _resolve_axes(ax)
        )

    if positions is None and feature_names is None:
        feature_names = pca.feature_names
    positions = np.arange(pca.n_features) if positions is None else np.asarray(positions)
    if positions.shape != (pca.n_features,):
        raise ValueError(
            f"positions has shape {positions.shape}, but must be ({pca.n_features},): one for "
            "each feature."
        )
    names = None if feature_names is None else _check_names(pca, feature_names)
    ax = _resolve_axes(ax)
    marker = "." if pca.n_features <= _MAX_LABEL_COUNT else ""
    for i, variance_ratio in enumerate(np.asarray(pca.explained_variance_ratio)[:k]):
        ax.plot(positions, rows[i], marker=marker, label=f"PC{i + 1} ({variance_ratio:.1%})")
    ax.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    if names is not None:
        step = math.ceil(len(names) / _MAX_LABEL_COUNT)
        ax.set_xticks(positions[::step], names[::step], rotation=90, parse_math=False)
    ax.set(xlabel="Feature", ylabel="Weight")
    ax.legend()
    return ax


def _rotate_loadings(pca: PCA, rotation: Any) -> np.ndarray:
    loadings, k = np.asarray(pca.loadings, np.float64), pca.n_components
    if rotation is None:
        return loadings
    rotation = validation.as_array(rotation, "rotation")
    if rotation.shape != (k, k):
        raise ValueError(
            f"rotation has shape {rotation.shape}, but must be ({k}, {k}): the second result of "
            "jaxpca.rotate_varimax."
        )
    return loadings @ np.asarray(rotation)


def _draw_images(images: np.ndarray, ax: Axes) -> Axes:
    """One mosaic, so that it takes a single pair of axes like the other plots."""
    k, height, width, *channels = images.shape
    column_count = math.ceil(math.sqrt(k))
    cell_height, cell_width = height + math.ceil(height / 4), width + math.ceil(width / 12)
    mosaic = np.full(
        (math.ceil(k / column_count) * cell_height, column_count * cell_width, *channels), np.nan
    )
    for i, image in enumerate(images):
        top, left = ((i // column_count + 1) * cell_height - height, i % column_count * cell_width)
        mosaic[top : top + height, left : left + width] = image / (abs(image).max() or 1)
        ax.text(left + (width - 1) / 2, top - 0.5, f"PC{i + 1}", ha="center", va="bottom", size=8)
    if channels:
        ax.imshow(np.nan_to_num((mosaic + 1) / 2, nan=1), interpolation="nearest")
    else:
        ax.imshow(mosaic, cmap="gray", vmin=-1, vmax=1, interpolation="nearest")
    ax.set_axis_off()
    return ax


def _scatter_classes(ax: Axes, points: np.ndarray, labels: np.ndarray, style: Any) -> None:
    # Labels of mixed types, as in a column with missing values, can only be sorted as strings.
    classes, index = np.unique(
        labels.astype(str) if labels.dtype == object else labels, return_inverse=True
    )
    color_count = len(plt.rcParams["axes.prop_cycle"])
    handles = [
        ax.scatter(
            *points[index == i].T,
            color="0.7" if str(classes[i]) in ("nan", "None", "<NA>") else f"C{i}",
            marker=_MARKERS[i // color_count % len(_MARKERS)],
            **style,
        )
        for i in range(len(classes))
    ]
    if 0 < len(classes) <= _MAX_LABEL_COUNT:
        # The texts are set afterwards, or a leading underscore would hide its entry.
        legend = ax.legend(
            handles, ["-"] * len(handles), fontsize="small", ncols=math.ceil(len(handles) / 10)
        )
        for text, name in zip(legend.get_texts(), classes, strict=True):
            text.set(text=str(name), parse_math=False)


def _is_continuous(labels: np.ndarray) -> bool:
    if labels.dtype.kind not in "iuf":
        return False
    values = np.unique(labels[np.isfinite(labels)])
    return len(values) > _MAX_LABEL_COUNT or bool((values != values.round()).any())


def _resolve_axes(ax: Axes | None) -> Axes:
    if ax is None:
        return plt.subplots(layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax is a {type(ax).__name__}, but must be one Matplotlib Axes.")
    return ax


def _compute_null_ratios(pca: PCA, null: Any) -> np.ndarray:
    if hasattr(null, "null_deviations"):
        variances = np.asarray(null.null_deviations, np.float64) ** 2
    else:
        variances = np.asarray(validation.as_array(null, "null"), np.float64)
    if variances.ndim != 1 or len(variances) < pca.n_components:
        raise ValueError(
            f"null has shape {variances.shape}, but must hold a variance for each of the "
            f"{pca.n_components} components."
        )
    return variances[: pca.n_components] / (float(pca.total_deviation) or 1) ** 2


def _check_fit(pca: PCA) -> None:
    check_pca(pca, stacked=True)
    if pca.components.ndim != 2:
        raise ValueError(
            f"pca is a stack of fits, of shape {pca.components.shape[:-2]}. Pick one with pca[i]."
        )
    check(pca)


def _check_pair(pca: PCA, pair: Any) -> list[int]:
    _check_fit(pca)
    if np.shape(pair) != (2,):
        raise ValueError(f"pair is {pair!r}, but must be two component numbers, such as (0, 1).")
    context = f": the fit has {pca.n_components} components"
    return [
        validation.check_integer(i, "an entry of pair", 0, pca.n_components - 1, context)
        for i in pair
    ]


def _check_names(pca: PCA, feature_names: Any) -> list[str]:
    names = [feature_names] if isinstance(feature_names, str) else list(map(str, feature_names))
    if len(names) != pca.n_features:
        raise ValueError(
            f"feature_names has length {len(names)}, but the fit has {pca.n_features} features."
        )
    return names


def _check_image_shape(pca: PCA, shape: Any) -> tuple[int, ...]:
    sizes = tuple(
        validation.check_integer(n, "an entry of image_shape", 1) for n in np.ravel(shape)
    )
    if len(sizes) < 2 or sizes[2:] not in ((), (1,), (3,)) or math.prod(sizes) != pca.n_features:
        raise ValueError(
            f"image_shape is {shape}, but must be (height, width) or (height, width, 3), with "
            f"the {pca.n_features} features of the fit in all."
        )
    return sizes[:2] if sizes[2:] == (1,) else sizes
