"""Which drives make up a store, which of them can be trusted, and what share each gets. No I/O."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from kvflash.core.errors import NotAStoreError
from kvflash.log.layout import MOST_MEMBERS, UNCLAIMED, Member, Superblock


def check_one_store(drives: Mapping[str, Superblock]) -> None:
    for (one, first), (other, second) in itertools.combinations(drives.items(), 2):
        if first.store_id != second.store_id and UNCLAIMED not in (first.store_id, second.store_id):
            raise NotAStoreError(f"{one} and {other} are of different stores")
        if first.drive_id == second.drive_id:
            raise NotAStoreError(f"{one} and {other} are copies of one drive")


def is_stale(drive: Superblock, present: Sequence[Superblock]) -> bool:
    """Whether it may hold blocks that were deleted while it was away."""
    in_step = {member.drive_id for member in drive.members if not member.barred}
    for other in present:
        barred = {member.drive_id for member in other.members if member.barred}
        known = {other.drive_id, *(member.drive_id for member in other.members)}
        # A drive cannot bar one that joined while it was away, but it bars the one that was there.
        if drive.drive_id in barred or (drive.drive_id not in known and barred & in_step):
            return True
    return False


def absent_members(present: Sequence[Superblock]) -> list[Member]:
    """All other drives that these know of. The latest to be opened knows their shares."""
    members: dict[int, Member] = {}
    latest = max(present, key=lambda drive: drive.epoch, default=None)
    for drive in present:
        for member in drive.members:
            seen = members.get(member.drive_id, Member(member.drive_id, 0))
            share = member.capacity_bytes if drive is latest else seen.capacity_bytes
            members[member.drive_id] = Member(member.drive_id, share, seen.barred or member.barred)
    for drive in present:
        members.pop(drive.drive_id, None)
    return list(members.values())


def replace_members(absent: Sequence[Member], count: int) -> list[Member]:
    """The first `count` that have a share lose it. They are remembered in case they return."""
    replaced = [member.drive_id for member in absent if member.capacity_bytes][:count]
    return [
        dataclasses.replace(member, capacity_bytes=0) if member.drive_id in replaced else member
        for member in absent
    ]


def member_table(present: Sequence[Superblock], absent: Sequence[Member]) -> tuple[Member, ...]:
    """Where there are too many, the longest replaced are forgotten."""
    here = [Member(drive.drive_id, drive.capacity_bytes) for drive in present]
    others = sorted(absent, key=lambda member: member.capacity_bytes > 0)
    return tuple([*others, *here][-MOST_MEMBERS:])


def split_evenly(total_bytes: int, limits: Sequence[int]) -> list[int]:
    """Equal shares, except that those with less room leave more to the others."""
    shares = [0] * len(limits)
    order = sorted(range(len(limits)), key=limits.__getitem__)
    for done, number in enumerate(order):
        shares[number] = min(limits[number], total_bytes // (len(limits) - done))
        total_bytes -= shares[number]
    return shares
