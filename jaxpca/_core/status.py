"""Why a fit failed, as a code that a traced program can return and as a message."""

import enum
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxpca._arrays.control_flow import fetch_value
from jaxpca._arrays.namespace import is_numpy_active, xp
from jaxpca._inputs import validation


class Status(enum.IntEnum):
    """Why a fit failed. The numbers are stored in saved models."""

    OK = 0
    NOT_FINITE = 1
    BAD_WEIGHTS = 2
    NO_ROWS = 3
    NOT_CONVERGED = 4
    BAD_COUNT = 5
    EMPTY_COLUMN = 6
    BAD_GAMMA = 7
    KERNEL_NOT_FINITE = 8
    NOT_SEMIDEFINITE = 9


_STATUS_MESSAGES = {
    Status.NOT_FINITE: "the data holds NaN or inf, or values too large for the dtype. "
    + validation.NOT_FINITE_HINT,
    Status.BAD_WEIGHTS: "a weight is negative, NaN or inf. Use 0 to leave a row out.",
    Status.NO_ROWS: "there are no rows, or all weights are zero. Give it at least one row.",
    Status.NOT_CONVERGED: "the iteration did not converge. Ask for fewer components. In Krylov and "
    "fit_missing, you can also raise max_iterations or tolerance.",
    Status.BAD_COUNT: "truncate was given a k below 0 or above the number of components. "
    "If a rule of jaxpca.select was undecided, fit more components.",
    Status.EMPTY_COLUMN: "a column has no observed value. Drop it.",
    Status.BAD_GAMMA: "the kernel's gamma is not positive. To learn it, optimize its logarithm.",
    Status.KERNEL_NOT_FINITE: "the kernel gives NaN or inf. Standardize the data, or lower gamma.",
    Status.NOT_SEMIDEFINITE: "the kernel is not symmetric and positive semidefinite on this data, "
    "so it has no feature space. Use another kernel, or a coef0 that is not negative.",
}


def fill_with_nan(tree: Any, failed: Array) -> Any:
    if is_numpy_active() and not failed:
        return tree
    multiplier = xp.where(failed, np.nan, 1)
    return jax.tree.map(lambda leaf: leaf * multiplier.astype(leaf.dtype), tree)


def raise_for_status(status: Any) -> None:
    codes = fetch_value(status)
    if not codes.any():
        return
    index = tuple(int(i) for i in np.argwhere(codes != 0)[0])
    prefix = "The fit failed"
    if index:
        first_index = index[0] if len(index) == 1 else index
        prefix = (
            f"{np.count_nonzero(codes)} of {codes.size} fits failed, first at index {first_index}"
        )
    raise ValueError(f"{prefix}: {_STATUS_MESSAGES[Status(int(codes[index]))]}")
