"""The store's calls, written once for both fronts."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable

from kvflash import _native
from kvflash.core.buffers import Block, borrow
from kvflash.core.errors import StoreClosedError
from kvflash.core.stats import PutStatus, Stats
from kvflash.core.units import whole_pages
from kvflash.io.waiting import BlockingWaiter, Waiter, run_blocking
from kvflash.policy import EvictionDestination
from kvflash.store.flash import Flash
from kvflash.store.lifetime import Lifetime
from kvflash.store.meter import Meter
from kvflash.store.options import Options
from kvflash.store.puts import Putter
from kvflash.store.ram import Ram
from kvflash.store.tier import Tier

_HEAP_IDLE_S = 2.0


class Engine:
    """An open store. Making one blocks. Any thread may call it."""

    def __init__(self, options: Options) -> None:
        self._retention_ns = options.retention_s and int(options.retention_s * 1e9)
        flash_policy, ram_policy = options.make_policies()
        ram_tier = options.ram_bytes and Tier(
            _native.Index(), options.ram_bytes, options.clock, ram_policy, EvictionDestination.FLASH
        )
        self._flash = flash = Flash(options, flash_policy)
        self._ram = ram = Ram(ram_tier, flash, flash.budget) if ram_tier else None
        self._tiers = [flash.tier, ram.tier] if ram else [flash.tier]
        self._index, self._upper = flash.index, ram.index if ram else None
        self._putter = Putter(flash, ram, flash.budget, options.write_back)
        self._meter = Meter(flash, self._upper, self._putter.counts)
        self.lifetime = Lifetime(self._tick, self._release, options.deadline_s)

    def __len__(self) -> int:
        self._enter()
        return self._meter.blocks()

    def contains(self, key: bytes) -> bool:
        self._enter()
        return any(tier.size(key) for tier in self._tiers)

    def match(self, chain: _native.Chain) -> int:
        self._enter()
        return self._index.match(chain, self._upper)

    def sizes(self, chain: _native.Chain) -> list[int | None]:
        self._enter()
        return self._index.sizes(chain, self._upper)

    def touch(self, chain: _native.Chain) -> None:
        self._enter()
        self._touch(chain)

    def pin(self, chain: _native.Chain) -> None:
        self._enter()
        self._index.pin(chain, +1)
        if self._ram:
            self._ram.pins[id(chain)] = chain

    def unpin(self, chain: _native.Chain) -> None:
        self._index.pin(chain, -1)
        if self._ram:
            self._ram.pins.pop(id(chain), None)

    def delete(self, chain: _native.Chain) -> None:
        with self.lifetime:
            if self._ram:
                self._ram.delete(chain)
            else:
                self._index.remove(chain)
            self._flash.note_deletion()
            for tier in self._tiers:
                tier.notify()

    async def flush(self, waiter: Waiter) -> None:
        with self.lifetime:
            if self._ram:
                self._expire()  # Or an expired block would be written, and start a new life.
                await self._ram.write_back(waiter)
            await self._flash.flush(waiter)

    def put_nowait(
        self, keys: Iterable[bytes], blocks: Iterable[Block], start: int
    ) -> list[PutStatus]:
        with self.lifetime:
            self._expire()
            return self._putter.put_nowait(keys, blocks, start)

    async def put(
        self,
        keys: Iterable[bytes],
        blocks: Iterable[Block],
        start: int,
        waiter: Waiter,
        unstaged: bool = False,
    ) -> list[PutStatus]:
        """With `unstaged`, even a small put is written before it returns."""
        with self.lifetime:
            self._expire()
            return await self._putter.put(keys, blocks, start, waiter, unstaged)

    async def get(self, chain: _native.Chain, waiter: Waiter) -> list[memoryview | None]:
        return (await self._read(chain, None, waiter)).views()

    async def get_prefix(self, chain: _native.Chain, waiter: Waiter) -> list[memoryview]:
        matched = self.match(chain)
        self._meter.unmatched += len(chain) - matched
        views = await self.get(chain.head(matched), waiter)
        whole = itertools.takewhile(lambda view: view is not None, views)
        return [view for view in whole if view is not None]

    async def get_into(
        self, chain: _native.Chain, buffers: Iterable[Block], waiter: Waiter
    ) -> list[bool]:
        borrowed = borrow(buffers, writable=True)
        if (count := len(borrowed.sizes)) != len(chain):
            raise ValueError(f"got {len(chain)} keys but {count} buffers")
        return (await self._read(chain, borrowed, waiter)).hits()

    async def prefetch(self, chain: _native.Chain, waiter: Waiter) -> int:
        with self.lifetime:
            self.touch(chain)
            if self._ram is None:
                return 0
            positions, reservation = self._reserve_ram(self._ram, chain)
            keys = chain.to_list()
            wanted = _native.Chain([keys[i] for i in positions])
            read = _native.Read(self._index, self._flash.copier, wanted, background=True)
            await self._run(read, waiter, borrowed=False)
            self._ram.promote(read.copies(), reservation)
            self._ram.tier.touch(chain)
            return self._ram.index.match(chain, None)

    def watch_departures(self) -> Callable[[], list[bytes]]:
        """For one watcher, who must go on calling the result for the keys that have left."""

        def take() -> list[bytes]:
            left = [key for tier in self._tiers for key in tier.index.take_departures()]
            absent = self._index.absent(_native.Chain(left), 0, self._upper)[0]
            return [left[position] for position in absent]

        take()
        return take

    def stats(self) -> Stats:
        with contextlib.suppress(StoreClosedError):
            self._enter()
        stats = self._meter.stats()
        if self._ram and (in_ram := self._ram.pinned_bytes()):
            return dataclasses.replace(stats, pinned_bytes=stats.pinned_bytes + in_ram)
        return stats

    async def _read(
        self, chain: _native.Chain, buffers: _native.Blocks | None, waiter: Waiter
    ) -> _native.Read:
        with self.lifetime:
            self._expire()
            index, copier, ram = self._index, self._flash.copier, self._ram
            if ram is None:
                read = _native.Read(index, copier, chain, buffers)
                await self._run(read, waiter, borrowed=buffers is not None, used=chain)
                return read
            ram.tier.touch(chain)  # Or the room for one part of the chain would cost it another.
            keep, reservation = self._reserve_ram(ram, chain)
            read = _native.Read(index, copier, chain, buffers, ram.index, keep)
            self._flash.tier.touch(chain)
            await self._run(read, waiter, borrowed=buffers is not None)
            if keep:
                ram.promote(read.copies(), reservation)
                ram.index.touch(chain, ram.tier.now_ns(), quietly=True)
                ram.tier.notify()
            return read

    async def _run(
        self, read: _native.Read, waiter: Waiter, borrowed: bool, used: _native.Chain | None = None
    ) -> None:
        try:
            self._flash.underway.begin(read)
            if used is not None:  # While the drive is at work.
                self._flash.tier.touch(used)
            await waiter.settle([read], borrowed=borrowed)
        finally:
            self._flash.underway.end(read)

    def _reserve_ram(self, ram: Ram, chain: _native.Chain) -> tuple[list[int], _native.Reservation]:
        """Makes room for the leading blocks that only flash has, and gives their positions."""
        absent, sizes = ram.index.absent(chain, 0, None)[0], self._index.sizes(chain, None)
        limit = ram.tier.capacity_bytes
        wanted = {i: size for i in absent if (size := sizes[i]) and whole_pages(size) <= limit}
        reservation = ram.reserve(list(wanted.values()), ram.index.unpinned_bytes(chain))
        return list(wanted)[: reservation.count], reservation

    def _touch(self, chain: _native.Chain) -> None:
        for tier in self._tiers:
            tier.touch(chain)

    def _enter(self) -> None:
        self.lifetime.check()
        self._expire()

    def _expire(self) -> None:
        if self._retention_ns:
            now_ns = self._flash.tier.now_ns()
            for tier in self._tiers:
                tier.index.expire(max(0, now_ns - int(self._retention_ns)), now_ns, self._index)

    def _tick(self) -> bool:
        """Housekeeping. True while a call has I/O under way."""
        self._expire()
        for tier in self._tiers:
            tier.notify()
        self._flash.tick()
        self._meter.tick()
        _native.trim_heap(_HEAP_IDLE_S)
        return self._flash.underway.sweep()

    def _release(self) -> None:
        try:
            if self._ram:
                self._expire()
                run_blocking(self._ram.write_back(BlockingWaiter()))
        finally:
            try:
                self._flash.close()
            finally:
                self._meter.close()
                _native.trim_heap(0)
