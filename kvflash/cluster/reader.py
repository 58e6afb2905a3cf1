"""Finds a chain's blocks, on whichever nodes have them, and reads them."""

import itertools
import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvflash import _native
from kvflash._native import Chain
from kvflash.cluster.client_stats import ClientStats
from kvflash.cluster.cluster_view import ClusterView
from kvflash.cluster.copier import Copier
from kvflash.cluster.links import Link, Request
from kvflash.cluster.own_store import OwnStore
from kvflash.cluster.payload import Piece, batches, checksum, fill, flat
from kvflash.core.buffers import Block
from kvflash.core.units import MIB
from kvflash.io.waiting import Waiter

logger = logging.getLogger("kvflash")

_IN_FLIGHT_BYTES = 64 * MIB
_Take = Callable[[int, Piece], None]


@dataclass
class Found:
    """Where the blocks of a chain are, by position."""

    keys: list[bytes]
    sizes: list[int]
    """0 for a block that is absent."""
    own: list[bool]
    """Whether the joined store has it."""
    holders: dict[int, Link]
    """The node to read it from, if the joined store lacks it."""


@dataclass(frozen=True)
class _Read:
    request: Request
    positions: list[int]
    nbytes: int


def leading(flags: Iterable[object]) -> int:
    """How many are true before the first that is not."""
    return sum(1 for _ in itertools.takewhile(bool, flags))


class Reader:
    """Any thread may call it."""

    def __init__(
        self, cluster: ClusterView, own: OwnStore, client_stats: ClientStats, copier: Copier
    ) -> None:
        self._client_stats = client_stats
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
        await waiter.pause()  # Calls to Ray take CPU time, which a `submit_` call must not spend.
        for request in [link.send("sizes", keys) for link in self._own.remotes()]:
            for position, size in zip(lacking, await request.answer(waiter) or (), strict=False):
                if size and not sizes[position]:
                    sizes[position], found.holders[position] = size, request.link
            if all(sizes[position] for position in lacking):
                break
        return found

    async def locate(self, chain: Chain, waiter: Waiter) -> dict[str, int]:
        keys, links = chain.to_list(), self._cluster.usable()
        own = await self._own.ask(lambda core: core.sizes(chain, waiter))
        held = {} if own is None else {self._cluster.node_id: own}
        asked = {node: link.send("sizes", keys) for node, link in links.items() if node not in held}
        for node, request in asked.items():
            held[node] = await request.answer(waiter) or [None] * len(keys)
        prefix = leading(map(any, zip(*held.values(), strict=True)))
        counts = Counter(node for node, sizes in held.items() for size in sizes[:prefix] if size)
        return dict(counts.most_common())

    async def get(self, found: Found, count: int, waiter: Waiter) -> list[memoryview | None]:
        """Reads the first `count` blocks into new memory. The rest count as misses."""
        views: list[memoryview | None] = [None] * len(found.keys)
        if here := list(itertools.compress(range(count), found.own)):
            chain = Chain([found.keys[position] for position in here])
            read = await self._own.ask(lambda core: core.get(chain, waiter))
            for position, view in zip(here, read or (), strict=False):
                views[position] = view

        def take(position: int, source: Piece) -> None:
            # A view of the source would be read-only and pin Ray's memory.
            views[position] = _native.allocate(source.size)
            fill(views[position], source)

        await self._fetch(found, range(count), take, waiter)
        elsewhere = set(range(len(views))).difference(here)  # The joined store counts its own.
        self._client_stats.add("misses", sum(views[position] is None for position in elsewhere))
        return views

    async def get_into(
        self, chain: Chain, buffers: list[Block], buffer_sizes: list[int], waiter: Waiter
    ) -> list[bool]:
        wanted = [position for position, size in enumerate(buffer_sizes) if size]
        found = await self.find(chain, waiter, wanted)
        for position in wanted:
            if (size := found.sizes[position]) not in (0, buffer_sizes[position]):
                raise ValueError(
                    f"buffers[{position}] has {buffer_sizes[position]} bytes but its block has "
                    f"{size}; store.sizes(keys) gives the sizes"
                )
        hits = [False] * len(buffers)
        if any(found.own):
            # The joined store would count a block that another node has as its own miss.
            here = [i for i, size in enumerate(buffer_sizes) if found.own[i] or not size]
            keys, own_buffers = Chain(found.keys[i] for i in here), [buffers[i] for i in here]
            own_hits = await self._own.ask(lambda core: core.get_into(keys, own_buffers, waiter))
            for position, hit in zip(here, own_hits or (), strict=False):
                hits[position] = hit
        if all(found.own):
            return hits

        def take(position: int, source: Piece) -> None:
            fill(buffers[position], source)
            hits[position] = True

        await self._fetch(found, wanted, take, waiter)
        if len(wanted) < len(buffers):  # The nodes have seen only the keys that have buffers.
            self._own.tell_remotes("touch", found.keys)
        self._client_stats.add("misses", sum(not (hits[i] or found.own[i]) for i in wanted))
        return hits

    async def _fetch(
        self, found: Found, wanted: Iterable[int], take: _Take, waiter: Waiter
    ) -> None:
        """Reads through Ray, and calls `take` with each block that arrives intact.

        `take` must copy the block. It may run on another thread, but never after this coroutine
        has ended, so a late answer is never written to the caller's buffers.
        """
        by_holder: dict[Link, list[int]] = defaultdict(list)
        for position in wanted:
            if holder := found.holders.get(position):
                by_holder[holder].append(position)
        plan = [batch for held in by_holder.values() for batch in batches(held, found.sizes)]
        in_flight: deque[_Read] = deque()
        for batch in sorted(plan):
            nbytes = sum(found.sizes[position] for position in batch)
            while in_flight and nbytes + sum(read.nbytes for read in in_flight) > _IN_FLIGHT_BYTES:
                await self._receive(found, in_flight.popleft(), take, waiter)
            if (link := found.holders[batch[0]]).usable:
                keys = [found.keys[position] for position in batch]
                in_flight.append(_Read(link.send("read", keys), batch, nbytes))
        while in_flight:
            await self._receive(found, in_flight.popleft(), take, waiter)
        for link, count in Counter(found.holders[batch[0]] for batch in plan).items():
            # The node saw each batch as a chain of its own, so the head looks older than the tail.
            if count > 1 and link.usable:
                link.send("touch", [found.keys[position] for position in by_holder[link]])

    async def _receive(self, found: Found, read: _Read, take: _Take, waiter: Waiter) -> None:
        def check_and_take() -> None:
            for position, sent in zip(read.positions, blocks, strict=True):
                if sent is None or (block := flat(sent[0])).size != found.sizes[position]:
                    continue
                if checksum(found.keys[position], block) == sent[1]:
                    take(position, block)
                else:
                    label = read.request.link.label
                    logger.warning("kvflash: a block from %s was damaged on its way", label)

        await waiter.pause()  # Lets the event loop run between the batches of a long read.
        if blocks := await read.request.answer(waiter):
            await self._copier.run(check_and_take, read.nbytes, waiter)
