"""Chooses which waiting requests join a batch. It changes nothing and does no I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

__all__ = ["Order", "Request", "order_requests"]


class Tier(Protocol):
    """A pool, a store, or any collection of keys."""

    def __contains__(self, key: bytes, /) -> bool: ...


@dataclass(frozen=True)
class Request:
    keys: Sequence[bytes]
    """The keys of its prompt's blocks that can come from a cache, and that it will not write to."""
    blocks: int
    """How many it will have by the end of its answer, those of `keys` included."""
    arrived_s: float = 0.0

    def __post_init__(self) -> None:
        if self.blocks < max(1, len(self.keys)):
            raise ValueError(
                f"a request has a block or more, and one for each of its {len(self.keys)} keys, "
                f"not {self.blocks}"
            )


@dataclass(frozen=True)
class Order:
    admitted: list[int]
    """Indices in `waiting`. Prefill them in this order: each may share blocks of those before."""
    prefetch: list[bytes]
    """Blocks that only the store has, in the order in which they will be needed."""


def order_requests(
    waiting: Sequence[Request],
    *,
    total_blocks: int,
    free_blocks: int,
    running: Sequence[Request] = (),
    pooled: Tier = (),
    stored: Tier = (),
    now_s: float,
    patience_s: float = 10.0,
    max_requests: int | None = None,
    prefetch_blocks: int = 0,
) -> Order:
    """Admits requests that fit `free_blocks`, which no running request holds or will need.

    Requests that have waited `patience_s` go oldest first, and none is admitted past one that does
    not fit. The others are ranked by the longest cached prefix, then the fewest blocks to read,
    then the length nearest the batch's mean, then age.
    """
    _check(waiting, total_blocks, free_blocks, patience_s, max_requests, prefetch_blocks)
    batch = _Batch(running, pooled, stored)
    queue = [
        _Candidate(index, request, overdue=now_s - request.arrived_s >= patience_s)
        for index, request in enumerate(waiting)
    ]
    admitted: list[_Candidate] = []
    batch.sort(queue)
    while queue and (max_requests is None or batch.requests < max_requests):
        chosen = next((c for c in queue if c.overdue or c.new_blocks <= free_blocks), None)
        if chosen is None or chosen.new_blocks > free_blocks:
            break
        free_blocks -= chosen.new_blocks
        queue.remove(chosen)
        admitted.append(chosen)
        batch.add(chosen.request)
        batch.sort(queue)
    prefetch = islice(_to_read(admitted + queue, pooled), prefetch_blocks)
    return Order([candidate.index for candidate in admitted], list(prefetch))


@dataclass(eq=False)
class _Candidate:
    """A waiting request. Its counts are of leading keys, and only grow as the batch does."""

    index: int
    request: Request
    overdue: bool
    shared: int = 0
    """Held by the batch."""
    on_device: int = 0
    """Held by the batch, or in the pool."""
    cached: int = 0
    """Held by the batch, or in the pool or the store."""

    @property
    def new_blocks(self) -> int:
        return self.request.blocks - self.shared


class _Batch:
    """The running requests, and those admitted so far."""

    def __init__(self, running: Sequence[Request], pooled: Tier, stored: Tier) -> None:
        self._pooled, self._stored = pooled, stored
        self._held: set[bytes] = set()
        self._blocks = self.requests = 0
        for request in running:
            self.add(request)

    def add(self, request: Request) -> None:
        self._held.update(request.keys)
        self._blocks += request.blocks
        self.requests += 1

    def sort(self, queue: list[_Candidate]) -> None:
        for c in queue:
            keys = c.request.keys
            c.shared = _prefix_end(keys, c.shared, self._held)
            c.on_device = _prefix_end(keys, max(c.shared, c.on_device), self._pooled)
            c.cached = _prefix_end(keys, max(c.on_device, c.cached), self._pooled, self._stored)
        queue.sort(key=self._rank)

    def _rank(self, c: _Candidate) -> tuple[float, ...]:
        if c.overdue:
            return 0, c.request.arrived_s, c.index
        distance = abs(c.request.blocks * self.requests - self._blocks)
        return 1, -c.cached, -c.on_device, -c.shared, distance, c.request.arrived_s, c.index


def _prefix_end(keys: Sequence[bytes], start: int, *tiers: Tier) -> int:
    while start < len(keys) and any(keys[start] in tier for tier in tiers):
        start += 1
    return start


def _to_read(queue: list[_Candidate], pooled: Tier) -> Iterator[bytes]:
    named: set[bytes] = set()
    for candidate in queue:
        for key in candidate.request.keys[candidate.on_device : candidate.cached]:
            if key not in pooled and key not in named:
                named.add(key)
                yield key


def _check(
    waiting: Sequence[Request],
    total_blocks: int,
    free_blocks: int,
    patience_s: float,
    max_requests: int | None,
    prefetch_blocks: int,
) -> None:
    if not 0 <= free_blocks <= total_blocks:
        raise ValueError(f"free_blocks must be from 0 to {total_blocks}, got {free_blocks}")
    if not patience_s >= 0:
        raise ValueError(f"patience_s must be 0 or more, got {patience_s}")
    if max_requests is not None and max_requests < 1:
        raise ValueError(f"max_requests must be at least 1, got {max_requests}")
    if prefetch_blocks < 0:
        raise ValueError(f"prefetch_blocks cannot be negative, got {prefetch_blocks}")
    for index, request in enumerate(waiting):
        # It could never be admitted, and once overdue it would block every other request.
        if request.blocks > total_blocks:
            raise ValueError(
                f"request {index} needs {request.blocks} blocks but the pool has {total_blocks}; "
                "refuse it, or use a larger pool"
            )
