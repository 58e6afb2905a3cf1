"""Formatting a raw block device, which happens only when a user asks for it."""

import secrets

import numpy as np

from kvflash.core.errors import CapacityError, Error, NotAStoreError
from kvflash.core.units import MIB, PAGE_BYTES, format_size
from kvflash.io.device import Device
from kvflash.log import layout
from kvflash.log.layout import Geometry, Superblock
from kvflash.log.superblock import format_segments, read_copies, write_copies

# File systems, partition tables and RAID keep their signatures near one end or the other.
_END_BYTES = 8 * MIB
_SAMPLES = 4096


def plan_raw(device: Device, capacity_bytes: int | None, force: bool) -> Superblock:
    """The superblock for `format_raw`. Raises unless the device is blank, or `force` is set."""
    size = device.size()
    capacity_bytes = capacity_bytes or size
    if not layout.MIN_CAPACITY_BYTES <= capacity_bytes <= size:
        wanted = format_size(max(capacity_bytes, layout.MIN_CAPACITY_BYTES))
        raise CapacityError(f"{device.path} has {format_size(size)}, too little for {wanted}")
    if not force and (content := _content_of(device)):
        raise Error(f"{device.path} holds {content}; pass --force to destroy that")
    geometry = Geometry.plan(capacity_bytes)
    return Superblock(
        layout.UNCLAIMED,
        secrets.randbits(64),
        capacity_bytes,
        geometry,
        store_capacity_bytes=capacity_bytes,
    )


def format_raw(device: Device, superblock: Superblock, *, discard: bool = False) -> None:
    """Destroys what the device holds. If it is interrupted, the device can be formatted again."""
    (_, size), (last, _) = _ends(device.size())
    device.write([0], bytes(size))  # So that other tools see no file system.
    device.write([last], bytes(size))
    device.sync()
    if discard:  # Or flash goes on copying the old data around, also beyond a smaller capacity.
        device.discard(size, last)
    format_segments(device, superblock)
    write_copies(device, superblock)


def _content_of(device: Device) -> str | None:
    try:
        read_copies(device)
    except NotAStoreError:
        pass
    else:
        return "a kvflash store"
    pages = device.size() // PAGE_BYTES
    stripe = [page * PAGE_BYTES for page in range(0, pages, max(1, pages // _SAMPLES))]
    for offsets, size in [*(([at], n) for at, n in _ends(device.size())), (stripe, PAGE_BYTES)]:
        data, errors = device.read(offsets, size)
        if any(errors):
            raise OSError(max(errors), "cannot be read", str(device.path))
        rows = np.frombuffer(data, np.uint8).reshape(-1, PAGE_BYTES)
        # Directory pages without a superblock are what an interrupted format leaves.
        if rows[~layout.is_directory_page(rows)].any():
            return "other data"
    return None


def _ends(device_bytes: int) -> list[tuple[int, int]]:
    whole = device_bytes // PAGE_BYTES * PAGE_BYTES
    size = min(_END_BYTES, whole)
    return [(0, size), (whole - size, size)]
