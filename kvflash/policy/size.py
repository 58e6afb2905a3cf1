"""Least value for each byte (GreedyDual-Size-Frequency: Cherkasova, 1998)."""

from kvflash.policy.lfu import LfuPolicy


class SizePolicy(LfuPolicy):
    """LFU with aging, in which a use is worth less the larger the block is."""

    def _value(self, key: bytes, uses: int) -> float:
        size = self.tier.size(key)
        return uses / size if size else 0.0  # It has no size once it has left the tier.
