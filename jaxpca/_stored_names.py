"""The module paths that pickles name. They are a stored format, and outlive the modules."""

import sys
from types import ModuleType

from jaxpca._core.result import PCA
from jaxpca._core.serialization import restore
from jaxpca._statistics.scatter import ScatterAccumulator
from jaxpca._statistics.sufficient_statistics import SufficientStatistics

_STORED_NAMES: dict[str, dict[str, object]] = {
    "jaxpca._pca": {"PCA": PCA},
    "jaxpca._pickling": {"restore": restore},
    "jaxpca.stream._squares": {"Squares": ScatterAccumulator},
    "jaxpca.stream._tally": {"Tally": SufficientStatistics},
}


def register_stored_names() -> None:
    """Let `pickle` find each object under the name that it had when the pickle was written."""
    for path, objects in _STORED_NAMES.items():
        sys.modules[path] = ModuleType(path)
        vars(sys.modules[path]).update(objects)
