"""Shared by the selection rules: the scaled spectrum, stacks of fits, and `UNDECIDED`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxpca._arrays.control_flow import fetch_value, is_concrete, is_traced, is_tracing
from jaxpca._arrays.namespace import stop_gradient, xp
from jaxpca._arrays.safe_math import floor_to_power_of_two, get_machine_epsilon
from jaxpca._backends.compilation import ProgramSize, call_in_numpy, jit_within_budget
from jaxpca._core.result import PCA, check_pca, with_feature_names
from jaxpca._core.status import raise_for_status

UNDECIDED = -1


class Scree(NamedTuple):
    """One fit's spectrum, divided by `scale_factor` so that it is safe to square. All floats."""

    deviations: Array  # (k,), with zeros beyond the numerical rank
    error: Array  # (k,)
    residual_deviation: Array  # the square root of the discarded variance
    scale_factor: Array
    retained_count: Array  # fewer than k after `truncate(keep_shape=True)`
    rank: Array  # the number of nonzero retained deviations
    is_complete: Array  # whether no variance was discarded
    degrees_of_freedom: Array  # n - 1, after centering
    effective_degrees_of_freedom: Array  # likewise, from the effective sample size
    column_count: Array
    varying_column_count: Array  # `column_count`, unless the fit is complete

    @classmethod
    def from_fit(cls, pca: PCA) -> "Scree":
        dtype = pca.deviations.dtype
        scale_factor = floor_to_power_of_two(pca.total_deviation)
        resolved = pca.resolved
        retained_count, rank = (
            (pca.components != 0).any(1).sum(dtype=dtype),
            resolved.sum(dtype=dtype),
        )
        is_complete = (pca.residual_deviation == 0) | (rank < retained_count)
        leverage = (xp.where(resolved[:, None], pca.components, 0) ** 2).sum(0)
        effective_sample_size = (
            pca.n_samples if pca.effective_n_samples is None else pca.effective_n_samples
        )
        return cls(
            deviations=xp.where(resolved, pca.deviations / scale_factor, 0),
            error=pca.error / scale_factor,
            residual_deviation=xp.where(is_complete, 0, pca.residual_deviation / scale_factor),
            scale_factor=scale_factor,
            retained_count=retained_count,
            rank=rank,
            is_complete=is_complete,
            degrees_of_freedom=xp.maximum(pca.n_samples - 1, 1),
            effective_degrees_of_freedom=xp.maximum(xp.round(effective_sample_size) - 1, 1),
            column_count=xp.asarray(pca.n_features, dtype),
            varying_column_count=(
                (leverage > get_machine_epsilon(scale_factor)) | ~is_complete
            ).sum(dtype=dtype),
        )

    @property
    def indices(self) -> Array:
        return xp.arange(len(self.deviations), dtype=self.deviations.dtype)


def apply_rule(rule: Callable[..., Array], pca: PCA, *args: Any, hint: str = "") -> Array:
    """Run `rule(scree, *args)` on each fit. `hint` explains an `UNDECIDED`."""
    check_pca(pca, stacked=True)
    arguments = rule, with_feature_names(pca, None), args
    is_eager = pca.status.ndim == 0 and not is_tracing() and is_concrete((pca, args))
    count = call_in_numpy(_apply_to_stack, *arguments) if is_eager else _apply_to_stack(*arguments)
    if is_undecided(count):
        raise_for_status(pca.status)
        raise ValueError(f"pca keeps too few of its components to decide. {hint}")
    return count


def is_undecided(count: Array) -> bool:
    """Whether any entry of `count` is `UNDECIDED`. False if it is traced."""
    return not is_traced(count) and bool((fetch_value(count) == UNDECIDED).any())


@jit_within_budget(ProgramSize.SMALL, static_argnums=0)
def _apply_to_stack(rule: Callable[..., Array], pca: PCA, args: tuple[Any, ...]) -> Array:
    def apply_to_fit(pca: PCA) -> Array:
        if pca.status.ndim:
            return jax.vmap(apply_to_fit)(pca)
        count = rule(
            Scree.from_fit(pca), *jax.tree.map(lambda a: xp.asarray(a, pca.scale.dtype), args)
        )
        return xp.where(pca.status == 0, count.astype(int), UNDECIDED)

    return apply_to_fit(stop_gradient(pca))
