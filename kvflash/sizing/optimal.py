"""The offline optimum (Belady's MIN), which needs the whole trace in advance."""

from collections.abc import Sequence

from kvflash.policy import EvictionAction, EvictionPolicy
from kvflash.policy.ranking import Ranking
from kvflash.sizing.traces.trace import Request


class OptimalPolicy(EvictionPolicy):
    """Evicts the block whose next use is farthest, and the deepest on a tie.

    It must see one put for each of `requests` that has a block, in order.
    """

    def __init__(self, requests: Sequence[Request]) -> None:
        chains = [request.keys for request in requests if request.keys]
        next_use: dict[bytes, int] = {}
        self._next_uses: list[list[int]] = []  # For each key of each chain, the last chain first.
        for number in reversed(range(len(chains))):
            self._next_uses.append([next_use.get(key, len(chains)) for key in chains[number]])
            next_use.update(dict.fromkeys(chains[number], number))
        self._ranks: dict[bytes, tuple[int, int]] = {}
        self._ranking = Ranking()

    def admit(self, keys: Sequence[bytes]) -> int:
        for depth, (key, use) in enumerate(zip(keys, self._next_uses.pop(), strict=True)):
            self._ranks[key] = rank = (-use, -depth)
            if key in self._ranking:
                self._ranking.set(key, *rank)
        return len(keys)

    def on_keys_created(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self._ranking.set(key, *self._ranks[key])

    def on_keys_touched(self, keys: Sequence[bytes]) -> None:
        """Nothing to do: `admit` has already ranked these keys."""

    def on_keys_removed(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self._ranking.discard(key)

    def get_eviction_actions(self, expected_ratio: float) -> list[EvictionAction]:
        keys = self._ranking.lowest(expected_ratio)
        return [EvictionAction(keys, self.destination)] if keys else []
