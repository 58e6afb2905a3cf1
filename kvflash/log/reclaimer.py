"""Compaction: emptying the cheapest segments of a drive, ahead of need and under a copy budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from kvflash import _native
from kvflash.core.units import GIB
from kvflash.io.waiting import wait_for
from kvflash.log.drive import Drive, read_blocks
from kvflash.log.layout import Geometry

# Bytes that may be moved for each new byte, which keeps write amplification below 2.
_COPY_BUDGET = 0.85
# Blocks that are sorted by lifetime lose few hits to a budget that keeps it below 1.3.
_SORTED_COPY_BUDGET = 0.22
_BURST_SEGMENTS = 16
_MIN_AHEAD_SEGMENTS = 3
# Emptying a segment this little used frees far more than it copies, so it is always worth it.
_CHEAP_SHARE = 0.25
# Emptying a segment whose live share is above this would gain next to nothing.
_FUTILE_SHARE = 0.9
# Of a free segment, what is left for payload beside the largest directory.
_ROOM_SHARE = 0.97
# The share of the segments in use that holds live blocks. The rest is over-provisioning, which
# keeps compaction from copying much.
_LIVE_SHARE = 0.94
# Segments that are sorted by lifetime empty more evenly, and need less of that.
_SORTED_LIVE_SHARE = 0.97
# While compaction copies more than this for each new byte, extra cold blocks are evicted, up to a
# share of the capacity. They give few hits, and without them there is much less to copy.
_EASY_COPY_RATE = 0.18
_MAX_SLACK_SHARE = 0.06


class Evictor(Protocol):
    """What compaction asks of the tier above it."""

    capacity_bytes: int

    @property
    def predicts_lifetimes(self) -> bool: ...

    def notify(self) -> None:
        """Tells the policy what has changed in the index."""

    def make_room(self, nbytes: int) -> None:
        """Marks blocks as evictable until `nbytes` more fit the tier's capacity."""

    def mark_victims(self, nbytes: int) -> bool:
        """Marks about this much more as evictable. False if the policy has no victims left."""

    def streams(self, keys: Sequence[bytes], moved: bool) -> list[int]:
        """The stream for each block. Blocks of one stream are expected to die together."""


@dataclass(frozen=True)
class Headroom:
    """How a drive's segments are shared out."""

    reserve: int
    """Free segments that only moved blocks may take."""
    ahead: int
    """Free segments that are kept ready for new blocks."""
    keep_bytes: int

    @classmethod
    def plan(cls, geometry: Geometry, sorted_by_lifetime: bool = False) -> "Headroom":
        count = geometry.segment_count
        reserve = 1 if count < 128 else 2
        # A drive takes many MiB during one commit, which a small store cannot spare in any case.
        ahead_bytes = min(geometry.file_bytes * min(0.035, geometry.file_bytes / (64 * GIB)), GIB)
        # With only one segment ahead, writes would wait for a commit after each.
        min_ahead = min(max(1, count // 64), _MIN_AHEAD_SEGMENTS)
        ahead = max(min_ahead, round(ahead_bytes / geometry.segment_bytes))
        in_use = max(0, count - reserve - ahead - 1)
        share = _SORTED_LIVE_SHARE if sorted_by_lifetime else _LIVE_SHARE
        return cls(reserve, ahead, int(in_use * geometry.payload_bytes * share))


class Reclaimer:
    """Runs on the thread that commits the drive; a commit then frees what it has emptied."""

    def __init__(
        self,
        drive: Drive,
        evictor: Evictor,
        copier: _native.Queue,
        new_bytes: Callable[[], int],
    ) -> None:
        self._drive = drive
        self._allocator = drive.allocator
        self._evictor = evictor
        self._copier = copier
        self._new_bytes = new_bytes
        self._payload_bytes = drive.geometry.payload_bytes
        self._credit = self._max_credit = float(_BURST_SEGMENTS * self._payload_bytes)
        self._credited_bytes = 0
        self._copy_budget = _SORTED_COPY_BUDGET if evictor.predicts_lifetimes else _COPY_BUDGET
        self._cheap_share = min(_CHEAP_SHARE, self._copy_budget / (1 + self._copy_budget))
        self._slack_bytes = 0.0

    def empty(self, count: int, reserve: int) -> bool:
        """Empties up to `count` segments. False if pins or writes in flight left none to take."""
        earned = self._new_bytes() - self._credited_bytes
        self._credited_bytes += earned
        self._credit = min(self._credit + earned * self._copy_budget, self._max_credit)
        self._evict_for_slack(earned)
        if self._allocator.free_count < reserve and self._allocator.freeing_count:
            return False  # Survivors will have more room after the commit.
        moving: dict[bytes, None] = {}
        before = self._allocator.freeing_count
        for segment in self._victims(count, min(self._allocator.free_count, reserve)):
            live, evictable = self._allocator.residents(segment)
            moving.update(dict.fromkeys(live))
            self.drop(evictable)
        return self.move(list(moving)) > 0 or self._allocator.freeing_count > before

    def _evict_for_slack(self, new_bytes: int) -> None:
        """Trades the coldest live blocks for fewer copies, while there are many of those."""
        if self._evictor.predicts_lifetimes:
            return  # With such a policy, the smaller copy budget has that effect.
        max_bytes = self._evictor.capacity_bytes * _MAX_SLACK_SHARE
        self._slack_bytes = min(
            max(0.0, self._slack_bytes - new_bytes * _EASY_COPY_RATE), max_bytes
        )
        self._evictor.make_room(int(self._slack_bytes))

    def _victims(self, count: int, free_segments: int) -> Iterator[int]:
        """The cheapest segments whose live blocks the budget and the free space let it move.

        Where there are too few, the policy gives up more. So it is always the policy that says
        which blocks go, and the budget only says how many.
        """
        room = free_segments * self._payload_bytes * _ROOM_SHARE
        step = self._payload_bytes * max(1, self._drive.geometry.segment_count // 256)
        taken: set[int] = set()
        last_resort = False
        while ranked := [r for r in self._allocator.cheapest(count) if r[0] not in taken]:
            for segment, cost in ranked:
                budget = math.inf if last_resort else self._credit
                allowed = min(max(budget / self._payload_bytes, self._cheap_share), _FUTILE_SHARE)
                if cost > allowed * self._payload_bytes or (cost > room and not taken):
                    break
                if cost > room:
                    return
                room -= cost
                self._credit = max(0.0, self._credit - cost)
                self._slack_bytes += cost
                taken.add(segment)
                yield segment
                if len(taken) == count:
                    return
            else:
                return
            if last_resort:
                return
            last_resort = not self._evictor.mark_victims(step)

    def drop(self, keys: list[bytes]) -> None:
        self._drive.index.evict(_native.Chain(keys))

    def move(self, keys: list[bytes]) -> int:
        """Writes these blocks anew, as far as there is room, and says how many it did."""
        if not keys:
            return 0
        read = read_blocks(self._drive.index, self._copier, _native.Chain(keys))
        write = _native.Write(self._allocator, 0)
        write.add_moved(read, self._evictor.streams(keys, moved=True))
        write.submit()
        wait_for(write)
        return write.finish().count(0)
