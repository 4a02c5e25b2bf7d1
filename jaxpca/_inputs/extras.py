"""Imports of optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into a message that names what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This part of jaxpca needs {error.name!r}, which comes with the extra "
            f"jaxpca[{extra}]. In a clone of jaxpca, run: pip install '.[{extra}]'",
            name=error.name,
        ) from error
