"""Fits and layer states as the dictionaries that Flax stores. Their keys are a stored format."""

from collections.abc import Mapping
from dataclasses import MISSING, fields

from jax import Array

from jaxpca._core.result import PCA
from jaxpca._statistics.sufficient_statistics import SufficientStatistics
from jaxpca.layers._whitening import WhiteningState


def flatten_fit(pca: PCA) -> dict[str, Array]:
    """Copies of the arrays that a projection needs, so that donating them leaves `pca` valid."""
    names = (field.name for field in fields(PCA) if field.default is MISSING)
    return {name: getattr(pca, name).copy() for name in names}


def flatten_state(state: WhiteningState) -> dict[str, Array]:
    arrays = state._asdict()
    arrays |= arrays.pop("statistics")._asdict()
    return {name: array for name, array in arrays.items() if array is not None}


def unflatten_state(arrays: Mapping[str, Array]) -> WhiteningState:
    statistics = SufficientStatistics(*(arrays[name] for name in SufficientStatistics._fields))
    return WhiteningState(statistics, arrays["matrix"], arrays.get("basis"), arrays["unseen"])
