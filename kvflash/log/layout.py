"""The bytes on a drive. All that reads or writes them goes through this module.

    drive    │ superblock │ segment 0 │ segment 1 │ ... │ superblock │
    segment  │ payload ─▶            ◀─ │ page 1: A, B │ page 0: A, B │

Everything is in 4 KiB pages, and integers are little-endian. A superblock or directory page starts
with the CRC32C of the rest of it. Each has two copies, and one is written only while the other is
durable, so neither a torn write nor damage to one copy loses anything.
"""

import math
import os
import struct
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvflash import _native
from kvflash.core.errors import UnsupportedFormatError
from kvflash.core.units import GIB, KIB, MIB, PAGE_BYTES

FORMAT_VERSION = 3
TAGS_FEATURE = 1  # Labels, names, kept blocks and metadata. Only a drive of version 1 lacks it.
COMPRESSION_FEATURE = 2
MEMBERS_FEATURE = 4  # Members' paths and revisions, and the log of deletions. It makes version 3.
ALIGNED_FEATURE = 8  # Also of version 3. In memory it is `Geometry.aligned`, and not in `features`.
KNOWN_FEATURES = TAGS_FEATURE | COMPRESSION_FEATURE | MEMBERS_FEATURE | ALIGNED_FEATURE
MAGIC = b"KVFLASH\0"
MIN_CAPACITY_BYTES = MIB
MAX_MEMBERS = 192
UNCLAIMED = bytes(16)  # The store id of a raw device that is formatted and has never been opened.
NO_SEGMENT = 0xFFFFFFFF

_MAX_SEGMENT_BYTES = 64 * MIB
_MIN_SEGMENT_PAGES = 3
_MIN_ALIGNED_BYTES = GIB  # From here on, alignment costs less than 0.5% of the capacity.
_MAP_BYTES_PER_SEGMENT = 192
_MAX_DETAIL_BYTES = MIB

Array: TypeAlias = NDArray[Any]

ADDRESS = np.dtype([("segment", "<u4"), ("page", "<u4")])
HEAD = np.dtype(
    [
        ("generation", "<u8"),  # Random, and new each time that the segment is opened.
        ("segment", "<u4"),
        ("page", "<u4"),
        ("pages", "<u4"),  # In the directory; 0 if the segment is free. Page 0 decides.
        ("next", "<u4"),  # The segment into which the last block runs on. Page 0 decides.
    ]
)
# `native/index/directory.cpp` packs the body.
DIRECTORY_PAGE = np.dtype(
    {
        "names": ["crc", "magic", "drive_id", "head", "body"],
        "formats": ["<u4", "S4", "<u8", HEAD, ("u1", _native.BODY_BYTES)],
        "offsets": [0, 4, 8, 16, 40],
        "itemsize": PAGE_BYTES,
    }
)
_DIRECTORY_MAGIC = b"KVFD"

# After the checksum: version, magic and features, which every later version keeps where they are;
# store id, drive id, sequence, capacity, pages in a segment, segments, clean, members; the store's
# capacity, epoch, the write budget's debt and its time.
_SUPERBLOCK = struct.Struct("<I8sQ16sQQQIIIIQQQQ")
_MEMBER = struct.Struct("<QQI")  # Drive id, capacity, fenced.
# After the members: the drive's revision and folder id, and the size of the members' details.
_EXTENSION = struct.Struct("<QQH")
_DETAIL = struct.Struct("<QH")  # A member's revision, and the length of the path that follows.


@dataclass(frozen=True)
class Geometry:
    segment_pages: int
    segment_count: int
    aligned: bool = False
    """Each segment starts at a multiple of 1 MiB, so no two share one of a flash drive's units."""

    @classmethod
    def plan(cls, capacity_bytes: int, like: "Geometry | None" = None) -> "Geometry":
        """The most that fits `capacity_bytes`, with room for a file system's extent tree.

        Given `like`, the segments have its size and alignment.
        """
        file_bytes = capacity_bytes - capacity_bytes // 16384 - 16 * KIB
        usable = file_bytes - 2 * PAGE_BYTES
        if like is None:
            # Each segment spends two pages on its directory, and compaction keeps some segments
            # empty. Below 85 MiB, fewer than 256 segments make the sum of both costs smallest.
            balanced = max(usable // 256, math.isqrt(usable * 1365))
            unit = MIB if capacity_bytes >= _MIN_ALIGNED_BYTES else PAGE_BYTES
            like = cls(
                min(balanced, _MAX_SEGMENT_BYTES) // unit * unit // PAGE_BYTES, 0, unit == MIB
            )
        else:
            # A drive that grows keeps its small segments, and so gets many. Each is partly written,
            # which costs it several extents in the tree.
            file_bytes -= max(0, usable // like.segment_bytes - 256) * _MAP_BYTES_PER_SEGMENT
        return replace(like, segment_count=usable // like.segment_bytes).within(file_bytes)

    def within(self, file_bytes: int) -> "Geometry":
        """Without the segments that would make the file larger than `file_bytes`."""
        count = (file_bytes - self.first_byte - PAGE_BYTES) // self.segment_bytes
        return replace(self, segment_count=min(self.segment_count, count))

    @property
    def first_byte(self) -> int:
        """Where segment 0 starts."""
        return MIB if self.aligned else PAGE_BYTES

    @property
    def segment_bytes(self) -> int:
        return self.segment_pages * PAGE_BYTES

    @property
    def payload_bytes(self) -> int:
        """What one segment holds beside the smallest directory."""
        return self.segment_bytes - 2 * PAGE_BYTES

    @property
    def max_directory_pages(self) -> int:
        return (self.segment_pages - 1) // 2

    @property
    def file_bytes(self) -> int:
        return self.first_byte + self.segment_count * self.segment_bytes + PAGE_BYTES

    def pair_offsets(self, addresses: Array) -> Array:
        """Where copy A of each directory page lies. Copy B is the page after it."""
        end = self.first_byte + (addresses["segment"].astype(np.int64) + 1) * self.segment_bytes
        offsets: Array = end - (addresses["page"].astype(np.int64) + 1) * 2 * PAGE_BYTES
        return offsets


@dataclass(frozen=True)
class Member:
    """What a drive knows of one drive of its store. One that was replaced has no capacity."""

    drive_id: int
    capacity_bytes: int
    fenced: bool = False
    """It missed deletions that no log holds, so its blocks must never be served again."""
    revision: int = 0
    """It is known to have reached this revision, so a drive with a lower one is an old copy."""
    path: Path | None = None
    """Where it was last opened."""


@dataclass(frozen=True)
class Superblock:
    store_id: bytes
    drive_id: int
    capacity_bytes: int
    geometry: Geometry
    members: tuple[Member, ...] = ()
    clean: bool = True
    sequence: int = 0
    """Of two valid copies, the higher wins."""
    store_capacity_bytes: int = 0
    epoch: int = 0
    """Counts opens. The drive with the highest knows the store's capacity and shares."""
    debt_bytes: int = 0
    debt_ns: int = 0
    features: int = TAGS_FEATURE | MEMBERS_FEATURE
    revision: int = 0
    """Goes up after blocks were deleted or purged, if another drive is there to record that."""
    folder_id: int = 0
    """Tells the folder in which the drive was last opened from a copy of it."""

    @property
    def version(self) -> int:
        return _version_of(self._feature_bits)

    @property
    def _feature_bits(self) -> int:
        return self.features | ALIGNED_FEATURE * self.geometry.aligned

    def pack(self) -> bytes:
        body = _SUPERBLOCK.pack(
            *(self.version, MAGIC, self._feature_bits, self.store_id, self.drive_id, self.sequence),
            *(self.capacity_bytes, self.geometry.segment_pages, self.geometry.segment_count),
            *(self.clean, len(self.members), self.store_capacity_bytes, self.epoch),
            *(self.debt_bytes, self.debt_ns),
        )
        body += b"".join(_MEMBER.pack(m.drive_id, m.capacity_bytes, m.fenced) for m in self.members)
        if self.features & MEMBERS_FEATURE:
            details = _pack_details(self.members)
            if 4 + len(body) + _EXTENSION.size + len(details) > PAGE_BYTES:
                details = _pack_details(tuple(replace(m, path=None) for m in self.members))
            body += _EXTENSION.pack(self.revision, self.folder_id, len(details)) + details
        body = body.ljust(PAGE_BYTES - 4, b"\0")
        return struct.pack("<I", _native.crc32c(body)) + body

    @classmethod
    def unpack(cls, page: bytes) -> "Superblock | None":
        """None if the page is no valid superblock. Raises if it is one of an unknown format."""
        version, magic, features, store_id, drive_id, sequence, capacity, *rest = (
            _SUPERBLOCK.unpack_from(page, 4)
        )
        if magic != MAGIC or struct.pack("<I", _native.crc32c(page[4:])) != page[:4]:
            return None
        if not 1 <= version <= FORMAT_VERSION:
            raise UnsupportedFormatError(f"format version {version}")
        if unknown := features & ~KNOWN_FEATURES:
            bits = ", ".join(str(bit) for bit in range(64) if unknown >> bit & 1)
            raise UnsupportedFormatError(f"feature bit {bits}")
        if version != _version_of(features):
            raise UnsupportedFormatError(f"format version {version} with the features {features}")
        segment_pages, segment_count, clean, member_count, *later = rest
        geometry = Geometry(segment_pages, segment_count, bool(features & ALIGNED_FEATURE))
        if not (
            _MIN_SEGMENT_PAGES <= segment_pages <= _MAX_SEGMENT_BYTES // PAGE_BYTES
            and segment_count > 0
            and geometry.file_bytes <= capacity
            and member_count <= MAX_MEMBERS
            and max(sequence, capacity, *later) < 1 << 63
        ):
            return None
        table = page[4 + _SUPERBLOCK.size :][: member_count * _MEMBER.size]
        members = tuple(Member(i, size, bool(b)) for i, size, b in _MEMBER.iter_unpack(table))
        fields = (store_id, drive_id, capacity, geometry, members, bool(clean), sequence)
        superblock = cls(*fields, *later, features & ~ALIGNED_FEATURE)  # type: ignore[call-arg]
        if not features & MEMBERS_FEATURE:
            return superblock
        try:
            return _extended(superblock, page[4 + _SUPERBLOCK.size + len(table) :])
        except (struct.error, zlib.error, ValueError):
            return None


def _version_of(features: int) -> int:
    return 3 if features & (MEMBERS_FEATURE | ALIGNED_FEATURE) else 2 if features else 1


def _pack_details(members: tuple[Member, ...]) -> bytes:
    paths = [os.fsencode(member.path or "") for member in members]
    pairs = zip(members, paths, strict=True)
    return zlib.compress(b"".join(_DETAIL.pack(m.revision, len(path)) + path for m, path in pairs))


def _extended(superblock: Superblock, data: bytes) -> Superblock:
    revision, folder_id, size = _EXTENSION.unpack_from(data)
    details = zlib.decompressobj().decompress(data[_EXTENSION.size :][:size], _MAX_DETAIL_BYTES)
    members, at = [], 0
    for member in superblock.members:
        known, length = _DETAIL.unpack_from(details, at)
        at += _DETAIL.size + length
        path = os.fsdecode(details[at - length : at])
        if path and (not path.startswith("/") or "\0" in path):
            raise ValueError("a member's path is not valid")
        members.append(replace(member, revision=known, path=Path(path) if path else None))
    if revision >= 1 << 63:
        raise ValueError("the revision is not valid")
    return replace(superblock, members=tuple(members), revision=revision, folder_id=folder_id)


def superblock_offsets(device_bytes: int) -> tuple[int, int]:
    return 0, (device_bytes // PAGE_BYTES - 1) * PAGE_BYTES


def first_pages(start: int, stop: int) -> Array:
    """The addresses of page 0 of these segments."""
    addresses = np.zeros(stop - start, ADDRESS)
    addresses["segment"] = np.arange(start, stop)
    return addresses


def pack_pages(drive_id: int, heads: Array, bodies: Array | None = None) -> Array:
    """Directory pages, as an array of bytes with a row for each."""
    rows = np.zeros((len(heads), PAGE_BYTES), np.uint8)
    pages = rows.view(DIRECTORY_PAGE)[:, 0]
    pages["magic"] = _DIRECTORY_MAGIC
    pages["drive_id"] = drive_id
    pages["head"] = heads
    if bodies is not None:
        pages["body"] = bodies.reshape(len(heads), -1)
    pages["crc"] = np.frombuffer(_native.page_checksums(rows, 4), np.uint32)
    return rows


def bodies_of(rows: Array) -> Array:
    """The part of each page that lists blocks."""
    return np.ascontiguousarray(rows.view(DIRECTORY_PAGE)[..., 0]["body"])


def is_directory_page(rows: Array) -> Array:
    """Whether each row looks like a directory page, of whichever drive."""
    found: Array = rows.view(DIRECTORY_PAGE)[:, 0]["magic"] == _DIRECTORY_MAGIC
    return found


def check_pairs(pairs: Array, drive_id: int, addresses: Array, geometry: Geometry) -> Array:
    """For copies A and B of each page: whether it is valid, and is the page of that address."""
    pages = pairs.view(DIRECTORY_PAGE)[..., 0]
    head = pages["head"]
    sums = np.frombuffer(_native.page_checksums(pairs, 4), np.uint32).reshape(-1, 2)
    valid: Array = (
        (pages["crc"] == sums)
        & (pages["magic"] == _DIRECTORY_MAGIC)
        & (pages["drive_id"] == np.uint64(drive_id))
        & (head["segment"] == addresses["segment"][:, None])
        & (head["page"] == addresses["page"][:, None])
        & (head["pages"] <= geometry.max_directory_pages)
    )
    return valid
