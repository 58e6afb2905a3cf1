"""Staging: the bounded memory in which copied blocks wait for their drive."""

from collections.abc import Sequence

from kvflash import _native
from kvflash.core.units import whole_pages
from kvflash.volume.volume import DROPPED, DUPLICATE, STORED, Volume


class Staging:
    """Any thread may call."""

    def __init__(self, volume: Volume, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._volume = volume
        self._index = volume.index

    def is_half_free_after(self, nbytes: int) -> bool:
        return self._index.memory_bytes + nbytes <= self.limit_bytes // 2

    def reserve(self, sizes: Sequence[int], at_least_one: bool = False) -> _native.Reservation:
        """Room for the leading blocks. `at_least_one` lets any one block into empty staging."""
        first_bytes = whole_pages(sizes[0]) if sizes and at_least_one else 0
        return _native.Reservation(self._index, sizes, max(self.limit_bytes, first_bytes))

    def add(
        self,
        copies: Sequence[_native.Copy],
        streams: Sequence[int],
        room: _native.Reservation,
        tags: _native.Tags | None = None,
    ) -> bytearray:
        """Queues copies for the drives, and gives their outcomes. They can be read from now on.

        Without `tags`, they are blocks of the RAM tier, and keep the tags that they have there.
        """
        outcomes = bytearray([DROPPED]) * len(copies)
        now_ns, sizes = self._volume.tier.now_ns(), [copy.size for copy in copies]
        for writer, run in self._volume.stripe(range(len(copies)), sizes):
            allocator = writer.drive.allocator
            number, before = allocator.number, allocator.staged_total_bytes
            for i in run:
                stored = self._index.stage(copies[i], room, number, streams[i], now_ns, tags)
                outcomes[i] = STORED if stored else DUPLICATE
            writer.appender.staged(allocator.staged_total_bytes - before)
        return outcomes
