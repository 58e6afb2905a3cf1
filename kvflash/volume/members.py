"""Which drives make up a store, and which of them can be trusted. It reads no drive.

Each superblock has a table of the store's members. `present` is always the superblocks of the
drives at hand. A member is fenced if it missed deletions that no log holds.
"""

import dataclasses
import hashlib
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvflash.core.errors import NotAStoreError
from kvflash.log.layout import UNCLAIMED, Member, Superblock

_MAX_REMEMBERED = 96  # Half of what a superblock could list, which leaves it room for the paths.


def check_one_store(drives: Mapping[str, Superblock]) -> None:
    for (one, first), (other, second) in itertools.combinations(drives.items(), 2):
        if first.store_id != second.store_id and UNCLAIMED not in (first.store_id, second.store_id):
            raise NotAStoreError(f"{one} and {other} are of different stores")
        if first.drive_id == second.drive_id:
            raise NotAStoreError(f"{one} and {other} are copies of one drive")


def latest(present: Sequence[Superblock]) -> Superblock:
    """The drive that was opened last, which knows the store's capacity and the shares."""
    # Where a removal was interrupted, a drive that has already recorded it counts.
    return max(present, key=lambda drive: (drive.epoch, len(_fenced_by(drive))))


def returning(present: Sequence[Superblock]) -> set[int]:
    """The ids of the drives that missed an open, or that failed before the last one was closed."""
    last = max(((drive.epoch, drive.clean) for drive in present), default=None)
    return {drive.drive_id for drive in present if (drive.epoch, drive.clean) != last}


def is_old_copy(drive: Superblock, present: Sequence[Superblock]) -> bool:
    """Whether the others have seen this drive take deletions that it no longer shows."""
    return drive.revision < known_revision(drive.drive_id, present)


def known_revision(drive_id: int, present: Sequence[Superblock]) -> int:
    records = (member for drive in present for member in drive.members)
    return max((member.revision for member in records if member.drive_id == drive_id), default=0)


def is_stale(drive: Superblock, present: Sequence[Superblock]) -> bool:
    """Whether it may hold blocks that were deleted, and no log says which."""
    if drive.store_id == UNCLAIMED:
        return False
    if is_old_copy(drive, present):
        return True
    for other in present:
        if drive.drive_id in _fenced_by(other):
            return True
        if drive.drive_id in _known_to(other) or not _fenced_by(other):
            continue
        # `other` was away when `drive` joined, so it could not fence `drive` by id. But it has
        # fenced a drive that `drive` served beside, so `drive` missed the same deletions.
        if _fenced_by(other) & _in_step_with(drive):
            return True
        # `drive` has fenced `other`, and `other` has fenced someone: they took deletions apart.
        # Only a third drive that is in step with `other` and knows `drive` can clear it.
        witnesses = (each for each in present if each.drive_id in _in_step_with(other))
        if other.drive_id in _fenced_by(drive) and not any(
            drive.drive_id in _known_to(witness) for witness in witnesses
        ):
            return True
        if len(other.members) >= _MAX_REMEMBERED and drive.epoch < other.epoch:
            return True  # A full member table may have dropped its fence.
    return False


def merged_table(present: Sequence[Superblock]) -> list[Member]:
    """The latest table, and then, without a share, the drives that joined while it was away."""
    table = {member.drive_id: member for member in latest(present).members}
    for drive in sorted(present, key=lambda drive: -drive.epoch):
        for member in without_shares(drive.members):
            table.setdefault(member.drive_id, member)
    return list(table.values())


def absent_members(present: Sequence[Superblock]) -> list[Member]:
    """All other drives that these know of, fenced if they may have missed a deletion."""
    if not present:
        return []
    current = {member.drive_id: member for member in merged_table(present)}
    fenced = set[int]().union(*map(_fenced_by, present))
    for drive in present:
        if is_stale(drive, present):  # So are those that joined it while it was away.
            for other in filter(_fenced_by, present):
                fenced |= _known_to(drive) - _known_to(other)
    here = {drive.drive_id for drive in present}
    known = dict.fromkeys(member.drive_id for drive in present for member in drive.members)
    return [
        dataclasses.replace(
            current[each],
            fenced=each in fenced,
            revision=known_revision(each, present),
        )
        for each in known
        if each not in here
    ]


def count_missing(present: Sequence[Superblock]) -> int:
    """How many drives have a share of the capacity and are not among these."""
    return sum(member.capacity_bytes > 0 for member in absent_members(present))


def has_share(drive: Superblock, present: Sequence[Superblock]) -> bool:
    table = latest(present).members if present else ()
    return any(member.drive_id == drive.drive_id and member.capacity_bytes for member in table)


def mark_replaced(absent: Sequence[Member], replaced: Sequence[Member]) -> list[Member]:
    """The `replaced` lose their shares and paths, but stay listed in case they return."""
    return [
        dataclasses.replace(member, capacity_bytes=0, path=None) if member in replaced else member
        for member in absent
    ]


def without_shares(absent: Sequence[Member]) -> list[Member]:
    """They keep their paths: no drive takes their place, so they are still looked for there."""
    return [dataclasses.replace(member, capacity_bytes=0) for member in absent]


def member_table(table: Sequence[Member]) -> tuple[Member, ...]:
    """If the table is full, it drops the drives that were replaced longest ago."""
    return tuple(sorted(table, key=lambda member: member.capacity_bytes > 0)[-_MAX_REMEMBERED:])


def retire_all_but(table: Sequence[Member], staying: set[int]) -> list[Member]:
    """The others lose their shares, and nothing is remembered for their return."""
    return [m if m.drive_id in staying else Member(m.drive_id, 0, fenced=True) for m in table]


def mark_removed(table: Sequence[Member], paths: Sequence[Path]) -> list[Member]:
    """Records removed paths, so that an engine that still lists one makes no new drive there."""
    return [*unmark_removed(table, paths), *map(_removal_mark, map(os.path.realpath, paths))]


def unmark_removed(table: Sequence[Member], paths: Sequence[Path]) -> list[Member]:
    marks = set(map(_removal_mark, map(os.path.realpath, paths)))
    return [member for member in table if member not in marks]


def was_removed(path: Path | str, present: Sequence[Superblock], is_real: bool = False) -> bool:
    """With `is_real`, the path is not resolved again, which could hang on a dead drive."""
    mark = _removal_mark(str(path) if is_real else os.path.realpath(path))
    return bool(present) and mark in latest(present).members


def _removal_mark(real_path: str) -> Member:
    """A table entry for a removed path. It has the form of a replaced drive that never returns."""
    digest = hashlib.sha256(b"kvflash/removed/" + os.fsencode(real_path)).digest()
    return Member(int.from_bytes(digest[:8], "little"), 0, fenced=True)


def _fenced_by(drive: Superblock) -> set[int]:
    return {member.drive_id for member in drive.members if member.fenced}


def _in_step_with(drive: Superblock) -> set[int]:
    return {member.drive_id for member in drive.members if not member.fenced}


def _known_to(drive: Superblock) -> set[int]:
    return {drive.drive_id, *(member.drive_id for member in drive.members)}
