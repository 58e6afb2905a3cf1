"""The thread that writes one drive's staged blocks, in large sequential runs."""

import errno
import logging
import threading
import time
from collections import deque

from kvflash import _native
from kvflash.core.units import MIB
from kvflash.io.waiting import Wakeup, wait_for
from kvflash.log.pace import Compress, Pace
from kvflash.log.worker import DriveWorker

logger = logging.getLogger("kvflash")

_RUN_BYTES = 8 * MIB
_RUNS_IN_FLIGHT = 3
_LINGER_S = 0.05  # How long a small run waits to grow.


class Appender:
    """Any thread may call."""

    def __init__(
        self,
        worker: DriveWorker,
        staging_bytes: int,
        copier: _native.Queue,
        pace: Pace,
        compress: Compress,
    ) -> None:
        """The `copier` compresses the blocks."""
        self.lost_blocks = 0
        self.room_timeout_s: float | None = None
        """A server sets it, since a client may hold the space that is needed for ever."""
        self._worker = worker
        self._copier = copier
        self._pace = pace
        self._compress = compress
        self._allocator = worker.drive.allocator
        self.min_run_bytes = max(1, min(_RUN_BYTES // 2, staging_bytes // 8))
        self.wakeup = Wakeup()
        # Running totals. Staged blocks leave in the order in which they came.
        self._taken_bytes = self._done_bytes = 0
        self._drains: deque[tuple[int, _native.Completion]] = deque()
        self._stopping = self._ended = False
        self._thread = threading.Thread(target=self._run, name="kvflash-appender", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def drained(self) -> _native.Completion:
        """Resolved when all that has been staged so far is written or dropped."""
        done, staged_bytes = _native.Completion(), self._allocator.staged_total_bytes
        if self._done_bytes < staged_bytes:
            self._drains.append((staged_bytes, done))
            self.wakeup.set()
        if self._done_bytes >= staged_bytes or self._ended:
            done.resolve(True)
        return done

    def stop(self) -> None:
        """Writes what is staged, and ends."""
        self._stopping = True
        self.wakeup.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        try:
            self._write_until_stopped()
        except Exception:
            logger.exception("kvflash: cannot write to %s", self._worker.drive.name)
            self._worker.drive.device.queue.take_down(errno.EIO)
        self._ended = True
        while self._drains:
            self._drains.popleft()[1].resolve(True)

    def _write_until_stopped(self) -> None:
        in_flight: deque[_native.Write] = deque()
        while in_flight or self._wait_for_work():
            write = self._take()
            if write.staged_bytes:
                in_flight.append(write)
            while in_flight and (write.blocked_bytes or len(in_flight) >= _RUNS_IN_FLIGHT):
                self._complete(in_flight.popleft())
            if write.blocked_bytes and (nbytes := self._wait_for_room(write.blocked_bytes)):
                self._complete(self._take(drop_bytes=nbytes))
            while in_flight and not self._has_run():
                self._complete(in_flight.popleft())

    def _wait_for_room(self, nbytes: int) -> int:
        """Gives how much to drop: nothing, the block that cannot fit, or all after a timeout."""
        room = self._worker.room(nbytes)
        if self.room_timeout_s is None:
            wait_for(room)
        elif not room.wait(self.room_timeout_s):
            return self._allocator.waiting_bytes
        return 1 if room.error else 0

    def _wait_for_work(self) -> bool:
        while not self._allocator.waiting_bytes and not self._stopping:
            self.wakeup.wait(1.0)  # A caller that is interrupted may stage blocks and never tell.
        due = time.monotonic() + _LINGER_S
        while not (self._stopping or self._has_run()) and (left_s := due - time.monotonic()) > 0:
            self.wakeup.wait(left_s)
        return self._allocator.waiting_bytes > 0

    def _has_run(self) -> bool:
        waiting = self._allocator.waiting_bytes
        flushing = bool(self._drains) and self._drains[-1][0] > self._taken_bytes
        return waiting >= self.min_run_bytes or bool(waiting and (flushing or self._stopping))

    def _take(self, drop_bytes: int = 0) -> _native.Write:
        nbytes = drop_bytes or self._encode()
        write = _native.Write(self._allocator, self._worker.headroom.reserve)
        write.add_staged(nbytes, give_up=drop_bytes > 0)
        self._taken_bytes += write.staged_bytes
        write.submit()
        self._worker.wake_if_short()
        return write

    def _encode(self) -> int:
        """Gives the size of the next run. Blocks that are staged meanwhile are not part of it."""
        if not self._pace.compresses(
            self._compress, min(_RUN_BYTES, self._allocator.waiting_bytes)
        ):
            return _RUN_BYTES
        encoding = _native.Encoding.of_staged(self._copier, self._allocator, _RUN_BYTES)
        encoding.submit()
        if not encoding.settled:  # Or it would give up the GIL for nothing.
            wait_for(encoding)
        self._pace.note(encoding)
        encoding.finish()
        return encoding.staged_bytes

    def _complete(self, write: _native.Write) -> None:
        wait_for(write)
        self._pace.note(write)
        self.lost_blocks += write.finish().count(2)
        self._done_bytes += write.staged_bytes
        while self._drains and self._drains[0][0] <= self._done_bytes:
            self._drains.popleft()[1].resolve(True)
