"""The traffic that a plan is for, from a trace or assumed, and what a fleet's stores make of it."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Protocol

from kvflash.sizing.budget import budgeted_point
from kvflash.sizing.curve import Point, assumed_point, mean_point, traced_points, with_amplification
from kvflash.sizing.fleet import Fleet
from kvflash.sizing.traces.trace import Request

DEFAULT_REQUESTS_PER_S = 1.0
_HOUR_S = 3600


class Workload(Protocol):
    requests_per_s: float
    prompt_tokens: float
    busiest_host_share: float
    """The busiest host's share of the prompt tokens."""
    peak_ratio: float
    """The prompt tokens of the busiest hour, over those of a mean one."""
    notes: list[str]

    def points(
        self, held_tokens: Sequence[float], stores: int = 1, budget_tokens_per_s: float = math.inf
    ) -> list[tuple[Point, Point]]:
        """For each size, the point under the write budget and the point without it.

        The sizes and the budget are the fleet's, and are split equally among its `stores`.
        """


class AssumedWorkload:
    def __init__(
        self, fleet: Fleet, requests_per_s: float, prompt_tokens: float, reuse: float, gap_s: float
    ) -> None:
        self.requests_per_s = requests_per_s
        self.prompt_tokens = prompt_tokens
        self.peak_ratio = 1.0
        self.busiest_host_share = max(fleet.replica_shares(fleet.hosts))
        self.notes = [
            f"There is no trace, so the hit ratios are assumed, not measured: {reuse:.0%} of "
            f"prompt tokens repeat an earlier prefix, after exponential gaps with a mean of "
            f"{gap_s:g} s."
        ]
        self._fleet, self._reuse, self._gap_s = fleet, reuse, gap_s

    def points(
        self, held_tokens: Sequence[float], stores: int = 1, budget_tokens_per_s: float = math.inf
    ) -> list[tuple[Point, Point]]:
        shares = self._fleet.replica_shares(stores)
        weights = [share * count for share, count in shares.items()]

        def point(held: float, budget: float) -> Point:
            each = [self._store_point(share, held / stores, budget / stores) for share in shares]
            return mean_point(each, weights)

        return [(point(held, budget_tokens_per_s), point(held, math.inf)) for held in held_tokens]

    def _store_point(self, share: float, held_tokens: float, budget_tokens_per_s: float) -> Point:
        # A store sees only some of a prefix's uses. Those are again a run of exponential gaps,
        # with fewer returns and a longer mean.
        seen = 1 if self._fleet.routing == "sticky" else share
        scale = 1 - self._reuse * (1 - seen)
        tokens_per_s = self.requests_per_s * self.prompt_tokens * share
        reuse, gap_s = self._reuse * seen / scale, self._gap_s / scale
        traffic = held_tokens, tokens_per_s, reuse, gap_s
        amplification = with_amplification(assumed_point(*traffic)).write_amplification
        point = assumed_point(*traffic, budget_tokens_per_s / amplification)
        return dataclasses.replace(point, write_amplification=amplification)


class TracedWorkload:
    def __init__(
        self,
        fleet: Fleet,
        requests: Sequence[Request],
        block_tokens: int,
        requests_per_s: float | None = None,
        advance: Callable[[], object] = lambda: None,
    ) -> None:
        """A `requests_per_s` replaces the trace's own pace.

        Each call of `points` calls `advance` for each request that has a block.
        """
        self.notes = [
            "The trace starts with an empty cache, which understates hits and overstates writes. "
            "Each of its ids takes a whole block."
        ]
        self.requests_per_s, self._times_s = self._pace(requests, requests_per_s)
        self._chains = [request.keys for request in requests]
        self._block_tokens, self._advance = block_tokens, advance
        self.prompt_tokens = fmean(r.input_tokens or len(r.keys) * block_tokens for r in requests)
        mean_blocks = fmean(map(len, self._chains))
        self._tokens_per_id = self.prompt_tokens / mean_blocks
        if abs(self.prompt_tokens / block_tokens - mean_blocks) > 1:
            self.notes.append(
                f"The trace has {self._tokens_per_id:.0f} tokens for each id, not "
                f"{block_tokens}: check the tokens in a block, on which every figure depends."
            )
        self._replicas = fleet.route(requests)
        host_blocks: Counter[int] = Counter()
        hour_blocks: Counter[float] = Counter()
        for replica, chain, time_s in zip(self._replicas, self._chains, self._times_s, strict=True):
            hour_blocks[time_s // _HOUR_S] += len(chain)
            host_blocks[replica % fleet.hosts] += len(chain)
        self.busiest_host_share = max(host_blocks.values()) / host_blocks.total()
        hours = len(requests) / self.requests_per_s / _HOUR_S
        self.peak_ratio = max(1.0, max(hour_blocks.values()) * hours / hour_blocks.total())

    def points(
        self, held_tokens: Sequence[float], stores: int = 1, budget_tokens_per_s: float = math.inf
    ) -> list[tuple[Point, Point]]:
        capacities = [int(held / stores // self._block_tokens) for held in held_tokens]
        blocks_per_s = budget_tokens_per_s / stores / self._tokens_per_id
        served = defaultdict(list)
        for number, replica in enumerate(self._replicas):
            if self._chains[number]:
                served[replica % stores].append(number)
        by_store = [self._store_points(each, capacities, blocks_per_s) for each in served.values()]
        weights = [sum(len(self._chains[number]) for number in each) for each in served.values()]
        return [
            (mean_point([p for p, _ in pairs], weights), mean_point([p for _, p in pairs], weights))
            for pairs in zip(*by_store, strict=True)
        ]

    def _store_points(
        self, numbers: list[int], capacities: list[int], blocks_per_s: float
    ) -> list[tuple[Point, Point]]:
        chains = [self._chains[number] for number in numbers]
        times_s = [self._times_s[number] for number in numbers]
        points = traced_points(chains, times_s, capacities, self._advance, self._times_s[-1])
        points = list(map(with_amplification, points))
        if math.isinf(blocks_per_s):
            return [(point, point) for point in points]
        period_s = len(self._chains) / self.requests_per_s
        return [
            (budgeted_point(chains, times_s, period_s, capacity, blocks_per_s, point), point)
            for capacity, point in zip(capacities, points, strict=True)
        ]

    def _pace(self, requests: Sequence[Request], rate: float | None) -> tuple[float, list[float]]:
        """The requests a second, and each one's time since the first."""
        count, first_s = len(requests), requests[0].time_s
        span_s = requests[-1].time_s - first_s
        if span_s <= 0 or not any(request.timed for request in requests):
            rate = rate or DEFAULT_REQUESTS_PER_S
            self.notes.append(
                f"No time passes in the trace, so {rate:g} requests a second are assumed."
            )
            return rate, [number / rate for number in range(count)]
        own_rate = count / span_s
        if rate:
            self.notes.append(
                f"The trace has {own_rate:.3g} requests a second and is played at {rate:g}. "
                "The same users come at another pace; more users would need more capacity."
            )
        rate = rate or own_rate
        return rate, [(request.time_s - first_s) * own_rate / rate for request in requests]
