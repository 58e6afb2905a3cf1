"""The latest purges and deletions, so that they also reach blocks that a client has yet to send.

A client notes the time of each `put_nowait`, and the server that of each purge and deletion. Both
are on one host, so they have one clock. A block is void if a later removal selects it: the server
gives it no place, and the client takes it out of its staging.
"""

import collections
import contextlib
import enum
import functools
import itertools
import os
import struct
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kvflash._native import Chain
from kvflash.core.labels import unpack_labels
from kvflash.core.units import MIB

_MAX_LOG_BYTES = 16 * MIB
_ENTRY_BYTES = 160  # What Python needs for a removal, beside its keys or labels.
_HEAD = struct.Struct("<QB")
_HANDOVER = struct.Struct("<QQ")


def host_time_ns() -> int:
    """The monotonic clock, without the offset that a container's time namespace adds."""
    return time.monotonic_ns() - _clock_offset_ns()


@functools.cache
def _clock_offset_ns() -> int:
    with contextlib.suppress(OSError, ValueError):
        _, seconds, nanoseconds, *_ = Path("/proc/self/timens_offsets").read_text().split()
        return int(seconds) * 10**9 + int(nanoseconds)
    return 0


class Kind(enum.IntEnum):
    DELETE = 0
    PURGE = 1
    UNKNOWN = 2
    """Stands for all that the log does not reach back to, and so selects every block."""


@dataclass
class Removal:
    time_ns: int
    kind: Kind
    body: bytes = b""
    """The packed keys of a deletion, or the packed selector of a purge."""

    def pack(self) -> bytes:
        return _HEAD.pack(self.time_ns, self.kind) + self.body

    @classmethod
    def unpack(cls, packed: bytes) -> "Removal":
        time_ns, kind = _HEAD.unpack_from(packed)
        return cls(time_ns, Kind(kind), packed[_HEAD.size :])

    def select(self, keys: Iterable[bytes], labels: bytes) -> set[bytes]:
        """Those that it removes, of the keys of blocks with these packed labels."""
        if self.kind == Kind.DELETE:
            return self._keys.intersection(keys)
        given, wanted = unpack_labels(labels), unpack_labels(self.body)
        return set(keys if all(given.get(name) == wanted[name] for name in wanted) else ())

    @functools.cached_property
    def _keys(self) -> set[bytes]:
        return set(Chain.unpack(self.body).to_list())


class RemovalLog:
    """It forgets the oldest removals to stay within its memory. One thread at a time may call."""

    def __init__(self) -> None:
        self._entries = collections.deque[tuple[int, Kind, bytes]]()
        self._nbytes = 0
        self._complete_after_ns = self.latest_ns = 0

    def add(self, kind: Kind, body: bytes) -> None:
        """Call it before the blocks are removed."""
        self.latest_ns = max(self.latest_ns + 1, host_time_ns())
        while self._entries and self._nbytes + len(body) > _MAX_LOG_BYTES:
            self._complete_after_ns, _, forgotten = self._entries.popleft()
            self._nbytes -= _ENTRY_BYTES + len(forgotten)
        self._entries.append((self.latest_ns, kind, body))
        self._nbytes += _ENTRY_BYTES + len(body)

    def after(self, time_ns: int) -> list[Removal]:
        """The oldest first."""
        later = itertools.takewhile(lambda entry: entry[0] > time_ns, reversed(self._entries))
        removals = list(itertools.starmap(Removal, later))
        if time_ns < self._complete_after_ns:
            removals.append(Removal(self._complete_after_ns, Kind.UNKNOWN))
        return removals[::-1]


class ServerRemovalLog(RemovalLog):
    """A log that tells the store's next server from when on nothing was removed.

    For that it keeps two numbers in a file in memory: the store's epoch, which counts its opens,
    and the time of the latest removal. If the next server cannot read them, or the epoch shows
    that another process had the store in between, anything may have been removed until it began.
    """

    def __init__(self, store_id: bytes) -> None:
        super().__init__()
        self._path = Path(f"/dev/shm/kvflash-{os.geteuid()}-{store_id.hex()}")
        self._fd: int | None = None
        self._epoch = 0

    def open(self, epoch: int) -> None:
        saved = b""
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            undo.callback(os.close, fd)
            if os.fstat(fd).st_uid == os.geteuid():
                self._fd, saved = fd, os.pread(fd, _HANDOVER.size, 0)
                undo.pop_all()
        if not self._epoch:  # Else this server has closed the store itself, to change it.
            last_epoch, removed_ns = _HANDOVER.unpack(saved.ljust(_HANDOVER.size, b"\0"))
            is_next = saved and epoch == last_epoch + 1
            self._complete_after_ns = self.latest_ns = removed_ns if is_next else host_time_ns()
        self._epoch = epoch
        self._save()

    def add(self, kind: Kind, body: bytes) -> None:
        super().add(kind, body)
        self._save()

    def close(self, has_clients: bool) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
            if not has_clients:
                self._path.unlink(missing_ok=True)

    def _save(self) -> None:
        if self._fd is not None:
            try:
                os.pwrite(self._fd, _HANDOVER.pack(self._epoch, self.latest_ns), 0)
            except OSError:  # An older time must not stay there.
                self.close(has_clients=False)
