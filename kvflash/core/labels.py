"""Labels: their limits, their packed form, and the results of the calls that use them.

A set is packed as its labels in order of name, each as u8 length, name, u16 length, value, in
UTF-8. In a selector, the length 0xFFFF stands for a label that must be missing.
"""

import functools
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from kvflash import _native

Labels: TypeAlias = Mapping[str, str]
Selector: TypeAlias = Mapping[str, str | None]

MAX_LABELS = 16
MAX_NAME_BYTES = 64
MAX_VALUE_BYTES = 512
MAX_SET_BYTES = 2000
MAX_BLOCK_NAME_BYTES = 1024
_ABSENT = 0xFFFF


@dataclass(frozen=True)
class LabelUsage:
    labels: dict[str, str]
    blocks: int
    stored_bytes: int


@dataclass(frozen=True)
class PurgeResult:
    blocks: int
    unreached: list[str]
    """The drives or nodes that were away."""


@dataclass(frozen=True)
class Quota:
    labels: dict[str, str | None]
    limit_bytes: int
    used_bytes: int
    """In whole pages, as the limit counts."""


def pack_labels(labels: Labels | None) -> bytes:
    return b"" if labels is None else _pack(labels, may_be_absent=False)


def pack_selector(selector: Selector) -> bytes:
    if not (packed := _pack(selector, may_be_absent=True)):
        raise ValueError('no labels were given; select blocks with some, as in {"tenant": "acme"}')
    return packed


@functools.lru_cache(maxsize=1024)
def is_label_set(packed: bytes) -> bool:
    try:
        return pack_labels(unpack_labels(packed)) == packed
    except (ValueError, TypeError):
        return False


def is_selector(packed: bytes) -> bool:
    try:
        return pack_selector(unpack_labels(packed)) == packed
    except ValueError:
        return False


def unpack_labels(packed: bytes) -> dict[str, Any]:
    """The reverse of `pack_labels` and `pack_selector`."""
    labels, at = {}, 0
    while at + 3 + (packed[at] if at < len(packed) else 0) <= len(packed):
        name, at = packed[at + 1 : at + 1 + packed[at]], at + 1 + packed[at]
        size, at = int.from_bytes(packed[at : at + 2], "little"), at + 2
        labels[_decode(name)] = None if size == _ABSENT else _decode(packed[at : (at := at + size)])
    return labels


def selects(selector: Selector, labels: Labels) -> bool:
    """None in a selector matches a label that is missing."""
    return all(labels.get(name) == value for name, value in selector.items())


def usage_of(index: _native.Index) -> list[LabelUsage]:
    usage: list[LabelUsage] = []
    at: int | None = 0
    while at is not None:
        rows, at = index.usage(at)
        usage += (LabelUsage(unpack_labels(labels), *counts) for labels, *counts in rows)
    return usage


def check_names(names: Iterable[bytes] | None, count: int) -> list[bytes]:
    if names is None:
        return []
    if len(names := list(names)) != count:
        raise ValueError(f"got {len(names)} names for {count} blocks")
    if not set(map(type, names)) <= {bytes}:
        if not all(isinstance(name, bytes) for name in names):
            raise TypeError("each of the names must be bytes")
        names = list(map(bytes, names))
    if (longest := max(map(len, names), default=0)) > MAX_BLOCK_NAME_BYTES:
        raise ValueError(f"a name has {longest} bytes, and may have {MAX_BLOCK_NAME_BYTES}")
    return names


def _pack(labels: Selector, may_be_absent: bool) -> bytes:
    if not isinstance(labels, Mapping):
        raise TypeError(
            f'labels must be a mapping such as {{"tenant": "acme"}}, not {type(labels).__name__}'
        )
    if len(labels) > MAX_LABELS:
        raise ValueError(f"got {len(labels)} labels, and a block may have {MAX_LABELS}")
    parts = {}
    for name, value in labels.items():
        if not (raw_name := _encode(name, "a label's name", MAX_NAME_BYTES)):
            raise ValueError("a label's name cannot be empty")
        is_absent = may_be_absent and value is None
        raw = b"" if is_absent else _encode(value, f"the label {name!r}", MAX_VALUE_BYTES)
        parts[raw_name] = struct.pack("<H", _ABSENT if is_absent else len(raw)) + raw
    packed = b"".join(bytes([len(name)]) + name + parts[name] for name in sorted(parts))
    if (text_bytes := len(packed) - 3 * len(parts)) > MAX_SET_BYTES:
        raise ValueError(f"the labels have {text_bytes} bytes in all, and may have {MAX_SET_BYTES}")
    return packed


def _encode(text: object, what: str, max_bytes: int) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be text, not {type(text).__name__}")
    if len(raw := text.encode("utf-8", "surrogatepass")) > max_bytes:
        raise ValueError(f"{what} has {len(raw)} bytes in UTF-8, and may have {max_bytes}")
    return raw


def _decode(raw: bytes) -> str:
    try:
        return raw.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:  # Damage that passed the page's checksum.
        return raw.decode("utf-8", "replace")
