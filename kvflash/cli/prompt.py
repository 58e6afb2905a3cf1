"""Reads a prompt file, however an editor saved it."""

import contextlib
import sys

from kvflash.cli.failures import CommandError
from kvflash.core.units import MIB, format_size
from kvflash.sizing.encoding import encoding_of

MOST_PROMPT_BYTES = 16 * MIB


def read_prompt(path: str) -> str:
    """The text of a file, or of stdin for `-`, with no byte-order mark and with LF line ends."""
    name = "standard input" if path == "-" else path
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            data = file.read(MOST_PROMPT_BYTES + 1)
    except OSError as error:
        raise CommandError(f"cannot read the prompt file {name}: {error.strerror}") from error
    if len(data) > MOST_PROMPT_BYTES:
        limit = format_size(MOST_PROMPT_BYTES)
        raise CommandError(f"the prompt in {name} is over the limit of {limit}; shorten it")
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise CommandError(
            f"{name} is not {encoding} text: line {line} has the byte {data[error.start]:#04x}; "
            "save it as UTF-8"
        ) from error
    if "\0" in text:
        raise CommandError(f"{name} is binary, or UTF-16 with no byte-order mark; save it as UTF-8")
    if not text.strip():
        raise CommandError(f"the prompt in {name} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")
