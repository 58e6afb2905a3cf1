"""Finds a chain's blocks, on whichever nodes have them, and reads them."""

import itertools
import logging
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kvflash import _native
from kvflash._native import Chain
from kvflash.cluster.client_stats import ClientStats
from kvflash.cluster.cluster_view import ClusterView
from kvflash.cluster.links import Link, Request
from kvflash.cluster.lookup import Lookup
from kvflash.cluster.own_store import OwnStore
from kvflash.cluster.payload import SentBlock, batches, checksum, fill, flat, run_copy
from kvflash.core.buffers import Block
from kvflash.core.keys import count_leading
from kvflash.core.units import MIB
from kvflash.io.waiting import Waiter

logger = logging.getLogger("kvflash")

_IN_FLIGHT_BYTES = 64 * MIB


@dataclass(frozen=True)
class _Read:
    request: Request
    positions: list[int]
    nbytes: int


class Reader:
    """Any thread may call it."""

    def __init__(self, cluster: ClusterView, own: OwnStore, client_stats: ClientStats) -> None:
        self._client_stats = client_stats
        self._cluster = cluster
        self._own = own

    async def find(self, chain: Chain, waiter: Waiter, wanted: list[int] | None = None) -> Lookup:
        """Asks the joined store, and then all others at once for what it lacks of `wanted`."""
        found = Lookup(chain, await self._own.ask(lambda core: core.sizes(chain, waiter)))
        positions = range(len(chain)) if wanted is None else wanted
        if lacking := [position for position in positions if not found.sizes[position]]:
            await waiter.pause()  # Calls to Ray take CPU time, which a `submit_` must not spend.
            keys = [found.keys[position] for position in lacking]
            await found.add_answers(self._own.send_remotes("sizes", keys), lacking, waiter)
        return found

    async def locate(self, chain: Chain, waiter: Waiter) -> dict[str, int]:
        keys, links = chain.to_list(), self._cluster.usable()
        own = await self._own.ask(lambda core: core.sizes(chain, waiter))
        held = {} if own is None else {self._cluster.node_id: own}
        asked = {node: link.send("sizes", keys) for node, link in links.items() if node not in held}
        for node, request in asked.items():
            held[node] = await request.answer(waiter) or [None] * len(keys)
        prefix = count_leading(map(any, zip(*held.values(), strict=True)))
        counts = Counter(node for node, sizes in held.items() for size in sizes[:prefix] if size)
        return dict(counts.most_common())

    async def get(self, found: Lookup, count: int, waiter: Waiter) -> list[memoryview | None]:
        """Reads the first `count` blocks into new memory. The rest count as misses."""
        views: list[memoryview | None] = [None] * len(found.keys)
        if here := list(itertools.compress(range(count), found.in_joined_store)):
            chain = Chain([found.keys[position] for position in here])
            read = await self._own.ask(lambda core: core.get(chain, waiter))
            for position, view in zip(here, read or (), strict=False):
                views[position] = view
        fetched = await self._fetch(found, range(count), views, waiter)
        # The joined store has counted the misses among its own blocks.
        self._client_stats.add("misses", len(views) - len(here) - len(fetched))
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
        if any(joined := found.in_joined_store):
            # The joined store would count a block that another node has as its own miss.
            here = [i for i, size in enumerate(buffer_sizes) if joined[i] or not size]
            keys, own_buffers = Chain(found.keys[i] for i in here), [buffers[i] for i in here]
            own_hits = await self._own.ask(lambda core: core.get_into(keys, own_buffers, waiter))
            for position, hit in zip(here, own_hits or (), strict=False):
                hits[position] = hit
        if all(joined):
            return hits
        for position in await self._fetch(found, wanted, buffers, waiter):
            hits[position] = True
        if len(wanted) < len(buffers):  # The nodes have seen only the keys that have buffers.
            self._own.send_remotes("touch", found.keys)
        self._client_stats.add("misses", sum(not (hits[i] or joined[i]) for i in wanted))
        return hits

    async def _fetch(
        self, found: Lookup, wanted: Iterable[int], buffers: list[Block], waiter: Waiter
    ) -> list[int]:
        """Reads through Ray into `buffers`, where new memory replaces a None. Gives the hits.

        Nothing writes to the buffers after this coroutine has ended, so a late answer is harmless.
        """
        hits: list[int] = []

        async def receive(read: _Read) -> None:
            await waiter.pause()  # Lets the event loop run between the batches of a long read.
            if blocks := await read.request.answer(waiter):
                copying = _copy_intact(read, blocks, found, buffers)
                await run_copy(lambda: hits.extend(copying), read.nbytes, waiter)

        by_holder: dict[Link, list[int]] = defaultdict(list)
        for position in wanted:
            if holder := found.holders.get(position):
                by_holder[holder].append(position)
        plan = [batch for held in by_holder.values() for batch in batches(held, found.sizes)]
        in_flight: deque[_Read] = deque()
        for batch in sorted(plan):
            nbytes = sum(found.sizes[position] for position in batch)
            while in_flight and nbytes + sum(read.nbytes for read in in_flight) > _IN_FLIGHT_BYTES:
                await receive(in_flight.popleft())
            if (link := found.holders[batch[0]]).usable:
                keys = [found.keys[position] for position in batch]
                in_flight.append(_Read(link.send("read", keys), batch, nbytes))
        while in_flight:
            await receive(in_flight.popleft())
        for link, count in Counter(found.holders[batch[0]] for batch in plan).items():
            # The node saw each batch as a chain of its own, so the head looks older than the tail.
            if count > 1 and link.usable:
                link.send("touch", [found.keys[position] for position in by_holder[link]])
        return hits


def _copy_intact(
    read: _Read, blocks: list[SentBlock | None], found: Lookup, buffers: list[Block]
) -> Iterator[int]:
    """Copies each block that has arrived intact to its buffer, and yields its position."""
    for position, sent in zip(read.positions, blocks, strict=True):
        if sent is None or (block := flat(sent[0])).size != found.sizes[position]:
            continue
        if checksum(found.keys[position], block) != sent[1]:
            label = read.request.link.label
            logger.warning("kvflash: a block from %s was damaged on its way", label)
            continue
        if buffers[position] is None:  # A view would be read-only, and hold Ray's memory.
            buffers[position] = _native.allocate(block.size)
        fill(buffers[position], block)
        yield position
