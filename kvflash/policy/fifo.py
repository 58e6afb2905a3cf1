"""First in, first out."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

from kvflash.policy.base import EvictionAction, EvictionPolicy
from kvflash.policy.ranking import victim_count


class FifoPolicy(EvictionPolicy):
    """Evicts the block that was written first, and of one put the tail before the head."""

    def __init__(self) -> None:
        self._queue: OrderedDict[bytes, None] = OrderedDict()

    def on_keys_created(self, keys: Sequence[bytes]) -> None:
        self._queue.update(dict.fromkeys(reversed(keys)))

    def on_keys_touched(self, keys: Sequence[bytes]) -> None:
        """Use changes nothing."""

    def on_keys_removed(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self._queue.pop(key, None)

    def get_eviction_actions(self, expected_ratio: float) -> list[EvictionAction]:
        keys = list(itertools.islice(self._queue, victim_count(expected_ratio, len(self._queue))))
        return [EvictionAction(keys, self.destination)] if keys else []
