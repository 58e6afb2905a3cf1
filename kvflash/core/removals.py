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
import struct
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kvflash._native import Chain
from kvflash.core.labels import selects, unpack_labels
from kvflash.core.units import MIB

_MAX_LOG_BYTES = 16 * MIB
_ENTRY_BYTES = 160  # What Python needs for a removal, beside its keys or labels.
_HEAD = struct.Struct("<QB")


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
        """The ones of `keys` that it removes, given that their blocks have these packed labels."""
        if self.kind == Kind.DELETE:
            return self._keys.intersection(keys)
        return set(keys if selects(unpack_labels(self.body), unpack_labels(labels)) else ())

    @functools.cached_property
    def _keys(self) -> set[bytes]:
        return set(Chain.unpack(self.body).to_list())


class RemovalLog:
    """Recent removals. It forgets the oldest to bound its memory. Not for several threads."""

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
