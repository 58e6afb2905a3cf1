"""The flash tier: the open drives as one place to write to and to flush."""

import contextlib
import errno
import functools
import logging
import shutil
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace

from kvflash import _native
from kvflash.io.device import start_copier
from kvflash.io.waiting import Waiter, succeeded, wait_for
from kvflash.log.drive import Drive
from kvflash.log.layout import Member
from kvflash.log.pace import Pace
from kvflash.log.reclaimer import Headroom
from kvflash.policy import EvictionPolicy
from kvflash.policy.tier import Tier, predicts_lifetimes, to_ns
from kvflash.volume import members
from kvflash.volume.drive_writer import DriveWriter
from kvflash.volume.losses import Losses, LossReports
from kvflash.volume.mount import mount
from kvflash.volume.options import Options
from kvflash.volume.paths import same_path_in
from kvflash.volume.write_budget import WriteBudget

logger = logging.getLogger("kvflash")

STORED, DUPLICATE, DROPPED = range(3)  # As `_native.Write.finish` gives them.
_DEBT_INTERVAL_S = 60


class Volume:
    """Any thread may call."""

    def __init__(
        self, options: Options, policy: EvictionPolicy | None, undo: contextlib.ExitStack
    ) -> None:
        """Opens the drives, which blocks. `undo` gets what releases them if the open fails."""
        self.index = _native.Index()
        drives, self.paths = mount(options, self.index, undo)
        self.drives = drives
        self.capacity_bytes = members.latest([d.superblock for d in drives]).store_capacity_bytes
        plans = [Headroom.plan(drive.geometry, predicts_lifetimes(policy)) for drive in drives]
        keep_bytes = sum(plan.keep_bytes for plan in plans)
        self.tier = Tier(self.index, keep_bytes, options.clock, policy)
        self.index.resume(self.tier.now_ns())
        self.copier = start_copier(options.deadline_s, undo)
        saved = max((drive.superblock for drive in drives), key=lambda each: each.debt_ns)
        self.budget = WriteBudget(
            *(_bytes_per_day(options.write_budget, drives), options.clock, self._unadmitted_bytes),
            *(saved.debt_bytes, saved.debt_ns / 1e9),
        )
        self.pace = Pace()
        self._debt_due = time.monotonic() + _DEBT_INTERVAL_S
        self.before_sync: Callable[[Waiter], Awaitable[None]] | None = None
        """Makes deletions durable for the drives that are away."""
        self.lost_blocks = 0
        """Accepted into RAM, and then taken by no drive."""
        self.loss_reports = LossReports(self.losses)
        self.writers = [
            DriveWriter(drive, self.tier, self.copier, self.pace, options) for drive in drives
        ]
        self.allocator = _native.Allocator(self.index, self.copier, options.staging_bytes)
        self.allocator.capacity_bytes = keep_bytes
        for writer in self.writers:
            writer.add_to(self.allocator)
            undo.callback(writer.stop)
            writer.start()

    def overhead_bytes(self) -> int:
        """What compaction, commits and erasure have written."""
        return self.index.counters.bytes_moved + sum(drive.overhead_bytes for drive in self.drives)

    def failed_count(self) -> int:
        """The paths that could not be opened, and the drives that have failed since."""
        errors = [drive.device.queue.failure for drive in self.drives]
        return len(self.paths) - sum(error in (0, errno.ESHUTDOWN) for error in errors)

    def serving(self) -> list[DriveWriter]:
        return [writer for writer in self.writers if not writer.drive.failure]

    def away(self) -> list[Member]:
        """The drives that are not in service and may return, replaced ones included."""
        here = {writer.drive.superblock.drive_id for writer in self.serving()}
        table = members.latest([drive.superblock for drive in self.drives]).members
        return [m for m in table if m.drive_id not in here and (m.capacity_bytes or not m.fenced)]

    def awaited(self) -> list[Member]:
        """The ones of `away` that would keep their blocks on their return."""
        return [member for member in self.away() if not member.fenced]

    def unreached(self) -> list[str]:
        """The paths that are out of service, and the ids of drives whose path is not known."""
        serving = {writer.drive.name for writer in self.serving()}
        opened = {drive.superblock.drive_id for drive in self.drives}
        paths = [path for path in self.paths if str(path) not in serving]
        others = [m for m in self.away() if m.drive_id not in opened]
        nameless = [m for m in others if m.capacity_bytes and not m.path]
        # A path that the caller gave may stand for a drive of which none is recorded.
        named = sum(bool(m.capacity_bytes and m.path) for m in others)
        spare = max(0, len(self.paths) - len(self.drives) - named)
        paths += [
            m.path for m in others if m.path and same_path_in(self.paths, m.path) not in self.paths
        ]
        return [*map(str, paths), *(f"drive {m.drive_id:016x}" for m in nameless[spare:])]

    def commit(self, writers: Iterable[DriveWriter]) -> None:
        """Blocks. A drive that fails to is out of service afterwards."""
        for done in [writer.worker.commit() for writer in writers]:
            wait_for(done)

    def fence_away(self) -> None:
        """Has the drives that are away wiped on their return. Blocks."""
        present = {writer.drive.superblock.drive_id for writer in self.serving()}
        self._edit_members(lambda m: replace(m, fenced=m.fenced or m.drive_id not in present))

    def advance_revisions(self) -> None:
        """Commits, and makes every copy of a drive from before now known as an old one. Blocks.

        Each drive's new revision is durable before the others record it, so a crash between the
        two steps makes no drive look old.
        """
        if len(serving := self.serving()) < 2:
            self.commit(serving)
            return
        self._on_workers(lambda drive: drive.update(revision=drive.superblock.revision + 1))
        reached = {each.superblock.drive_id: each.superblock.revision for each in self.drives}
        self._edit_members(
            lambda m: replace(m, revision=max(m.revision, reached.get(m.drive_id, 0)))
        )

    def tick(self) -> None:
        if serving := self.serving():
            self.tier.capacity_bytes = sum(writer.keep_bytes for writer in serving)
            self.allocator.capacity_bytes = self.tier.capacity_bytes
        if self.budget.limited and time.monotonic() > self._debt_due:
            self._debt_due = time.monotonic() + _DEBT_INTERVAL_S
            for writer in serving:
                writer.worker.commit(functools.partial(writer.drive.update, **self._debt()))

    async def drain(self, waiter: Waiter) -> None:
        """Waits until all that is staged now has been written."""
        await waiter.settle([writer.appender.drained() for writer in self.writers], borrowed=False)

    async def flush(self, known: Losses, waiter: Waiter) -> None:
        """Raises `DriveError` if more has been lost than is `known`, or no drive is left."""
        losses, none_left = await self.sync(waiter)
        self.loss_reports.note_flush(losses)
        losses.raise_beyond(Losses() if none_left else known)

    async def sync(self, waiter: Waiter) -> tuple[Losses, bool]:
        """Makes all durable. Gives what has been lost, and whether no drive is left."""
        await self.drain(waiter)
        if self.before_sync:
            await self.before_sync(waiter)
        commits = [(writer, writer.worker.commit()) for writer in self.writers]
        failed = [writer for writer, commit in commits if not await succeeded(commit, waiter)]
        causes = frozenset(_out_of_service(writer.drive) for writer in failed)
        return Losses(causes, self.losses().blocks), len(causes) == len(self.writers)

    def close(self) -> None:
        """Releases the drives. Blocks."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.copier.close)
            for writer in self.writers:
                cleanup.callback(writer.drive.device.close)
                cleanup.callback(self._mark_clean, writer.drive)
                cleanup.callback(writer.stop)

    def losses(self) -> Losses:
        return Losses(
            frozenset(_out_of_service(drive) for drive in self.drives if drive.failure),
            self.lost_blocks + sum(writer.appender.lost_blocks for writer in self.writers),
        )

    def _unadmitted_bytes(self) -> int:
        """What was written beyond the sizes at which blocks were admitted, which are as put."""
        return self.overhead_bytes() - self.index.counters.saved_bytes

    def _edit_members(self, edit: Callable[[Member], Member]) -> None:
        def update(drive: Drive) -> None:
            if (table := tuple(map(edit, drive.superblock.members))) != drive.superblock.members:
                drive.update(members=table)

        self._on_workers(update)

    def _on_workers(self, task: Callable[[Drive], None]) -> None:
        """Commits each drive in service, and then runs `task` on the thread that did. Blocks."""
        for done in [w.worker.commit(functools.partial(task, w.drive)) for w in self.serving()]:
            wait_for(done)

    def _debt(self) -> dict[str, int]:
        if not self.budget.limited:  # A command that opens the store must not refill the budget.
            return {}
        debt_bytes, since_s = self.budget.state()
        return {"debt_bytes": debt_bytes, "debt_ns": to_ns(since_s)}

    def _mark_clean(self, drive: Drive) -> None:
        """Saves recency, and tells fsck that no page can be torn."""
        if drive.failure:
            return
        try:
            drive.allocator.drop_stale_copies()
            while drive.commit(4096):
                pass
            drive.update(clean=not drive.allocator.writing_count, **self._debt())
        except OSError as error:  # Only recency is lost: the flush came first.
            logger.warning("kvflash: cannot mark %s as closed: %s", drive.name, error.strerror)


def _bytes_per_day(budget: int | str | None, drives: list[Drive]) -> int | None:
    """A rating counts for the whole of each raw device or file system that the store is on."""
    if not isinstance(budget, str):
        return budget
    sizes: dict[object, int] = {}
    for device in (drive.device for drive in drives):
        if device.raw:
            sizes[device.path] = device.size()
        else:
            sizes[device.path.stat().st_dev] = shutil.disk_usage(device.path).total
    return int(float(budget.removesuffix("dwpd")) * sum(sizes.values()))


def _out_of_service(drive: Drive) -> str:
    return (
        f"{drive.name} is out of service ({drive.failure or 'closed'}), "
        "so what was last written to it may be lost"
    )
