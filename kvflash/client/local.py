"""The store of one process: its calls, over the RAM tier and the drives."""

import contextlib
import functools
import itertools
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from time import monotonic_ns
from typing import Any, TypeVar

from kvflash import _native
from kvflash.client.interface import BlockEvent, Lease
from kvflash.client.puts import PutArguments, PutPath
from kvflash.client.ram import RamTier
from kvflash.client.staging import Staging
from kvflash.core.buffers import Block, borrow_buffers
from kvflash.core.errors import StoreClosedError
from kvflash.core.labels import LabelUsage, PurgeResult, Quota, usage_of
from kvflash.core.stats import PutStatus, Stats
from kvflash.core.units import whole_pages
from kvflash.io.lifetime import Lifetime
from kvflash.io.waiting import BLOCKING, Waiter, run_blocking, run_on_thread
from kvflash.policy import EvictionDestination
from kvflash.policy.tier import STEP_KEYS, Tier, to_ns
from kvflash.volume.deletions import DeletionLog
from kvflash.volume.expiry import Expiry
from kvflash.volume.learning import SavedLearning
from kvflash.volume.metadata import Metadata
from kvflash.volume.options import Options, largest_block_bytes
from kvflash.volume.purge import Purger
from kvflash.volume.quotas import Quotas
from kvflash.volume.stats import StatsCollector
from kvflash.volume.volume import Volume

logger = logging.getLogger("kvflash")

T = TypeVar("T")

MAX_KEPT_KEYS = 1_000_000
HEAP_IDLE_S = 2.0


class LocalStore:
    """An open store. Making one blocks. Any thread may call it."""

    def __init__(self, options: Options) -> None:
        flash_policy, ram_policy = options.make_policies()
        ram_tier = options.ram_bytes and Tier(
            _native.Index(), options.ram_bytes, options.clock, ram_policy, EvictionDestination.FLASH
        )
        self.lifetime = Lifetime(self._tick, self._release, options.deadline_s, "store")
        with contextlib.ExitStack() as undo:
            self._volume = volume = Volume(options, flash_policy, undo)
            self._tiers = [volume.tier, ram_tier] if ram_tier else [volume.tier]
            self._expiry = Expiry(options.retention_s, self._tiers)
            staging = Staging(volume, options.staging_bytes)
            ram = RamTier(ram_tier, volume, staging, self._expiry) if ram_tier else None
            self._ram = ram
            self._index, self._upper = volume.index, ram.index if ram else None
            self._meter = meter = volume.index.meter
            self._reads, self._writes = meter.reads, meter.writes
            self._deletions = DeletionLog(volume)
            volume.before_sync = self._deletions.flush
            metadata, indexes = Metadata(volume), [tier.index for tier in self._tiers]
            self._administering = threading.Lock()
            self._purger = Purger(volume, metadata, indexes, self._note_removed)
            self._purger.resume()
            self._quotas = quotas = Quotas(volume, metadata, indexes, self._note_removed)
            quotas.resume()
            self._learning = SavedLearning(volume, metadata, self._administering, self._tiers)
            self._puts = PutPath(volume, staging, ram, quotas, options.write_back, self._record_use)
            self._stats = StatsCollector(volume, self._upper, self._puts.counts)
            undo.callback(self.lifetime.begin_close)
            self.lifetime.start()
            undo.pop_all()

    @property
    def largest_block_bytes(self) -> int:
        return largest_block_bytes(self._volume.capacity_bytes)

    def count(self) -> int:
        self._enter()
        return self._stats.blocks()

    async def match(self, chain: _native.Chain, waiter: Waiter) -> int:
        began_ns = monotonic_ns()
        self._enter(chain)
        return self._meter.note_match(began_ns, chain, self._index.match(chain, self._upper))

    async def sizes(self, chain: _native.Chain, waiter: Waiter) -> list[int | None]:
        began_ns = monotonic_ns()
        self._enter(chain)
        return self._meter.note_sizes(began_ns, chain, self._index.sizes(chain, self._upper))

    async def lease(self, chain: _native.Chain, waiter: Waiter) -> Lease:
        began_ns = monotonic_ns()
        pin = self.pin(chain)
        pin.acquire()
        sizes = self._meter.note_sizes(began_ns, chain, self._index.sizes(chain, self._upper))
        return Lease(sizes, pin.release)

    def touch(self, chain: _native.Chain) -> None:
        self._enter(chain)
        self._record_use(chain)

    def pin(self, chain: _native.Chain) -> _native.Pin:
        self._enter(chain)
        return _Pin(self._index, chain)

    async def delete(self, chain: _native.Chain, waiter: Waiter) -> None:
        with self.lifetime.call():
            self._remove(chain)
            self._deletions.note(chain)

    def discard(self, chain: _native.Chain) -> None:
        with self.lifetime.call():
            unpinned = itertools.filterfalse(self._index.is_pinned, chain.to_list())
            self._remove(_native.Chain(unpinned))

    def usage(self) -> list[LabelUsage]:
        self._enter()
        return usage_of(self._index)

    def quotas(self) -> list[Quota]:
        self._enter()
        return self._quotas.current()

    async def purge(self, selector: bytes, erase: bool, waiter: Waiter) -> PurgeResult:
        work = functools.partial(self._purger.purge, selector, erase, self.lifetime.check)
        return await self._administer(work, waiter)

    async def set_quota(self, selector: bytes, limit_bytes: int | None, waiter: Waiter) -> None:
        await self._administer(lambda: self._quotas.change(selector, limit_bytes), waiter)

    async def keep(self, chain: _native.Chain, for_s: float, waiter: Waiter) -> None:
        with self.lifetime.call():
            self._expiry.step(chain)
            if for_s and self._index.keep_count + self._index.count_unkept(chain) > MAX_KEPT_KEYS:
                raise ValueError(f"a store may keep {MAX_KEPT_KEYS} keys at once")
            self._index.keep(chain, to_ns(self._volume.tier.now() + for_s) if for_s else 0)
            if self._ram and for_s:
                await self._ram.write(chain, waiter)
            await self._volume.drain(waiter)
            await waiter.settle([each.worker.commit() for each in self._volume.writers])

    async def flush(self, waiter: Waiter) -> None:
        with self.lifetime.call(self._meter.flushes):
            await self._flush(waiter)

    def begin_close(self) -> None:
        self._volume.loss_reports.note_close()
        self.lifetime.begin_close()

    def put_nowait(self, put: PutArguments) -> list[PutStatus]:
        with self.lifetime.call(self._writes) as call:
            self._expiry.step(put.chain)
            return self._puts.put_nowait(call, put)

    async def put(self, put: PutArguments, waiter: Waiter) -> list[PutStatus]:
        with self.lifetime.call(self._writes) as call:
            self._expiry.step(put.chain)
            return await self._puts.put(call, put, waiter)

    async def get(self, chain: _native.Chain, waiter: Waiter) -> list[memoryview | None]:
        return (await self._read(chain, None, waiter)).views()

    async def get_prefix(self, chain: _native.Chain, waiter: Waiter) -> list[memoryview]:
        self._enter(chain)
        matched = self._index.match(chain, self._upper)
        self._meter.count_lookup(len(chain), matched)
        self._stats.unmatched += len(chain) - matched
        views = await self.get(chain.head(matched), waiter)
        whole = itertools.takewhile(lambda view: view is not None, views)
        return [view for view in whole if view is not None]

    async def get_into(
        self, chain: _native.Chain, buffers: Iterable[Block], waiter: Waiter
    ) -> list[bool]:
        return (await self._read(chain, borrow_buffers(buffers, len(chain)), waiter)).hits()

    async def prefetch(self, chain: _native.Chain, waiter: Waiter) -> int:
        with self.lifetime.call() as call:
            self.touch(chain)
            if self._ram is None:
                return 0
            positions, reservation = self._reserve_ram(call, self._ram, chain)
            keys = chain.to_list()
            wanted = [keys[i] for i in positions]
            read = await self._read_in_background(call, wanted, waiter, range(len(wanted)))
            self._ram.promote(read.copies(), reservation, chain)
            return self._ram.index.match(chain, None)

    def watch(self) -> "_Events":
        self._enter()
        return _Events(_native.Watcher(self._index, self._upper))

    def stats(self) -> Stats:
        with contextlib.suppress(StoreClosedError):
            self._enter()
        return self._stats.stats()

    async def _read(
        self, chain: _native.Chain, buffers: _native.Blocks | None, waiter: Waiter
    ) -> _native.Read:
        with self.lifetime.call(self._reads) as call:
            self._expiry.step(chain)
            ram, keep = self._ram, list[int]()
            if ram:
                self._record_use(chain)  # Or making room for its tail could evict its head.
                keep, reservation = self._reserve_ram(call, ram, chain, buffers)
            read = call.hold(
                _native.Read(self._index, self._volume.copier, chain, buffers, self._upper, keep)
            )
            read.submit()
            if not ram:
                self._record_use(chain)  # While the drive is at work.
            await waiter.settle([read], borrowed=buffers is not None)
            read.finish()
            if ram and keep:
                ram.promote(read.copies(), reservation, chain)
            if buffers is not None and (suspects := read.suspects):
                await self._check_again(call, suspects, waiter)
            return read

    async def _check_again(self, call: _native.Call, keys: list[bytes], waiter: Waiter) -> None:
        """Of blocks that failed in the caller's memory, drops those that fail in the store's."""
        if good := sum((await self._read_in_background(call, keys, waiter)).hits()):
            logger.warning(
                "kvflash: %d blocks missed but are intact; their buffers may have been unmapped, "
                "or changed during the read",
                good,
            )

    async def _read_in_background(
        self, call: _native.Call, keys: list[bytes], waiter: Waiter, keep: Sequence[int] = ()
    ) -> _native.Read:
        chain, copier = _native.Chain(keys), self._volume.copier
        read = call.hold(_native.Read(self._index, copier, chain, None, self._upper, keep, True))
        read.submit()
        await waiter.settle([read], borrowed=False)
        read.finish()
        return read

    def _reserve_ram(
        self,
        call: _native.Call,
        ram: RamTier,
        chain: _native.Chain,
        buffers: _native.Blocks | None = None,
    ) -> tuple[list[int], _native.Reservation]:
        """Makes room for the leading blocks that only flash has, and gives their positions."""
        absent, sizes = ram.index.absent(chain, 0, None)[0], self._index.sizes(chain, None)
        if buffers is not None:
            absent = list(filter(buffers.sizes.__getitem__, absent))
        limit = ram.tier.capacity_bytes
        wanted = {i: size for i in absent if (size := sizes[i]) and whole_pages(size) <= limit}
        reservation = call.hold(ram.reserve(list(wanted.values()), ram.index.unpinned_bytes(chain)))
        return list(wanted)[: reservation.count], reservation

    def _record_use(self, chain: _native.Chain) -> None:
        """Every call that uses a chain comes here once, with all of the chain that it knows."""
        self._volume.tier.touch(chain)
        if self._ram:
            self._ram.touch(chain)

    def _remove(self, chain: _native.Chain) -> None:
        if self._ram:
            self._ram.delete(chain)
        else:
            self._index.remove(chain)
        for tier in self._tiers:
            tier.notify()

    def _note_removed(self, chain: _native.Chain) -> None:
        if len(chain):
            if self._ram:
                self._ram.forget(chain)
            for tier in self._tiers:
                tier.notify()

    async def _administer(self, work: Callable[[], T], waiter: Waiter) -> T:
        def run() -> T:
            with self._administering:
                self.lifetime.check()
                return work()

        self.lifetime.check()
        return await run_on_thread(run, waiter)

    async def _flush(self, waiter: Waiter) -> None:
        known = self._volume.loss_reports.known()
        if self._ram:
            await self._ram.write_back(waiter)
        await self._volume.flush(known, waiter)

    def _enter(self, chain: _native.Chain | None = None) -> None:
        self.lifetime.check()
        self._expiry.step(chain)

    def _tick(self) -> None:
        self._expiry.finish()
        if self._ram:
            self._ram.forget_expired()
        for tier in self._tiers:
            tier.notify()
        self._volume.tick()
        self._deletions.tick()
        self._learning.tick()
        self._stats.tick()
        _native.trim_heap(HEAP_IDLE_S)

    def _release(self) -> None:
        with self._administering, contextlib.ExitStack() as cleanup:
            cleanup.callback(_native.trim_heap, 0)
            cleanup.callback(self._stats.close)
            cleanup.callback(self._volume.close)
            cleanup.callback(self._learning.close)
            self._deletions.settle()  # On this thread: at Python's exit no other may start.
            run_blocking(self._flush(BLOCKING))


class _Pin(_native.Pin):
    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def pinning(*arguments: Any, **keywords: Any) -> Any:
            with self:
                return function(*arguments, **keywords)

        return pinning


class _Events:
    has_listed = True

    def __init__(self, watcher: _native.Watcher) -> None:
        self._watcher = watcher

    def take(self) -> list[BlockEvent]:
        return list(map(BlockEvent._make, self._watcher.take(STEP_KEYS)))

    def close(self) -> None:
        self._watcher.release()
