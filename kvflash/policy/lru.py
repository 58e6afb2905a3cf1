"""Least recently used, on the native index."""

import math
from collections.abc import Sequence

from kvflash import _native
from kvflash.policy.base import EvictionAction, EvictionPolicy


class LruPolicy(EvictionPolicy):
    """Evicts the least recently used block, and of one chain the tail before the head.

    A store's index keeps this order already. Given that `index`, the policy only reads it: it
    then needs no memory of its own, and must get no callbacks.
    """

    def __init__(self, index: _native.Index | None = None) -> None:
        self._index = _native.Index() if index is None else index

    def on_keys_created(self, keys: Sequence[bytes]) -> None:
        self._index.track(_native.Chain(reversed(keys)), 0)

    def on_keys_touched(self, keys: Sequence[bytes]) -> None:
        self._index.touch(_native.Chain(keys), 0)

    def on_keys_removed(self, keys: Sequence[bytes]) -> None:
        self._index.remove(_native.Chain(keys))

    def get_eviction_actions(self, expected_ratio: float) -> list[EvictionAction]:
        keys = self._index.coldest(max(1, math.ceil(expected_ratio * self._index.unmarked_count)))
        return [EvictionAction(keys, self.destination)] if keys else []
