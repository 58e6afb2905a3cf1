"""A put, from its arguments to its statuses: checks, admission, and the way into each tier."""

import bisect
import itertools
import operator
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kvflash import _native
from kvflash.client.ram import RamTier
from kvflash.client.staging import Staging
from kvflash.core.buffers import Block, borrow
from kvflash.core.labels import check_names
from kvflash.core.stats import PutStatus
from kvflash.core.units import KIB, format_size
from kvflash.io.waiting import Waiter
from kvflash.volume.options import largest_block_bytes
from kvflash.volume.quotas import Quotas
from kvflash.volume.volume import DROPPED, DUPLICATE, STORED, Put, Volume, WriteRemote

# A smaller put is copied and merged with others; a larger one is a good write as it is.
_DIRECT_BYTES = 512 * KIB
MAX_LABEL_SETS = 2_000_000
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
    compress: bool = False
    """Of a remote put: its client compresses."""


def check_put(key_count: int, sizes: list[int], start: int, largest_bytes: int) -> None:
    if not 0 <= start <= key_count:
        raise ValueError(f"start must be from 0 to {key_count}, the number of keys, not {start}")
    if len(sizes) != key_count - start:
        raise ValueError(
            f"got {len(sizes)} blocks for the {key_count - start} keys of keys[{start}:]"
        )
    if sizes and (largest := max(sizes)) > largest_bytes:
        raise ValueError(
            f"blocks[{sizes.index(largest)}] has {largest} bytes, and the largest block "
            f"that this store takes is {format_size(largest_bytes)}"
        )


def settle_repeats(outcomes: bytearray, repeats: list[tuple[int, int]]) -> None:
    for repeat, first in repeats:
        outcomes[repeat] = DROPPED if outcomes[first] == DROPPED else DUPLICATE


class PutPath:
    """Any thread may call."""

    def __init__(
        self,
        volume: Volume,
        staging: Staging,
        ram: RamTier | None,
        quotas: Quotas,
        write_back: bool,
        record_use: Callable[[_native.Chain], None],
    ) -> None:
        self.counts = dict.fromkeys((STORED, DUPLICATE, DROPPED), 0)
        self._volume = volume
        self._index = volume.index
        self._ram = ram
        self._upper = ram.index if ram else None
        self._staging = staging
        self._quotas = quotas
        self._budget = volume.budget
        self._record_use = record_use
        self._write_back = write_back
        self._largest_bytes = largest_block_bytes(volume.capacity_bytes)
        self._lock = threading.Lock()

    def put_nowait(self, call: _native.Call, given: PutArguments) -> list[PutStatus]:
        put = self._begin(call, given)
        if self._ram and self._write_back:
            positions, reservation = self._reserve_ram(self._ram, put, put.wanted)
            self._hold(self._ram, put, positions, self._copy(put, positions), reservation)
        self._stage(put)
        return self._end(put)

    async def put(self, call: _native.Call, given: PutArguments, waiter: Waiter) -> list[PutStatus]:
        put = self._begin(call, given)
        if self._ram and self._write_back:
            positions, reservation = self._reserve_ram(self._ram, put, put.wanted)
            copies = await self._copy_on_threads(put, positions, waiter)
            self._hold(self._ram, put, positions, copies, reservation)
        nbytes = put.bytes_of(put.wanted)
        # Half of staging is left to `put_nowait`, which has no other way.
        if nbytes < _DIRECT_BYTES and not given.direct and self._staging.is_half_free_after(nbytes):
            self._stage(put)
        await self._write(put, waiter)
        if put.wanted and self._ram and not self._write_back:
            written = [i for i in put.wanted if put.outcomes[i] == STORED]
            positions, reservation = self._reserve_ram(self._ram, put, written)
            self._ram.promote(await self._copy_on_threads(put, positions, waiter), reservation)
        return self._end(put)

    async def put_remote(
        self,
        call: _native.Call,
        given: PutArguments,
        sizes: list[int],
        write_remote: WriteRemote,
        answer: Callable[[bytearray], None],
        waiter: Waiter,
    ) -> None:
        """Of blocks of these sizes that a client has, and writes itself.

        `answer` gets the outcomes first, so that the client does not wait for the bookkeeping.
        """
        put = self._check(call, given, _native.Blocks.remote(sizes))
        put.write_remote, put.compress = write_remote, given.compress
        self._admit(put)
        await self._write(put, waiter)
        settle_repeats(put.outcomes, put.repeats)
        answer(put.outcomes)
        self._end(put)

    def preview(self, call: _native.Call, given: PutArguments, sizes: list[int]) -> bytearray:
        """The outcomes that such a put would have now, if its policy agreed. It changes nothing."""
        put = self._check(call, given, _native.Blocks.remote(sizes))
        fitting = self._fitting(put, self._index.quota_room(put.tags, put.chain))
        for position in fitting if self._budget.allows(put.bytes_of(fitting)) else ():
            put.outcomes[position] = STORED
        return put.outcomes

    async def _write(self, put: Put, waiter: Waiter) -> None:
        if put.wanted:
            self._enforce_quotas_at_end(put)  # One may be set while the drives are at work.
            # Making room for a chain's tail must not cost it its head.
            put.call.hold(_native.Pin(self._index, self._index.present(put.chain))).acquire()
            await self._volume.write(put, waiter)

    def _begin(self, call: _native.Call, given: PutArguments) -> Put:
        put = self._check(call, given, borrow(given.blocks, writable=False, gaps=given.direct))
        self._volume.loss_reports.note_put()
        self._admit(put)
        return put

    def _check(self, call: _native.Call, given: PutArguments, blocks: _native.Blocks) -> Put:
        """Every absent block is wanted, and counts as dropped until a tier takes it."""
        chain, sizes, start = given.chain, blocks.sizes, operator.index(given.start)
        check_put(len(chain), sizes, start, self._largest_bytes)
        tags = self._tags(given.labels, check_names(given.names, len(sizes)))
        absent, repeats = self._index.absent(chain, start, self._upper)
        if 0 in sizes:
            absent = [i for i in absent if sizes[i]]
            if any(sizes[i] and not sizes[first] for i, first in repeats):
                raise ValueError("a key is given twice, first with None and then with a block")
            repeats = [(i, first) for i, first in repeats if sizes[i]]
        outcomes = bytearray([DUPLICATE]) * len(sizes)
        for position in absent:
            outcomes[position] = DROPPED
        padded_sizes = blocks.padded_sizes
        return Put(call, chain, blocks, tags, start, sizes, padded_sizes, outcomes, repeats, absent)

    def _tags(self, labels: bytes, names: list[bytes]) -> _native.Tags:
        before = self._index.label_set_count
        tags = _native.Tags(self._index, labels, names, False)
        if self._index.label_set_count > max(before, MAX_LABEL_SETS):
            del tags  # Or the exception would keep the new set.
            raise ValueError(f"a store may have {MAX_LABEL_SETS} distinct sets of labels")
        return tags

    def _admit(self, put: Put) -> None:
        """Leaves as wanted the leading new blocks that fit, and that the policy wants."""
        tier = self._volume.tier
        end = tier.admit(put.chain) - put.start
        fitting = self._fitting(put, quota_room := self._index.quota_room(put.tags, put.chain))
        put.wanted = admitted = fitting[: bisect.bisect_left(fitting, end)]
        if self._budget.limited:
            if not self._budget.spend(put.bytes_of(admitted)):
                put.wanted = []
                return
            put.call.hold(_native.Deferred(lambda: self._refund(put, admitted)))
        if quota_room is not None and admitted:
            with _native.Pin(self._index, put.chain):
                self._quotas.make_room(put.tags, put.bytes_of(admitted))
            # Or many puts at once would take their space from the blocks of others.
            put.call.hold(_native.QuotaClaim(self._index, put.tags, put.bytes_of(admitted)))
            self._enforce_quotas_at_end(put)  # Each of them has made room only for itself.
        if admitted and tier.predicts_lifetimes:
            put.streams = tier.put_streams(put.chain, put.start)

    def _fitting(self, put: Put, quota_room: int | None) -> list[int]:
        """The leading wanted blocks that fit beside pins and the chain."""
        taken = self._index.pinned_bytes + self._index.unpinned_bytes(put.chain)
        room = self._volume.tier.capacity_bytes - taken
        if self._ram and room < self._ram.index.memory_bytes + put.bytes_of(put.wanted):
            room -= self._index.pinned_above_bytes
        if quota_room is not None:
            room = min(room, quota_room)
        totals = list(itertools.accumulate(map(put.padded_sizes.__getitem__, put.wanted)))
        return put.wanted[: bisect.bisect_right(totals, room)]

    def _enforce_quotas_at_end(self, put: Put) -> None:
        put.call.hold(_native.Deferred(lambda: self._quotas.make_room(put.tags, 0)))

    def _refund(self, put: Put, admitted: list[int]) -> None:
        """A put that was interrupted has no outcomes, but some of its blocks may have arrived."""
        absent = set(self._index.absent(put.chain, put.start, self._upper)[0])
        for i in admitted:
            if put.outcomes[i] == DUPLICATE or (put.outcomes[i] == DROPPED and i in absent):
                self._budget.refund(put.padded_sizes[i])

    def _end(self, put: Put) -> list[PutStatus]:
        self._record_use(put.chain)
        if self._ram and DUPLICATE in put.outcomes:
            given = zip(put.chain.to_list()[put.start :], put.sizes, put.outcomes, strict=True)
            again = [key for key, size, outcome in given if size and outcome == DUPLICATE]
            self._ram.renew(again, self._write_back)
        settle_repeats(put.outcomes, put.repeats)
        with _native.Locked(self._lock):
            for outcome in self.counts:
                self.counts[outcome] += put.outcomes.count(outcome)
            self.counts[DUPLICATE] -= put.sizes.count(0)
        return [STATUSES[outcome] for outcome in put.outcomes]

    def _stage(self, put: Put) -> None:
        """Copies the leading wanted blocks that fit staging; the rest stay wanted."""
        sizes = [put.sizes[i] for i in put.wanted]
        room = put.call.hold(self._staging.reserve(sizes))
        positions, put.wanted = put.wanted[: room.count], put.wanted[room.count :]
        copies = self._copy(put, positions)
        outcomes = self._staging.add(copies, put.streams_of(positions), room, put.tags)
        for position, outcome in zip(positions, outcomes, strict=True):
            put.outcomes[position] = outcome
        if self._ram and not self._write_back:  # The two tiers share the one copy.
            kept, reservation = self._reserve_ram(self._ram, put, positions)
            by_position = dict(zip(positions, copies, strict=True))
            self._ram.promote([by_position[i] for i in kept], reservation)

    def _reserve_ram(
        self, ram: RamTier, put: Put, positions: list[int]
    ) -> tuple[list[int], _native.Reservation]:
        largest = ram.tier.capacity_bytes
        if self._write_back:  # What RAM evicts passes through staging.
            largest = min(largest, self._staging.limit_bytes)
        positions = [i for i in positions if put.padded_sizes[i] <= largest]
        reservation = put.call.hold(ram.reserve([put.sizes[i] for i in positions]))
        return positions[: reservation.count], reservation

    def _hold(
        self,
        ram: RamTier,
        put: Put,
        positions: list[int],
        copies: list[_native.Copy],
        reservation: _native.Reservation,
    ) -> None:
        for position, outcome in zip(
            positions, ram.hold(copies, reservation, put.tags), strict=False
        ):
            put.outcomes[position] = outcome
        put.wanted = [i for i in put.wanted if put.outcomes[i] == DROPPED]

    def _copy(self, put: Put, positions: list[int]) -> list[_native.Copy]:
        copying = _native.Copying(self._volume.copier, put.chain, put.blocks, put.start, positions)
        copying.run()
        return copying.finish()

    async def _copy_on_threads(
        self, put: Put, positions: list[int], waiter: Waiter
    ) -> list[_native.Copy]:
        """The same, but a large copy is left to other threads."""
        if put.bytes_of(positions) < _DIRECT_BYTES:
            return self._copy(put, positions)
        copying = _native.Copying(self._volume.copier, put.chain, put.blocks, put.start, positions)
        put.call.hold(copying).submit()
        await waiter.settle([copying])
        return copying.finish()
