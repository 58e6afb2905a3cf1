"""File locks: who owns a store, and which bytes a server's clients may still write to.

A server locks the bytes that it has a client write, on the client's own open file description. The
kernel ends such a lock only when the client has closed the file and its last request has finished,
whatever has become of the server.
"""

import contextlib
import fcntl
import os
import struct
from collections.abc import Iterator
from pathlib import Path

_FLOCK = struct.Struct("hhqqi4x")


def locked_ranges(fd: int) -> Iterator[tuple[int, int]]:
    """The start and end of what other descriptions of the file have locked."""
    unsearched = [(0, 2**62)]
    while unsearched:
        low, high = unsearched.pop()
        query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, low, high - low, 0)
        try:
            kind, _, start, size, _ = _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, query))
        except OSError:  # Where there are no such locks, no server can have taken one.
            return
        if kind != fcntl.F_UNLCK and size:  # NFS shows `flock` as a lock without an end.
            yield start, start + size
            unsearched += (part for part in [(low, start), (start + size, high)] if range(*part))


def owner_of(path: Path) -> int | None:
    """The process that holds `flock` on the file, if this one can see it."""
    with contextlib.suppress(OSError):
        status = path.stat()
        device = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:"
        rows = [line.split() for line in Path("/proc/locks").read_text().splitlines()]
        rows = [row for row in rows if row[1] == "FLOCK" and row[5].endswith(f":{status.st_ino}")]
        # Btrfs and overlayfs give a file another device than its locks have.
        for row in sorted(rows, key=lambda row: not row[5].startswith(device)):
            return int(row[4]) or None
    return None
