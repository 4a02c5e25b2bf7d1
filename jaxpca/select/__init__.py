"""Rules for the number of components.

Each returns an integer scalar, or one for each fit of a stack. Where a rule cannot decide, it
raises `ValueError`, or under a trace returns `UNDECIDED`, which is -1.
"""

from jaxpca.select._cross_validation import CrossValidation, cross_validation
from jaxpca.select._minka import (
    maximize_evidence_of_all_columns as maximize_evidence_of_all_columns,
)
from jaxpca.select._minka import minka
from jaxpca.select._parallel import ParallelAnalysis, parallel_analysis
from jaxpca.select._rule import UNDECIDED
from jaxpca.select._scree import by_variance, elbow
from jaxpca.select._threshold import hard_threshold

__all__ = [
    "UNDECIDED",
    "CrossValidation",
    "ParallelAnalysis",
    "by_variance",
    "cross_validation",
    "elbow",
    "hard_threshold",
    "minka",
    "parallel_analysis",
]
