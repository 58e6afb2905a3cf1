"""The thread that writes one drive's staged blocks, in large sequential runs."""

import errno
import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from kvflash import _native
from kvflash.core.units import MIB
from kvflash.io.waiting import wait_for
from kvflash.log.keeper import Keeper

logger = logging.getLogger("kvflash")

_RUN_BYTES = 8 * MIB
_RUNS_IN_FLIGHT = 3
_LINGER_S = 0.05  # How long a small run waits to grow.


class Appender:
    """Any thread may call."""

    def __init__(self, keeper: Keeper, staging_bytes: int, now_ns: Callable[[], int]) -> None:
        self.lost_blocks = 0
        self._keeper = keeper
        self._space = keeper.drive.space
        self._now_ns = now_ns
        self._ripe_bytes = max(1, min(_RUN_BYTES // 2, staging_bytes // 8))
        self._change = threading.Condition()
        # Running totals. Staged blocks leave in the order in which they came.
        self._taken_bytes = self._done_bytes = 0
        self._marks: deque[tuple[int, Future[None]]] = deque()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="kvflash-appender", daemon=True)
        self._thread.start()

    def staged(self, nbytes: int) -> None:
        """Tells of blocks that have just been staged for this drive."""
        waiting = self.waiting_bytes()
        if waiting <= nbytes or waiting - nbytes < self._ripe_bytes <= waiting:
            with self._change:
                self._change.notify()

    def drained(self) -> Future[None]:
        """Resolved when all that has been staged so far is written or dropped."""
        future: Future[None] = Future()
        with self._change:
            staged_bytes = self._space.staged_total_bytes
            if self._done_bytes == staged_bytes or self._stopping:
                future.set_result(None)
            else:
                self._marks.append((staged_bytes, future))
                self._change.notify()
        return future

    def stop(self) -> None:
        """Writes what is staged, and ends."""
        with self._change:
            self._stopping = True
            self._change.notify()
        self._thread.join()

    def _run(self) -> None:
        try:
            self._write_until_stopped()
        except Exception:
            logger.exception("kvflash: cannot write to %s", self._keeper.drive.name)
            self._keeper.drive.device.queue.take_down(errno.EIO)
        with self._change:
            self._stopping = True
            while self._marks:
                self._marks.popleft()[1].set_result(None)

    def _write_until_stopped(self) -> None:
        flying: deque[_native.Write] = deque()
        while flying or self._wait_for_work():
            write = self._take()
            if write.staged_bytes:
                flying.append(write)
            while flying and (write.blocked_bytes or len(flying) >= _RUNS_IN_FLIGHT):
                self._land(flying.popleft())
            if write.blocked_bytes and not self._keeper.room(write.blocked_bytes).result():
                self._land(self._take(give_up=True))
            while flying and not self._is_ripe():
                self._land(flying.popleft())

    def _wait_for_work(self) -> bool:
        with self._change:
            # A caller that is interrupted may stage blocks and never tell.
            while not self.waiting_bytes() and not self._stopping:
                self._change.wait(1.0)
            self._change.wait_for(lambda: self._stopping or self._is_ripe(), _LINGER_S)
            return self.waiting_bytes() > 0

    def waiting_bytes(self) -> int:
        return self._space.staged_total_bytes - self._taken_bytes

    def _is_ripe(self) -> bool:
        waiting = self.waiting_bytes()
        hurried = bool(self._marks) and self._marks[-1][0] > self._taken_bytes
        return waiting >= self._ripe_bytes or bool(waiting and (hurried or self._stopping))

    def _take(self, give_up: bool = False) -> _native.Write:
        write = _native.Write(self._space, self._keeper.headroom.reserve)
        write.add_staged(1 if give_up else _RUN_BYTES, give_up)
        self._taken_bytes += write.staged_bytes
        write.submit()
        self._keeper.placed(write.nbytes)
        return write

    def _land(self, write: _native.Write) -> None:
        wait_for(write)
        self.lost_blocks += write.finish(self._now_ns()).count(2)
        with self._change:
            self._done_bytes += write.staged_bytes
            while self._marks and self._marks[0][0] <= self._done_bytes:
                self._marks.popleft()[1].set_result(None)
