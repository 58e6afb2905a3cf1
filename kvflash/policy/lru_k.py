"""LRU-K with K = 2 (O'Neil, O'Neil and Weikum, 1993)."""

import itertools
from collections import OrderedDict

from kvflash.policy.counting import CountingPolicy
from kvflash.policy.ranking import Ranking

_NEVER = -1
_GHOSTS_PER_KEY = 4


class LruKPolicy(CountingPolicy):
    """Evicts the block whose second-last use is oldest. Those used once go first, as in LRU.

    It keeps the last use of some evicted keys (ghosts), so that a return counts as a second use.
    """

    def __init__(self) -> None:
        super().__init__()
        self._ranking = Ranking()  # By the second-last use, and then by the last.
        self._ghosts: OrderedDict[bytes, int] = OrderedDict()
        self._ticks = itertools.count()

    def _add(self, key: bytes) -> None:
        self._ranking.set(key, self._ghosts.pop(key, _NEVER), next(self._ticks))

    def _use(self, key: bytes, counts: bool) -> None:
        earlier, last = self._ranking.rank(key)
        self._ranking.set(key, last if counts else earlier, next(self._ticks))

    def _remove(self, key: bytes) -> None:
        self._ghosts[key] = self._ranking.rank(key)[1]
        self._ranking.discard(key)
        while len(self._ghosts) > _GHOSTS_PER_KEY * len(self._ranking):
            self._ghosts.popitem(last=False)

    def _victims(self, ratio: float) -> list[bytes]:
        return self._ranking.lowest(ratio)
