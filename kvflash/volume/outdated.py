"""Drops a returning drive's kept blocks whose keys were removed and put again while it was away.

Of two copies of a key, recovery takes the one with the later use. A kept block lists the end of its
keep as its use, so the old copy would displace the new one, and then be removed itself when its
drive applies the deletions and purges that it missed. So the old copy has to go before recovery.
"""

from collections.abc import Sequence

from kvflash import _native
from kvflash.core.keys import KEY_BYTES
from kvflash.io.device import Device
from kvflash.log.drive import Drive, read_blocks, read_directories
from kvflash.log.layout import Superblock
from kvflash.volume.records import Kind, read_records

_STEP_BLOCKS = 4096


def drop_outdated_copies(found: Sequence[tuple[Device, Superblock]], returning: set[int]) -> None:
    """`returning` has ids of drives. A drive with an I/O error goes out of service. Blocks."""
    for device, superblock in found:
        if superblock.drive_id not in returning:
            continue
        drive = Drive(device, superblock, _native.Index())
        with drive.failing_on_error():
            drive.recover(repair=True)
            drive.index.finish_restore()
            if drive.index.keep_count:
                _remove_missed(drive, [each for each in found if each[0] is not device])
                drive.commit()


def _remove_missed(drive: Drive, others: Sequence[tuple[Device, Superblock]]) -> None:
    index, drives = read_directories(others)
    held = {record for *_, record in read_records(drive.index) if record}
    for number, key, record in read_records(index):
        if record and record.kind == Kind.PURGE and record._replace(kind=Kind.PURGED) not in held:
            _purge(drive.index, record.selector)
        elif record and record.kind == Kind.DELETED and record not in held:
            deleted = _deleted_keys(drives[number], key)
            # Only keys that were put again. `DeletionLog` handles the others, since it knows how
            # much of the entry this drive has applied.
            drive.index.remove(_native.Chain([each for each in deleted if index.size_of(each)]))


def _deleted_keys(drive: Drive, entry_key: bytes) -> list[bytes]:
    read = read_blocks(drive.index, drive.device.queue, _native.Chain([entry_key]))
    keys = bytes(read.views()[0] or b"")
    return [keys[at : at + KEY_BYTES] for at in range(0, len(keys), KEY_BYTES)]


def _purge(index: _native.Index, selector: bytes) -> None:
    with _native.Scope(_native.Calls()) as call:
        purge = call.hold(_native.Purge(index, selector))
        at: int | None = 0
        while at is not None:
            _, at = index.purge(purge, 0, at, _STEP_BLOCKS)
