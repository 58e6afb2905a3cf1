"""An object's name in the store: LMCache's key, and the layout that the key leaves out.

Stored objects are found by these names, so they are part of the on-disk format:

    name = layout, kv_rank as i64, group as u32, the hash's length as u16, hash, model, "@", salt
    layout = 1 if it is one flat tensor of bytes, else 0, as u8,
             then the first 8 bytes of the SHA-256 of text such as "bfloat16[2, 256];uint8[64]"

A name goes into the object's key, but is not stored, since its salt is a secret. The block carries
a record in its place. What differs from block to block is last, because the store shares the rest:

    record = layout, the salt's digest, group as u32, the hash's length as u16, model,
             kv_rank as i64, hash
    digest = the first 16 bytes of SHA-256("kvflash/salt/1", salt)

Integers are little-endian. LMCache allows no "@" in a model's name.
"""

import functools
import hashlib
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.memory_management import MemoryObj

_LAYOUT_BYTES = 9
_HEAD = struct.Struct(f"<{_LAYOUT_BYTES}sqIH")
_RECORD_HEAD = struct.Struct(f"<{_LAYOUT_BYTES}s16sIH")
_RANK = struct.Struct("<q")


class Record(NamedTuple):
    layout: bytes
    salt_digest: bytes
    group: int
    model: str
    rank: int
    chunk_hash: bytes

    @classmethod
    def parse(cls, packed: bytes) -> "Record":
        layout, salt_digest, group, length = _RECORD_HEAD.unpack_from(packed)
        end = len(packed) - length - _RANK.size
        model, (rank,) = packed[_RECORD_HEAD.size : end].decode(), _RANK.unpack_from(packed, end)
        return cls(layout, salt_digest, group, model, rank, packed[end + _RANK.size :])

    def key(self, salt: str) -> ObjectKey:
        return ObjectKey(self.chunk_hash, self.model, self.rank, self.group, salt)


def record_of(key: ObjectKey, layout: bytes) -> bytes:
    digest: bytes = key.chunk_hash
    head = _RECORD_HEAD.pack(layout, digest_of(key.cache_salt), key.object_group_id, len(digest))
    return b"".join([head, key.model_name.encode(), _RANK.pack(key.kv_rank), digest])


@functools.lru_cache(maxsize=1024)
def digest_of(salt: str) -> bytes:
    return hashlib.sha256(b"kvflash/salt/1" + salt.encode()).digest()[:16]


def name_of(key: ObjectKey, layout: bytes) -> bytes:
    digest: bytes = key.chunk_hash
    head = _HEAD.pack(layout, key.kv_rank, key.object_group_id, len(digest))
    return head + digest + f"{key.model_name}@{key.cache_salt}".encode()


def key_of(name: bytes) -> ObjectKey:
    _, rank, group, length = _HEAD.unpack_from(name)
    end = _HEAD.size + length
    model, _, salt = name[end:].decode().partition("@")
    return ObjectKey(name[_HEAD.size : end], model, rank, group, salt)


def layout_in(name: bytes) -> bytes:
    return name[:_LAYOUT_BYTES]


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

    def learn(self, seen: Iterable[tuple[str, int, bytes]]) -> None:
        """Takes the model, group and layout of some objects."""
        for model, group, layout in set(seen):
            self._known.setdefault((model, group), set()).add(layout)

    def candidates(
        self, keys: Sequence[ObjectKey], hints: Mapping[int, MemoryLayoutDesc]
    ) -> tuple[list[int], list[bytes]]:
        """The names that the keys' objects may have, and for each the position of its key."""
        kinds = [(key.model_name, key.object_group_id) for key in keys]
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
