"""A tier: an index, and the policy that chooses what it gives up."""

import threading
from collections.abc import Callable, Sequence

from kvflash import _native
from kvflash.core.units import whole_pages
from kvflash.policy.lru import LruPolicy

_MOST_KEYS_PER_STEP = 2048  # Small enough not to keep the GIL from an event loop for long.


class Tier:
    """Any thread may call."""

    def __init__(self, index: _native.Index, capacity_bytes: int, clock: Callable[[], float]):
        self.index = index
        self.capacity_bytes = capacity_bytes
        self.now = clock
        self._policy = LruPolicy(index)
        self._lock = threading.RLock()

    def now_ns(self) -> int:
        return int(self.now() * 1e9)

    def size(self, key: bytes) -> int:
        return self.index.size_of(key) or 0

    def touch(self, chain: _native.Chain) -> None:
        self.index.touch(chain, self.now_ns())

    def streams(self, keys: Sequence[bytes], moved: bool) -> list[int]:
        return [int(moved)] * len(keys)

    def make_room(self, nbytes: int) -> None:
        """Has the policy give up blocks until `nbytes` more fit what it may keep."""
        while (excess := self.index.kept_bytes + nbytes - self.capacity_bytes) > 0:
            if not self.give_up(excess):
                return

    def give_up(self, nbytes: int) -> bool:
        """Has the policy give up about this much more. False if it has nothing left to give."""
        with self._lock:
            return bool(self.index.doom(_native.Chain(self._victims(nbytes))))

    def _victims(self, nbytes: int) -> list[bytes]:
        ratio = min(
            nbytes / max(self.index.kept_bytes, nbytes),
            _MOST_KEYS_PER_STEP / max(1, self.index.undoomed_count),
        )
        victims = []
        for action in self._policy.get_eviction_actions(ratio):
            for key in action.keys:
                if nbytes > 0:
                    victims.append(key)
                    nbytes -= whole_pages(self.size(key))
        return victims
