"""Overwriting with zeros every page of a drive that no block and no directory uses."""

import contextlib
from collections import deque

import numpy as np

from kvflash.core.units import MIB, PAGE_BYTES
from kvflash.log.drive import Drive

_STEP_PAGES = 64 * MIB // PAGE_BYTES  # Compaction waits for one step at most.
_STEP_SEGMENTS = 256
_REQUEST_PAGES = 512  # A read of a block waits for about this much.


class Eraser:
    """One pass over a drive. Only the thread that commits the drive may take a step."""

    def __init__(self, drive: Drive) -> None:
        self._drive = drive
        self._left = deque(range(drive.geometry.segment_count))
        self.is_waiting = False
        """Whether I/O in flight kept the last step from finishing any segment."""

    @property
    def done(self) -> bool:
        return not self._left

    def step(self) -> None:
        allocator, offsets = self._drive.allocator, list[int]()
        before = len(self._left)
        with contextlib.ExitStack() as claims:
            for _ in range(min(before, _STEP_SEGMENTS)):
                if allocator.is_erased(segment := self._left.popleft()):
                    continue
                offsets += np.frombuffer(allocator.begin_erase(segment), np.uint64).tolist()
                claims.callback(allocator.end_erase, segment)
                if not allocator.is_erased(segment):
                    self._left.append(segment)
                if len(offsets) >= _STEP_PAGES:
                    break
            self.is_waiting = len(self._left) == before
            # Commit first, so that after a crash no directory lists a block whose pages are zeros.
            self._drive.commit()
            for start in range(0, len(offsets), _REQUEST_PAGES):
                self._zero(offsets[start : start + _REQUEST_PAGES])
            if offsets or self.done:  # New blocks cover old bytes only once they are durable.
                self._drive.device.sync()

    def _zero(self, offsets: list[int]) -> None:
        """Pages that are zeros already are only read, which spares the drive."""
        data, errors = self._drive.device.read(offsets, PAGE_BYTES)
        pages = np.frombuffer(data, np.uint64).reshape(len(offsets), -1)
        if dirty := np.array(offsets)[(pages.max(axis=1) > 0) | np.array(errors, bool)].tolist():
            self._drive.device.write(dirty, bytes(len(dirty) * PAGE_BYTES))
            self._drive.overhead_bytes += len(dirty) * PAGE_BYTES
