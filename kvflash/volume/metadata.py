"""Reading and writing the store's records. Every drive has its own copy of each."""

import hashlib
import itertools
import struct
from collections.abc import Iterable, Iterator

from kvflash import _native
from kvflash.core.buffers import borrow
from kvflash.io.waiting import wait_for
from kvflash.log.drive import read_blocks
from kvflash.volume.drive_writer import DriveWriter
from kvflash.volume.records import Kind, MetadataRecord, read_records
from kvflash.volume.volume import STORED, Volume


class Metadata:
    """Its calls block, and only one thread at a time may make them."""

    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self._stamps = itertools.count(max(d.superblock.epoch for d in volume.drives) % 2**32 << 32)
        self.held = {writer: set[MetadataRecord]() for writer in volume.writers}
        for drive, key, record in read_records(volume.index):
            writer = volume.writers[drive]
            if record and _keys(writer, [record]).to_list() == [key]:
                self.held[writer].add(record)
            else:
                volume.index.remove(_native.Chain([key]))

    def new(self, kind: Kind, value: int, selector: bytes) -> MetadataRecord:
        return MetadataRecord(kind, next(self._stamps), value, selector)

    def of_kind(self, kind: Kind) -> list[MetadataRecord]:
        """What any drive has, the oldest first."""
        return sorted(
            {record for records in self.held.values() for record in records if record.kind == kind}
        )

    def add(self, records: Iterable[MetadataRecord], payload: bytes = b"\0") -> bool:
        """Writes them to each drive in service. False if none then has them all, durably."""
        wanted, changed = set(records), []
        for writer in self._volume.serving():
            if missing := sorted(wanted - self.held[writer]):
                self._write(writer, missing, payload)
                changed.append(writer)
        self._volume.commit(changed)
        return any(wanted <= self.held[writer] for writer in self._volume.serving())

    def remove(self, records: Iterable[MetadataRecord]) -> None:
        unwanted, changed = set(records), []
        for writer in self._volume.serving():
            if present := unwanted & self.held[writer]:
                self._volume.index.remove(_keys(writer, present))
                self.held[writer] -= present
                changed.append(writer)
        self._volume.commit(changed)

    def payloads(self, record: MetadataRecord) -> Iterator[bytes]:
        """Each copy that can be read and passes its checksum."""
        for writer in self._volume.serving():
            if record in self.held[writer]:
                read = read_blocks(self._volume.index, self._volume.copier, _keys(writer, [record]))
                yield from (bytes(view) for view in read.views() if view is not None)

    def _write(self, writer: DriveWriter, records: list[MetadataRecord], payload: bytes) -> None:
        while records:
            count = len(records)
            tags = _native.Tags(
                self._volume.index, b"", [record.pack() for record in records], True
            )
            blocks = borrow([payload] * count, writable=False)
            write = _native.Write(writer.drive.allocator, writer.worker.headroom.reserve)
            write.add_borrowed(_keys(writer, records), blocks, 0, range(count), [1] * count, tags)
            write.submit()
            wait_for(write)
            outcomes = zip(records, write.finish(), strict=False)
            self.held[writer].update(record for record, outcome in outcomes if outcome == STORED)
            if records := records[len(write) :]:
                wait_for(room := writer.worker.room(len(payload)))
                if room.error:
                    return


def _keys(writer: DriveWriter, records: Iterable[MetadataRecord]) -> _native.Chain:
    prefix = b"kvflash/metadata/2" + struct.pack("<Q", writer.drive.superblock.drive_id)
    return _native.Chain([hashlib.sha256(prefix + record.pack()).digest() for record in records])
