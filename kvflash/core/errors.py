"""The store's errors. Bad arguments are a plain `ValueError` or `TypeError` instead."""

import contextlib
from collections.abc import Iterator


class Error(Exception):
    """Base of the store's errors."""


class NotAStoreError(Error):
    """The path holds something that is not a kvflash store, or not this one."""


class UnsupportedFormatError(Error):
    """The store uses a format version or feature that this build does not know."""


class StoreInUseError(Error):
    """Another process, or another `open` in this one, owns the store."""


class StoreClosedError(Error):
    """The store was closed, or belongs to the process that this one was forked from."""


class CapacityError(Error, ValueError):
    """The capacity does not fit the disk, or is not the one that the store has."""


class DriveError(Error):
    """A drive failed, so some writes or deletions are not durable."""


@contextlib.contextmanager
def naming_extra(extra: str, *modules: str) -> Iterator[None]:
    """Tells which extra to install if an import misses one of `modules`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in modules:
            raise
        raise ModuleNotFoundError(
            f'{error.name} is not installed; run pip install ".[{extra}]" in kvflash\'s source',
            name=error.name,
        ) from error
