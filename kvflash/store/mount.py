"""From paths to recovered drives. All is checked before anything is written."""

import contextlib
import dataclasses
import logging
import os
import secrets
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvflash import _native
from kvflash.core.errors import CapacityError, Error, NotAStoreError
from kvflash.core.units import GIB, format_size
from kvflash.io.device import Device, Opener
from kvflash.log import files
from kvflash.log.drive import Drive
from kvflash.log.layout import LEAST_CAPACITY_BYTES, UNCLAIMED, Geometry, Member, Superblock
from kvflash.log.superblock import format_segments, read_copies, write_copies
from kvflash.store import members
from kvflash.store.options import Options
from kvflash.store.resize import resize

logger = logging.getLogger("kvflash")

DEFAULT_CAPACITY_BYTES = 10 * GIB


@dataclass
class _Found:
    path: Path
    device: Device
    superblock: Superblock


def mount(options: Options, index: _native.Index) -> list[Drive]:
    """Opens or makes the drives and fills `index` from them. Blocks."""
    with contextlib.ExitStack() as undo:
        drives = _Mount(options, undo).run(index)
        undo.pop_all()
        return drives


class _Mount:
    def __init__(self, options: Options, undo: contextlib.ExitStack) -> None:
        self._options = options
        self._undo = undo
        self._opener = Opener(options.ioengine, options.deadline_s)
        self._found: list[_Found] = []
        self._new: list[Path] = []
        self._failures: list[Error] = []

    def run(self, index: _native.Index) -> list[Drive]:
        for path in self._options.paths:
            with self._tolerating(path):
                self._find(path)
        if self._failures and not self._claimed():
            raise self._failures[0]
        store_id = self._store_id()
        claimed = [found.superblock for found in self._claimed()]
        joining = len(self._found) - len(claimed) + len(self._new)
        # A path that failed is still its drive's, so no new drive takes that share.
        absent = members.absent_members(claimed)
        vacant = sum(member.capacity_bytes > 0 for member in absent) - len(self._failures)
        total_bytes, shares, absent = self._plan(absent, max(0, min(joining, vacant)))

        stale = [found for found in self._claimed() if members.is_stale(found.superblock, claimed)]
        absent += [Member(found.superblock.drive_id, 0, barred=True) for found in stale]
        shared: dict[str, Any] = {
            "store_id": store_id,
            "store_capacity_bytes": total_bytes,
            "epoch": max((drive.epoch for drive in claimed), default=0) + 1,
            "members": members.member_table([found.superblock for found in self._found], absent),
            "clean": False,
        }
        self._prepare(shares, stale, shared)
        shared["members"] = members.member_table([f.superblock for f in self._found], absent)
        return self._recover(index, shared)

    def _find(self, path: Path) -> None:
        if (log := files.find_log(path)) is None:
            self._new.append(path)
            return
        device = self._opener.open(log)
        self._undo.callback(device.close)
        try:
            superblock = read_copies(device).current
            files.check_plausible(device, superblock)
        except NotAStoreError as error:
            if device.raw:
                raise NotAStoreError(f"{error}; `kvflash format` prepares a raw device") from None
            self._failures.append(error)  # Our file, but there is too little left of it.
            device.close()
            return
        self._found.append(_Found(path, device, superblock))

    def _claimed(self) -> list[_Found]:
        return [found for found in self._found if found.superblock.store_id != UNCLAIMED]

    def _store_id(self) -> bytes:
        claimed = self._claimed()
        members.check_one_store({str(found.path): found.superblock for found in claimed})
        return claimed[0].superblock.store_id if claimed else secrets.token_bytes(16)

    def _plan(
        self, absent: list[Member], replacing: int
    ) -> tuple[int, dict[Path, int], list[Member]]:
        """The store's capacity, each directory's share of it, and what absent drives keep."""
        asked, claimed = self._options.capacity_bytes, self._claimed()
        directories = {f.path: f.superblock.capacity_bytes for f in self._found if not f.device.raw}
        raw_bytes = sum(f.superblock.capacity_bytes for f in self._found if f.device.raw)
        absent = members.replace_members(absent, replacing)
        if not directories and not self._new:  # Raw devices have the size that they were given.
            total = raw_bytes + sum(member.capacity_bytes for member in absent)
            if asked not in (None, total):
                raise CapacityError(
                    f"these raw devices have a capacity of {format_size(total)} ({total} bytes); "
                    "leave capacity out, or format them again"
                )
            return total, {}, absent
        if claimed:
            total = max(claimed, key=lambda f: f.superblock.epoch).superblock.store_capacity_bytes
        else:
            total = asked or raw_bytes + DEFAULT_CAPACITY_BYTES
        if resizing := asked not in (None, total):
            if not self._options.resize:
                raise CapacityError(
                    f"{claimed[0].path} has a capacity of {format_size(total)} ({total} bytes); "
                    "leave capacity out, or pass resize=True to change it"
                )
            total, absent = asked or 0, members.replace_members(absent, len(absent))
        spare = total - raw_bytes - sum(member.capacity_bytes for member in absent)
        left = spare - sum(directories.values())
        fair = len(self._new) * spare // (len(directories) + len(self._new))
        if resizing or left < fair // 2 or left < 0:
            return total, self._split(spare, directories | dict.fromkeys(self._new, 0)), absent
        return total, directories | self._split(left, dict.fromkeys(self._new, 0)), absent

    def _split(self, total_bytes: int, held: dict[Path, int]) -> dict[Path, int]:
        """Shares for directories that now hold these bytes. Some may be on one file system."""
        systems = {path: os.stat(files.nearest_existing(path)).st_dev for path in held}
        sharers, own = Counter(systems.values()), Counter[int]()
        for path, nbytes in held.items():
            own[systems[path]] += nbytes
        limits = [(files.free_bytes(p) + own[s]) // sharers[s] for p, s in systems.items()]
        if held and sum(limits) < total_bytes:
            raise files.no_space(list(held), total_bytes, sum(limits))
        shares = dict(zip(held, members.split_evenly(total_bytes, limits), strict=True))
        for path, share in shares.items():
            if share < LEAST_CAPACITY_BYTES:
                raise CapacityError(
                    f"{path} would get {format_size(max(0, share))} of the capacity, and a drive "
                    f"needs {format_size(LEAST_CAPACITY_BYTES)}; pass a larger capacity"
                )
        return shares

    def _prepare(
        self, shares: dict[Path, int], stale: list[_Found], shared: dict[str, Any]
    ) -> None:
        """Wipes, resizes and makes drives. Shrinking comes first, so that the cap holds."""

        def growth(found: _Found) -> int:
            return shares.get(found.path, 0) - found.superblock.capacity_bytes

        for found in sorted(self._found, key=growth):
            self._found.remove(found)
            with self._tolerating(found.path, found.device):
                self._ready(found, shares.get(found.path), found in stale, shared)
                self._found.append(found)
        for path in self._new:
            geometry = Geometry.plan(shares[path])
            fresh = Superblock(
                drive_id=_new_id(), capacity_bytes=shares[path], geometry=geometry, **shared
            )
            with self._tolerating(
                path, fatal=not self._claimed() or len(self._new) == len(self._options.paths)
            ):
                device, superblock = files.create_log(self._opener, path, fresh, self._undo)
                self._found.append(_Found(path, device, superblock))

    def _ready(self, found: _Found, share: int | None, stale: bool, shared: dict[str, Any]) -> None:
        device, superblock = found.device, found.superblock
        if not device.raw:
            files.tidy(device, superblock)
        if stale:
            logger.warning("kvflash: %s missed deletions while away, so it is wiped", found.path)
            superblock = dataclasses.replace(superblock, drive_id=_new_id(), **shared)
            format_segments(device, superblock)
        superblock = write_copies(device, dataclasses.replace(superblock, clean=False))
        if share not in (None, superblock.capacity_bytes):
            device, superblock = resize(self._opener, device, superblock, share or 0)
            self._undo.callback(device.close)
        found.device, found.superblock = device, superblock

    def _recover(self, index: _native.Index, shared: dict[str, Any]) -> list[Drive]:
        order = self._options.paths.index
        found = sorted(self._found, key=lambda each: order(each.path))
        drives = [Drive(each.device, each.superblock, index) for each in found]
        for drive in drives:
            with drive.failing_on_error():
                drive.update(**shared)
                if lost := len(drive.recover(heal=True).lost_pages):
                    logger.warning("kvflash: %s has lost %d directory pages", drive.name, lost)
        index.finish_restore()
        for drive in drives:
            with drive.failing_on_error():
                drive.commit()
        if all(drive.failure for drive in drives):
            raise next(iter(self._failures), None) or Error(
                f"cannot open {drives[0].name}: {drives[0].failure}"
            )
        for failure in self._failures:
            logger.warning("kvflash: %s; the store goes on without that drive", failure)
        return drives

    @contextlib.contextmanager
    def _tolerating(
        self, path: Path, device: Device | None = None, fatal: bool = False
    ) -> Iterator[None]:
        """An I/O error costs the store one drive. A lack of permission is the user's to mend."""
        try:
            yield
        except OSError as error:
            failure = Error(f"cannot open {path}: {error.strerror}")
            if fatal or isinstance(error, PermissionError):
                raise failure from error
            self._failures.append(failure)
            if device:
                device.close()


def _new_id() -> int:
    return secrets.randbits(64)
