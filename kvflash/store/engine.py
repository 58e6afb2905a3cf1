"""The store's calls, written once for both fronts: checks, then the tiers."""

import itertools
import logging
import operator
import os
import time
from collections import Counter
from collections.abc import Iterable

from kvflash import _native
from kvflash.core.buffers import Block, borrow
from kvflash.core.stats import PutStatus, Stats
from kvflash.core.units import KIB, MIB, format_size, whole_pages
from kvflash.io.waiting import Waiter
from kvflash.log.reclaimer import Headroom
from kvflash.store.flash import DROPPED, DUPLICATE, STORED, Flash, Put
from kvflash.store.lifetime import Lifetime
from kvflash.store.mount import mount
from kvflash.store.options import Options
from kvflash.store.tier import Tier

logger = logging.getLogger("kvflash")

_LARGEST_BLOCK_BYTES = 256 * MIB
# A smaller put is copied and merged with others; a larger one is a good write as it is.
_DIRECT_BYTES = 512 * KIB
_STATUSES = (PutStatus.STORED, PutStatus.DUPLICATE, PutStatus.DROPPED)
_HEAP_IDLE_S = 2.0


class Engine:
    """An open store. Making one blocks. Any thread may call it."""

    def __init__(self, options: Options) -> None:
        self._index = index = _native.Index()
        self._drives = drives = mount(options, index)
        self._capacity_bytes = sum(drive.superblock.capacity_bytes for drive in drives)
        self._largest_bytes = min(_LARGEST_BLOCK_BYTES, self._capacity_bytes // 8)
        self._copier = _native.Queue(-1, options.deadline_s)
        self._copier.start_threads(min(8, len(os.sched_getaffinity(0))))
        keep_bytes = sum(Headroom.plan(drive.geometry).keep_bytes for drive in drives)
        self._tier = Tier(index, keep_bytes, time.time)
        self._flash = Flash(drives, self._tier, self._copier, options.staging_bytes)
        self._outcomes: Counter[int] = Counter()
        self._underway = self._flash.underway
        self._unmatched = 0
        self._reported_errors = (0, 0, 0)
        self.lifetime = Lifetime(self._tick, self._release, options.deadline_s)

    def __len__(self) -> int:
        self.lifetime.check()
        return len(self._index)

    def contains(self, key: bytes) -> bool:
        self.lifetime.check()
        return self._index.size_of(key) is not None

    def match(self, chain: _native.Chain) -> int:
        self.lifetime.check()
        return self._index.match(chain, None)

    def sizes(self, chain: _native.Chain) -> list[int | None]:
        self.lifetime.check()
        return self._index.sizes(chain, None)

    def touch(self, chain: _native.Chain) -> None:
        self.lifetime.check()
        self._tier.touch(chain)

    def pin(self, chain: _native.Chain) -> None:
        self.lifetime.check()
        self._index.pin(chain, +1)

    def unpin(self, chain: _native.Chain) -> None:
        self._index.pin(chain, -1)

    def delete(self, chain: _native.Chain) -> None:
        with self.lifetime:
            self._index.remove(chain)

    async def flush(self, waiter: Waiter) -> None:
        with self.lifetime:
            await self._flash.flush(waiter)

    def put_nowait(
        self, keys: Iterable[bytes], blocks: Iterable[Block], start: int
    ) -> list[PutStatus]:
        with self.lifetime:
            put = self._begin_put(keys, blocks, start)
            self._stage(put, self._flash.staging_bytes)
            return self._end_put(put)

    async def put(
        self, keys: Iterable[bytes], blocks: Iterable[Block], start: int, waiter: Waiter
    ) -> list[PutStatus]:
        with self.lifetime:
            put = self._begin_put(keys, blocks, start)
            nbytes = sum(whole_pages(put.sizes[i]) for i in put.wanted)
            # Half of staging is left to `put_nowait`, which has no other way.
            fits = self._index.memory_bytes + nbytes <= self._flash.staging_bytes // 2
            if nbytes < _DIRECT_BYTES and fits:
                self._stage(put, self._flash.staging_bytes)
            if not put.wanted:
                return self._end_put(put)
            # Making room for a chain's tail must not cost it its head.
            head = self._index.present(put.chain)
            try:
                self._index.pin(head, +1)
                await self._flash.write(put, waiter)
                return self._end_put(put)
            finally:
                self._index.pin(head, -1)

    async def get(self, chain: _native.Chain, waiter: Waiter) -> list[memoryview | None]:
        return (await self._read(chain, None, waiter)).views()

    async def get_prefix(self, chain: _native.Chain, waiter: Waiter) -> list[memoryview]:
        matched = self.match(chain)
        self._unmatched += len(chain) - matched
        views = await self.get(chain.head(matched), waiter)
        return list(itertools.takewhile(lambda view: view is not None, views))  # type: ignore[arg-type]

    async def get_into(
        self, chain: _native.Chain, buffers: Iterable[Block], waiter: Waiter
    ) -> list[bool]:
        borrowed = borrow(buffers, writable=True)
        if (count := len(borrowed.sizes)) != len(chain):
            raise ValueError(f"got {len(chain)} keys but {count} buffers")
        return (await self._read(chain, borrowed, waiter)).hits()

    def stats(self) -> Stats:
        counters, drives = self._index.counters, self._drives
        written = counters.bytes_written
        overhead = counters.bytes_moved + sum(drive.directory_bytes_written for drive in drives)
        return Stats(
            capacity_bytes=self._capacity_bytes,
            blocks=len(self._index),
            stored_bytes=self._index.stored_bytes,
            staged_bytes=self._index.memory_bytes,
            ram_bytes=0,
            pinned_bytes=self._index.pinned_bytes,
            ram_hits=0,
            flash_hits=counters.flash_hits + counters.memory_hits,
            misses=counters.misses + self._unmatched,
            stored_blocks=self._outcomes[STORED],
            duplicate_blocks=self._outcomes[DUPLICATE],
            dropped_blocks=self._outcomes[DROPPED],
            evicted_blocks=counters.evicted_blocks,
            expired_blocks=counters.expired_blocks,
            eviction_age_s=None,
            read_bytes=counters.flash_bytes_read,
            written_bytes=written,
            moved_bytes=counters.bytes_moved,
            write_amplification=1 + overhead / written if written else 1.0,
            corrupt_blocks=counters.corrupt_blocks,
            read_errors=counters.read_errors,
            write_errors=counters.write_errors,
            drives=len(drives),
            failed_drives=sum(drive.failure is not None for drive in drives),
            ioengine=drives[0].device.ioengine,
            direct_io=all(drive.device.direct for drive in drives),
        )

    def _begin_put(self, keys: Iterable[bytes], blocks: Iterable[Block], start: int) -> Put:
        chain, borrowed = _native.Chain(keys), borrow(blocks, writable=False)
        sizes, start = borrowed.sizes, operator.index(start)
        if not 0 <= start <= len(chain):
            raise ValueError(
                f"start must be from 0 to len(keys), which is {len(chain)}, not {start}"
            )
        if len(sizes) != len(chain) - start:
            raise ValueError(
                f"got {len(sizes)} blocks for the {len(chain) - start} keys of keys[{start}:]"
            )
        if sizes and (largest := max(sizes)) > self._largest_bytes:
            raise ValueError(
                f"blocks[{sizes.index(largest)}] has {largest} bytes, and the largest block "
                f"that this store takes is {format_size(self._largest_bytes)}"
            )
        outcomes = bytearray([DUPLICATE]) * len(sizes)
        absent, repeats = self._index.absent(chain, start, None)
        taken = self._index.pinned_bytes + self._index.unpinned_bytes(chain)
        room, wanted = self._tier.capacity_bytes - taken, []
        for position in absent:
            outcomes[position] = DROPPED
            if (room := room - whole_pages(sizes[position])) >= 0:
                wanted.append(position)
        return Put(chain, borrowed, start, sizes, outcomes, wanted, repeats)

    def _stage(self, put: Put, limit_bytes: int) -> None:
        """Copies the leading wanted blocks that fit staging; the rest stay wanted."""
        sizes = [put.sizes[i] for i in put.wanted]
        reservation = _native.Reservation(self._index, sizes, limit_bytes)
        positions, put.wanted = put.wanted[: reservation.count], put.wanted[reservation.count :]
        copying = _native.Copying(self._copier, put.chain, put.blocks, put.start, positions)
        copying.run()
        copies = copying.finish()
        reservation.release()
        for position, outcome in zip(positions, self._flash.stage(copies, put.stream), strict=True):
            put.outcomes[position] = outcome

    def _end_put(self, put: Put) -> list[PutStatus]:
        self._tier.touch(put.chain)
        for repeat, first in put.repeats:
            put.outcomes[repeat] = DROPPED if put.outcomes[first] == DROPPED else DUPLICATE
        for outcome in (STORED, DUPLICATE, DROPPED):
            self._outcomes[outcome] += put.outcomes.count(outcome)
        return [_STATUSES[outcome] for outcome in put.outcomes]

    async def _read(
        self, chain: _native.Chain, buffers: _native.Blocks | None, waiter: Waiter
    ) -> _native.Read:
        with self.lifetime:
            read = _native.Read(self._index, self._copier, chain, buffers)
            try:
                self._underway.begin(read)
                self._tier.touch(chain)
                await waiter.settle([read], borrowed=buffers is not None)
            finally:
                self._underway.end(read)
            return read

    def _tick(self) -> bool:
        """Housekeeping. True while a call has I/O under way."""
        counters = self._index.counters
        errors = (counters.corrupt_blocks, counters.read_errors, counters.write_errors)
        if errors != self._reported_errors:
            logger.warning(
                "kvflash: blocks dropped: %d failed their check, %d could not be read, "
                "%d could not be written",
                *map(operator.sub, errors, self._reported_errors),
            )
            self._reported_errors = errors
        _native.trim_heap(_HEAP_IDLE_S)
        return self._underway.sweep()

    def _release(self) -> None:
        try:
            self._flash.close()
        finally:
            self._copier.close()
            self._tick()
            _native.trim_heap(0)
