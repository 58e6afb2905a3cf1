"""The records of a trace, from a file or a pipe, gzipped or not, within limits of size.

Parsing takes far more time and memory than reading, so the whole text is measured first.
"""

import gzip
import io
import itertools
import json
import os
import re
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from decimal import Decimal
from typing import Any

import ijson

from kvflash.core.units import GIB, MIB, format_size
from kvflash.sizing.user_files import MAX_LEVELS, TOO_DEEP, kind_of, open_text, parse_json

MAX_BYTES = GIB
MAX_LINE_BYTES = 16 * MIB
MAX_LINES = 10_000_000
MAX_IDS = 100_000_000
LIMITS = (
    f"at most {format_size(MAX_BYTES)} unpacked, {MAX_LINES:,} requests, {MAX_IDS:,} ids and "
    f"{format_size(MAX_LINE_BYTES)} in a request"
)
# An array, or objects that are indented over several lines.
_NOT_IN_LINES = re.compile(r"\s*(\[|\{[ \t]*\n)")
_PIECE_CHARS = 64 * 1024


def check_size(request_count: int, id_count: int) -> None:
    """Applies the limits to parsed requests, since a small file can expand to many ids."""
    if request_count > MAX_LINES or id_count > MAX_IDS:
        limit = f"{MAX_IDS:,} ids" if id_count > MAX_IDS else f"{MAX_LINES:,} requests"
        raise ValueError(f"the trace is over the limit of {limit}; use a part of it")


def read_records(path: str | os.PathLike[str], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields (place, JSON object), where a place is such as "line 7". Detects gzip by content."""
    with ExitStack() as stack:
        raw: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        if path != "-" and os.path.isfile(path):
            for _ in _within_limits(_decompressed(raw), name):
                pass
            raw.seek(0)
            if _is_gzip(raw):
                raw = stack.enter_context(gzip.GzipFile(fileobj=raw))
        else:  # A pipe can be read only once, so it is copied as it is measured.
            copy = stack.enter_context(tempfile.SpooledTemporaryFile(64 * MIB))
            for chunk in _within_limits(_decompressed(raw), name):
                copy.write(chunk)
            raw = copy
        raw.seek(0)
        # Bad bytes are replaced, since they may lie in a field that is never used.
        text = stack.enter_context(open_text(io.BufferedReader(raw), "replace"))
        in_lines = not _NOT_IN_LINES.match(text.read(_PIECE_CHARS))
        text.seek(0)
        for place, value in _lines(text, name) if in_lines else _items(text, name):
            if not isinstance(value, dict):
                raise ValueError(
                    f"{name}, {place}: a trace has one JSON object for each request, "
                    f"not {kind_of(value)}"
                )
            yield place, value


def _lines(text: io.TextIOWrapper, name: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text, 1):
        # Concatenated files have a byte-order mark on later lines too.
        if line := line.lstrip("\ufeff").strip():
            try:
                yield f"line {number}", parse_json(line)
            except json.JSONDecodeError as error:
                raise ValueError(
                    f"{name}, line {number}: it is not JSON ({error.msg.removesuffix(' at')} at "
                    f"column {error.colno}); a trace has one object on each line"
                ) from None
            except ValueError as error:
                raise ValueError(f"{name}, line {number}: {error}") from None


def _items(text: io.TextIOWrapper, name: str) -> Iterator[tuple[str, Any]]:
    """The values in a file's arrays, and those outside any, one at a time.

    `ijson.items` has no limit on nesting, and its memory grows with the square of the depth.
    """
    source = _LimitedItemInput(text)
    number, depth, in_array, builder = 1, 0, False, ijson.ObjectBuilder()
    try:
        # With `use_float`, ijson would refuse ids of 64 bits.
        for event, value in ijson.basic_parse(source, buf_size=MIB, multiple_values=True):
            if not depth and event == ("end_array" if in_array else "start_array"):
                in_array = not in_array
                continue
            builder.event(event, float(value) if type(value) is Decimal else value)
            if event in ("start_map", "start_array"):
                if (depth := depth + 1) > MAX_LEVELS:
                    raise ValueError(TOO_DEEP)
            elif event in ("end_map", "end_array"):
                depth -= 1
            if not depth:
                yield f"item {number}", builder.value
                builder.containers.clear()  # They refer to the builder, which would linger.
                number, builder, source.item_bytes = number + 1, ijson.ObjectBuilder(), 0
    except UnicodeError:
        raise ValueError(
            f"{name}, item {number}: a string has half of a surrogate pair, which is read only "
            "from JSON Lines"
        ) from None
    except (ijson.JSONError, ArithmeticError):  # Their messages quote the text.
        raise ValueError(f"{name}, item {number}: it is not JSON, or is cut short") from None
    except ValueError as error:
        raise ValueError(f"{name}, item {number}: {error}") from None


class _LimitedItemInput:
    """The UTF-8 that ijson reads, with a limit on the bytes since the last item."""

    def __init__(self, text: io.TextIOWrapper) -> None:
        self._text = text
        self.item_bytes = 0

    def read(self, size: int) -> bytes:
        if self.item_bytes > MAX_LINE_BYTES:
            raise ValueError(f"it is longer than the limit of {format_size(MAX_LINE_BYTES)}")
        data = self._text.read(size // 4).encode()
        self.item_bytes += len(data)
        return data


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
    """Yields the chunks, or raises at a limit. A chunk must be shorter than `MAX_LINE_BYTES`."""
    nbytes = lf_count = cr_count = commas = line_bytes = lines = 0
    try:
        first = next(chunks, b"")
        start = open_text(io.BufferedReader(io.BytesIO(first)), "replace").read(_PIECE_CHARS)
        in_lines = not _NOT_IN_LINES.match(start)
        for chunk in itertools.chain([first], chunks):
            ends = [end for end in (b"\n", b"\r") if end in chunk]
            line_bytes += min(map(chunk.find, ends), default=len(chunk))
            if in_lines and line_bytes > MAX_LINE_BYTES:
                raise ValueError(
                    f"{name}, line {lines + 1}: it is longer than the limit of "
                    f"{format_size(MAX_LINE_BYTES)}; a trace has one request on each line"
                )
            if ends:
                line_bytes = len(chunk) - 1 - max(map(chunk.rfind, ends))
            nbytes, commas = nbytes + len(chunk), commas + chunk.count(b",")
            lf_count += chunk.count(b"\n")
            cr_count += chunk.count(b"\r") if b"\r" in ends else 0
            lines = max(lf_count, cr_count)
            for is_over, limit in (
                (nbytes > MAX_BYTES, f"{format_size(MAX_BYTES)} of text"),
                (in_lines and lines > MAX_LINES, f"{MAX_LINES:,} lines"),
                (commas > MAX_IDS, f"{MAX_IDS:,} ids and other values"),
            ):
                if is_over:
                    raise ValueError(f"{name} is over the limit of {limit}; use a part of it")
            yield chunk
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(
            f"{name}, line {lines + 1}: the gzip data is damaged or cut short ({error})"
        ) from None
