"""The adaptive replacement cache (Megiddo and Modha, 2003)."""

import itertools
from collections import OrderedDict

from kvflash.policy.counting import CountingPolicy
from kvflash.policy.ranking import victim_count


class ArcPolicy(CountingPolicy):
    """Keeps one LRU list of blocks used once, and one of those used again.

    Each has a ghost list of the keys evicted from it. A hit there raises that list's target size.
    A tier's capacity is in bytes, so the number of tracked keys stands for the paper's `c`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._once: OrderedDict[bytes, None] = OrderedDict()
        self._again: OrderedDict[bytes, None] = OrderedDict()
        self._once_ghosts: OrderedDict[bytes, None] = OrderedDict()
        self._again_ghosts: OrderedDict[bytes, None] = OrderedDict()
        self._once_target = 0.0

    def _add(self, key: bytes) -> None:
        if key in self._once_ghosts:
            self._once_target += max(1, len(self._again_ghosts) / len(self._once_ghosts))
            del self._once_ghosts[key]
        elif key in self._again_ghosts:
            self._once_target -= max(1, len(self._once_ghosts) / len(self._again_ghosts))
            del self._again_ghosts[key]
        else:
            self._once[key] = None
            return
        self._again[key] = None
        self._once_target = min(max(0, self._once_target), self._count())

    def _use(self, key: bytes, counts: bool) -> None:
        if key in self._again:
            self._again.move_to_end(key)
        elif counts:
            self._again[key] = self._once.pop(key)
        else:
            self._once.move_to_end(key)

    def _remove(self, key: bytes) -> None:
        if key in self._once:
            self._once_ghosts[key] = self._once.pop(key)
        else:
            self._again_ghosts[key] = self._again.pop(key)
        while len(self._once_ghosts) > len(self._again):  # The paper's |T1| + |B1| <= c.
            self._once_ghosts.popitem(last=False)
        while len(self._once_ghosts) + len(self._again_ghosts) > self._count():
            self._again_ghosts.popitem(last=False)

    def _victims(self, ratio: float) -> list[bytes]:
        wanted = victim_count(ratio, self._count())
        surplus = len(self._once) - int(self._once_target)
        of_once = min(wanted, max(0, surplus))
        rest = itertools.chain(self._again, itertools.islice(self._once, of_once, None))
        return [*itertools.islice(self._once, of_once), *itertools.islice(rest, wanted - of_once)]

    def _count(self) -> int:
        return len(self._once) + len(self._again)
