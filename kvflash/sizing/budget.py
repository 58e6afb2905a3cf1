"""An LRU cache under a write budget, on a trace.

As in a store, the budget refills evenly and holds one day's worth, and a put whose new blocks do
not all fit stores none. What is dropped depends on the capacity, so each needs its own passes.
"""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from statistics import fmean

from kvflash.core.keys import count_leading
from kvflash.core.units import DAY_S
from kvflash.sizing.curve import Point


def budgeted_point(
    chains: Sequence[Sequence[Hashable]],
    times_s: Sequence[float],
    span_s: float,
    capacity_blocks: int,
    blocks_per_s: float,
    unlimited: Point,
) -> Point:
    """The steady state, when such traffic follows itself every `span_s`. Times start from zero.

    `unlimited` is the same cache without a budget. `blocks_per_s` pays for compaction too.
    """
    blocks_per_s /= unlimited.write_amplification
    max_ratio = blocks_per_s * span_s / sum(map(len, chains))
    if unlimited.write_ratio <= max_ratio and span_s <= DAY_S:
        return unlimited
    # A new store starts with a day's credit, which would hide the limit from a short trace. So a
    # first round finds the credit that the traffic leaves over, and the second starts with that.
    play = functools.partial(_play, chains, times_s, span_s, capacity_blocks, blocks_per_s)
    _, left_blocks = play(blocks_per_s * DAY_S if unlimited.write_ratio <= max_ratio else 0)
    point, _ = play(left_blocks)
    return dataclasses.replace(
        point,
        write_ratio=min(point.write_ratio, max_ratio),
        write_amplification=unlimited.write_amplification,
    )


def _play(
    chains: Sequence[Sequence[Hashable]],
    times_s: Sequence[float],
    span_s: float,
    capacity_blocks: int,
    blocks_per_s: float,
    credit_blocks: float,
) -> tuple[Point, float]:
    """One round of the trace from an empty cache, and the credit that is left at its end."""
    max_blocks = blocks_per_s * DAY_S
    last_used_s: OrderedDict[Hashable, float] = OrderedDict()
    ages_s = []
    hits = writes = total = 0
    before_s = 0.0
    for chain, time_s in zip(chains, times_s, strict=True):
        credit_blocks = min(max_blocks, credit_blocks + (time_s - before_s) * blocks_per_s)
        before_s = time_s
        total += len(chain)
        hits += count_leading(map(last_used_s.__contains__, chain))
        present = list(filter(last_used_s.__contains__, chain))
        new = len(chain) - len(present)
        admitted = new <= credit_blocks
        if admitted:
            credit_blocks -= new
            writes += new
        for key in reversed(chain if admitted else present):
            last_used_s[key] = time_s
            last_used_s.move_to_end(key)
        while len(last_used_s) > capacity_blocks:
            last_used_s.popitem(last=False)
        if 0 < capacity_blocks == len(last_used_s):
            ages_s.append(time_s - next(iter(last_used_s.values())))
    retention_s = fmean(ages_s) if ages_s else capacity_blocks * span_s / max(1, len(last_used_s))
    point = Point(hits / total, writes / total, retention_s, len(last_used_s) < capacity_blocks)
    return point, min(max_blocks, credit_blocks + max(0, span_s - before_s) * blocks_per_s)
