"""From paths to recovered drives. All is checked before anything is written.

Each step runs on all drives at once, but for two. Locks are taken in the order of the paths, or two
processes could each get some and both fail. Resizing goes drive by drive, so that the cap holds.
"""

import contextlib
import dataclasses
import logging
import secrets
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvflash import _native
from kvflash.core.errors import Error, NotAStoreError
from kvflash.io.device import Device, Opener
from kvflash.io.parallel import on_each_drive, results_on_each_drive
from kvflash.log import files
from kvflash.log.drive import Drive
from kvflash.log.layout import TAGS_FEATURE, UNCLAIMED, Geometry, Member, Superblock
from kvflash.log.superblock import format_segments, read_copies, write_copies
from kvflash.volume import members
from kvflash.volume.capacity_plan import NoRoomToJoinError, Shares, plan_shares
from kvflash.volume.options import VolumeOptions
from kvflash.volume.resize import resize

logger = logging.getLogger("kvflash")


@dataclass
class _Locked:
    path: Path
    device: Device


@dataclass
class _Found(_Locked):
    superblock: Superblock


def mount(options: VolumeOptions, index: _native.Index, undo: contextlib.ExitStack) -> list[Drive]:
    """Opens or makes the drives and fills `index` from them. Blocks."""
    return _Mount(options, undo).run(index)


class _Mount:
    def __init__(self, options: VolumeOptions, undo: contextlib.ExitStack) -> None:
        self._options = options
        self._undo = undo
        self._opener = Opener(options.ioengine, options.deadline_s)
        self._found: list[_Found] = []
        self._new: list[Path] = []
        self._failures: list[Error] = []

    def run(self, index: _native.Index) -> list[Drive]:
        self._find()
        if self._failures and not self._claimed():
            raise self._failures[0]
        store_id = self._store_id()
        self._refuse_removed()
        shares = self._plan()
        claimed = [found.superblock for found in self._claimed()]
        stale = {drive.drive_id for drive in claimed if members.is_stale(drive, claimed)}
        # A drive that fails from here on stays a member, so that a deletion can still fence it.
        before = [Member(d.drive_id, d.capacity_bytes, d.drive_id in stale) for d in claimed]
        shared: dict[str, Any] = {
            "store_id": store_id,
            "store_capacity_bytes": shares.total_bytes,
            "epoch": max((drive.epoch for drive in claimed), default=0) + 1,
            "members": members.member_table([], shares.absent + before),
            "clean": False,
        }
        wiped = self._prepare(shares.directories, stale, shared)
        present = [found.superblock for found in self._found]
        here = {drive.drive_id for drive in present}
        gone = [
            dataclasses.replace(member, capacity_bytes=0) if member.drive_id in wiped else member
            for member in before
            if member.drive_id not in here
        ]
        shared["members"] = members.member_table(present, shares.absent + gone)
        if (missing := sum(m.capacity_bytes > 0 for m in shares.absent + gone)) > len(
            self._failures
        ):
            logger.warning(
                "kvflash: the store opens without %d of its drives; list all of its paths, or "
                "take a dead one out with `kvflash drive remove`",
                missing,
            )
        self._warn_of_replaced(claimed, shares.absent)
        return self._recover(index, shared)

    def _warn_of_replaced(self, claimed: list[Superblock], absent: list[Member]) -> None:
        before = {m.drive_id for m in members.absent_members(claimed) if m.capacity_bytes}
        if count := len(before - {m.drive_id for m in absent if m.capacity_bytes}):
            known = {drive.drive_id for drive in claimed}
            empty = [str(f.path) for f in self._found if f.superblock.drive_id not in known]
            logger.warning(
                "kvflash: %d of the store's drives are gone, with their blocks%s",
                count,
                f"; it goes on with {', '.join(empty)}, which is empty" if empty else "",
            )

    def _find(self) -> None:
        locked = []
        for path in self._options.paths:
            with self._tolerating(path):
                if (log := files.find_log(path)) is None:
                    self._new.append(path)
                else:
                    locked.append(_Locked(path, self._opener.open(log)))
                    self._undo.callback(locked[-1].device.close)
        for each, outcome in zip(locked, on_each_drive(_identify, locked), strict=True):
            try:
                with self._tolerating(each.path, each.device):
                    self._found.append(outcome.result())
            except NotAStoreError as error:
                if each.device.raw:
                    advice = "`kvflash format` prepares a raw device"
                    raise NotAStoreError(f"{error}; {advice}") from None
                self._failures.append(error)  # Our file, but there is too little left of it.
                each.device.close()

    def _claimed(self) -> list[_Found]:
        return [found for found in self._found if found.superblock.store_id != UNCLAIMED]

    def _store_id(self) -> bytes:
        claimed = self._claimed()
        members.check_one_store({str(found.path): found.superblock for found in claimed})
        return claimed[0].superblock.store_id if claimed else secrets.token_bytes(16)

    def _refuse_removed(self) -> None:
        claimed = [found.superblock for found in self._claimed()]
        own = {found.path for found in self._found if members.has_share(found.superblock, claimed)}
        for path in self._options.paths:
            if path not in own and members.was_removed(path, claimed):
                raise NotAStoreError(
                    f"{path} was taken out of this store; leave it out of the paths, or bring "
                    "it back with `kvflash drive add`"
                )

    def _plan(self) -> Shares:
        directories = {f.path: f.superblock for f in self._found if not f.device.raw}
        raw = {f.path: f.superblock for f in self._found if f.device.raw}
        try:
            return plan_shares(self._options, directories, raw, self._new, len(self._failures))
        except NoRoomToJoinError as error:
            self._failures += [error] * len(self._new)
            self._new.clear()
            return self._plan()

    def _prepare(
        self, shares: dict[Path, int], stale: set[int], shared: dict[str, Any]
    ) -> set[int]:
        """Wipes, resizes and makes drives, and gives the old ids of those that it has wiped.

        Shrinking comes first, so that the cap holds.
        """

        def growth(found: _Found) -> int:
            return shares.get(found.path, 0) - found.superblock.capacity_bytes

        wiped, first_open = set[int](), not self._claimed()
        found = sorted(self._found, key=growth)
        before = [each.superblock.drive_id for each in found]
        outcomes = on_each_drive(
            lambda each: _ready(each, each.superblock.drive_id in stale, shared), found
        )
        self._found = []
        for each, drive_id, outcome in zip(found, before, outcomes, strict=True):
            with self._tolerating(each.path, each.device):
                outcome.result()
                self._resize(each, shares.get(each.path))
                self._found.append(each)
                wiped |= stale & {drive_id}
        self._create(shares, shared, first_open)
        return wiped

    def _resize(self, found: _Found, share: int | None) -> None:
        if share is not None and share != found.superblock.capacity_bytes:
            found.device, found.superblock = resize(
                self._opener, found.device, found.superblock, share
            )
            self._undo.callback(found.device.close)

    def _create(self, shares: dict[Path, int], shared: dict[str, Any], first_open: bool) -> None:
        def make(draft: _Locked) -> _Found:
            share = shares[draft.path]
            fresh = Superblock(
                drive_id=_new_id(), capacity_bytes=share, geometry=Geometry.plan(share), **shared
            )
            superblock = files.write_draft(draft.device, fresh)
            files.publish_draft(draft.device)
            return _Found(draft.path, draft.device, superblock)

        drafts, removals = [], {}
        for path in self._new:
            removals[path] = self._undo.enter_context(contextlib.ExitStack())
            with self._tolerating(path, fatal=first_open):
                drafts.append(_Locked(path, files.open_draft(self._opener, path, removals[path])))
        made = list(zip(drafts, on_each_drive(make, drafts), strict=True))
        for draft, outcome in made:
            with self._tolerating(draft.path, fatal=first_open):
                self._found.append(outcome.result())
        for draft, outcome in reversed(made):  # The first may have made a parent of the others.
            if outcome.exception():
                removals[draft.path].close()

    def _recover(self, index: _native.Index, shared: dict[str, Any]) -> list[Drive]:
        order = self._options.paths.index
        found = sorted(self._found, key=lambda each: order(each.path))
        drives = [Drive(each.device, each.superblock, index) for each in found]
        index_lock = threading.Lock()

        def recover(drive: Drive) -> None:
            with drive.failing_on_error():
                drive.update(**shared)
                if lost := len(drive.recover(repair=True, index_lock=index_lock).lost_pages):
                    logger.warning("kvflash: %s has lost %d directory pages", drive.name, lost)

        def commit(drive: Drive) -> None:
            with drive.failing_on_error():
                drive.commit()

        results_on_each_drive(recover, drives)
        index.finish_restore()
        results_on_each_drive(commit, drives)
        if all(drive.failure for drive in drives):
            raise next(iter(self._failures), None) or Error(
                f"cannot open {drives[0].name}: {drives[0].failure}"
            )
        for failure in dict.fromkeys(self._failures):
            logger.warning("kvflash: %s; the store goes on without that drive", failure)
        return drives

    @contextlib.contextmanager
    def _tolerating(
        self, path: Path, device: Device | None = None, fatal: bool = False
    ) -> Iterator[None]:
        """An I/O error costs the store one drive. A lack of permission is the user's to fix."""
        try:
            yield
        except OSError as error:
            failure = Error(f"cannot open {path}: {error.strerror}")
            if fatal or isinstance(error, PermissionError):
                raise failure from error
            self._failures.append(failure)
            if device:
                device.close()  # The store opens without it, and must not keep its lock.


def _identify(locked: _Locked) -> _Found:
    superblock = read_copies(locked.device).current
    files.check_plausible(locked.device, superblock)
    return _Found(locked.path, locked.device, superblock)


def _ready(found: _Found, stale: bool, shared: dict[str, Any]) -> None:
    device, superblock = found.device, found.superblock
    if not device.raw:
        files.tidy(device, superblock)
    if stale:
        logger.warning("kvflash: %s missed deletions while away, so it is wiped", found.path)
        superblock = dataclasses.replace(superblock, drive_id=_new_id(), **shared)
        format_segments(device, superblock)
    # This takes a drive of format 1 to format 2, in which its directories are valid as they are.
    features = superblock.features | TAGS_FEATURE
    superblock = dataclasses.replace(superblock, clean=False, features=features)
    found.superblock = write_copies(device, superblock)


def _new_id() -> int:
    return secrets.randbits(64)
