"""The base of the policies that count uses. It counts a request's get and put as one use.

A request touches its blocks when it gets them, and again when it puts its chain. So a get, or a
block's creation, adds a credit to the block. The touch at the end of a put takes a credit back,
and counts as a use only if there was none.
"""

import abc
from collections import OrderedDict
from collections.abc import Sequence

from kvflash.policy.base import EvictionAction, EvictionPolicy

_MAX_OPEN_PUTS = 1024


class CountingPolicy(EvictionPolicy):
    """Hands keys to a subclass one at a time, a chain's tail first."""

    def __init__(self) -> None:
        self._credits: dict[bytes, int] = {}  # For every tracked key.
        # The last key of each put in progress: a touch that includes it ends that put.
        # `on_keys_created` records it too, since the RAM tier never calls `admit`.
        self._put_ends: OrderedDict[bytes, None] = OrderedDict()

    @abc.abstractmethod
    def _add(self, key: bytes) -> None:
        """Starts to track a key. This is its first use."""

    @abc.abstractmethod
    def _use(self, key: bytes, counts: bool) -> None:
        """Updates the key's recency and, if `counts`, its frequency."""

    @abc.abstractmethod
    def _remove(self, key: bytes) -> None: ...

    @abc.abstractmethod
    def _victims(self, ratio: float) -> list[bytes]: ...

    def admit(self, keys: Sequence[bytes]) -> int:
        self._expect_put(keys)
        return len(keys)

    def on_keys_created(self, keys: Sequence[bytes]) -> None:
        self._expect_put(keys)
        for key in reversed(keys):
            if key not in self._credits:
                self._credits[key] = 1
                self._add(key)

    def on_keys_touched(self, keys: Sequence[bytes]) -> None:
        ends = [key for key in keys if key in self._put_ends]
        for key in ends:
            self._put_ends.pop(key, None)
        for key in reversed(keys):
            if (credit := self._credits.get(key)) is not None:
                self._credits[key] = max(0, credit - 1) if ends else credit + 1
                self._use(key, counts=not (ends and credit))

    def on_keys_removed(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            if self._credits.pop(key, None) is not None:
                self._put_ends.pop(key, None)
                self._remove(key)

    def get_eviction_actions(self, expected_ratio: float) -> list[EvictionAction]:
        keys = self._victims(expected_ratio)
        return [EvictionAction(keys, self.destination)] if keys else []

    def _expect_put(self, keys: Sequence[bytes]) -> None:
        if keys:
            self._put_ends[keys[-1]] = None
        if len(self._put_ends) > _MAX_OPEN_PUTS:
            self._put_ends.popitem(last=False)
