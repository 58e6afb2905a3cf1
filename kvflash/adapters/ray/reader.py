"""Finds a chain's blocks, on whichever nodes they lie, and brings them here."""

import itertools
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvflash.adapters.ray.links import Link, Request, Wait
from kvflash.adapters.ray.outbox import Outbox
from kvflash.adapters.ray.parcels import Piece, batches, checksum, flat
from kvflash.adapters.ray.roster import Roster

logger = logging.getLogger("kvflash")

_BATCHES_IN_FLIGHT = 4


@dataclass
class Found:
    """Where the blocks of a chain are, by position."""

    keys: list[bytes]
    sizes: list[int]
    """0 for a block that is absent."""
    unsent: dict[int, Piece]
    holders: dict[int, Link]

    @property
    def leading(self) -> int:
        return leading(self.sizes)


def leading(flags: Iterable[object]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, flags))


class Reader:
    """Any thread may call it."""

    def __init__(self, roster: Roster, outbox: Outbox) -> None:
        self._roster = roster
        self._outbox = outbox

    async def find(self, keys: list[bytes], wait: Wait) -> Found:
        """Asks this node, and then all its peers at once for what it lacks."""
        found = Found(keys, [0] * len(keys), self._outbox.find(keys), {})
        for position, block in found.unsent.items():
            found.sizes[position] = block.size
        if own := self._roster.usable_own():
            await self._ask([own], found, wait)
        await self._ask(self._roster.usable_peers(), found, wait)
        return found

    async def locate(self, keys: list[bytes], wait: Wait) -> dict[str, int]:
        held = defaultdict(set, {self._roster.node_id: set(self._outbox.find(keys))})
        asked = {node: link.send("sizes", keys) for node, link in self._roster.usable().items()}
        for node, request in asked.items():
            held[node].update(i for i, size in enumerate(await request.answer(wait) or ()) if size)
        anywhere = set().union(*held.values())
        prefix = range(leading(position in anywhere for position in range(len(keys))))
        counts = [(node, len(positions.intersection(prefix))) for node, positions in held.items()]
        return {node: count for node, count in sorted(counts, key=lambda c: -c[1]) if count}

    async def fetch(
        self, found: Found, wanted: Iterable[int], take: Callable[[int, Piece], None], wait: Wait
    ) -> None:
        """Calls `take` with each wanted block that arrives whole, in memory that is only lent.

        It is called from this coroutine alone, so an answer that comes late goes nowhere.
        """
        shares: dict[Link, list[int]] = defaultdict(list)
        for position in wanted:
            if position in found.unsent:
                take(position, found.unsent[position])
            elif holder := found.holders.get(position):
                shares[holder].append(position)
        cut = {link: list(batches(share, found.sizes)) for link, share in shares.items()}
        plan = sorted(((batch, link) for link in cut for batch in cut[link]), key=lambda p: p[0][0])
        flying: deque[tuple[list[int], bool, Request]] = deque()
        for batch, link in plan:
            if len(flying) == _BATCHES_IN_FLIGHT:
                await self._land(found, *flying.popleft(), take, wait)
            if link.usable:
                # Within a node the bytes cross no wire, and the store has just checked them.
                summed = link is not self._roster.own
                request = link.send("read", [found.keys[i] for i in batch], summed)
                flying.append((batch, summed, request))
        while flying:
            await self._land(found, *flying.popleft(), take, wait)
        for link, share in shares.items():
            # Read batch by batch, the chain's head would look older than its tail.
            if len(cut[link]) > 1 and link.usable:
                link.send("touch", [found.keys[i] for i in share])

    async def _ask(self, links: list[Link], found: Found, wait: Wait) -> None:
        lacking = [position for position, size in enumerate(found.sizes) if not size]
        keys = [found.keys[position] for position in lacking]
        for request in [link.send("sizes", keys) for link in links if keys]:
            for position, size in zip(lacking, await request.answer(wait) or (), strict=False):
                if size and not found.sizes[position]:
                    found.sizes[position], found.holders[position] = size, request.link
            if all(found.sizes):
                return

    async def _land(
        self,
        found: Found,
        batch: list[int],
        summed: bool,
        request: Request,
        take: Callable[[int, Piece], None],
        wait: Wait,
    ) -> None:
        for position, sent in zip(batch, await request.answer(wait) or (), strict=False):
            if sent is None or (block := flat(sent[0])).size != found.sizes[position]:
                continue
            if summed and checksum(found.keys[position], block) != sent[1]:
                logger.warning(
                    "kvflash: a block from %s was damaged on its way", request.link.label
                )
            else:
                take(position, block)
