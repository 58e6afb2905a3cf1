"""Request traces: JSON Lines in the Mooncake format, read as people save them."""

import codecs
import functools
import gzip
import hashlib
import io
import json
import math
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

_UNTIMED_GAP_S = 1.0
# UTF-32 first, since its mark begins like that of UTF-16.
_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


@dataclass(frozen=True)
class Request:
    time_s: float
    """Since the trace's first timestamp. It never goes back."""
    keys: list[bytes]
    input_tokens: int | None = None
    timed: bool = True
    """False if the line had no timestamp, so that `time_s` is made up."""


def key_of(block_id: int | str) -> bytes:
    """The key that stands for an id of a trace. 7 and "7" are the same id."""
    return hashlib.sha256(str(block_id).encode(errors="surrogatepass")).digest()


def read_trace(path: str | os.PathLike[str]) -> list[Request]:
    """The requests of a file, or of standard input for "-", in file order.

    A request without a timestamp comes with the one before it, or a second after it if the trace
    has no timestamp at all. Raises `ValueError`, with the line, for what it cannot read.
    """
    name = "standard input" if path == "-" else os.fspath(path)
    shared_key = functools.cache(key_of)  # Most blocks recur, and can share one object.
    stamps_ms: list[float | None] = []
    rows: list[tuple[list[bytes], int | None]] = []
    for number, line in _lines(path, name):
        try:
            fields = _object(line)
            keys = _keys(fields, shared_key)
            rows.append((keys, _count(fields, "input_length")))
            stamps_ms.append(_number(fields, "timestamp"))
        except ValueError as error:
            raise ValueError(f"{name}, line {number}: {error}") from None
    if not any(keys for keys, _ in rows):
        raise ValueError(f"{name} holds no request with a block")
    return [
        Request(time_s, *row, timed=stamp is not None)
        for time_s, row, stamp in zip(_times_s(stamps_ms), rows, stamps_ms, strict=True)
    ]


def _lines(path: str | os.PathLike[str], name: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. The bytes, not the name, show the form."""
    with ExitStack() as stack:
        raw: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        number = 0
        try:
            if raw.peek(2).startswith(b"\x1f\x8b"):
                raw = stack.enter_context(gzip.GzipFile(fileobj=raw))
            start = raw.peek(4)
            encoding = next((e for marks, e in _ENCODINGS if start.startswith(marks)), "utf-8")
            # A field that is not read may be in any encoding.
            errors = "surrogateescape" if encoding == "utf-8" else "replace"
            text = io.TextIOWrapper(raw, encoding, errors)
            stack.callback(text.detach)
            for number, line in enumerate(text, 1):
                # Files that were joined have a mark on later lines too.
                if line := line.lstrip("\ufeff").strip():
                    yield number, line
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(
                f"{name}, line {number + 1}: the gzip data is damaged or cut short ({error})"
            ) from None


def _object(line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno}); "
            "a trace has one object on each line"
        ) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(fields, dict):
        raise ValueError(f"a trace has one JSON object on each line, not {_shown(fields)}")
    return fields


def _keys(fields: dict[str, Any], to_key: Callable[[int | str], bytes]) -> list[bytes]:
    if "hash_ids" not in fields:
        raise ValueError(f"it has no hash_ids, only {_shown(list(fields))}")
    ids = fields["hash_ids"]
    if not isinstance(ids, list):
        raise ValueError(f"hash_ids must be a list, not {_shown(ids)}")
    return [to_key(each if type(each) is int else _block_id(each)) for each in ids]


def _block_id(value: object) -> int | str:
    if isinstance(value, str) and value.strip():
        return value.strip()
    # A larger float has lost digits, so that different ids may have become equal.
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    raise ValueError(f"an id in hash_ids must be a whole number or a string, not {_shown(value)}")


def _number(fields: dict[str, Any], name: str) -> float | None:
    value = fields.get(name)
    if value is None or value == "":
        return None
    try:
        number = math.inf if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.inf
    if math.isinf(number):
        unit = "milliseconds" if name == "timestamp" else "tokens"
        raise ValueError(f"{name} must be a number of {unit}, not {_shown(value)}")
    return None if math.isnan(number) else number  # NaN is how a data frame says "missing".


def _count(fields: dict[str, Any], name: str) -> int | None:
    number = _number(fields, name)
    if number is None:
        return None
    if number < 0 or not number.is_integer():
        raise ValueError(f"{name} must be a whole number of tokens, not {_shown(fields[name])}")
    return int(number)


def _times_s(stamps_ms: list[float | None]) -> Iterator[float]:
    first_ms = next((stamp for stamp in stamps_ms if stamp is not None), None)
    now_s = 0.0
    for position, stamp in enumerate(stamps_ms):
        if first_ms is None:
            now_s = position * _UNTIMED_GAP_S
        elif stamp is not None:
            now_s = max(now_s, (stamp - first_ms) / 1000)
        yield now_s


def _shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
