"""Changes to a store that need it closed: its capacity, and its set of drives."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvflash.core.errors import CapacityError, DriveError, Error, NotAStoreError
from kvflash.io.device import Opener
from kvflash.log.files import find_log
from kvflash.log.layout import UNCLAIMED, Member, Superblock
from kvflash.server.served import ServedStore
from kvflash.store.api import SyncStore
from kvflash.store.options import Options, parse_capacity
from kvflash.volume import members
from kvflash.volume.capacity_plan import plan_shares
from kvflash.volume.paths import parse_path, parse_paths, same_path_in
from kvflash.volume.removal import check_growable, destroy_drive, edit_members, move_blocks
from kvflash.volume.survey import read_superblock


class Change:
    """Making one checks it, and writes nothing, so the store may still be open. Its calls block."""

    def __init__(self, options: Options, request: dict[str, Any]) -> None:
        """`request` may have a `capacity`, and a list of paths to `add` or one to `remove`."""
        self.options = options
        """Those that open the store from now on, also after `apply` has failed."""
        self._opener = Opener(options.ioengine, options.deadline_s)
        capacity = request.get("capacity")
        self._capacity_bytes = None if capacity is None else parse_capacity(capacity)
        self._added, self._removed = (
            [same_path_in(options.paths, parse_path(path)) for path in request.get(name, ())]
            for name in ("add", "remove")
        )
        self._paths = parse_paths(list(dict.fromkeys([*options.paths, *self._added])))
        self._found: dict[Path, Superblock] = {}
        for path in dict.fromkeys([*self._paths, *self._removed]):
            self._find(path)
        members.check_one_store({str(path): drive for path, drive in self._found.items()})
        self._claimed = {p: d for p, d in self._found.items() if d.store_id != UNCLAIMED}
        self._replaced: list[Path] = []
        self._may_reshare = True
        if self._removed:
            self._check_removal()
        elif not self._claimed:
            raise NotAStoreError(
                f"none of the store's drives can be read, such as {self._paths[0]}"
            )
        elif self._added:
            self._check_addition()
        else:
            self._check_shares(self._found)

    def apply(self) -> None:
        """The store must be closed."""
        if self._removed:
            self._remove()
        elif self._added:
            self._add()
        else:
            self._open(self._paths, self._capacity_bytes)

    def _find(self, path: Path) -> None:
        try:
            if superblock := read_superblock(path, self.options.deadline_s):
                self._found[path] = superblock
        except PermissionError as error:
            raise Error(f"cannot open {path}: {error.strerror}") from None
        except OSError as error:
            if path in self._added:
                raise Error(f"cannot open {path}: {error.strerror}") from None
        except NotAStoreError as error:
            if path in self._added and path.is_block_device():
                raise NotAStoreError(f"{error}; `kvflash format` prepares a raw device") from None
            if path in self._added:
                raise

    def _check_addition(self) -> None:
        dead = [p for p in self._paths if p not in self._found and p not in self._added]
        strangers = [path for path in self._added if path not in self.options.paths]
        missing = _count_missing(list(self._claimed.values()))
        if len(dead) > missing:
            raise NotAStoreError(f"{dead[-1]} holds no drive of the store; leave it out")
        if len(dead) <= len([path for path in strangers if not self._has_share(path)]):
            self._replaced, dead = dead, []
            self._paths = tuple(path for path in self._paths if path not in self._replaced)
        joining = sum(not self._has_share(path) for path in self._added)
        # Sharing the capacity anew would give away the shares of the drives that are not here.
        self._may_reshare = not dead and missing <= joining
        if self._capacity_bytes and not self._may_reshare:
            raise _others_missing(max(len(dead), missing - joining))
        self._check_shares(self._found)

    def _check_removal(self) -> None:
        self._paths = tuple(path for path in self._paths if path not in self._removed)
        staying = {path: self._claimed[path] for path in self._paths if path in self._claimed}
        if not staying:
            raise NotAStoreError(
                f"without {self._removed[0]} the store would have no drive that works; give the "
                "paths of its other drives before it"
            )
        dead = [path for path in self._removed if path not in self._claimed]
        missing = _count_missing(list(self._claimed.values()))
        for path in [*(set(self._paths) - staying.keys()), *dead][missing:]:
            raise NotAStoreError(f"{path} holds no drive of the store")
        if missing > len(dead):
            raise _others_missing(missing - len(dead))
        if self._capacity_bytes:
            self._check_shares(
                {
                    path: dataclasses.replace(drive, members=tuple(self._retire(drive.members)))
                    for path, drive in staying.items()
                }
            )

    def _check_shares(self, found: dict[Path, Superblock]) -> None:
        raw = {path: drive for path, drive in found.items() if path.is_block_device()}
        others = [path for path in self._paths if path not in found]
        new = list(filter(_is_blank, others))
        options = self._options_for(self._paths, self._capacity_bytes)
        directories = {path: drive for path, drive in found.items() if path not in raw}
        plan_shares(options, directories, raw, new, len(others) - len(new))

    def _has_share(self, path: Path) -> bool:
        drive = self._claimed.get(path)
        return drive is not None and members.has_share(drive, list(self._claimed.values()))

    def _retire(self, table: Sequence[Member]) -> list[Member]:
        staying = {self._claimed[path].drive_id for path in self._paths}
        return members.mark_removed(members.retire_all_but(table, staying), self._removed)

    def _add(self) -> None:
        if any(members.was_removed(path, list(self._claimed.values())) for path in self._added):
            unmark = functools.partial(members.unmark_removed, paths=self._added)
            edit_members(self._opener, list(self._claimed), unmark)
        self._open(self._paths, self._capacity_bytes)
        self.options = dataclasses.replace(self.options, paths=self._paths)
        if self._replaced:
            mark = functools.partial(members.mark_removed, paths=self._replaced)
            edit_members(self._opener, self._paths, mark)

    def _remove(self) -> None:
        everyone = list(self._claimed.values())
        sources = [
            path
            for path in filter(self._has_share, self._removed)
            if not members.is_stale(self._claimed[path], everyone)
        ]
        together = (*self._paths, *sources)
        check_growable(self._opener, self._paths)
        self._open(together, None)  # It applies the purges that any of them has missed.
        if sources:
            move_blocks(self._options_for(together, None), sources)
        for path in self._paths:  # An open gives a new id to a drive that it wipes.
            self._claimed[path] = read_superblock(path) or self._claimed[path]
        for path in self._removed:
            destroy_drive(self._opener, path)
        self.options = dataclasses.replace(self.options, paths=self._paths)
        edit_members(self._opener, self._paths, self._retire)
        capacity_bytes, held_bytes = self._open(self._paths, self._capacity_bytes)
        if held_bytes < capacity_bytes:  # The others have no room for its share.
            self._open(self._paths, held_bytes)

    def _options_for(self, paths: tuple[Path, ...], capacity_bytes: int | None) -> Options:
        return dataclasses.replace(
            self.options, paths=paths, capacity_bytes=capacity_bytes, resize=self._may_reshare
        )

    def _open(self, paths: tuple[Path, ...], capacity_bytes: int | None) -> tuple[int, int]:
        """Opens and closes the store. Gives its capacity, and the sum of these drives' shares."""
        core = ServedStore(self._options_for(paths, capacity_bytes))
        with SyncStore(core) as store:
            serving = {Path(drive.name) for drive in core.drives if not drive.failure}
            for path in {*self._added, *(self._paths if self._removed else ())} - serving:
                raise DriveError(f"{path} fails when it is written to; see `kvflash stat`")
            held_bytes = sum(drive.superblock.capacity_bytes for drive in core.drives)
            return store.stats().capacity_bytes, held_bytes


def _count_missing(present: list[Superblock]) -> int:
    return sum(member.capacity_bytes > 0 for member in members.absent_members(present))


def _others_missing(count: int) -> CapacityError:
    return CapacityError(
        f"the store has {count} more drives, which were not given or do not work; give their "
        "paths too, or name each dead one with --drive"
    )


def _is_blank(path: Path) -> bool:
    try:
        return find_log(path) is None
    except (OSError, NotAStoreError):
        return False
