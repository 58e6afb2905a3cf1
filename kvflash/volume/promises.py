"""What a change of the drives must not lose: pinned blocks, kept blocks and the store's records."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from kvflash import _native
from kvflash.core.errors import CapacityError, NotAStoreError
from kvflash.core.units import PAGE_BYTES, format_size
from kvflash.io.device import Device, Opener
from kvflash.log import files
from kvflash.log.drive import Drive, read_directories
from kvflash.log.layout import Geometry, Superblock
from kvflash.log.reclaimer import Headroom
from kvflash.log.superblock import read_copies
from kvflash.volume.options import Options
from kvflash.volume.records import LIFTED, latest_quotas, read_records
from kvflash.volume.resize import geometry_after, pin_promised

MAX_QUOTAS = 10_000
_PROMISED_SHARE = 0.9  # Compaction needs some blocks that it may evict, to move the others.


def max_quotas(keep_bytes: int) -> int:
    """For a store whose smallest drive holds this much. Each quota takes a page of every drive."""
    return min(MAX_QUOTAS, keep_bytes // (8 * PAGE_BYTES))


def promised_room(geometry: Geometry) -> int:
    return int(Headroom.plan(geometry).keep_bytes * _PROMISED_SHARE)


def check_room(options: Options, shares: Mapping[Path, int], leaving: Sequence[Path] = ()) -> None:
    """Raises `CapacityError` if a change could not keep every pin, keep and quota.

    It takes no lock and writes nothing, so call it before the store is closed for the change.
    `options.paths` are the paths after the change, and `options.pinned` the keys that clients pin.
    `shares` is `plan_shares(...).directories`, or empty if no drive is to shrink or to join.
    `leaving` are the drives to be removed. An open that resizes, and `move_blocks`, check again.
    """
    opener = Opener(options.ioengine, options.deadline_s, writable=False, locking=False)
    with contextlib.ExitStack() as cleanup:
        found = {}
        for path in dict.fromkeys([*options.paths, *leaving]):
            with contextlib.suppress(OSError, NotAStoreError):  # A dead drive has nothing to keep.
                if log := files.find_log(path):
                    device = cleanup.enter_context(contextlib.closing(opener.open(log)))
                    found[path] = device, read_copies(device).current
        check_drives(options, found, shares, leaving)


def check_drives(
    options: Options,
    found: Mapping[Path, tuple[Device, Superblock]],
    shares: Mapping[Path, int],
    leaving: Collection[Path] = (),
) -> None:
    """`check_room` for open devices. It reads no directory if the change takes no room."""
    before = {path: superblock.geometry for path, (_, superblock) in found.items()}
    after = {path: geometry for path, geometry in before.items() if path not in leaving}
    shrinking = set()
    for path, share in shares.items():
        after[path] = (
            geometry_after(found[path][1], share) if path in found else Geometry.plan(share)
        )
        if path in found and share < found[path][1].capacity_bytes:
            shrinking.add(path)
    if not before or not (leaving or shrinking or after.keys() - before.keys()):
        return
    index, recovered = read_directories(found.values())
    drives = dict(zip(found, recovered, strict=True))
    with pin_promised(index, options):
        held = {path: drive.padded_bytes(promised_keys(drive)) for path, drive in drives.items()}
    _check_quotas(index, [after[p] for p in after if p in shrinking or p not in before])
    spare_bytes = 0
    for path in after.keys() & drives.keys():
        need, room = held[path] + record_bytes(drives[path]), promised_room(after[path])
        if path in shrinking and need > room:
            raise _no_room(f"{path} would have room for {format_size(room)} of", need)
        # Blocks move before the drives that stay can grow, or the store would pass its capacity.
        spare_bytes += max(0, min(room, promised_room(before[path])) - need)
    if (moving := sum(held.get(path, 0) for path in leaving)) > spare_bytes:
        raise _no_room(f"the drives that stay can take {format_size(spare_bytes)} of", moving)


def promised_keys(drive: Drive) -> list[bytes]:
    """The drive's pinned and kept blocks. Call it within `with pin_promised(...)`."""
    if not drive.index.pinned_bytes:
        return []
    return list(filter(drive.index.is_pinned, drive.block_keys()))


def record_bytes(drive: Drive) -> int:
    records = drive.index.internal_records()
    return drive.padded_bytes(key for number, key, _ in records if number == drive.allocator.number)


def _check_quotas(index: _native.Index, geometries: list[Geometry]) -> None:
    quotas = latest_quotas(record for *_, record in read_records(index) if record)
    count = sum(record.value != LIFTED for record in quotas.values())
    for geometry in geometries:
        if count > (limit := max_quotas(Headroom.plan(geometry).keep_bytes)):
            raise CapacityError(
                f"the store has {count} quotas, and its smallest drive would hold {limit}; "
                "lift some first, or pass a larger capacity"
            )


def _no_room(start: str, nbytes: int) -> CapacityError:
    return CapacityError(
        f"{start} the {format_size(nbytes)} of pinned blocks, kept blocks and quotas; "
        "release some first, or give the store a larger capacity"
    )
