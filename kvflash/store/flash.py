"""The flash tier: the drives as one place to write to, and the staging in front of them."""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvflash import _native
from kvflash.core.errors import DriveError
from kvflash.core.units import MIB, whole_pages
from kvflash.io.waiting import BlockingWaiter, Waiter, run_blocking
from kvflash.log.appender import Appender
from kvflash.log.drive import Drive
from kvflash.log.keeper import Keeper
from kvflash.store.tier import Tier
from kvflash.store.underway import Underway

logger = logging.getLogger("kvflash")

STORED, DUPLICATE, DROPPED = range(3)  # As `_native.Write.finish` gives them.
# A chain changes drives this often: long runs on each, and yet a long chain is read from all.
_RUN_BYTES = 2 * MIB


@dataclass
class Put:
    """A checked put on its way. Positions count from `start`, as `blocks` do."""

    chain: _native.Chain
    blocks: _native.Blocks
    start: int
    sizes: list[int]
    outcomes: bytearray
    wanted: list[int]
    """The positions of the blocks that are new and admitted."""
    repeats: list[tuple[int, int]]
    """The position of each repeat of a new key, with that of its first."""
    stream: int = 0


class Lane:
    """A drive in service, with its two threads."""

    def __init__(self, drive: Drive, flash: "Flash") -> None:
        self.drive = drive
        self.keeper = Keeper(drive, flash.tier, flash.copier)
        self.appender = Appender(self.keeper, flash.staging_bytes, flash.tier.now_ns)
        self.keep_bytes = self.keeper.headroom.keep_bytes
        self.turn = 0.0
        """The lane with the lowest is written to next."""


class Flash:
    """Any thread may call."""

    def __init__(
        self, drives: list[Drive], tier: Tier, copier: _native.Queue, staging_bytes: int
    ) -> None:
        self.tier = tier
        self.index = tier.index
        self.copier = copier
        self.staging_bytes = staging_bytes
        self.underway = Underway(tier.now_ns)
        self._lock = threading.Lock()
        self._lost_blocks = 0  # As of the last flush.
        self._failed: set[Lane] = set()  # Likewise.
        self.lanes = [Lane(drive, self) for drive in drives]
        self._current, self._run_bytes = self.lanes[0], 0

    def stage(self, copies: Sequence[_native.Copy], stream: int) -> bytearray:
        """Queues copies for the drives. They can be read from now on."""
        outcomes = bytearray([DROPPED]) * len(copies)
        now_ns = self.tier.now_ns()
        for lane, run in self._spread(range(len(copies)), [copy.size for copy in copies]):
            space = lane.drive.space
            number, before = space.number, space.staged_total_bytes
            for i in run:
                stored = self.index.stage(copies[i], number, stream, now_ns)
                outcomes[i] = STORED if stored else DUPLICATE
            lane.appender.staged(space.staged_total_bytes - before)
        return outcomes

    async def write(self, put: Put, waiter: Waiter) -> None:
        """Writes the wanted blocks straight from the caller's memory, waiting for room."""
        flying: list[tuple[_native.Write, list[int]]] = []
        try:
            await self._place(put, flying, waiter)
            await self._land(put, flying, waiter)
        finally:
            for write, _ in flying:
                self.underway.end(write)

    async def flush(self, waiter: Waiter) -> None:
        """Raises `DriveError` if something that was accepted since the last flush is lost."""
        for drained in [lane.appender.drained() for lane in self.lanes]:
            await waiter.result(drained)
        commits = [(lane, lane.keeper.commit()) for lane in self.lanes]
        failed = {lane for lane, commit in commits if not await waiter.result(commit)}
        with self._lock:
            fresh = failed if len(failed) == len(self.lanes) else failed - self._failed
            self._failed |= failed
            lost = sum(lane.appender.lost_blocks for lane in self.lanes) - self._lost_blocks
            self._lost_blocks += lost
        for lane in fresh:
            raise DriveError(
                f"{lane.drive.name} is out of service ({lane.drive.failure or 'closed'}), "
                "so what was last written to it may be lost"
            )
        if lost:
            raise DriveError(f"{lost} blocks were lost to write errors")

    def close(self) -> None:
        """Flushes, and releases the drives even if that fails. Blocks."""
        with contextlib.ExitStack() as cleanup:
            for lane in self.lanes:
                cleanup.callback(lane.drive.device.close)
                cleanup.callback(_mark_clean, lane.drive)
                cleanup.callback(lane.keeper.stop)
                cleanup.callback(lane.appender.stop)
            run_blocking(self.flush(BlockingWaiter()))

    async def _place(
        self, put: Put, flying: list[tuple[_native.Write, list[int]]], waiter: Waiter
    ) -> None:
        runs = deque(self._spread(put.wanted, put.sizes))
        had_to_wait = False
        while runs:
            lane, run = runs.popleft()
            write = _native.Write(lane.drive.space, lane.keeper.headroom.reserve)
            if had_to_wait or not lane.keeper.crowded:
                flying.append((write, run))
                write.add_borrowed(put.chain, put.blocks, put.start, run, put.stream)
                self.underway.begin(write)
                lane.keeper.placed(write.nbytes)
            had_to_wait = len(write) < len(run)
            if had_to_wait:
                rest = run[len(write) :]
                runs.appendleft((lane, rest))
                # Space that is being written cannot be reclaimed, so none is held while waiting.
                await self._land(put, flying, waiter)
                self.index.touch(put.chain, self.tier.now_ns())
                if not await waiter.result(lane.keeper.room(put.sizes[rest[0]])):
                    return

    async def _land(
        self, put: Put, flying: list[tuple[_native.Write, list[int]]], waiter: Waiter
    ) -> None:
        await waiter.settle([write for write, _ in flying])
        for write, run in flying:
            for position, outcome in zip(run, write.finish(self.tier.now_ns()), strict=False):
                put.outcomes[position] = outcome
            self.underway.end(write)
        flying.clear()

    def _spread(
        self, positions: Sequence[int], sizes: Sequence[int]
    ) -> Iterator[tuple[Lane, list[int]]]:
        """Cuts blocks into runs for the drives. It ends where no drive can take a block."""
        if len(self.lanes) == 1:
            if not self._current.drive.failure:
                yield self._current, list(positions)
            return
        runs: list[tuple[Lane, list[int]]] = []
        with self._lock:
            for position in positions:
                if (lane := self._lane_for(whole_pages(sizes[position]))) is None:
                    break
                if not runs or runs[-1][0] is not lane:
                    runs.append((lane, []))
                runs[-1][1].append(position)
        yield from runs

    def _lane_for(self, size: int) -> Lane | None:
        """Drives take turns, each in proportion to its size."""

        def fits(lane: Lane) -> bool:
            return not lane.drive.failure and size <= lane.keep_bytes

        if self._run_bytes >= _RUN_BYTES or not fits(self._current):
            if not (lanes := list(filter(fits, self.lanes))):
                return None
            self._current, self._run_bytes = min(lanes, key=lambda lane: lane.turn), 0
        self._run_bytes += size
        self._current.turn += size / self._current.keep_bytes
        return self._current


def _mark_clean(drive: Drive) -> None:
    """Saves recency, and tells fsck that no page can be torn."""
    if drive.failure:
        return
    try:
        drive.space.drop_ghosts()
        drive.commit()
        while drive.commit(4096):
            pass
        drive.update(clean=not drive.space.writing_count)
    except OSError as error:  # All that was promised has been flushed.
        logger.warning("kvflash: cannot mark %s as closed: %s", drive.name, error.strerror)
