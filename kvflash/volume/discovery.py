"""Finding all of a store's drives from any one of them. It takes no lock and writes nothing.

Every drive records where each member was last opened. Such a path is only a hint: it counts if a
drive of this store lies there, or nothing at all. A copy of a store records the original's paths,
so they are followed only from a drive that is known not to be a copy.
"""

import contextlib
import errno
import functools
import hashlib
import os
import time
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass, field
from pathlib import Path

from kvflash.core.errors import Error
from kvflash.io.device import Opener
from kvflash.io.waiting import start_thread
from kvflash.log import files
from kvflash.log.layout import UNCLAIMED, Member, Superblock
from kvflash.log.superblock import read_copies
from kvflash.volume import members


@dataclass
class Probe:
    """What lies at a path. With neither a superblock nor an error, a drive could be made there."""

    path: Path
    real_path: str
    node: tuple[int, int] | None = None
    """The same for two names of one folder or device, also through a bind mount."""
    folder_id: int = 0
    superblock: Superblock | None = None
    error: Exception | None = None

    @property
    def hangs(self) -> bool:
        return isinstance(self.error, TimeoutError)

    @property
    def is_foreign(self) -> bool:
        """Whether it holds something that is no drive, or that this user may not read."""
        return isinstance(self.error, Error | PermissionError)

    def is_at(self, other: "Probe") -> bool:
        return self.real_path == other.real_path or bool(self.node and self.node == other.node)


@dataclass
class Discovery:
    drives: dict[Path, Probe] = field(default_factory=dict)
    """In the store's order, by recorded path. A probe has the caller's name for it, if any."""
    is_original: bool = False
    """Whether the paths that the drives record are this store's, and not those of its source."""


def store_paths(given: Sequence[Path], deadline_s: float) -> tuple[Path, ...]:
    """All paths of the store that `given` lead to, in the store's own order and spelling.

    Members that are absent now are included, unless their path holds something else. Paths that
    were removed from the store are left out. Other given paths come last, so for a new store the
    result is `given`. The store may be open, and a drive that hangs costs at most `deadline_s`.
    """
    return tuple(discover(given, deadline_s).drives)


def discover(given: Sequence[Path], deadline_s: float, grace_s: float = 0.0) -> Discovery:
    """`grace_s` is how much longer than `deadline_s` the search as a whole may take."""
    search, give_up = _Search(given, deadline_s), time.monotonic() + deadline_s + grace_s
    while True:
        # Each answer may name more paths, so the search is run again with what is known by then.
        waiting = [probe for probe in search.probes.values() if not probe.done()]
        count, found = len(search.probes), search.run()
        if len(search.probes) > count:
            continue
        if not waiting or (left_s := give_up - time.monotonic()) <= 0:
            return found
        futures.wait(waiting, left_s, futures.FIRST_COMPLETED)


def probe_path(opener: Opener, path: Path) -> Probe:
    """Blocks, and on a file system that hangs it may do so for longer than the deadline."""
    probe = Probe(path, str(path))
    try:
        probe.real_path = os.path.realpath(path)
        if (log := files.find_log(path)) is not None:
            status = path.stat()
            probe.node = (status.st_rdev, 0) if log == path else (status.st_dev, status.st_ino)
            probe.folder_id = folder_id(path)
            with contextlib.closing(opener.open(log)) as device:
                probe.superblock = read_copies(device).current
    except Exception as error:
        probe.error = error
    return probe


def folder_id(path: Path) -> int:
    """A number that a folder keeps when renamed or bind-mounted, and a copy lacks. 0 if raw."""
    if not path.is_dir():
        return 0
    identity = f"{os.statvfs(path).f_fsid}/{path.stat().st_ino}"
    return int.from_bytes(hashlib.sha256(identity.encode()).digest()[:8], "little")


class _Search:
    def __init__(self, given: Sequence[Path], deadline_s: float) -> None:
        self._given = given
        # The open that follows is the one to warn of a file system without O_DIRECT.
        self._opener = Opener("threads", deadline_s, False, False, {"direct"})
        self.probes: dict[Path, futures.Future[Probe]] = {}

    def run(self) -> Discovery:
        """The result so far. It starts a probe for each path that it has not met before."""
        given = list(map(self._probe, self._given))
        claimed = [(p, s) for p in given if (s := p.superblock) and s.store_id != UNCLAIMED]
        if len({superblock.store_id for _, superblock in claimed}) != 1:
            return Discovery({probe.path: probe for probe in given})
        is_original = any(self._is_original(*each) for each in claimed)
        moves = [(home, probe.path) for probe, s in claimed if (home := _recorded_path(s))]
        found = {superblock.drive_id: probe for probe, superblock in reversed(claimed)}
        present = [superblock for _, superblock in claimed]
        for _ in range(len(self.probes)):  # A drive that is found may know of later members.
            count = len(present)
            for member in members.absent_members(present):
                for probe in map(self._probe, _candidates(member, moves, is_original)):
                    drive = probe.superblock
                    if drive is None or drive.store_id != present[0].store_id:
                        continue
                    if found.keys().isdisjoint({drive.drive_id, member.drive_id}):
                        found[drive.drive_id] = probe
                        present.append(drive)
            if len(present) == count:
                break
        return Discovery(self._in_order(given, found, present, is_original), is_original)

    def _in_order(
        self,
        given: list[Probe],
        found: dict[int, Probe],
        present: list[Superblock],
        is_original: bool,
    ) -> dict[Path, Probe]:
        drives: dict[Path, Probe] = {}

        def add(path: Path, probe: Probe) -> None:
            if path not in drives and not any(map(probe.is_at, drives.values())):
                drives[path] = next(filter(probe.is_at, given), probe)

        for member in members.merged_table(present):
            home = self._probe(member.path) if member.path else None
            if probe := found.get(member.drive_id):
                if home:
                    add(home.path if home.is_at(probe) else probe.path, probe)
            elif home and is_original:
                is_gone = not (home.superblock or home.is_foreign)
                if (is_gone and member.capacity_bytes) or any(map(home.is_at, found.values())):
                    add(home.path, home)
        for probe in given:
            has_share = probe.superblock and members.has_share(probe.superblock, present)
            if has_share or not members.was_removed(probe.real_path, present, is_real=True):
                add(probe.path, probe)
        return drives

    def _is_original(self, probe: Probe, superblock: Superblock) -> bool:
        """Whether the drive is no copy: it is where it was last opened, or was moved from there."""
        if (path := _recorded_path(superblock)) is None:
            return False
        if (home := self._probe(path)).is_at(probe):
            return True
        # A snapshot of a whole file system has the same folder id, but leaves its source in place.
        has_twin = home.superblock and home.superblock.drive_id == superblock.drive_id
        return 0 != probe.folder_id == superblock.folder_id and not (has_twin or home.hangs)

    def _probe(self, path: Path) -> Probe:
        """Until its thread has answered, a path counts as one that hangs."""
        if path not in self.probes:
            look = functools.partial(probe_path, self._opener, path)
            self.probes[path] = start_thread(look, "find")
        if self.probes[path].done():
            return self.probes[path].result()
        return Probe(path, str(path), error=OSError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT)))


def _recorded_path(drive: Superblock) -> Path | None:
    return next(
        (member.path for member in drive.members if member.drive_id == drive.drive_id), None
    )


def _candidates(member: Member, moves: list[tuple[Path, Path]], is_original: bool) -> list[Path]:
    """Where the member would be if it had moved as a given drive has, and then where it was."""
    if member.path is None:
        return []
    paths = []
    for old, new in moves:
        while old.name and old.name == new.name:
            old, new = old.parent, new.parent
        if old != new and member.path.is_relative_to(old):
            paths.append(new / member.path.relative_to(old))
    return [*paths, member.path] if is_original else paths
