"""The thread that writes one drive's staged blocks, in large sequential runs."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from kvflash import _native
from kvflash.core.units import MIB
from kvflash.io.waiting import wait_for
from kvflash.log.keeper import Keeper

_RUN_BYTES = 8 * MIB
_RUNS_IN_FLIGHT = 3
_LINGER_S = 0.05  # How long a small run waits to grow.


class Appender:
    """Any thread may call. `release` gets the bytes of staging that are free again."""

    def __init__(
        self,
        keeper: Keeper,
        staging_bytes: int,
        release: Callable[[int], None],
        now_ns: Callable[[], int],
    ) -> None:
        self.lost_blocks = 0
        self._keeper = keeper
        self._space = keeper.drive.space
        self._release = release
        self._now_ns = now_ns
        self._ripe_bytes = max(1, min(_RUN_BYTES // 2, staging_bytes // 8))
        self._change = threading.Condition()
        # Running totals. Staged blocks leave in the order in which they came.
        self._staged_bytes = self._taken_bytes = self._done_bytes = 0
        self._marks: deque[tuple[int, Future[None]]] = deque()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="kvflash-appender", daemon=True)
        self._thread.start()

    def stage(self, copy_all: Callable[[], int]) -> int:
        """Runs `copy_all`, which stages blocks for this drive and returns their bytes."""
        with self._change:
            waiting = self._staged_bytes - self._taken_bytes
            self._staged_bytes += (nbytes := copy_all())
            if waiting == 0 or waiting < self._ripe_bytes <= waiting + nbytes:
                self._change.notify()
            return nbytes

    def drained(self) -> Future[None]:
        """Resolved when all that has been staged so far is written or dropped."""
        future: Future[None] = Future()
        with self._change:
            if self._done_bytes == self._staged_bytes or self._stopping:
                future.set_result(None)
            else:
                self._marks.append((self._staged_bytes, future))
                self._change.notify()
        return future

    def stop(self) -> None:
        """Writes what is staged, and ends."""
        with self._change:
            self._stopping = True
            self._change.notify()
        self._thread.join()

    def _run(self) -> None:
        flying: deque[_native.Write] = deque()
        while flying or self._wait_for_work():
            write = self._take()
            if write.staged_bytes:
                write.submit()
                flying.append(write)
            while flying and (write.blocked_bytes or len(flying) >= _RUNS_IN_FLIGHT):
                self._land(flying.popleft())
            if write.blocked_bytes and not self._keeper.room(write.blocked_bytes).result():
                self._land(self._take(give_up=True))
            while flying and not self._is_ripe():
                self._land(flying.popleft())

    def _wait_for_work(self) -> bool:
        with self._change:
            self._change.wait_for(lambda: self._staged_bytes > self._taken_bytes or self._stopping)
            self._change.wait_for(self._is_ripe, _LINGER_S)
            return self._staged_bytes > self._taken_bytes

    def _is_ripe(self) -> bool:
        waiting = self._staged_bytes - self._taken_bytes
        hurried = self._marks and self._marks[-1][0] > self._taken_bytes
        return waiting >= self._ripe_bytes or bool(waiting and (hurried or self._stopping))

    def _take(self, give_up: bool = False) -> _native.Write:
        write = _native.Write(self._space, self._keeper.headroom.reserve)
        with self._change:
            write.add_staged(1 if give_up else _RUN_BYTES, give_up)
            self._taken_bytes += write.staged_bytes
        self._keeper.placed(write.nbytes)
        return write

    def _land(self, write: _native.Write) -> None:
        wait_for(write)
        self.lost_blocks += write.finish(self._now_ns()).count(2)
        self._release(write.staged_bytes)
        with self._change:
            self._done_bytes += write.staged_bytes
            while self._marks and self._marks[0][0] <= self._done_bytes:
                self._marks.popleft()[1].set_result(None)
