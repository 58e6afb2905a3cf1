"""Finds prompt files, and reads one however an editor saved it."""

import contextlib
import io
import os
import re
import stat
import sys

from kvflash.cli.failures import CommandError
from kvflash.core.units import MIB, format_size
from kvflash.sizing.user_files import open_text

MAX_PROMPT_BYTES = 16 * MIB
# Hidden files, editors' backups, and what file managers and archivers leave in a folder.
_NOT_A_PROMPT = re.compile(r"\..*|.*~|#.*#|~\$.*|thumbs\.db|desktop\.ini|__macosx", re.I | re.S)


def find_prompts(folder: str, leave_out: str | None) -> tuple[list[str], list[str]]:
    """The files under a folder, in order of name, and a message for each entry that is unusable.

    Links are followed, and each folder is read once. `leave_out` is a folder to pass over.
    """
    paths: list[str] = []
    problems: list[str] = []
    seen = {os.path.realpath(leave_out)} if leave_out else set()
    waiting = [os.path.join(os.curdir, folder) if folder == "-" else folder]
    while waiting:
        path = waiting.pop()
        try:
            mode = os.stat(path).st_mode
            if stat.S_ISREG(mode):
                paths.append(path)
            elif not stat.S_ISDIR(mode):  # Reading a pipe or a device may never end.
                problems.append(f"{path} is not a regular file")
            elif (real := os.path.realpath(path)) not in seen:
                seen.add(real)
                names = (name for name in os.listdir(path) if not _NOT_A_PROMPT.fullmatch(name))
                waiting += (os.path.join(path, name) for name in sorted(names, reverse=True))
        except OSError as error:
            problem = f"cannot read {path}: {error.strerror}"
            if path == folder:
                raise CommandError(problem) from error
            problems.append(problem)
    return paths, problems


def read_prompt(path: str) -> str:
    """The text of a file, or of stdin for `-`, with no byte-order mark and with LF line ends."""
    name = "standard input" if path == "-" else path
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            data = file.read(MAX_PROMPT_BYTES + 1)
    except OSError as error:
        raise CommandError(f"cannot read the prompt file {name}: {error.strerror}") from error
    if len(data) > MAX_PROMPT_BYTES:
        limit = format_size(MAX_PROMPT_BYTES)
        raise CommandError(f"the prompt in {name} is over the limit of {limit}; shorten it")
    try:
        text = open_text(io.BufferedReader(io.BytesIO(data))).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CommandError(
            f"{name} is not {error.encoding.upper()} text: line {line} has the byte "
            f"{error.object[error.start]:#04x}; save it as UTF-8"
        ) from error
    if "\0" in text:
        raise CommandError(f"{name} is binary, not text")
    if not text.strip():
        raise CommandError(f"the prompt in {name} is empty")
    return text
