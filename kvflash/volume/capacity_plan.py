"""How a store's capacity is shared among its drives. It looks at free space and writes nothing."""

import contextlib
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvflash.core.errors import CapacityError
from kvflash.core.units import GIB, format_size
from kvflash.log import files
from kvflash.log.layout import MIN_CAPACITY_BYTES, UNCLAIMED, Member, Superblock
from kvflash.volume import members
from kvflash.volume.options import Options

DEFAULT_CAPACITY_BYTES = 10 * GIB


@dataclass(frozen=True)
class Shares:
    total_bytes: int
    absent: list[Member]
    """The members that are away, with the shares that they keep."""
    directories: dict[Path, int] = field(default_factory=dict)


class NoRoomToJoinError(CapacityError):
    """The new directories cannot take the share that is free. The store can open without them."""


def plan_shares(
    options: Options, found: Mapping[Path, Superblock], raw: Collection[Path], new: Sequence[Path]
) -> Shares:
    """Drives keep their shares, unless the capacity changes or one that joins needs room.

    Only a drive in `options.add` takes the share of one that is absent. `raw` are the paths in
    `found` that are raw devices, and `new` the directories that are to get a drive.
    """
    held = {path: drive.capacity_bytes for path, drive in found.items() if path not in raw}
    failed_count = len(set(options.paths).difference(found, new))
    claimed = {path: drive for path, drive in found.items() if drive.store_id != UNCLAIMED}
    absent = members.absent_members(list(found.values()))
    # A path that failed is still its drive's, so no other drive takes that share.
    vacant = sum(member.capacity_bytes > 0 for member in absent) - failed_count
    replacing = [path for path in new if path in options.add]
    replacing += [path for path in found if _may_replace(path, found, options.add)]
    # The first to be replaced is one that was at a joining path, the last one whose path is given.
    dead = sorted(
        (member for member in absent if member.capacity_bytes),
        key=lambda member: (member.path not in replacing, member.path in options.paths),
    )
    absent = members.mark_replaced(absent, dead[: max(0, min(len(replacing), vacant))])
    asked, raw_bytes = options.capacity_bytes, sum(found[path].capacity_bytes for path in raw)
    if not held and not new:
        return _plan_raw(options, raw_bytes, absent)

    total = asked or raw_bytes + DEFAULT_CAPACITY_BYTES
    if claimed:
        total = members.latest(list(claimed.values())).store_capacity_bytes
    if resizing := asked not in (None, total):
        if not options.resize:
            raise CapacityError(
                f"{next(iter(claimed))} has a capacity of {format_size(total)} ({total} bytes); "
                "leave capacity out, or pass resize=True to change it"
            )
        total, absent = asked or 0, members.without_shares(absent)
    spare = total - raw_bytes - _shares_of(absent)
    left, fair = spare - sum(held.values()), len(new) * spare // (len(held) + len(new))
    if left > 0 and not (new or resizing or failed_count):
        # A resize was interrupted after a drive had shrunk, and the old capacity still counts.
        with contextlib.suppress(CapacityError):
            return Shares(total, absent, _split(spare, held))
    if claimed and not resizing and left >= max(fair // 2, len(new) * MIN_CAPACITY_BYTES):
        try:
            return Shares(total, absent, held | _split(left, dict.fromkeys(new, 0)))
        except CapacityError as error:
            # A new path may be the bare mount point of an absent drive, and must not be filled up.
            if not options.resize:
                raise NoRoomToJoinError(
                    f"{', '.join(map(str, new))} cannot take a share of {format_size(left)}; "
                    "resize=True shares the capacity out anew"
                ) from error
    return Shares(total, absent, _split(spare, held | dict.fromkeys(new, 0)))


def _may_replace(path: Path, found: Mapping[Path, Superblock], add: Sequence[Path]) -> bool:
    drive, present = found[path], list(found.values())
    # An open that was interrupted may have wiped or made it, and not yet have given it its share.
    is_unfinished = drive.store_id != UNCLAIMED and drive.epoch == members.latest(present).epoch
    return not members.has_share(drive, present) and (path in add or is_unfinished)


def _plan_raw(options: Options, raw_bytes: int, absent: list[Member]) -> Shares:
    """Raw devices have the size that they were formatted with."""
    if options.resize and options.capacity_bytes == raw_bytes:
        absent = members.without_shares(absent)
    total = raw_bytes + _shares_of(absent)
    if options.capacity_bytes not in (None, total):
        raise CapacityError(
            f"these raw devices have a capacity of {format_size(total)} ({total} bytes); "
            "leave capacity out, or format them again"
        )
    return Shares(total, absent)


def _shares_of(absent: Sequence[Member]) -> int:
    return sum(member.capacity_bytes for member in absent)


def _split(total_bytes: int, held: dict[Path, int]) -> dict[Path, int]:
    """Shares for directories that now hold these bytes. Some may be on one file system."""
    systems = {path: os.stat(files.nearest_existing(path)).st_dev for path in held}
    sharers, own = Counter(systems.values()), Counter[int]()
    for path, nbytes in held.items():
        own[systems[path]] += nbytes
    limits = [(files.free_bytes(p) + own[s]) // sharers[s] for p, s in systems.items()]
    if held and sum(limits) < total_bytes:
        raise files.no_space(list(held), total_bytes, sum(limits))
    shares = dict(zip(held, _split_evenly(total_bytes, limits), strict=True))
    for (path, share), limit in zip(shares.items(), limits, strict=True):
        if share < MIN_CAPACITY_BYTES:
            full = limit < MIN_CAPACITY_BYTES
            raise CapacityError(
                f"{path} would get {format_size(max(0, share))} of the capacity, and a drive "
                f"needs {format_size(MIN_CAPACITY_BYTES)}; "
                + ("its file system is full" if full else "pass a larger capacity")
            )
    return shares


def _split_evenly(total_bytes: int, limits: Sequence[int]) -> list[int]:
    """Equal shares, except that those with less room leave more to the others."""
    shares = [0] * len(limits)
    order = sorted(range(len(limits)), key=limits.__getitem__)
    for done, number in enumerate(order):
        shares[number] = min(limits[number], total_bytes // (len(limits) - done))
        total_bytes -= shares[number]
    return shares
