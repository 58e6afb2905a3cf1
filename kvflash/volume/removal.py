"""Taking drives out of a closed store for good.

A drive's file goes before its share does, so the cap holds at every step, and an interruption
leaves a store that has a drive missing.
"""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kvflash import _native
from kvflash.core.errors import NotAStoreError
from kvflash.core.units import whole_pages
from kvflash.io.device import Device, Opener
from kvflash.log import files
from kvflash.log.drive import Drive
from kvflash.log.layout import Member
from kvflash.log.raw import format_raw, plan_raw
from kvflash.log.reclaimer import Headroom, Reclaimer
from kvflash.log.superblock import read_copies, write_copies
from kvflash.policy.tier import Tier
from kvflash.volume import members
from kvflash.volume.mount import mount
from kvflash.volume.options import VolumeOptions
from kvflash.volume.resize import wait_for_writers


def check_growable(opener: Opener, paths: Sequence[Path]) -> None:
    """Once a drive has gone, each open grows these, so a stopped writer would make it fail."""
    for path in filter(Path.is_dir, paths):
        with contextlib.closing(opener.open(path / files.LOG_NAME)) as device:
            wait_for_writers(device, opener.deadline_s)


def move_blocks(options: VolumeOptions, leaving: Sequence[Path]) -> None:
    """Copies their most recently used blocks to the other drives, as far as those have room."""
    with contextlib.ExitStack() as cleanup:
        index = _native.Index()
        drives, _ = mount(options, index, cleanup)
        sources = [drive for drive in drives if Path(drive.name) in leaving]
        wanted = {key for drive in sources for key in _keys_on(drive)}
        hottest = [key for key in reversed(index.coldest(len(index))) if key in wanted]
        sizes = dict(zip(hottest, _padded_sizes(index, hottest), strict=True))
        targets = [_Target(drive) for drive in drives if drive not in sources]
        for run in _runs(sizes, min(drive.geometry.payload_bytes for drive in drives)):
            target = max(targets, key=_Target.room_bytes)
            if (nbytes := sum(map(sizes.__getitem__, run))) <= target.room_bytes():
                target.take(run, nbytes)
        for target in targets:
            with target.drive.failing_on_error():
                target.drive.commit()


def destroy_drive(opener: Opener, path: Path) -> None:
    """Removes a folder's files, or formats a raw device anew. A dead drive may keep them."""
    with contextlib.suppress(NotAStoreError), _unless_dead():
        if (log := files.find_log(path)) is not None:
            with contextlib.closing(opener.open(log)) as device:
                _destroy(device)
    with _unless_dead():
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
        self._used_bytes = sum(_padded_sizes(drive.index, list(_keys_on(drive))))
        tier = Tier(drive.index, self._headroom.keep_bytes, time.time)
        self._reclaimer = Reclaimer(drive, tier, drive.device.queue, lambda: 0)

    def room_bytes(self) -> int:
        """What it can take without evicting a block of its own."""
        free = self.drive.allocator.free_count - self._headroom.reserve
        room = min(
            free * self.drive.geometry.payload_bytes, self._headroom.keep_bytes - self._used_bytes
        )
        return 0 if self.drive.failure else room

    def take(self, keys: list[bytes], nbytes: int) -> None:
        self._reclaimer.move(keys)
        self._used_bytes += nbytes


def _keys_on(drive: Drive) -> Iterator[bytes]:
    for segment in range(drive.geometry.segment_count):
        yield from drive.allocator.starting_in(segment).to_list()


def _padded_sizes(index: _native.Index, keys: list[bytes]) -> list[int]:
    return [whole_pages(index.size_of(key) or 0) for key in keys]


def _runs(sizes: dict[bytes, int], run_bytes: int) -> Iterator[list[bytes]]:
    totals = zip(sizes, itertools.accumulate(sizes.values()), strict=True)
    for _, run in itertools.groupby(totals, lambda pair: pair[1] // run_bytes):
        yield [key for key, _ in run]


def _destroy(device: Device) -> None:
    if device.raw:
        superblock = read_copies(device).current  # It raises for a device with other data.
        format_raw(device, plan_raw(device, superblock.capacity_bytes, force=True))
    else:
        device.path.unlink()
        device.resize(0)  # A stopped client may have it open, which would keep its space taken.


@contextlib.contextmanager
def _unless_dead() -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except OSError:
        pass
