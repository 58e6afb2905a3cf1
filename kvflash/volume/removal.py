"""Taking drives out of a closed store for good.

A drive's file goes before its share does, so the cap holds at every step, and an interruption
leaves a store that has a drive missing.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kvflash import _native
from kvflash.core.errors import CapacityError, DriveError, NotAStoreError
from kvflash.io.device import Device, Opener
from kvflash.log import files
from kvflash.log.drive import Drive
from kvflash.log.layout import Member
from kvflash.log.raw import format_raw, plan_raw
from kvflash.log.reclaimer import Headroom
from kvflash.log.superblock import read_copies, write_copies
from kvflash.volume import members
from kvflash.volume.mount import mount
from kvflash.volume.options import Options
from kvflash.volume.promises import check_drives, promised_keys, promised_room, record_bytes
from kvflash.volume.resize import free_room_for, pin_promised, start_moving, wait_for_writers


def check_growable(opener: Opener, paths: Sequence[Path]) -> None:
    """Raises if a stopped writer keeps these from growing, as they must after a removal."""
    for path in filter(Path.is_dir, paths):
        with contextlib.closing(opener.open(path / files.LOG_NAME)) as device:
            wait_for_writers(device, opener.deadline_s)


def move_blocks(options: Options, leaving: Sequence[Path]) -> None:
    """Copies the blocks of the `leaving` drives to the others.

    Pinned and kept blocks all move, and evict others if need be, or it raises `CapacityError`.
    The rest follow, the most recently used first, as far as there is free room.
    """
    with contextlib.ExitStack() as cleanup:
        index = _native.Index()
        drives, _ = mount(options, index, cleanup)
        check_drives(options, {Path(d.name): (d.device, d.superblock) for d in drives}, {}, leaving)
        cleanup.enter_context(pin_promised(index, options))
        sources = [drive for drive in drives if Path(drive.name) in leaving]
        targets = [_Target(drive) for drive in drives if drive not in sources]
        wanted = {key for drive in sources for key in drive.block_keys()}
        promised = [key for drive in sources for key in promised_keys(drive)]
        wanted.difference_update(promised)
        hottest = [key for key in reversed(index.coldest(len(index))) if key in wanted]
        for run in _runs(drives, promised):
            max(targets, key=lambda target: target.promised_room_bytes).take_promised(run)
        for run in _runs(drives, hottest):
            max(targets, key=_Target.room_bytes).offer(run)
        for target in targets:
            with target.drive.failing_on_error():
                target.drive.commit()
            if promised and target.drive.failure:
                raise DriveError(f"{target.drive.name} has failed: {target.drive.failure}")


def destroy_drive(opener: Opener, path: Path) -> None:
    """Removes a folder's files, or formats a raw device anew. On a dead drive that may fail."""
    with contextlib.suppress(NotAStoreError), _ignoring_io_errors():
        if (log := files.find_log(path)) is not None:
            with contextlib.closing(opener.open(log)) as device:
                _destroy(device)
    with _ignoring_io_errors():
        for file in path.iterdir():
            if file.name.startswith(files.LEFTOVERS):
                file.unlink(missing_ok=True)
        files.sync_directory(path)


def edit_members(
    opener: Opener, paths: Sequence[Path], edit: Callable[[Sequence[Member]], Sequence[Member]]
) -> None:
    """Changes the member table of each of these drives, durably."""
    with contextlib.ExitStack() as cleanup:
        logs = filter(None, map(files.find_log, paths))
        devices = [cleanup.enter_context(contextlib.closing(opener.open(log))) for log in logs]
        for device in devices:
            superblock = read_copies(device).current
            table = members.member_table(edit(superblock.members))
            if set(table) != set(superblock.members):
                write_copies(device, dataclasses.replace(superblock, members=table))


class _Target:
    def __init__(self, drive: Drive) -> None:
        self.drive = drive
        self._headroom = Headroom.plan(drive.geometry)
        own = set(drive.block_keys())
        self._used_bytes = drive.padded_bytes(own) + record_bytes(drive)
        promised_bytes = drive.padded_bytes(promised_keys(drive)) + record_bytes(drive)
        self.promised_room_bytes = promised_room(drive.geometry) - promised_bytes
        coldest = drive.index.coldest(len(drive.index))
        self._victims = (k for k in coldest if k in own and not drive.index.is_pinned(k))
        # With no limit here, since `take_promised` marks what must go.
        self._tier, self._reclaimer = start_moving(drive, drive, 1 << 62)

    def room_bytes(self) -> int:
        """What it can take without evicting a block of its own."""
        free = self.drive.allocator.free_count - self._headroom.reserve
        room = min(
            free * self.drive.geometry.payload_bytes, self._headroom.keep_bytes - self._used_bytes
        )
        return 0 if self.drive.failure else room

    def offer(self, keys: list[bytes]) -> None:
        if (nbytes := self.drive.padded_bytes(keys)) <= self.room_bytes():
            self._reclaimer.move(keys)
            self._used_bytes += nbytes

    def take_promised(self, keys: list[bytes]) -> None:
        drive, nbytes = self.drive, self.drive.padded_bytes(keys)
        self._used_bytes += nbytes
        self.promised_room_bytes -= nbytes
        while self._used_bytes > self._headroom.keep_bytes and (key := next(self._victims, None)):
            self._used_bytes -= drive.padded_bytes([key])
            drive.index.mark_evictable(_native.Chain([key]))
        while free_room_for(keys, drive, self._tier, self._reclaimer, self._headroom):
            pass
        # A block that fails its checksum on the way has left the index.
        if self._reclaimer.move(keys) < len(drive.index.present(_native.Chain(keys))):
            raise CapacityError(
                f"{drive.name} cannot take the pinned and kept blocks; release some first"
            )


def _runs(drives: Sequence[Drive], keys: list[bytes]) -> Iterator[list[bytes]]:
    """Cuts `keys` into runs of about one segment each."""
    run_bytes = min(drive.geometry.payload_bytes for drive in drives)
    totals = itertools.accumulate([drives[0].padded_bytes([key]) for key in keys])
    for _, run in itertools.groupby(zip(keys, totals, strict=True), lambda p: p[1] // run_bytes):
        yield [key for key, _ in run]


def _destroy(device: Device) -> None:
    if device.raw:
        superblock = read_copies(device).current  # It raises for a device with other data.
        format_raw(device, plan_raw(device, superblock.capacity_bytes, force=True))
    else:
        device.path.unlink()
        device.resize(0)  # A stopped client may have it open, which would keep its space taken.


@contextlib.contextmanager
def _ignoring_io_errors() -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except OSError:
        pass
