"""Reading and writing the store's facts. Every drive has its own copy of each."""

import hashlib
import itertools
import struct
from collections.abc import Iterable, Iterator

from kvflash import _native
from kvflash.core.buffers import borrow
from kvflash.io.waiting import wait_for
from kvflash.volume.records import Fact, Kind, read_facts
from kvflash.volume.striping import DriveWriter
from kvflash.volume.volume import STORED, Volume


class Metadata:
    """Its calls block, and only one thread at a time may make them."""

    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self._stamps = itertools.count(max(d.superblock.epoch for d in volume.drives) % 2**32 << 32)
        self.held = {writer: set[Fact]() for writer in volume.writers}
        for drive, key, fact in read_facts(volume.index):
            writer = volume.writers[drive]
            if fact and _keys(writer, [fact]).to_list() == [key]:
                self.held[writer].add(fact)
            else:
                volume.index.remove(_native.Chain([key]))

    def new(self, kind: Kind, value: int, selector: bytes) -> Fact:
        return Fact(kind, next(self._stamps), value, selector)

    def of_kind(self, kind: Kind) -> list[Fact]:
        """What any drive has, the oldest first."""
        return sorted({fact for facts in self.held.values() for fact in facts if fact.kind == kind})

    def add(self, facts: Iterable[Fact], payload: bytes = b"\0") -> bool:
        """On each drive in service. False if none of them has all the facts, durably."""
        wanted, changed = set(facts), []
        for writer in self._volume.serving():
            if missing := sorted(wanted - self.held[writer]):
                self._write(writer, missing, payload)
                changed.append(writer)
        self._volume.commit(changed)
        return any(wanted <= self.held[writer] for writer in self._volume.serving())

    def remove(self, facts: Iterable[Fact]) -> None:
        unwanted, changed = set(facts), []
        for writer in self._volume.serving():
            if present := unwanted & self.held[writer]:
                self._volume.index.remove(_keys(writer, present))
                self.held[writer] -= present
                changed.append(writer)
        self._volume.commit(changed)

    def payloads(self, fact: Fact) -> Iterator[bytes]:
        """Each copy that can be read and passes its checksum."""
        for writer in self._volume.serving():
            if fact in self.held[writer]:
                index, copier = self._volume.index, self._volume.copier
                read = _native.Read(index, copier, _keys(writer, [fact]), background=True)
                read.submit()
                wait_for(read)
                read.finish()
                yield from (bytes(view) for view in read.views() if view is not None)

    def _write(self, writer: DriveWriter, facts: list[Fact], payload: bytes) -> None:
        while facts:
            count = len(facts)
            tags = _native.Tags(self._volume.index, b"", [fact.pack() for fact in facts], True)
            blocks = borrow([payload] * count, writable=False)
            write = _native.Write(writer.drive.allocator, writer.worker.headroom.reserve)
            write.add_borrowed(_keys(writer, facts), blocks, 0, range(count), [1] * count, tags)
            write.submit()
            wait_for(write)
            outcomes = zip(facts, write.finish(), strict=False)
            self.held[writer].update(fact for fact, outcome in outcomes if outcome == STORED)
            if facts := facts[len(write) :]:
                wait_for(room := writer.worker.room(len(payload)))
                if room.error:
                    return


def _keys(writer: DriveWriter, facts: Iterable[Fact]) -> _native.Chain:
    prefix = b"kvflash/metadata/2" + struct.pack("<Q", writer.drive.superblock.drive_id)
    return _native.Chain([hashlib.sha256(prefix + fact.pack()).digest() for fact in facts])
