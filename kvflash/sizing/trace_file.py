"""The lines of a trace, from a file or a pipe, gzipped or not, within limits of size.

Parsing takes far more time and memory than reading, so the whole text is measured first.
"""

import gzip
import io
import os
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from kvflash.core.units import GIB, MIB, format_size
from kvflash.sizing.encoding import encoding_of

MOST_BYTES = GIB
MOST_LINE_BYTES = 16 * MIB
MOST_LINES = 10_000_000
MOST_IDS = 100_000_000
LIMITS = (
    f"at most {format_size(MOST_BYTES)} unpacked, {MOST_LINES:,} lines, {MOST_IDS:,} ids and "
    f"{format_size(MOST_LINE_BYTES)} in a line"
)


def read_lines(path: str | os.PathLike[str], name: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Gzip is detected by content."""
    with ExitStack() as stack:
        raw: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        if path != "-" and os.path.isfile(path):
            for _ in _within_limits(_decompressed(raw), name):
                pass
            raw.seek(0)
            if _is_gzip(raw):
                raw = stack.enter_context(gzip.GzipFile(fileobj=raw))
        else:  # It can be read only once.
            copy = stack.enter_context(tempfile.SpooledTemporaryFile(64 * MIB))
            for chunk in _within_limits(_decompressed(raw), name):
                copy.write(chunk)
            raw = copy
        raw.seek(0)
        encoding = encoding_of(raw.read(4))
        raw.seek(0)
        # A field that is not read may be in any encoding.
        errors = "surrogateescape" if encoding == "UTF-8" else "replace"
        text = stack.enter_context(io.TextIOWrapper(raw, encoding, errors))
        for number, line in enumerate(text, 1):
            # Concatenated files have a byte-order mark on later lines too.
            if line := line.lstrip("\ufeff").strip():
                yield number, line


def _is_gzip(file: io.BufferedReader) -> bool:
    return file.peek(2).startswith(b"\x1f\x8b")


def _decompressed(file: io.BufferedReader) -> Iterator[bytes]:
    if not _is_gzip(file):
        yield from iter(lambda: file.read(MIB), b"")
        return
    packed: Any = _LimitedGzipInput(file)
    with gzip.GzipFile(fileobj=packed, mode="rb") as unpacking:
        while chunk := unpacking.read1(MIB):
            packed.allowed_bytes += 4 * len(chunk)
            yield chunk


class _LimitedGzipInput:
    """Bounds gzip's input by its output, since endless padding or empty members yield no text."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self.allowed_bytes = MIB

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        self.allowed_bytes -= len(data)
        if self.allowed_bytes < 0:
            raise gzip.BadGzipFile("it is over four times the size of its text")
        return data


def _within_limits(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """Yields the chunks, or raises at a limit. A chunk must be shorter than `MOST_LINE_BYTES`."""
    nbytes = lf_count = cr_count = commas = line_bytes = lines = 0
    try:
        for chunk in chunks:
            ends = [end for end in (b"\n", b"\r") if end in chunk]
            line_bytes += min(map(chunk.find, ends), default=len(chunk))
            if line_bytes > MOST_LINE_BYTES:
                raise ValueError(
                    f"{name}, line {lines + 1}: it is longer than the limit of "
                    f"{format_size(MOST_LINE_BYTES)}; a trace has one request on each line"
                )
            if ends:
                line_bytes = len(chunk) - 1 - max(map(chunk.rfind, ends))
            nbytes, commas = nbytes + len(chunk), commas + chunk.count(b",")
            lf_count += chunk.count(b"\n")
            cr_count += chunk.count(b"\r") if b"\r" in ends else 0
            lines = max(lf_count, cr_count)
            for passed, limit in (
                (nbytes > MOST_BYTES, f"{format_size(MOST_BYTES)} of text"),
                (lines > MOST_LINES, f"{MOST_LINES:,} lines"),
                (commas > MOST_IDS, f"{MOST_IDS:,} ids and other values"),
            ):
                if passed:
                    raise ValueError(f"{name} is over the limit of {limit}; use a part of it")
            yield chunk
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(
            f"{name}, line {lines + 1}: the gzip data is damaged or cut short ({error})"
        ) from None
