"""Reads a store without mounting it, for `kvflash-fsck` and `kvflash stat`."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvflash import _native
from kvflash.core.errors import Error, NotAStoreError
from kvflash.core.labels import LabelUsage, usage_of
from kvflash.io.device import Opener, start_copier
from kvflash.io.locks import owner_of
from kvflash.io.parallel import results_on_each_drive
from kvflash.log import files
from kvflash.log.check import Finding as Finding
from kvflash.log.check import check_payload, check_structure, repair
from kvflash.log.drive import Drive, read_blocks
from kvflash.log.layout import Superblock
from kvflash.log.superblock import read_copies
from kvflash.volume import members
from kvflash.volume.discovery import discover
from kvflash.volume.history import History
from kvflash.volume.learning import HISTORY, states_in
from kvflash.volume.records import Kind, MetadataRecord, read_records


@dataclass
class Survey:
    """The drives' directories, as an open would find them."""

    drives: list[Drive]
    index: _native.Index
    findings: list[Finding]

    def check_payload(self, progress: Callable[[int], object]) -> None:
        for findings in results_on_each_drive(lambda d: check_payload(d, progress), self.drives):
            self.findings += findings
        for drive in self.drives:
            if drive.failure:  # Its blocks were not read, so nothing is known of them.
                raise Error(f"cannot check {drive.name}: {drive.failure}")

    def repair(self) -> None:
        for drive in self.drives:
            if damage := [f for f in self.findings if f.damage and f.path == drive.name]:
                repair(drive.device, damage)


@contextlib.contextmanager
def survey(paths: Sequence[Path], opener: Opener) -> Iterator[Survey]:
    """Opens the drives and reads their directories. It writes nothing.

    The store's other drives are included, as far as they are there and answer.
    """
    paths = [p.parent if p.name == files.LOG_NAME and p.is_file() else p for p in paths]
    others = discover(paths, opener.deadline_s).drives.values()
    paths = list(dict.fromkeys([*paths, *(each.path for each in others if each.superblock)]))
    with contextlib.ExitStack() as cleanup:
        index, drives, copies = _native.Index(), [], {}
        for path in paths:
            if (log := files.find_log(path)) is None:
                raise NotAStoreError(f"{path} {'is empty' if path.exists() else 'does not exist'}")
            device = opener.open(log)
            cleanup.callback(device.close)
            own = read_copies(device)
            files.check_plausible(device, own.current)
            drives.append(Drive(device, own.current, index))
            copies[drives[-1]] = own
        members.check_one_store({drive.name: drive.superblock for drive in drives})
        present = [drive.superblock for drive in drives]
        index_lock = threading.Lock()

        def check(drive: Drive) -> list[Finding]:
            if members.is_old_copy(drive.superblock, present):
                message = "it is an old copy of a drive, and the store opens without it"
                return [Finding(drive.name, "stale", False, message)]
            if members.is_stale(drive.superblock, present):
                message = "it missed too many deletions while away, and the next open wipes it"
                return [Finding(drive.name, "stale", False, message)]
            return check_structure(drive, copies[drive], index_lock)

        findings = [each for some in results_on_each_drive(check, drives) for each in some]
        yield Survey(drives, index, findings + list(_check_records(index, drives)))


def _check_records(index: _native.Index, drives: list[Drive]) -> Iterator[Finding]:
    purges = set()
    for number, key, record in read_records(index):
        if record is None:
            message = (
                "it has a record of a quota, a purge, a deletion or a policy that is not valid"
            )
            yield Finding(drives[number].name, "metadata", True, message, key)
        elif record.kind == Kind.PURGE:
            purges.add(record)
    if purges:
        message = f"{len(purges)} purges wait for the next open, or for a drive that is away"
        yield Finding(drives[0].name, "purge", False, message)


def survey_locked(
    paths: Sequence[Path], writable: bool
) -> contextlib.AbstractContextManager[Survey]:
    """Refuses a store that is in use. `Survey.repair` needs `writable`."""
    return survey(paths, Opener(writable=writable))


def describe_store(paths: Sequence[Path]) -> dict[str, Any]:
    """The JSON of `kvflash stat`, for a store without a server. It takes no lock."""
    with survey(paths, Opener(writable=False, locking=False)) as found:
        first = found.drives[0]
        return describe_drives(found.drives, []) | {
            "blocks": len(found.index),
            "stored_bytes": found.index.stored_bytes,
            "compression_ratio": found.index.compression_ratio,
            "usage": describe_usage(usage_of(found.index)),
            "owner_pid": None if first.superblock.clean else owner_of(first.device.path),
            "server": None,
            "hit_ratio": None,
            "stats": None,
            "clients": [],
        }


def saved_evidence(paths: Sequence[Path]) -> dict[str, Any]:
    """`History.evidence` as the store last saved it, or nothing. It takes no lock."""
    with contextlib.ExitStack() as cleanup:
        index = cleanup.enter_context(survey(paths, Opener(writable=False, locking=False))).index
        copier = start_copier(Opener.deadline_s, cleanup)
        keys = collections.defaultdict(list)
        for _, key, record in read_records(index):
            if record and (record.kind, record.selector) == (Kind.POLICY, HISTORY):
                keys[record].append(key)

        def payloads(record: MetadataRecord) -> list[bytes]:
            views = read_blocks(index, copier, _native.Chain(keys[record])).views()
            return [bytes(view) for view in views if view is not None]

        history = History()
        return history.evidence() if any(map(history.load, states_in(keys, payloads))) else {}


def describe_drives(drives: Sequence[Drive], paths: Sequence[Path]) -> dict[str, Any]:
    """Each of `paths` that has none of these drives is listed after them, as failed."""
    superblocks = [drive.superblock for drive in drives]
    latest = members.latest(superblocks)
    rows: list[dict[str, Any]] = [
        {
            "path": drive.name,
            "capacity_bytes": drive.superblock.capacity_bytes,
            "segments": drive.geometry.segment_count,
            "segment_bytes": drive.geometry.segment_bytes,
            "clean": drive.superblock.clean,
            "quarantined_segments": len(drive.quarantined),
            "failure": drive.failure,
        }
        for drive in drives
    ]
    unopened = [path for path in map(str, paths) if path not in {drive.name for drive in drives}]
    blank = dict.fromkeys(rows[0], 0) | {"clean": False, "failure": "it could not be opened"}
    rows += [blank | {"path": path} for path in unopened]
    return {
        "store_id": latest.store_id.hex(),
        "format_version": max(superblock.version for superblock in superblocks),
        "capacity_bytes": latest.store_capacity_bytes,
        "missing_drives": max(0, members.count_missing(superblocks) - len(unopened)),
        "failed_drives": sum(row["failure"] is not None for row in rows),
        "drives": rows,
    }


def describe_usage(usage: Sequence[LabelUsage]) -> list[dict[str, Any]]:
    return [vars(row) for row in sorted(usage, key=lambda row: -row.stored_bytes)]


def read_superblock(path: Path, deadline_s: float = Opener.deadline_s) -> Superblock | None:
    """None if a drive could be made there. The store may be open."""
    if (log := files.find_log(path)) is None:
        return None
    opener = Opener(deadline_s=deadline_s, writable=False, locking=False)
    with contextlib.closing(opener.open(log)) as device:
        return read_copies(device).current


def store_id(paths: Sequence[Path]) -> str | None:
    """From the first drive that can be read. The store may be open."""
    for path in paths:
        with contextlib.suppress(OSError, Error):
            if superblock := read_superblock(path):
                return superblock.store_id.hex()
    return None


def removed_paths(paths: Sequence[Path], candidates: Sequence[Path]) -> list[Path]:
    """The candidates that were taken out of the store at `paths`. The store may be open."""
    probes = discover(paths, Opener.deadline_s).drives.values()
    present = [probe.superblock for probe in probes if probe.superblock]
    return [path for path in candidates if members.was_removed(path, present)]


def check_usable(path: Path) -> None:
    """Raises unless `path` has a drive of a store, or one could be made there."""
    files.find_log(path)
