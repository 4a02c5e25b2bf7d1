"""PCA of rows that arrive in batches: pure functions of an explicit state."""

from jaxpca.stream._batches import fit_batches as fit_batches
from jaxpca.stream._saving import load, save
from jaxpca.stream._state import State, finalize, init, merge, update

__all__ = ["State", "finalize", "init", "load", "merge", "save", "update"]
