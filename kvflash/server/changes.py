"""Changes to a store that need it closed: its capacity, and its set of drives."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvflash import _native
from kvflash.core.errors import CapacityError, DriveError, Error, NotAStoreError
from kvflash.io.device import Opener
from kvflash.log.layout import UNCLAIMED, Member, Superblock
from kvflash.server.served import ServedStore
from kvflash.volume import members
from kvflash.volume.capacity_plan import plan_shares
from kvflash.volume.discovery import discover, probe_path
from kvflash.volume.history import History
from kvflash.volume.options import Options, parse_capacity
from kvflash.volume.paths import parse_path, parse_paths, same_path_in
from kvflash.volume.promises import check_room
from kvflash.volume.removal import check_growable, destroy_drive, edit_members, move_blocks
from kvflash.volume.survey import read_superblock


class Change:
    """Making one checks it, and writes nothing, so the store may still be open. Its calls block."""

    def __init__(self, options: Options, request: dict[str, Any]) -> None:
        """`request` may have a `capacity`, and a list of paths to `add` or one to `remove`.

        `options.paths` are any of the store's. The change must keep `options.pinned`.
        """
        self._opener = Opener(options.ioengine, options.deadline_s)
        capacity = request.get("capacity")
        self._capacity_bytes = None if capacity is None else parse_capacity(capacity)
        probes = list(discover(options.paths, options.deadline_s).drives.values())
        own = [probe.path for probe in probes]
        self._added, self._removed = (
            [same_path_in(own, parse_path(path)) for path in request.get(name, ())]
            for name in ("add", "remove")
        )
        self.paths = parse_paths(list(dict.fromkeys([*own, *self._added])))
        """The store's paths once the change is made, with those of any dead drives."""
        reader = Opener(deadline_s=options.deadline_s, writable=False, locking=False)
        for path in {*self._added, *self._removed}.difference(own):
            probes.append(probe_path(reader, path))
        self._found = {probe.path: probe.superblock for probe in probes if probe.superblock}
        for probe in probes:
            self._check_readable(probe.path, probe.error)
        members.check_one_store({str(path): drive for path, drive in self._found.items()})
        drives = list(self._found.values())
        self._found = {
            path: drive
            for path, drive in self._found.items()
            if path in self._added
            or not (drive.store_id == UNCLAIMED or members.is_old_copy(drive, drives))
        }
        self._claimed = {p: d for p, d in self._found.items() if d.store_id != UNCLAIMED}
        if not (working := tuple(path for path in own if path in self._claimed)):
            raise NotAStoreError(f"none of the store's drives can be read, such as {own[0]}")
        self.options = dataclasses.replace(options, paths=working)
        """The options with which to open the store from now on, even if `apply` fails."""
        self._replaced: list[Path] = []
        self._may_reshare = True
        if self._removed:
            self._check_removal()
        elif self._added:
            self._check_addition(own)
        else:
            self._check_room(self._found)

    def apply(self, pinned: tuple[bytes, ...] = ()) -> None:
        """The store must be closed. `pinned` are the keys that were pinned when it closed."""
        self.options = dataclasses.replace(self.options, pinned=pinned)
        if self._removed:
            self._remove()
        elif self._added:
            self._add()
        else:
            self._open(self.paths, self._capacity_bytes)

    def _check_readable(self, path: Path, error: Exception | None) -> None:
        """A drive that cannot be read counts as dead, unless it is the one to add."""
        is_dead = isinstance(error, OSError | NotAStoreError) and path not in self._added
        if error is None or (is_dead and not isinstance(error, PermissionError)):
            return
        if isinstance(error, OSError):
            raise Error(f"cannot open {path}: {error.strerror}")
        if isinstance(error, NotAStoreError) and path.is_block_device():
            raise NotAStoreError(f"{error}; `kvflash format` prepares a raw device")
        raise error

    def _check_addition(self, own: list[Path]) -> None:
        dead = [p for p in self.paths if p not in self._found and p not in self._added]
        joining = [path for path in self._added if not self._has_share(path)]
        missing = members.count_missing(list(self._claimed.values()))
        if len(dead) > missing:
            raise NotAStoreError(f"{dead[-1]} holds no drive of the store; leave it out")
        if len(dead) <= len(set(joining).difference(own)):
            self._replaced, dead = dead, []
            self.paths = tuple(path for path in self.paths if path not in self._replaced)
        # Sharing the capacity anew would give away the shares of the drives that are not here.
        self._may_reshare = not dead and missing <= len(joining)
        if self._capacity_bytes and not self._may_reshare:
            raise _others_missing(max(len(dead), missing - len(joining)))
        self._check_room(self._found)

    def _check_removal(self) -> None:
        self.paths = tuple(path for path in self.paths if path not in self._removed)
        staying = {path: self._claimed[path] for path in self.paths if path in self._claimed}
        if not staying:
            raise NotAStoreError(
                f"without {self._removed[0]} the store would have no drive that works"
            )
        present = list(self._claimed.values())
        # A path that is marked as removed is from a removal that was interrupted near its end.
        dead = [
            path
            for path in self._removed
            if path not in self._claimed and not members.was_removed(path, present)
        ]
        missing = members.count_missing(present)
        if unknown := [*(set(self.paths) - staying.keys()), *dead][missing:]:
            raise NotAStoreError(f"{unknown[0]} holds no drive of the store")
        if missing > len(dead):
            raise _others_missing(missing - len(dead))
        self._check_room(
            {
                path: dataclasses.replace(drive, members=tuple(self._retire(drive.members)))
                for path, drive in staying.items()
            }
        )

    def _check_room(self, found: dict[Path, Superblock]) -> None:
        """The shares must fit the file systems, and pins, keeps and quotas must fit the shares."""
        new = [path for path in self._added if path not in found]
        options = self._options_for(self.paths, self._capacity_bytes)
        # Without a capacity, the drives that stay after a removal grow as far as they can.
        is_planned = self._capacity_bytes or not self._removed
        raw = list(filter(Path.is_block_device, found))
        shares = plan_shares(options, found, raw, new).directories if is_planned else {}
        check_room(dataclasses.replace(options, paths=tuple(found)), shares, self._sources())

    def _has_share(self, path: Path) -> bool:
        drive = self._claimed.get(path)
        return drive is not None and members.has_share(drive, list(self._claimed.values()))

    def _sources(self) -> list[Path]:
        """The drives to be removed whose blocks are worth moving."""
        present = list(self._claimed.values())
        return [
            path
            for path in filter(self._has_share, self._removed)
            if not members.is_stale(self._claimed[path], present)
        ]

    def _retire(self, table: Sequence[Member]) -> list[Member]:
        staying = {self._claimed[path].drive_id for path in self.paths}
        return members.mark_removed(members.retire_all_but(table, staying), self._removed)

    def _add(self) -> None:
        self._open(self.paths, self._capacity_bytes)
        working = tuple(dict.fromkeys([*self.options.paths, *self._added]))
        self.options = dataclasses.replace(self.options, paths=working)
        if self._replaced:
            mark = functools.partial(members.mark_removed, paths=self._replaced)
            edit_members(self._opener, working, mark)

    def _remove(self) -> None:
        together = (*self.paths, *(sources := self._sources()))
        check_growable(self._opener, self.paths)
        self._open(together, None)  # It applies the purges that any of them has missed.
        if sources:
            move_blocks(self._options_for(together, None), sources)
        for path in self.paths:  # An open gives a new id to a drive that it wipes.
            self._claimed[path] = read_superblock(path) or self._claimed[path]
        self.options = dataclasses.replace(self.options, paths=self.paths)
        for path in self._removed:
            destroy_drive(self._opener, path)
        edit_members(self._opener, self.paths, self._retire)
        capacity_bytes, held_bytes = self._open(self.paths, self._capacity_bytes)
        if held_bytes < capacity_bytes:  # The others have no room for its share.
            self._open(self.paths, held_bytes)

    def _options_for(self, paths: tuple[Path, ...], capacity_bytes: int | None) -> Options:
        return dataclasses.replace(
            self.options,
            paths=paths,
            capacity_bytes=capacity_bytes,
            resize=self._may_reshare,
            add=tuple(self._added),
        )

    def _open(self, paths: tuple[Path, ...], capacity_bytes: int | None) -> tuple[int, int]:
        """Opens and closes the store. Gives its capacity, and the sum of these drives' shares."""
        store = ServedStore(self._options_for(paths, capacity_bytes), History())
        # Pinned until the store has closed, or its housekeeping could let these blocks expire.
        with (
            _native.Pin(store.index, _native.Chain(self.options.pinned)),
            contextlib.closing(store),
        ):
            serving = {Path(drive.name) for drive in store.drives if not drive.failure}
            if failed := {*self._added, *(self.paths if self._removed else ())} - serving:
                raise DriveError(f"{min(failed)} fails when it is written to; see `kvflash stat`")
            held_bytes = sum(drive.superblock.capacity_bytes for drive in store.drives)
            return store.stats().capacity_bytes, held_bytes


def _others_missing(count: int) -> CapacityError:
    return CapacityError(
        f"the store has {count} more drives, which are away or do not work; bring them back, or "
        "name each dead one with --drive"
    )
