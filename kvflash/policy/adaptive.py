"""The learned policy. `native/adaptive` does its work."""

import math
from collections.abc import Sequence
from typing import Any

from kvflash import _native
from kvflash.policy.base import EvictionAction, EvictionPolicy

_SMOOTHING = 0.05


class AdaptivePolicy(EvictionPolicy):
    """Evicts the blocks with the fewest expected hits for the time that they would be held.

    It learns that online, for classes of blocks, and never offers a block before its children.
    A store's tier tells `native` of its changes directly, in place of the callbacks.
    """

    def __init__(self) -> None:
        self.native = _native.Adaptive()
        self._block_bytes = 0.0  # A moving average.

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as each node of a cluster gets, has what was learned but tracks no keys."""
        return vars(self) | {"native": self.native.save()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, native=_native.Adaptive())
        self.native.load(state["native"])

    def admit(self, keys: Sequence[bytes]) -> int:
        capacity_blocks = int(self.tier.capacity_bytes / (self._block_bytes or 1))
        return self.native.admit(_native.Chain(keys), capacity_blocks, self.tier.now())

    def on_keys_created(self, keys: Sequence[bytes]) -> None:
        if keys and (size := self.tier.size(keys[0])):
            usual = self._block_bytes or size
            self._block_bytes = usual + _SMOOTHING * (size - usual)
        self.native.created(_native.Chain(keys))

    def on_keys_touched(self, keys: Sequence[bytes]) -> None:
        self.native.touched(_native.Chain(keys), self.tier.now())

    def on_keys_removed(self, keys: Sequence[bytes]) -> None:
        self.native.removed(_native.Chain(keys))

    def get_eviction_actions(self, expected_ratio: float) -> list[EvictionAction]:
        keys = self.native.victims(max(1, math.ceil(expected_ratio * self.native.held_count)))
        return [EvictionAction(keys, self.destination)] if keys else []

    def lifetime_classes(self, keys: Sequence[bytes]) -> Sequence[int]:
        """The class rises with how long a block's score will stay above that of recent victims."""
        return self.native.lifetime_classes(_native.Chain(keys), 0)
