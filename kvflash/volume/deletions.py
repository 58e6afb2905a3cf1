"""Making deletions hold on a drive that is away, and against an old copy of a drive.

While a drive is away, the others log the keys that are deleted. A drive gets its copy of an entry
only once it has applied it, so an open applies to each drive the entries that it lacks. Past the
log's bound the absent drives are fenced, and are wiped when they return.

An entry that is shorter than a page is replaced by a longer one with the same stamp. So a drive
that holds either has applied that many of its leading bytes.
"""

import logging
import secrets
import struct
import threading
from collections.abc import Iterator

from kvflash import _native
from kvflash.core.keys import KEY_BYTES
from kvflash.core.labels import pack_selector
from kvflash.core.units import MIB, PAGE_BYTES, whole_pages
from kvflash.io.waiting import Waiter, run_on_thread
from kvflash.volume.drive_writer import DriveWriter
from kvflash.volume.metadata import Metadata
from kvflash.volume.records import Kind, MetadataRecord
from kvflash.volume.volume import Volume

logger = logging.getLogger("kvflash")

_SELECTOR = pack_selector({"log": "deletions"})
_APPLIED = struct.Struct("<Qq")  # An entry's stamp and size.
_ENTRY_BYTES = 16 * PAGE_BYTES
_MAX_LOG_BYTES = 32 * MIB
_LOG_SHARE = 32  # The log takes at most one part in this many of the smallest drive.


class DeletionLog:
    """Any thread may call. Making one applies what the drives have missed, which blocks."""

    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self._metadata = Metadata(volume)  # Its own, so that a flush never waits for a purge.
        min_bytes = min(writer.keep_bytes for writer in volume.writers)
        self._max_bytes = max(PAGE_BYTES, min(_MAX_LOG_BYTES, min_bytes // _LOG_SHARE))
        self._unsettled = bytearray()
        """The deleted keys that a drive would miss if it failed now, back to back."""
        self._noting, self._settling = threading.Lock(), threading.Lock()
        self._last: tuple[MetadataRecord, bytes] | None = None
        """This open's last entry and its keys, if it has room for more."""
        self._resume()
        self._is_needed = len(volume.drives) > 1 or bool(volume.awaited())

    def note(self, chain: _native.Chain) -> None:
        """Call it once these keys have left the index."""
        if self._is_needed:
            with self._noting:
                self._unsettled += chain.pack()

    def tick(self) -> None:
        """Does not block. Deletions that nobody flushes become durable too."""
        is_due = self._volume.awaited() or len(self._unsettled) > self._max_bytes // 8
        if self._unsettled and is_due and not self._settling.locked():
            threading.Thread(target=self.settle, name="kvflash-deletions", daemon=True).start()

    async def flush(self, waiter: Waiter) -> None:
        if self._unsettled:
            await run_on_thread(self.settle, waiter)

    def settle(self) -> None:
        """Makes the deletions that were noted so far durable, for absent drives too. Blocks."""
        with self._settling:
            with self._noting:
                keys = bytes(self._unsettled)
            if not keys:
                return
            self._volume.advance_revisions()
            if self._volume.awaited() and not self._append(keys):
                logger.warning(
                    "kvflash: more blocks were deleted than the store can remember for its absent "
                    "drives, so those will be wiped if they return"
                )
                self._volume.fence_away()
                self._clear()
            with self._noting:
                del self._unsettled[: len(keys)]

    def _append(self, keys: bytes) -> bool:
        """False if the log cannot take them."""
        shorter = []
        if self._last:
            shorter, keys = [self._last[0]], self._last[1] + keys
        others = [
            record for record in self._metadata.of_kind(Kind.DELETED) if record not in shorter
        ]
        if sum(whole_pages(record.value) for record in others) + len(keys) > self._max_bytes:
            return False
        for part in _parts(keys):
            # Random, since drives that are opened apart must not give two entries one stamp.
            stamp = self._last[0].stamp if self._last else secrets.randbits(64)
            record = MetadataRecord(Kind.DELETED, stamp, len(part), _SELECTOR)
            if not self._metadata.add([record], part):
                return False
            self._last = (record, part) if len(part) < PAGE_BYTES else None
        self._metadata.remove(shorter)
        return True

    def _unapplied(self, writer: DriveWriter) -> dict[MetadataRecord, int]:
        """The entries that the drive has not applied in full, with how much of each it has."""
        held = self._metadata.held[writer]
        done = [(record.stamp, record.value) for record in held if record.kind == Kind.DELETED]
        for record in held.intersection(self._metadata.of_kind(Kind.APPLIED)):
            receipt = next(self._metadata.payloads(record), b"")
            done += _APPLIED.iter_unpack(receipt) if len(receipt) % _APPLIED.size == 0 else ()
        applied = dict(sorted(done))
        longest = {record.stamp: record for record in self._metadata.of_kind(Kind.DELETED)}
        starts = {record: applied.get(stamp, 0) for stamp, record in longest.items()}
        return {record: start for record, start in starts.items() if start < record.value}

    def _resume(self) -> None:
        unapplied = {writer: self._unapplied(writer) for writer in self._volume.serving()}
        payloads = {
            record: next(self._metadata.payloads(record), None)
            for record in set().union(*unapplied.values())
        }
        for writer, records in unapplied.items():
            if records:
                missed = [(data := payloads[each]) and data[at:] for each, at in records.items()]
                self._apply(writer, missed)
        if payloads:
            self._volume.advance_revisions()
        if not self._volume.awaited():
            self._clear()
            return
        for record, payload in payloads.items():
            if payload is not None:
                self._metadata.add([record], payload)
        if None in payloads.values():
            self._volume.fence_away()
            self._clear()

    def _apply(self, writer: DriveWriter, payloads: list[bytes | None]) -> None:
        """Deletes only this drive's blocks: a key may have been put again since, on another."""
        keys = set(writer.drive.block_keys())
        if None in payloads:
            name = writer.drive.name
            logger.warning("kvflash: the deletions that %s missed are lost, so it is wiped", name)
        else:
            keys.intersection_update(
                key for payload in payloads for key in _cut(payload or b"", KEY_BYTES)
            )
        self._volume.index.remove(_native.Chain(list(keys)))
        self._volume.tier.notify()

    def _clear(self) -> None:
        """Empties the log.

        A crash may leave the entries on only some drives. The others would then apply them again,
        to keys that have since been put back, so all drives first get a receipt.
        """
        entries = self._metadata.of_kind(Kind.DELETED)
        if entries and len(self._volume.serving()) > 1:
            receipt = b"".join(_APPLIED.pack(record.stamp, record.value) for record in entries)
            self._metadata.add(
                [MetadataRecord(Kind.APPLIED, secrets.randbits(64), 0, _SELECTOR)], receipt
            )
        self._metadata.remove(entries)
        self._last = None
        if not self._volume.awaited():  # A drive that has just failed may still have entries.
            self._metadata.remove(self._metadata.of_kind(Kind.APPLIED))


def _parts(keys: bytes) -> Iterator[bytes]:
    """Whole pages, and then the rest by itself, which the next deletion can add to."""
    whole = len(keys) // PAGE_BYTES * PAGE_BYTES
    yield from _cut(keys[:whole], _ENTRY_BYTES)
    yield from _cut(keys[whole:], PAGE_BYTES)


def _cut(data: bytes, size: int) -> Iterator[bytes]:
    return (data[at : at + size] for at in range(0, len(data), size))
