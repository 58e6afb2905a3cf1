"""A put, from its arguments to its statuses: into the RAM tier, into staging, or to the drives."""

import operator
from collections.abc import Iterable
from typing import NamedTuple

from kvflash import _native
from kvflash.client.ram import RamTier
from kvflash.client.transport import Ticket, Transport
from kvflash.core.buffers import Block, borrow
from kvflash.core.labels import check_names
from kvflash.core.stats import PutStatus
from kvflash.core.units import whole_pages
from kvflash.io.waiting import Waiter
from kvflash.volume.admission import Terms
from kvflash.volume.placement import Put
from kvflash.volume.placement import check_put as check_put
from kvflash.volume.volume import DROPPED, DUPLICATE, STORED

STATUSES = (PutStatus.STORED, PutStatus.DUPLICATE, PutStatus.DROPPED)


class PutArguments(NamedTuple):
    chain: _native.Chain
    blocks: Iterable[Block]
    start: int
    labels: bytes
    """Packed."""
    names: Iterable[bytes] | None = None
    direct: bool = False
    """Even a small put bypasses staging, and `blocks` may have gaps."""
    terms: Terms = Terms()


class Writer:
    """Any thread may call."""

    def __init__(self, transport: Transport, write_back: bool) -> None:
        self._transport = transport
        self._ram = transport.ram
        self._write_back = write_back

    async def put(
        self, call: _native.Call, given: PutArguments, waiter: Waiter, may_wait: bool
    ) -> list[PutStatus]:
        """Unless it `may_wait`, it copies on this thread, and drops what memory cannot take."""
        transport, ram, put = self._transport, self._ram, self._check(given)
        transport.loss_reports.note_put()
        ticket = transport.begin_put(call, put)
        if ram and self._write_back:
            # What RAM evicts passes through staging, so a block has to fit that too.
            largest_bytes = min(ram.tier.capacity_bytes, ram.staging_bytes)
            deferrable = await ticket.deferrable(waiter, may_wait)
            positions, room = _reserve_ram(call, ram, put, deferrable, largest_bytes)
            copies = await self._copy(call, put, positions, waiter if may_wait else None)
            ticket.settle([copy.position for copy in copies], ram.hold(copies, room, put))
        if may_wait:
            await write_blocks(call, put, ticket, transport, waiter)
        else:
            ticket.stage()
        if ram and not self._write_back:
            await self._cache(call, ram, put, ticket, waiter)
        ticket.end()
        outcomes = ticket.outcomes
        if ram:
            ram.touch(put.chain)
            if DUPLICATE in outcomes:
                ram.renew(put, outcomes, self._write_back)
        transport.meter.count_put(put.blocks, outcomes, cause := ticket.drop_cause)
        if DROPPED in outcomes:
            given_keys = zip(put.chain.to_list()[put.start :], outcomes, strict=True)
            dropped = _native.Chain([key for key, outcome in given_keys if outcome == DROPPED])
            transport.note(dropped, ["dropped", int(cause)])
        return [STATUSES[outcome] for outcome in outcomes]

    def _check(self, given: PutArguments) -> Put:
        blocks = borrow(given.blocks, writable=False, gaps=given.direct)
        sizes, start = blocks.sizes, operator.index(given.start)
        check_put(len(given.chain), sizes, start, self._transport.largest_block_bytes)
        names = check_names(given.names, len(sizes))
        return Put(given.chain, blocks, start, given.labels, names, not given.direct, given.terms)

    async def _cache(
        self, call: _native.Call, ram: RamTier, put: Put, ticket: Ticket, waiter: Waiter
    ) -> None:
        """Keeps the stored blocks in RAM too. Staging and RAM share one copy."""
        staged = {copy.position: copy for copy in ticket.staged_copies}
        stored = [i for i, outcome in enumerate(ticket.outcomes) if outcome == STORED]
        positions, room = _reserve_ram(call, ram, put, stored, ram.tier.capacity_bytes)
        copies = await self._copy(call, put, [i for i in positions if i not in staged], waiter)
        ram.promote([staged[i] for i in positions if i in staged] + copies, room)

    async def _copy(
        self, call: _native.Call, put: Put, positions: list[int], waiter: Waiter | None
    ) -> list[_native.Copy]:
        """With a `waiter`, a large copy is left to other threads."""
        copier = self._transport.copier
        copying = _native.Copying(copier, put.chain, put.blocks, put.start, positions)
        if waiter and copying.nbytes >= _native.SMALL_PUT_BYTES:
            call.hold(copying).submit()
            await waiter.settle([copying])
        else:
            copying.run()
        return copying.finish()


async def write_blocks(
    call: _native.Call, put: Put, ticket: Ticket, transport: Transport, waiter: Waiter
) -> None:
    """Writes straight from the put's memory. Each step is compressed while the last is written."""
    positions = ticket.compressible() if transport.compress else []
    if compress := bool(positions) and put.blocks.may_compress(positions):
        sizes = list(map(put.blocks.sizes.__getitem__, positions))
        if compress := transport.pace.compresses(transport.compress, sum(sizes)):
            await transport.encoding_memory.reserve(call, sizes, waiter)
    step = await ticket.reserve(compress, waiter)
    while step:
        for write in step.writes:
            call.hold(write).submit()
        if step.to_encode:
            copier = transport.copier
            encoding = _native.Encoding(copier, put.chain, put.blocks, put.start, step.to_encode)
            call.hold(encoding).submit()
            await waiter.settle([*step.writes, encoding])
            transport.pace.note(encoding)
            encoding.finish()
        else:
            await waiter.settle(step.writes)
        for write in step.writes:
            transport.pace.note(write)
        step = await ticket.publish(waiter)


def _reserve_ram(
    call: _native.Call, ram: RamTier, put: Put, positions: list[int], largest_bytes: int
) -> tuple[list[int], _native.Reservation]:
    sizes = put.blocks.sizes
    positions = [i for i in positions if whole_pages(sizes[i]) <= largest_bytes]
    room = call.hold(ram.reserve([sizes[i] for i in positions]))
    return positions[: room.count], room
