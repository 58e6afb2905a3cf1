"""A read: from wherever its blocks are, checked, and once more for those that fail.

A block that fails its checksum need not be damaged. The caller's buffer may be at fault, and a
server holds nothing for a read, so it may have moved the block meanwhile. Only the allocator's own
read can tell, and only that drops a block.
"""

import logging
from typing import Any

from kvflash import _native
from kvflash.client.ram import RamTier
from kvflash.client.transport import Located, Transport
from kvflash.core.units import whole_pages
from kvflash.io.waiting import Waiter

logger = logging.getLogger("kvflash")

_RETRIES = 2


class Reader:
    """Any thread may call."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._ram = transport.ram

    async def read(
        self,
        call: _native.Call,
        located: Located,
        buffers: _native.Blocks | None,
        waiter: Waiter,
        is_prefetch: bool = False,
    ) -> list[Any]:
        """For each key a view or None; with `buffers`, whether it hit.

        A prefetch reads only what goes into the RAM tier, and counts neither hits nor misses.
        """
        transport, ram, chain, to_cache = self._transport, self._ram, located.chain, list[int]()
        if ram:
            ram.touch(chain)  # First, or making room for its tail could evict its head.
            to_cache, room = _reserve_ram(call, ram, located, buffers)
        meter, only = (None, to_cache) if is_prefetch else (transport.meter, None)
        results: list[Any] = []
        copies: list[_native.Copy] = []
        for retries_left in range(_RETRIES, -1, -1):
            sources = located.local, transport.copier, chain, buffers, located.ram
            # Held at once: if a traceback kept it instead, its segments would never come free.
            read = call.hold(
                _native.Read(*sources, to_cache, is_prefetch, located.extents, only, meter)
            )
            read.submit()
            await waiter.settle([read], borrowed=buffers is not None)
            read.finish()
            found = read.views() if buffers is None else read.hits()
            results = [a or b for a, b in zip(results, found, strict=True)] if results else found
            if to_cache:
                copies += read.copies()
            if not (only := read.suspects) or not retries_left:
                break
            located = await transport.recheck(call, located, only, waiter)
        if only and meter:
            meter.count_misses(len(only))
            logger.warning(
                "kvflash: %d blocks missed but are intact; their buffers may have been unmapped, "
                "or changed during the read",
                len(only),
            )
        if ram and to_cache:
            ram.promote(copies, room, chain)
        return results


def _reserve_ram(
    call: _native.Call, ram: RamTier, located: Located, buffers: _native.Blocks | None
) -> tuple[list[int], _native.Reservation]:
    """Makes room for the leading blocks that only flash has, and gives their positions."""
    chain, extents = located.chain, located.extents
    absent, sizes = ram.index.absent(chain, 0, None)[0], located.local.sizes(chain, None)
    if buffers is not None:
        absent = list(filter(buffers.sizes.__getitem__, absent))
    if extents is not None:
        for position in absent:
            sizes[position] = sizes[position] or extents.size_at(position)
    limit = ram.tier.capacity_bytes
    wanted = {i: size for i in absent if (size := sizes[i]) and whole_pages(size) <= limit}
    room = call.hold(ram.reserve(list(wanted.values()), ram.index.unpinned_bytes(chain)))
    return list(wanted)[: room.count], room
