"""Giving a drive another capacity, and keeping its most recently used blocks.

Every step leaves a drive that opens, so a crash at most leaves the old capacity in force.
"""

import contextlib
import dataclasses
import itertools
import time

from kvflash import _native
from kvflash.core.errors import StoreInUseError
from kvflash.core.units import whole_pages
from kvflash.io.device import Device, Opener
from kvflash.log import files
from kvflash.log.drive import Drive
from kvflash.log.layout import Geometry, Superblock
from kvflash.log.reclaimer import Headroom, Reclaimer
from kvflash.log.superblock import format_segments, write_copies
from kvflash.policy.tier import Tier


def resize(
    opener: Opener, device: Device, superblock: Superblock, capacity_bytes: int
) -> tuple[Device, Superblock]:
    """May close `device` and return another. Blocks."""
    wait_for_writers(device, opener.deadline_s)
    old_bytes = superblock.capacity_bytes
    misfit = Geometry.plan(capacity_bytes).segment_pages / superblock.geometry.segment_pages
    if 1 / 3 < misfit < 4:
        return device, _resize_in_place(device, superblock, capacity_bytes)
    # The segments are of the wrong size by far, so the blocks go to a new file. The two files
    # together stay within the larger capacity, wherever that loses no block.
    if old_bytes >= 2 * capacity_bytes:
        superblock = _resize_in_place(device, superblock, old_bytes - capacity_bytes)
    first_bytes = capacity_bytes - old_bytes if capacity_bytes >= 2 * old_bytes else capacity_bytes
    geometry = Geometry.plan(first_bytes, Geometry.plan(capacity_bytes).segment_pages)
    target = dataclasses.replace(superblock, capacity_bytes=first_bytes, geometry=geometry)
    with contextlib.ExitStack() as undo:
        draft = opener.open(device.path.with_name(files.DRAFT_NAME), create=True)
        undo.callback(draft.close)
        undo.callback(draft.path.unlink, missing_ok=True)
        target = _copy(device, superblock, draft, files.write_draft(draft, target))
        files.publish_draft(draft)
        device.close()
        target = _resize_in_place(draft, target, capacity_bytes)
        undo.pop_all()
    return draft, target


def wait_for_writers(device: Device, timeout_s: float) -> None:
    """A late write could land past the new end of the file, or on its superblock."""
    give_up = time.monotonic() + timeout_s
    while device.locked_ranges():
        if time.monotonic() > give_up:
            raise StoreInUseError(
                f"{device.path.parent} cannot be resized while a stopped process has a write to "
                "it under way; let that process go on, or end it"
            )
        time.sleep(0.02)


def _resize_in_place(device: Device, superblock: Superblock, capacity_bytes: int) -> Superblock:
    old_count = superblock.geometry.segment_count
    planned = Geometry.plan(capacity_bytes, superblock.geometry.segment_pages)
    geometry = files.reserve_within(device, planned, capacity_bytes)
    resized = dataclasses.replace(superblock, capacity_bytes=capacity_bytes, geometry=geometry)
    if geometry.segment_count < old_count:
        _evacuate(device, superblock, geometry)
        resized = write_copies(device, resized)
        device.resize(geometry.file_bytes)
    else:
        format_segments(device, resized, old_count)
    return write_copies(device, resized)


def _evacuate(device: Device, superblock: Superblock, geometry: Geometry) -> None:
    """Empties the segments past the end of `geometry`."""
    drive = Drive(device, superblock, _native.Index())
    headroom = Headroom.plan(geometry)
    tier, reclaimer = _recover(drive, drive, headroom)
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
        while kept := _evict_marked(drive, segment, reclaimer):
            needed = sum(map(whole_pages, map(tier.size, kept))) // geometry.payload_bytes + 2
            if (lacking := needed + headroom.reserve - allocator.free_count) <= 0:
                progress = reclaimer.move(kept) > 0
            else:
                progress = reclaimer.empty(lacking + headroom.ahead, headroom.reserve)
                progress = (
                    _free_empty(drive) or progress or tier.mark_victims(geometry.payload_bytes)
                )
            if not progress:
                reclaimer.drop(kept)
    _free_empty(drive)


def _copy(device: Device, superblock: Superblock, draft: Device, target: Superblock) -> Superblock:
    index = _native.Index()
    old, new = Drive(device, superblock, index), Drive(draft, target, index)
    _, reclaimer = _recover(old, new, Headroom.plan(target.geometry))
    for segment in range(superblock.geometry.segment_count):
        kept = old.allocator.residents(segment)[0]
        reclaimer.move(kept)
    new.commit()
    return new.superblock


def _recover(source: Drive, target: Drive, headroom: Headroom) -> tuple[Tier, Reclaimer]:
    """Reads `source`, and marks its coldest blocks as evictable until the rest fit."""
    source.recover(repair=True)
    source.index.finish_restore()
    source.commit()
    tier = Tier(source.index, headroom.keep_bytes, time.time)
    tier.make_room(0)
    unlimited = itertools.count(0, 1 << 40).__next__
    return tier, Reclaimer(target, tier, source.device.queue, unlimited)


def _evict_marked(drive: Drive, segment: int, reclaimer: Reclaimer) -> list[bytes]:
    kept, evictable = drive.allocator.residents(segment)
    reclaimer.drop(evictable)
    return kept


def _free_empty(drive: Drive) -> bool:
    """Frees all that is empty. False if nothing had changed."""
    changed = drive.commit()
    drive.allocator.drop_stale_copies()
    return drive.commit() or changed
