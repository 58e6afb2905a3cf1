"""Rebuilding the index from a drive's directories. Opening and fsck both use it.

It reads no payload. Copy A of a page is written before copy B, so A counts wherever it is valid.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np

from kvflash import _native
from kvflash.core.units import PAGE_BYTES
from kvflash.io.device import Device
from kvflash.log import layout
from kvflash.log.layout import Array, Superblock

_STEP_PAGES = 1024


@dataclass
class Scan:
    """What was amiss, as (segment, page). After an unclean shutdown some of it is expected."""

    lost_pages: list[tuple[int, int]] = field(default_factory=list)
    """Neither copy is valid."""
    half_pages: list[tuple[int, int]] = field(default_factory=list)
    """One copy is."""
    bad_entries: list[tuple[int, int]] = field(default_factory=list)
    """An entry of this page is malformed, or names a place where no block can lie."""


class Recovery:
    """Reads one drive into `allocator`. With `repair`, it makes each page's copies equal."""

    def __init__(
        self,
        device: Device,
        superblock: Superblock,
        allocator: _native.SegmentAllocator,
        repair: bool,
        index_lock: AbstractContextManager[object],
    ):
        self._device = device
        self._superblock = superblock
        self._geometry = superblock.geometry
        self._allocator = allocator
        self._repair = repair
        self._index_lock = index_lock
        self._scan = Scan()

    def run(self) -> Scan:
        # All segments come first, because an entry may name several.
        heads = np.concatenate([self._read_heads(step) for step in self._all_first_pages()])
        heads = heads[heads["pages"] > 0]
        with self._index_lock:
            self._allocator.restore_segments(heads)
        for expected in _pages_of(heads):
            addresses = np.empty(len(expected), layout.ADDRESS)
            addresses["segment"], addresses["page"] = expected["segment"], expected["page"]
            rows = self._read_pages(addresses, expected, report=addresses["page"] > 0)
            bodies, features = layout.bodies_of(rows), self._superblock.features
            with self._index_lock:
                rejected = self._allocator.restore_entries(addresses, bodies, features)
            self._scan.bad_entries += addresses[rejected].tolist()
        if self._repair:
            self._device.sync()
        return self._scan

    def _all_first_pages(self) -> Iterator[Array]:
        count = self._geometry.segment_count
        for start in range(0, count, _STEP_PAGES):
            yield layout.first_pages(start, min(start + _STEP_PAGES, count))

    def _read_heads(self, addresses: Array) -> Array:
        rows = self._read_pages(addresses, None, report=np.ones(len(addresses), bool))
        heads: Array = rows.view(layout.DIRECTORY_PAGE)[:, 0]["head"].copy()
        return heads

    def _read_pages(self, addresses: Array, expected: Array | None, report: Array) -> Array:
        """The page at each address; an empty one where neither copy is valid."""
        offsets = self._geometry.pair_offsets(addresses)
        pairs = self._read_pairs(offsets)
        valid = layout.check_pairs(pairs, self._superblock.drive_id, addresses, self._geometry)
        pages = pairs.view(layout.DIRECTORY_PAGE)[..., 0]
        if expected is None:
            expected = np.zeros(len(addresses), layout.HEAD)
            expected["segment"], expected["next"] = addresses["segment"], layout.NO_SEGMENT
        else:
            valid &= pages["head"]["generation"] == expected["generation"][:, None]
        lost, half = ~valid.any(axis=1), valid[:, 0] != valid[:, 1]
        self._scan.lost_pages += addresses[lost & report].tolist()
        self._scan.half_pages += addresses[half & report].tolist()
        behind = ~valid
        behind[:, 1] |= valid[:, 0] & (pages["crc"][:, 0] != pages["crc"][:, 1])

        rows: Array = pairs[:, 0]
        rows[~valid[:, 0]] = pairs[~valid[:, 0], 1]
        rows[lost] = layout.pack_pages(self._superblock.drive_id, expected[lost])
        if self._repair and behind.any():
            numbers, copies = behind.nonzero()
            self._device.write((offsets[numbers] + copies * PAGE_BYTES).tolist(), rows[numbers])
        return rows

    def _read_pairs(self, offsets: Array) -> Array:
        data, errors = self._device.read(offsets.tolist(), 2 * PAGE_BYTES)
        pairs = np.frombuffer(data, np.uint8).reshape(-1, 2, PAGE_BYTES)
        for number in np.flatnonzero(errors):  # One bad sector should cost only its own copy.
            for copy in (0, 1):
                page, (error,) = self._device.read(
                    [offsets[number] + copy * PAGE_BYTES], PAGE_BYTES
                )
                pairs[number, copy] = 0 if error else np.frombuffer(page, np.uint8)
        return pairs


def _pages_of(heads: Array) -> Iterator[Array]:
    """The head that each directory page of these segments should have, some at a time."""
    counts = heads["pages"].astype(np.int64)
    ends = counts.cumsum()
    for start in range(0, counts.sum(), _STEP_PAGES):
        numbers = np.arange(start, min(start + _STEP_PAGES, ends[-1]))
        owners = ends.searchsorted(numbers, side="right")
        expected = heads[owners]
        expected["page"] = numbers - (ends - counts)[owners]
        yield expected
