"""Where a hybrid model's prefix can end, given which pages of its side pools are present."""

from collections.abc import Sequence
from typing import Any

from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy

from kvflash.core.keys import count_leading


def restorable_lengths(transfer: Any, present: Sequence[bool]) -> list[int]:
    """The prefix lengths that this `PoolTransfer`'s pool can restore, in pages and ascending."""
    if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
        return _leading(present, 1)
    if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS:
        return _leading(present, max(1, transfer.block_pages))
    if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        return _windows(present, len(transfer.keys or ()) or 1)
    raise ValueError(f"kvflash: unknown hit policy {transfer.hit_policy} of pool {transfer.name}")


def _leading(present: Sequence[bool], step: int) -> list[int]:
    """Each run of `step` pages is stored under the hash of its last."""
    runs = count_leading(present[step - 1 :: step])
    return list(range(step, runs * step + 1, step))


def _windows(present: Sequence[bool], window: int) -> list[int]:
    lengths, run = [], 0
    for length, here in enumerate(present, 1):
        run = run + 1 if here else 0
        if run >= min(window, length):
            lengths.append(length)
    return lengths
