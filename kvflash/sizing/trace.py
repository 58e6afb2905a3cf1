"""Request traces: JSON Lines in the Mooncake format, read as people save them."""

import contextlib
import functools
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from kvflash.sizing.json_text import parse_json
from kvflash.sizing.trace_file import read_lines

_UNTIMED_GAP_S = 1.0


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
    with contextlib.suppress(MemoryError):  # Leaving the block frees what has been read.
        return _requests(path, name)
    raise ValueError(f"{name} does not fit in this process's memory; use a part of it")


def _requests(path: str | os.PathLike[str], name: str) -> list[Request]:
    shared_key = functools.cache(key_of)  # Most blocks recur, and can share one object.
    stamps_ms: list[float | None] = []
    rows: list[tuple[list[bytes], int | None]] = []
    for number, line in read_lines(path, name):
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


def _object(line: str) -> dict[str, Any]:
    try:
        fields = parse_json(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno}); "
            "a trace has one object on each line"
        ) from None
    if not isinstance(fields, dict):
        raise ValueError(f"a trace has one JSON object on each line, not {_excerpt(fields)}")
    return fields


def _keys(fields: dict[str, Any], to_key: Callable[[int | str], bytes]) -> list[bytes]:
    if "hash_ids" not in fields:
        raise ValueError(f"it has no hash_ids, only {_excerpt(list(fields))}")
    ids = fields["hash_ids"]
    if not isinstance(ids, list):
        raise ValueError(f"hash_ids must be a list, not {_excerpt(ids)}")
    return [to_key(each if type(each) is int else _block_id(each)) for each in ids]


def _block_id(value: object) -> int | str:
    if isinstance(value, str) and value.strip():
        return value.strip()
    # A larger float has lost digits, so that different ids may have become equal.
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    raise ValueError(f"an id in hash_ids must be a whole number or a string, not {_excerpt(value)}")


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
        raise ValueError(f"{name} must be a number of {unit}, not {_excerpt(value)}")
    return None if math.isnan(number) else number  # NaN is how a data frame says "missing".


def _count(fields: dict[str, Any], name: str) -> int | None:
    number = _number(fields, name)
    if number is None:
        return None
    if number < 0 or not number.is_integer():
        raise ValueError(f"{name} must be a whole number of tokens, not {_excerpt(fields[name])}")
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


def _excerpt(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
