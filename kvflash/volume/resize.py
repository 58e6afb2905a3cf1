"""Giving a drive another capacity, and keeping its promised and most recently used blocks.

Every step leaves a drive that opens, so a crash at most leaves the old capacity in force.
"""

import contextlib
import dataclasses
import itertools
import time

from kvflash import _native
from kvflash.core.errors import CapacityError, StoreInUseError
from kvflash.io.device import Device, Opener
from kvflash.log import files
from kvflash.log.drive import Drive
from kvflash.log.layout import Geometry, Superblock
from kvflash.log.reclaimer import Headroom, Reclaimer
from kvflash.log.superblock import format_segments, write_copies
from kvflash.policy.tier import Tier, to_ns
from kvflash.volume.options import Options


def resize(
    opener: Opener,
    device: Device,
    superblock: Superblock,
    capacity_bytes: int,
    options: Options,
) -> tuple[Device, Superblock]:
    """May close `device` and return another. Blocks."""
    wait_for_writers(device, opener.deadline_s)
    old_bytes = superblock.capacity_bytes
    if _keeps_segment_size(superblock, capacity_bytes):
        return device, _resize_in_place(device, superblock, capacity_bytes, options)
    # The segments are of the wrong size by far, so the blocks go to a new file. The two files
    # together stay within the larger capacity, wherever that loses no block.
    if old_bytes >= 2 * capacity_bytes:
        superblock = _resize_in_place(device, superblock, old_bytes - capacity_bytes, options)
    first_bytes = capacity_bytes - old_bytes if capacity_bytes >= 2 * old_bytes else capacity_bytes
    geometry = Geometry.plan(first_bytes, Geometry.plan(capacity_bytes))
    target = dataclasses.replace(superblock, capacity_bytes=first_bytes, geometry=geometry)
    with contextlib.ExitStack() as undo:
        draft = opener.open(device.path.with_name(files.DRAFT_NAME), create=True)
        undo.callback(draft.close)
        undo.callback(draft.path.unlink, missing_ok=True)
        target = _copy(device, superblock, draft, files.write_draft(draft, target), options)
        files.publish_draft(draft)
        device.close()
        target = _resize_in_place(draft, target, capacity_bytes, options)
        undo.pop_all()
    return draft, target


def geometry_after(superblock: Superblock, capacity_bytes: int) -> Geometry:
    same = _keeps_segment_size(superblock, capacity_bytes)
    return Geometry.plan(capacity_bytes, superblock.geometry if same else None)


def pin_promised(index: _native.Index, options: Options) -> _native.Pin:
    """Pins the kept blocks of a restored index. In a `with`, the result pins `options.pinned`."""
    index.resume(to_ns(options.clock()))
    return _native.Pin(index, _native.Chain(options.pinned))


def start_moving(source: Drive, target: Drive, keep_bytes: int) -> tuple[Tier, Reclaimer]:
    """Marks the coldest blocks as evictable until the rest fit `keep_bytes`.

    The store is closed, so the reclaimer has no copy budget.
    """
    tier = Tier(source.index, keep_bytes, time.time)
    tier.make_room(0)
    unlimited = itertools.count(0, 1 << 40).__next__
    return tier, Reclaimer(target, tier, source.device.queue, unlimited)


def free_room_for(
    keys: list[bytes], drive: Drive, tier: Tier, reclaimer: Reclaimer, headroom: Headroom
) -> bool:
    """One step of eviction and compaction. False once the blocks fit, or if it is stuck."""
    payload_bytes = drive.geometry.payload_bytes
    needed = drive.padded_bytes(keys) // payload_bytes + 2
    if (lacking := needed + headroom.reserve - drive.allocator.free_count) <= 0:
        return False
    emptied = reclaimer.empty(lacking + headroom.ahead, headroom.reserve)
    return _free_empty(drive) or emptied or tier.mark_victims(payload_bytes)


def wait_for_writers(device: Device, timeout_s: float) -> None:
    """Waits for clients' writes, which could land past the new end or on its superblock."""
    give_up = time.monotonic() + timeout_s
    while device.locked_ranges():
        if time.monotonic() > give_up:
            raise StoreInUseError(
                f"{device.path.parent} cannot be resized while a stopped process has a write to "
                "it under way; let that process go on, or end it"
            )
        time.sleep(0.02)


def _keeps_segment_size(superblock: Superblock, capacity_bytes: int) -> bool:
    ratio = Geometry.plan(capacity_bytes).segment_pages / superblock.geometry.segment_pages
    return 1 / 3 < ratio < 4


def _resize_in_place(
    device: Device, superblock: Superblock, capacity_bytes: int, options: Options
) -> Superblock:
    old_count = superblock.geometry.segment_count
    planned = Geometry.plan(capacity_bytes, superblock.geometry)
    geometry = files.reserve_within(device, planned, capacity_bytes)
    resized = dataclasses.replace(superblock, capacity_bytes=capacity_bytes, geometry=geometry)
    if geometry.segment_count < old_count:
        drive = Drive(device, superblock, _native.Index())
        with _recover(drive, options):
            _evacuate(drive, geometry)
        resized = write_copies(device, resized)
        device.resize(geometry.file_bytes)
    else:
        format_segments(device, resized, old_count)
    return write_copies(device, resized)


def _evacuate(drive: Drive, geometry: Geometry) -> None:
    """Empties the segments past the end of `geometry`."""
    superblock, headroom = drive.superblock, Headroom.plan(geometry)
    tier, reclaimer = start_moving(drive, drive, headroom.keep_bytes)
    allocator = drive.allocator
    allocator.confine(geometry.segment_count)
    if allocator.free_count < headroom.reserve:
        # Compaction needs free segments to begin with, and they may all lie past the new end.
        cheapest = allocator.cheapest(headroom.reserve)
        allocator.confine(superblock.geometry.segment_count)
        for segment, _ in cheapest:
            reclaimer.move(_evict_marked(drive, segment, reclaimer))
        _free_empty(drive)
        allocator.confine(geometry.segment_count)
    for segment in range(geometry.segment_count, superblock.geometry.segment_count):
        while live := _evict_marked(drive, segment, reclaimer):
            if not (free_room_for(live, drive, tier, reclaimer, headroom) or reclaimer.move(live)):
                _check_unpromised(drive, live)
                reclaimer.drop(live)
    _free_empty(drive)


def _copy(
    device: Device,
    superblock: Superblock,
    draft: Device,
    target: Superblock,
    options: Options,
) -> Superblock:
    index = _native.Index()
    old, new = Drive(device, superblock, index), Drive(draft, target, index)
    segments = range(superblock.geometry.segment_count)
    with _recover(old, options):
        _, reclaimer = start_moving(old, new, Headroom.plan(target.geometry).keep_bytes)
        promised = _promised(old)
        for segment in segments:  # These go first, in case room runs out.
            reclaimer.move([key for key in old.allocator.residents(segment)[0] if key in promised])
        _check_unpromised(old, [k for each in segments for k in old.allocator.residents(each)[0]])
        for segment in segments:
            reclaimer.move(old.allocator.residents(segment)[0])
    new.commit()
    return new.superblock


def _promised(drive: Drive) -> set[bytes]:
    hidden = {key for _, key, _ in drive.index.internal_records()}
    return hidden.union(filter(drive.index.is_pinned, drive.block_keys()))


def _check_unpromised(drive: Drive, keys: list[bytes]) -> None:
    """Raises if a promised block is among those to be dropped. The drive keeps its old size."""
    if keys and not _promised(drive).isdisjoint(keys):
        raise CapacityError(
            f"{drive.name} would have no room for its pinned blocks, kept blocks and quotas; "
            "release some first, or give the store a larger capacity"
        )


def _recover(drive: Drive, options: Options) -> _native.Pin:
    drive.recover(repair=True)
    drive.index.finish_restore()
    drive.commit()
    return pin_promised(drive.index, options)


def _evict_marked(drive: Drive, segment: int, reclaimer: Reclaimer) -> list[bytes]:
    live, evictable = drive.allocator.residents(segment)
    reclaimer.drop(evictable)
    return live


def _free_empty(drive: Drive) -> bool:
    """Frees all that is empty. False if nothing had changed."""
    changed = drive.commit()
    drive.allocator.drop_stale_copies()
    return drive.commit() or changed
