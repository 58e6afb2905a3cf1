"""The store's errors. Bad arguments are a plain `ValueError` or `TypeError` instead."""

import contextlib
import re
from collections.abc import Iterator, Mapping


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


def respell(message: str, spellings: Mapping[str, str]) -> str:
    """Rewrites the options that a message names as Python does, such as `resize=True`.

    `spellings` maps patterns to replacements. A pattern matches only whole words, and so no part
    of a path or of a quoted value. Working on the text covers a server's errors too.
    """
    for pattern, replacement in spellings.items():
        message = re.sub(rf"(?<!\S)(?:{pattern})(?=[,;.]?(?!\S))", replacement, message)
    return message


@contextlib.contextmanager
def respelling(spellings: Mapping[str, str]) -> Iterator[None]:
    """Applies `respell` to the message of a refusal that passes through."""
    try:
        yield
    except (Error, TypeError, ValueError) as error:
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (respell(error.args[0], spellings),)
        raise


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
