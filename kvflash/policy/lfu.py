"""Least frequently used, with dynamic aging (LFU-DA: Arlitt and others, 2000)."""

import itertools

from kvflash.policy.counting import CountingPolicy
from kvflash.policy.ranking import Ranking


class LfuPolicy(CountingPolicy):
    """Evicts the lowest priority: a block's uses, plus the cache's age when it was last used.

    The age is the priority of the last victim. It only rises, so a block that was popular long ago
    is overtaken, and no pass over all counts is needed.
    """

    def __init__(self) -> None:
        super().__init__()
        self._ranking = Ranking()
        self._uses: dict[bytes, int] = {}
        self._age = 0.0
        self._ticks = itertools.count()

    def _value(self, key: bytes, uses: int) -> float:
        return uses

    def _add(self, key: bytes) -> None:
        self._uses[key] = 0
        self._use(key, counts=True)

    def _use(self, key: bytes, counts: bool) -> None:
        self._uses[key] = uses = self._uses[key] + counts
        self._ranking.set(key, self._age + self._value(key, uses), next(self._ticks))

    def _remove(self, key: bytes) -> None:
        # Deleting a popular block must not age all the others.
        if self._ranking.lowest(0) == [key]:
            self._age = self._ranking.rank(key)[0]
        self._ranking.discard(key)
        del self._uses[key]

    def _victims(self, ratio: float) -> list[bytes]:
        return self._ranking.lowest(ratio)
