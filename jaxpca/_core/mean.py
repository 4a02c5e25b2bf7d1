"""A mean held in three parts, whose sum has more digits than their dtype."""

from jax import Array

from jaxpca._arrays.namespace import xp


def stack_mean_parts(precast_shift: Array | None, shift: Array, offset: Array) -> Array:
    """`(3, d)`, from `precast_shift` and the mean `shift + offset` of the shifted data."""
    if precast_shift is None:
        return xp.stack([shift, offset, xp.zeros_like(shift)])
    return xp.concat([precast_shift, (shift + offset)[None, :]])


def round_mean(parts: Array) -> Array:
    """`(..., 3, d) -> (..., d)`."""
    return parts[..., 0, :] + (parts[..., 1, :] + parts[..., 2, :])


def add_mean(centered: Array, parts: Array) -> Array:
    """`(..., d)` plus the mean, the small parts first, so that it is rounded only once."""
    high, middle, low = parts.reshape(3, *[1] * (centered.ndim - 1), -1)
    points = centered + (middle + low)
    points += high
    return points
