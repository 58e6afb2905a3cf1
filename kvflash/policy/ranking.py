"""Keys in the order of a rank, for the policies that evict the lowest."""

import itertools
import math
from typing import Any

from sortedcontainers import SortedList


def victim_count(ratio: float, tracked: int) -> int:
    """How many of the tracked keys an eviction action offers."""
    return min(tracked, max(1, math.ceil(ratio * tracked)))


class Ranking:
    """Each change takes logarithmic time. Unlike a heap, it never needs to be rebuilt."""

    def __init__(self) -> None:
        self._entries: dict[bytes, tuple[Any, ...]] = {}
        self._order: SortedList[tuple[Any, ...]] = SortedList()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    def rank(self, key: bytes) -> tuple[Any, ...]:
        return self._entries[key][:-1]

    def set(self, key: bytes, *rank: float) -> None:
        entry, old = (*rank, key), self._entries.get(key)
        if entry == old:
            return
        if old is not None:
            self._order.remove(old)
        self._entries[key] = entry
        self._order.add(entry)

    def discard(self, key: bytes) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self._order.remove(entry)

    def lowest(self, ratio: float) -> list[bytes]:
        """That share of the keys, the lowest first."""
        return [each[-1] for each in itertools.islice(self._order, victim_count(ratio, len(self)))]
