"""An object's name in the store: its `Key`, and the layout that the key leaves out.

Stored objects are found by these names, so they are part of the on-disk format:

    name = layout, kv_rank as i64, group as u32, the hash's length as u16, hash, model, "@", salt
    layout = 1 if it is one flat tensor of bytes, else 0, as u8,
             then the first 8 bytes of the SHA-256 of text such as "bfloat16[2, 256];uint8[64]"

A name is hashed into the object's key. The block carries the same fields as a record, in which
those that differ from block to block are last, because the store shares the rest among blocks:

    record = layout, group as u32, the hash's length as u16, model, "@", salt, kv_rank as i64, hash

Integers are little-endian. LMCache allows no "@" in a model's name.
"""

import functools
import hashlib
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lmcache.v1.distributed.api import MemoryLayoutDesc
from lmcache.v1.memory_management import MemoryObj

from kvflash.adapters.backend import Scope
from kvflash.adapters.lmcache.keys import Key

_LAYOUT_BYTES = 9
_HEAD = struct.Struct(f"<{_LAYOUT_BYTES}sqIH")
_RECORD_HEAD = struct.Struct(f"<{_LAYOUT_BYTES}sIH")
_RANK = struct.Struct("<q")


def make_scope(namespace: str) -> Scope:
    """`identified` keeps its keys apart from those of objects stored without an identity."""
    return Scope("lmcache", namespace, identified=True)


def name_of(key: Key, layout: bytes) -> bytes:
    digest, model, rank, group, salt = key
    return _HEAD.pack(layout, rank, group, len(digest)) + digest + f"{model}@{salt}".encode()


def record_of(name: bytes) -> bytes:
    layout, rank, group, length = _HEAD.unpack_from(name)
    end = _HEAD.size + length
    head = _RECORD_HEAD.pack(layout, group, length)
    return b"".join([head, name[end:], _RANK.pack(rank), name[_HEAD.size : end]])


def key_of(record: bytes) -> Key:
    _, group, length = _RECORD_HEAD.unpack_from(record)
    end = len(record) - length - _RANK.size
    model, _, salt = record[_RECORD_HEAD.size : end].decode().partition("@")
    (rank,) = _RANK.unpack_from(record, end)
    return Key(record[end + _RANK.size :], model, rank, group, salt)


def layout_of(memory: MemoryObj) -> bytes:
    meta = memory.meta
    return _layout(*(meta.shapes or (meta.shape,)), *(meta.dtypes or (meta.dtype,)))


def is_flat(name: bytes) -> bool:
    """Whether the object is plain bytes, as a serde makes them."""
    return bool(name[0])


@functools.lru_cache(maxsize=1024)
def _layout(*shapes_then_dtypes: Any) -> bytes:
    count = len(shapes_then_dtypes) // 2
    shapes = [list(shape) for shape in shapes_then_dtypes[:count]]
    dtypes = [str(dtype).removeprefix("torch.") for dtype in shapes_then_dtypes[count:]]
    text = ";".join(f"{dtype}{shape}" for dtype, shape in zip(dtypes, shapes, strict=True))
    flat = dtypes == ["uint8"] and len(shapes[0]) == 1
    return bytes([flat]) + hashlib.sha256(text.encode()).digest()[:8]


class Layouts:
    """The layouts seen so far for each model and group, for calls that give a key but no layout.

    Any thread may call.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[str, int], set[bytes]] = {}

    def learn(self, keys: Iterable[Key], records: Iterable[bytes]) -> None:
        pairs = zip(keys, records, strict=True)
        seen = {(key.model, key.group, each[:_LAYOUT_BYTES]) for key, each in pairs}
        for model, group, layout in seen:
            self._known.setdefault((model, group), set()).add(layout)

    def candidates(
        self, keys: Sequence[Key], hints: Mapping[int, MemoryLayoutDesc]
    ) -> tuple[list[int], list[bytes]]:
        """The names that the keys' objects may have, and for each the position of its key."""
        kinds = [(key.model, key.group) for key in keys]
        layouts = {kind: self._layouts_for(kind, hints.get(kind[1])) for kind in set(kinds)}
        pairs = [(i, layout) for i, kind in enumerate(kinds) for layout in layouts[kind]]
        return [i for i, _ in pairs], [name_of(keys[i], layout) for i, layout in pairs]

    def _layouts_for(self, kind: tuple[str, int], hint: MemoryLayoutDesc | None) -> list[bytes]:
        known = self._known.setdefault(kind, set())
        if hint is None or not hint.shapes:
            return sorted(known)
        known.add(wanted := _layout(*hint.shapes, *hint.dtypes))
        # Under a serde, a lookup gives the layout of the KV, but what is stored is flat.
        return [wanted, *(each for each in sorted(known) if is_flat(each) and each != wanted)]
