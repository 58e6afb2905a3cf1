"""The thread that looks after one drive: it reclaims space, commits, and notices failure."""

import contextlib
import errno
import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from kvflash import _native
from kvflash.io.waiting import Wakeup
from kvflash.log.drive import Drive
from kvflash.log.reclaimer import Evictor, Headroom, Reclaimer

logger = logging.getLogger("kvflash")

_COMMIT_INTERVAL_S = 0.5
_RECENCY_INTERVAL_S = 10.0
_RECENCY_STEP_PAGES = 2048


class DriveWorker:
    """Any thread may call. Every completion is resolved, also on a drive that has failed."""

    def __init__(self, drive: Drive, evictor: Evictor, copier: _native.Queue) -> None:
        self.drive = drive
        self.headroom = Headroom.plan(drive.geometry, evictor.predicts_lifetimes)
        self._allocator = drive.allocator
        self._evictor = evictor
        self._reclaimer = Reclaimer(drive, evictor, copier, lambda: drive.allocator.new_bytes)
        self.wakeup = Wakeup()
        self._tasks: deque[tuple[Callable[[], None] | None, _native.Completion]] = deque()
        self._waiters: deque[tuple[int, _native.Completion]] = deque()
        self._recency_due = time.monotonic() + _RECENCY_INTERVAL_S
        self._stopping = self._forgotten = False
        self._thread = threading.Thread(target=self._run, name="kvflash-worker", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake_if_short(self) -> None:
        """Wakes the thread if free segments run short."""
        if self._shortfall(0) > 0:
            self.wakeup.set()

    def room(self, nbytes: int) -> _native.Completion:
        """Succeeds when a block of this size is likely to fit, and fails if none can."""
        done = _native.Completion()
        self._waiters.append((-(-nbytes // self.drive.geometry.payload_bytes), done))
        self._allocator.set_has_waiters(True)
        self._notify()
        return done

    def commit(self, then: Callable[[], None] | None = None) -> _native.Completion:
        """Succeeds once all that was written or removed so far is durable, and `then` has run."""
        done = _native.Completion()
        self._tasks.append((then, done))
        self._notify()
        return done

    def stop(self) -> None:
        """Ends the thread. The caller may then commit the drive itself."""
        self._stopping = True
        self.wakeup.set()
        if self._thread.is_alive():
            self._thread.join()
        self._refuse_all()

    def _notify(self) -> None:
        self.wakeup.set()
        if self._stopping:
            self._refuse_all()

    def _refuse_all(self) -> None:
        for queue in (self._tasks, self._waiters):
            with contextlib.suppress(IndexError):  # Another thread may take the last one.
                while True:
                    queue.popleft()[1].resolve(False)

    def _run(self) -> None:
        while not self._stopping:
            # Poll while a write waits for room: a read that ends frees segments, with no signal.
            self.wakeup.wait(0.002 if self._waiters else _COMMIT_INTERVAL_S)
            tasks = [self._tasks.popleft() for _ in range(len(self._tasks))]
            try:
                with self.drive.failing_on_error():
                    if not self.drive.failure:
                        self._serve([then for then, _ in tasks])
                        self.drive.check_file()
            except Exception:
                logger.exception("kvflash: cannot look after %s", self.drive.name)
                self.drive.device.queue.take_down(errno.EIO)
            if self.drive.failure:
                self._forget_blocks()
            for _, done in tasks:
                done.resolve(not self.drive.failure)
            if self.drive.failure:
                while self._waiters:
                    self._waiters.popleft()[1].resolve(False)
            self._allocator.set_has_waiters(bool(self._waiters))

    def _serve(self, tasks: list[Callable[[], None] | None]) -> None:
        self.drive.check_file()
        if self.drive.quarantined:
            self.drive.update_quarantine()
        new_bytes = self._allocator.new_bytes
        more = self._round(final=bool(tasks))
        # A flush finishes compaction, so that no block is evicted after it returns. If new writes
        # keep coming that would never end, and it stops early.
        while more and tasks and new_bytes == self._allocator.new_bytes:
            more = self._round(final=True)
        for task in filter(None, tasks):
            task()
        if more:
            self.wakeup.set()

    def _round(self, final: bool) -> bool:
        """Reclaims and commits once. True if another round may have more to do."""
        demand = max((segments for segments, _ in self._waiters.copy()), default=0)
        self._evictor.make_room(max(0, demand - 1) * self.drive.geometry.payload_bytes)
        was_busy, was_freeing = self._is_busy(), self._allocator.freeing_count > 0
        shortfall = self._shortfall(demand)
        emptied = shortfall > 0 and self._reclaimer.empty(shortfall, self.headroom.reserve)
        committed = self.drive.commit(self._recency_pages())
        # Until the next commit, a moved block is listed twice, and a deletion would miss one.
        if (stale_count := self._allocator.drop_stale_copies()) and final:
            self.drive.commit()
        if demand:
            stuck = shortfall > 0 and not (emptied or stale_count or was_busy or self._is_busy())
            self._answer_waiters(demand, give_up=stuck)
        return emptied or stale_count > 0 or (shortfall > 0 and committed and was_freeing)

    def _is_busy(self) -> bool:
        """Whether I/O in flight will free a segment, or make one reclaimable."""
        return self._allocator.writing_count > 0 or self._allocator.freeing_count > 0

    def _answer_waiters(self, demand: int, give_up: bool) -> None:
        """Answers none until the largest fits, or small blocks would take each freed segment."""
        spare = self._allocator.free_count - self.headroom.reserve
        if spare < demand and not give_up:
            return
        for _ in range(len(self._waiters)):
            segments, done = waiter = self._waiters.popleft()
            if segments > max(demand, spare):
                self._waiters.append(waiter)  # It came during this round.
            else:
                self._allocator.set_has_waiters(bool(self._waiters))
                done.resolve(segments <= spare)

    def _shortfall(self, demand: int) -> int:
        wanted = self.headroom.reserve + max(self.headroom.ahead, demand)
        return wanted - self._allocator.free_count - self._allocator.freeing_count

    def _recency_pages(self) -> int:
        if time.monotonic() < self._recency_due:
            return 0
        self._recency_due = time.monotonic() + _RECENCY_INTERVAL_S
        return _RECENCY_STEP_PAGES

    def _forget_blocks(self) -> None:
        """Forgets the blocks of a drive that has failed, so that they can be put again."""
        if self._forgotten:
            return
        self._forgotten = True
        logger.error(
            "kvflash: %s is out of service until the store is reopened (%s); its blocks now miss",
            *(self.drive.name, self.drive.failure),
        )
        for segment in range(self.drive.geometry.segment_count):
            live, evictable = self._allocator.residents(segment)
            self.drive.index.lose(_native.Chain(live + evictable))
            self._evictor.notify()
