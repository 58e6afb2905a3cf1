"""Removing blocks by label, durably, on the drives that are here and on those that return.

A purge is recorded on every drive before it starts, and the record goes once all have applied it.
So the next open finishes a purge that was interrupted, and applies it to a drive that was away.
Meanwhile each drive records that it has applied it, so that its later blocks are not purged too.
"""

import time
from collections.abc import Callable

from kvflash import _native
from kvflash.core.labels import PurgeResult
from kvflash.core.units import PAGE_BYTES
from kvflash.io.waiting import BLOCKING, run_blocking, wait_for
from kvflash.log.eraser import Eraser
from kvflash.volume.drive_writer import DriveWriter
from kvflash.volume.metadata import Metadata
from kvflash.volume.records import Kind, MetadataRecord
from kvflash.volume.volume import Volume

_STEP_BLOCKS = 96  # A read that wants the GIL waits for one step.
_MAX_PENDING = 1024
_ALL_DRIVES = -1
_QUARANTINE_WAIT_S = 2.0  # The quarantine for a killed client ends well within this.
_POLL_S = 0.005


class Purger:
    """Its calls block, and only one thread at a time may make them."""

    def __init__(
        self,
        volume: Volume,
        metadata: Metadata,
        indexes: list[_native.Index],
        removed: Callable[[_native.Chain], None],
    ) -> None:
        """`removed` is told of the keys that each step has taken out of the `indexes`."""
        self._volume = volume
        self._metadata = metadata
        self._indexes = indexes
        self._removed = removed

    def purge(self, selector: bytes, erase: bool, check_open: Callable[[], None]) -> PurgeResult:
        record = self._metadata.new(Kind.PURGE, erase, selector)
        is_saved = self._metadata.add([record])
        blocks = self._remove(selector, _ALL_DRIVES)
        is_saved = is_saved or self._metadata.add([record])  # Pins may have left it no room before.
        if erase:
            unerased = self._erase(check_open)
        else:
            unerased = []
            self._make_durable(self._volume.serving(), False, check_open)
        self._volume.advance_revisions()
        self._close_records([record], check_open)
        if not is_saved:
            self._volume.fence_away()
        self._limit_pending()
        return PurgeResult(blocks, list(dict.fromkeys(self._volume.unreached() + unerased)))

    def resume(self) -> None:
        """Applies the purges that any drive has missed. Call it before the store serves."""
        pending = self._metadata.of_kind(Kind.PURGE)
        has_applied = False
        for writer, held in self._metadata.held.items():
            if owed := [record for record in pending if _applied(record) not in held]:
                for selector in {record.selector for record in owed}:
                    self._remove(selector, writer.drive.allocator.number)
                self._make_durable([writer], any(record.value for record in owed), lambda: None)
                has_applied = True
        if has_applied:
            self._volume.advance_revisions()
        self._close_records(pending, lambda: None)
        if self._volume.away():
            self._metadata.add(pending)  # The absent drive may return beside only a new one.
        else:
            self._metadata.remove(self._metadata.of_kind(Kind.PURGED))

    def _remove(self, selector: bytes, drive: int) -> int:
        count = 0
        with _native.Scope(_native.Calls()) as call:
            purge = call.hold(_native.Purge(self._volume.index, selector))
            for index in self._indexes:
                at: int | None = 0
                while at is not None:
                    chain, at = index.purge(purge, drive, at, _STEP_BLOCKS)
                    count += len(chain)
                    self._removed(chain)
                    time.sleep(0)
        return count

    def _erase(self, check_open: Callable[[], None]) -> list[str]:
        """Zeroes unused pages. Gives the drives on which a stopped client may still write some."""

        def quarantining() -> list[str]:
            return [each.drive.name for each in self._volume.serving() if each.drive.quarantined]

        def abandoned_writes() -> int:
            return sum(drive.abandoned_writes for drive in self._volume.drives)

        while True:
            abandoned, was_quarantining = abandoned_writes(), quarantining()
            self._make_durable(self._volume.serving(), True, check_open)
            if not (was_quarantining or quarantining()) and abandoned == abandoned_writes():
                return []
            give_up = time.monotonic() + _QUARANTINE_WAIT_S
            while names := quarantining():
                if time.monotonic() > give_up:
                    return names
                check_open()
                time.sleep(_POLL_S)
            # The late writes are over, but may have landed after the zeros. So it erases again.

    def _make_durable(
        self, writers: list[DriveWriter], erase: bool, check_open: Callable[[], None]
    ) -> None:
        run_blocking(self._volume.drain(BLOCKING))  # A purged block may be on its way to a drive.
        self._volume.commit(writers)
        erasers = {writer: Eraser(writer.drive) for writer in writers if erase}
        while erasers := {w: e for w, e in erasers.items() if not (e.done or w.drive.failure)}:
            check_open()
            for done in [writer.worker.commit(eraser.step) for writer, eraser in erasers.items()]:
                wait_for(done)
            if all(eraser.is_waiting for eraser in erasers.values()):
                time.sleep(_POLL_S)

    def _close_records(self, records: list[MetadataRecord], check_open: Callable[[], None]) -> None:
        if not self._volume.away():
            self._metadata.remove(records)
            # A freed directory may still hold their labels.
            if any(record.value for record in records):
                self._make_durable(self._volume.serving(), True, check_open)
        if self._volume.away():  # Also if a drive has just failed, which still has the records.
            self._metadata.add(map(_applied, records))

    def _limit_pending(self) -> None:
        """Past the limit, a drive that is away is wiped on its return, and erased if need be."""
        pending = self._metadata.of_kind(Kind.PURGE)
        min_bytes = min(writer.keep_bytes for writer in self._volume.writers)
        if len(pending) > min(_MAX_PENDING, min_bytes // (32 * PAGE_BYTES)):
            self._volume.fence_away()
            pending.remove(max(pending, key=lambda record: record.value))
            self._metadata.remove(pending)
            self._metadata.remove(map(_applied, pending))


def _applied(purge: MetadataRecord) -> MetadataRecord:
    return purge._replace(kind=Kind.PURGED)
