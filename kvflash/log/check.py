"""Checking and repairing one drive, with the parser that recovery uses."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from kvflash import _native
from kvflash.core.units import MIB, whole_pages
from kvflash.io.device import Device
from kvflash.io.waiting import wait_for
from kvflash.log import files
from kvflash.log.drive import Drive
from kvflash.log.superblock import Copies, read_copies, write_copies

_READ_BYTES = 4 * MIB
# Just over what a drive's queue keeps in flight: the first use of more memory only costs faults.
_IN_FLIGHT_BYTES = 40 * MIB


@dataclass(frozen=True)
class Finding:
    path: str
    kind: str
    """`superblock`, `size`, `directory`, `block`, `metadata`, `unclean`, `stale` or `purge`."""
    damage: bool
    """False for what a crash leaves behind, and the next open sets right."""
    message: str
    key: bytes | None = None


def check_structure(
    drive: Drive, copies: Copies, index_lock: AbstractContextManager[object]
) -> list[Finding]:
    """Reads the drive's directories into its index. Writes nothing."""
    clean, findings = drive.superblock.clean, []

    def find(kind: str, damage: bool, message: str) -> None:
        findings.append(Finding(drive.name, kind, damage, message))

    if not clean:
        find("unclean", False, "it was not closed; the next open needs no repair")
    size, stated = drive.device.size(), drive.geometry.file_bytes
    if size < stated or (size > stated and not drive.device.raw):
        find("size", clean or size < stated, f"it has {size} bytes and should have {stated}")
    for offset in copies.damaged:
        find("superblock", clean, f"the copy at byte {offset} is not sound")
    scan = drive.recover(repair=False, index_lock=index_lock)
    # A crash can tear one copy of a page, and leave a new page, or a segment that an entry runs
    # on into, unwritten. It never takes both copies of a segment's first page.
    for segment, page in scan.lost_pages:
        where = f"page {page} of segment {segment}"
        find("directory", clean or page == 0, f"both copies of {where} are lost, with its blocks")
    for segment, page in scan.half_pages:
        find("directory", clean, f"one copy of page {page} of segment {segment} is not sound")
    for segment, page in scan.bad_entries:
        find("directory", clean, f"page {page} of segment {segment} has an entry that is not valid")
    return findings


def check_payload(drive: Drive, progress: Callable[[int], object]) -> list[Finding]:
    """Reads every block, in the order of the drive. Those that fail leave the index."""
    findings = []
    in_flight: deque[tuple[_native.Read, list[bytes], int]] = deque()

    def complete() -> None:
        read, keys, _ = in_flight.popleft()
        wait_for(read)
        read.finish()
        progress(read.nbytes)
        for key, hit in zip(keys, read.hits(), strict=True):
            if not hit:
                message = f"block {key.hex()} cannot be read or fails its checksum"
                findings.append(Finding(drive.name, "block", True, message, key))

    for keys, nbytes in _runs(drive):
        read = _native.Read(drive.index, drive.device.queue, _native.Chain(keys))
        read.submit()
        in_flight.append((read, keys, nbytes))
        while sum(each for _, _, each in in_flight) >= _IN_FLIGHT_BYTES:
            complete()
    while in_flight:
        complete()
    return findings


def repair(device: Device, findings: list[Finding]) -> None:
    """Drops the damaged blocks and repairs all else, in the steps of an open and a commit."""
    superblock = read_copies(device).current
    if not device.raw:
        files.tidy(device, superblock)
    superblock = write_copies(device, dataclasses.replace(superblock, clean=False))
    drive = Drive(device, superblock, _native.Index())
    drive.recover(repair=True)
    drive.index.finish_restore()
    drive.index.remove(_native.Chain([finding.key for finding in findings if finding.key]))
    drive.commit()
    drive.update(clean=True)


def _runs(drive: Drive) -> Iterator[tuple[list[bytes], int]]:
    """Keys to read together, with the memory that takes: at least a page for each."""
    run: list[bytes] = []
    run_bytes = 0
    for segment in range(drive.geometry.segment_count):
        # A block is marked as evictable once seen, so one that spans segments is read once.
        chain = _native.Chain(drive.allocator.residents(segment)[0])
        keys = drive.index.mark_evictable(chain)
        for key, size in zip(keys, drive.index.sizes(_native.Chain(keys), None), strict=True):
            run.append(key)
            if (run_bytes := run_bytes + whole_pages(size or 0)) >= _READ_BYTES:
                yield run, run_bytes
                run, run_bytes = [], 0
    if run:
        yield run, run_bytes
