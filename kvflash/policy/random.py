"""Random eviction: the baseline that other policies are measured against."""

import random
from collections.abc import Sequence

from kvflash.policy.base import EvictionAction, EvictionPolicy
from kvflash.policy.ranking import victim_count


class RandomPolicy(EvictionPolicy):
    """Every block is as likely to go. The seed is fixed, so that a replay can be repeated."""

    def __init__(self) -> None:
        self._keys: list[bytes] = []
        self._positions: dict[bytes, int] = {}
        self._random = random.Random(0)

    def on_keys_created(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            if key not in self._positions:
                self._positions[key] = len(self._keys)
                self._keys.append(key)

    def on_keys_touched(self, keys: Sequence[bytes]) -> None:
        """Use changes nothing."""

    def on_keys_removed(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            if (position := self._positions.pop(key, None)) is None:
                continue
            if (last := self._keys.pop()) != key:  # It fills the gap.
                self._keys[position] = last
                self._positions[last] = position

    def get_eviction_actions(self, expected_ratio: float) -> list[EvictionAction]:
        keys = self._random.sample(self._keys, victim_count(expected_ratio, len(self._keys)))
        return [EvictionAction(keys, self.destination)] if keys else []
