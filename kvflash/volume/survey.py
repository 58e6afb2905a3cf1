"""Looking at a store from outside, for `kvflash-fsck` and `kvflash stat`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from kvflash import _native
from kvflash.core.errors import Error, NotAStoreError
from kvflash.io.device import Opener
from kvflash.log import files
from kvflash.log.check import Finding, check_payload, check_structure, repair
from kvflash.log.drive import Drive
from kvflash.log.superblock import read_copies
from kvflash.volume import members


@dataclass
class Survey:
    """The drives' directories, as an open would find them."""

    drives: list[Drive]
    index: _native.Index
    findings: list[Finding]

    def check_payload(self, progress: Callable[[int], object]) -> None:
        with ThreadPoolExecutor(len(self.drives)) as pool:
            for findings in pool.map(lambda drive: check_payload(drive, progress), self.drives):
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
    """Opens the drives and reads their directories. It writes nothing."""
    with contextlib.ExitStack() as cleanup:
        index, drives, copies = _native.Index(), [], []
        for path in paths:
            if path.name == files.LOG_NAME and path.is_file():
                path = path.parent
            if (log := files.find_log(path)) is None:
                raise NotAStoreError(f"{path} {'is empty' if path.exists() else 'does not exist'}")
            device = opener.open(log)
            cleanup.callback(device.close)
            copies.append(read_copies(device))
            files.check_plausible(device, copies[-1].current)
            drives.append(Drive(device, copies[-1].current, index))
        members.check_one_store({drive.name: drive.superblock for drive in drives})
        findings = []
        for drive, own in zip(drives, copies, strict=True):
            if members.is_stale(drive.superblock, [each.superblock for each in drives]):
                message = "it missed deletions while away, and the next open wipes it"
                findings.append(Finding(drive.name, "stale", False, message))
            else:
                findings += check_structure(drive, own)
        yield Survey(drives, index, findings)
