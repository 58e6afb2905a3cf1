"""Finds a chain's blocks, on whichever nodes have them, and reads those that need Ray."""

import itertools
import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from kvflash._native import Chain
from kvflash.cluster.cluster_view import ClusterView
from kvflash.cluster.copier import Copier
from kvflash.cluster.links import Link, Request
from kvflash.cluster.own_store import OwnStore
from kvflash.cluster.payload import Piece, batches, checksum, flat
from kvflash.core.units import MIB
from kvflash.io.waiting import Waiter

logger = logging.getLogger("kvflash")

_IN_FLIGHT_BYTES = 64 * MIB


@dataclass
class Found:
    """Where the blocks of a chain are, by position."""

    keys: list[bytes]
    sizes: list[int]
    """0 for a block that is absent."""
    own: list[bool]
    """Whether the joined store has it."""
    holders: dict[int, Link]

    @property
    def leading(self) -> int:
        return leading(self.sizes)


@dataclass(frozen=True)
class _Batch:
    link: Link
    positions: list[int]
    nbytes: int


def leading(flags: Iterable[object]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, flags))


class Reader:
    """Any thread may call it."""

    def __init__(self, cluster: ClusterView, own: OwnStore, copier: Copier) -> None:
        self._copier = copier
        self._cluster = cluster
        self._own = own

    async def find(self, chain: Chain, waiter: Waiter, wanted: list[int] | None = None) -> Found:
        """Asks the joined store, and then all others at once for what it lacks of `wanted`."""
        own = await self._own.ask(lambda core: core.sizes(chain, waiter))
        sizes = [size or 0 for size in own or [0] * len(chain)]
        found = Found(chain.to_list(), sizes, list(map(bool, sizes)), {})
        lacking = [i for i in (range(len(sizes)) if wanted is None else wanted) if not sizes[i]]
        if not (keys := [found.keys[position] for position in lacking]):
            return found
        await waiter.pause()  # Calls to Ray take CPU time.
        for request in [link.send("sizes", keys) for link in self._own.remotes()]:
            for position, size in zip(lacking, await request.answer(waiter) or (), strict=False):
                if size and not sizes[position]:
                    sizes[position], found.holders[position] = size, request.link
            if all(sizes[position] for position in lacking):
                break
        return found

    async def locate(self, chain: Chain, waiter: Waiter) -> dict[str, int]:
        keys, links = chain.to_list(), self._cluster.usable()
        held = defaultdict[str, set[int]](set)
        if (own := await self._own.ask(lambda core: core.sizes(chain, waiter))) is not None:
            held[self._cluster.node_id] = {i for i, size in enumerate(own) if size}
        asked = {node: link.send("sizes", keys) for node, link in links.items() if node not in held}
        for node, request in asked.items():
            held[node].update(
                i for i, size in enumerate(await request.answer(waiter) or ()) if size
            )
        anywhere = set().union(*held.values())
        prefix = range(leading(position in anywhere for position in range(len(keys))))
        counts = [(node, len(positions.intersection(prefix))) for node, positions in held.items()]
        return {node: count for node, count in sorted(counts, key=lambda c: -c[1]) if count}

    async def fetch(
        self,
        found: Found,
        wanted: Iterable[int],
        take: Callable[[int, Piece], None],
        waiter: Waiter,
    ) -> None:
        """Calls `take` with each wanted block that a holder sends whole, valid only meanwhile.

        It may run on another thread, but never after this coroutine has ended, so a late answer
        is never written to the caller's buffers.
        """
        by_holder: dict[Link, list[int]] = defaultdict(list)
        for position in wanted:
            if holder := found.holders.get(position):
                by_holder[holder].append(position)
        plan = [
            _Batch(link, positions, sum(found.sizes[i] for i in positions))
            for link, held in by_holder.items()
            for positions in batches(held, found.sizes)
        ]
        in_flight: deque[tuple[_Batch, Request]] = deque()
        for batch in sorted(plan, key=lambda batch: batch.positions[0]):
            while (
                in_flight and batch.nbytes + sum(b.nbytes for b, _ in in_flight) > _IN_FLIGHT_BYTES
            ):
                await self._complete(found, *in_flight.popleft(), take, waiter)
            if batch.link.usable:
                keys = [found.keys[position] for position in batch.positions]
                in_flight.append((batch, batch.link.send("read", keys)))
        while in_flight:
            await self._complete(found, *in_flight.popleft(), take, waiter)
        for link, count in Counter(batch.link for batch in plan).items():
            # The node saw each batch as a chain of its own, so the head looks older than the tail.
            if count > 1 and link.usable:
                link.send("touch", [found.keys[position] for position in by_holder[link]])

    async def _complete(
        self,
        found: Found,
        batch: _Batch,
        request: Request,
        take: Callable[[int, Piece], None],
        waiter: Waiter,
    ) -> None:
        await waiter.pause()  # Or the copies of a long read would starve the event loop.
        if blocks := await request.answer(waiter):
            await self._copier.run(
                lambda: self._take_valid(found, batch, blocks, take), batch.nbytes, waiter
            )

    def _take_valid(
        self, found: Found, batch: _Batch, blocks: list[Any], take: Callable[[int, Piece], None]
    ) -> None:
        for position, sent in zip(batch.positions, blocks, strict=True):
            if sent is None or (block := flat(sent[0])).size != found.sizes[position]:
                continue
            if checksum(found.keys[position], block) != sent[1]:
                logger.warning("kvflash: a block from %s was damaged on its way", batch.link.label)
            else:
                take(position, block)
