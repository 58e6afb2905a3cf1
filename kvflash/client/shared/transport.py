"""A store that a server shares among the processes of a host, as one of them sees it."""

import contextlib
import dataclasses
import itertools
import json
import os
import time
import weakref
from collections.abc import Iterable
from typing import Any

from kvflash import _native
from kvflash._native import Chain
from kvflash.client.interface import Lease
from kvflash.client.local import HEAP_IDLE_S
from kvflash.client.puts import PutArguments
from kvflash.client.shared.connector import Connector
from kvflash.client.shared.durability import Durability
from kvflash.client.shared.events import SharedEvents
from kvflash.client.shared.link import Link, UnavailableError, body_of
from kvflash.client.shared.outbox import Staged
from kvflash.client.shared.pins import PinContext, Pins
from kvflash.client.shared.reader import Reader
from kvflash.client.shared.requests import Requests
from kvflash.client.shared.ticket import Writer
from kvflash.client.shared.traffic import Traffic
from kvflash.core.buffers import Block, borrow_buffers
from kvflash.core.errors import DriveError, Error, StoreClosedError
from kvflash.core.labels import LabelUsage, PurgeResult, Quota, unpack_labels
from kvflash.core.loop_limit import time_left_s
from kvflash.core.stats import PutStatus, Stats
from kvflash.io.lifetime import Lifetime
from kvflash.io.waiting import BLOCKING, Waiter, run_blocking
from kvflash.server.protocol import Op, pack_int, unpack_ints
from kvflash.volume.options import Options

_REPORT_TIMEOUT_S = 1.0


class SharedStore:
    """Making one blocks. Any thread may call it."""

    def __init__(self, options: Options, may_start: bool = True) -> None:
        self.lifetime = Lifetime(self._tick, self._release, options.deadline_s, "store")
        self.connector = connector = Connector(options, may_start)
        with contextlib.ExitStack() as undo:
            self._pins = Pins(connector)
            connector.start(self._pins.restore)
            undo.callback(connector.close)
            self._copier = copier = _native.Queue(-1, options.deadline_s)
            undo.callback(copier.close)
            copier.start_threads(min(8, len(os.sched_getaffinity(0))))
            self._durability = durability = Durability(connector)
            self._requests = requests = Requests(connector)
            self._staged = staged = Staged(requests, durability.note_lost_blocks)
            self._meter = meter = staged.index.meter  # So it has the hits on staged blocks too.
            self._reads, self._writes = meter.reads, meter.writes
            self._traffic = traffic = Traffic(meter)
            self._writer = Writer(connector, requests, staged, copier, durability, traffic, options)
            self._reader = Reader(connector, requests, staged, copier, traffic)
            self._streams: weakref.WeakValueDictionary[int, SharedEvents]
            self._streams, self._stream_numbers = weakref.WeakValueDictionary(), itertools.count()
            self._stats = Stats(**connector.link.server["stats"])
            undo.callback(self.lifetime.begin_close)
            self.lifetime.start()
            undo.pop_all()

    @property
    def largest_block_bytes(self) -> int:
        return self._writer.largest_block_bytes

    def count(self) -> int:
        self.lifetime.check()
        return self._ask_for_stats(None).blocks

    def stats(self) -> Stats:
        with contextlib.suppress(StoreClosedError):
            self.lifetime.check()
            self._ask_for_stats(min(_REPORT_TIMEOUT_S, self.connector.deadline_s))
        fields: dict[str, Any] = vars(self._stats) | self._traffic.counts()
        fields["histograms"] = self._meter.histograms()
        return Stats(**{name: fields[name] for name in vars(self._stats)})

    async def match(self, chain: Chain, waiter: Waiter) -> int:
        self.lifetime.check()
        began_ns = time.monotonic_ns()
        return self._meter.note_match(began_ns, chain, await self._reader.match(chain, waiter))

    async def sizes(self, chain: Chain, waiter: Waiter) -> list[int | None]:
        self.lifetime.check()
        began_ns = time.monotonic_ns()
        return self._meter.note_sizes(began_ns, chain, await self._reader.sizes(chain, waiter))

    async def lease(self, chain: Chain, waiter: Waiter) -> Lease:
        self.lifetime.check()
        began_ns = time.monotonic_ns()
        hold = self._pins.acquire(chain)
        try:
            sizes = await self._reader.sizes(chain, waiter)
        except BaseException:
            hold.release()
            raise
        return Lease(self._meter.note_sizes(began_ns, chain, sizes), hold.release)

    def touch(self, chain: Chain) -> None:
        self.lifetime.check()
        self.connector.link.post(Op.TOUCH, chain.pack())

    def discard(self, chain: Chain) -> None:
        self.lifetime.check()
        self.connector.link.post(Op.DISCARD, chain.pack())

    def pin(self, chain: Chain) -> PinContext:
        self.lifetime.check()
        return PinContext(self._pins, chain)

    def watch(self) -> SharedEvents:
        self.lifetime.check()
        number = next(self._stream_numbers)
        stream = SharedEvents(self.connector, self._requests, pack_int(number))
        self._streams[number] = stream
        return stream

    async def prefetch(self, chain: Chain, waiter: Waiter) -> int:
        self.touch(chain)
        return 0

    async def get(self, chain: Chain, waiter: Waiter) -> list[memoryview | None]:
        with self.lifetime.call(self._reads) as call:
            return await self._reader.read(call, chain, None, waiter)

    async def get_prefix(self, chain: Chain, waiter: Waiter) -> list[memoryview]:
        with self.lifetime.call(self._reads) as call:
            views = await self._reader.read(call, chain, None, waiter, only_prefix=True)
        whole = list(itertools.takewhile(lambda view: view is not None, views))
        self._meter.count_lookup(len(chain), len(whole))
        return whole

    async def get_into(self, chain: Chain, buffers: Iterable[Block], waiter: Waiter) -> list[bool]:
        with self.lifetime.call(self._reads) as call:
            borrowed = borrow_buffers(buffers, len(chain))
            return list(map(bool, await self._reader.read(call, chain, borrowed, waiter)))

    def put_nowait(self, put: PutArguments) -> list[PutStatus]:
        with self.lifetime.call(self._writes) as call:
            return self._writer.put_nowait(call, put)

    async def put(self, put: PutArguments, waiter: Waiter) -> list[PutStatus]:
        with self.lifetime.call(self._writes) as call:
            return await self._writer.put(call, put, waiter)

    async def delete(self, chain: Chain, waiter: Waiter) -> None:
        body = body_of(chain.pack())
        with self.lifetime.call():
            self._durability.reports.note_put()
            if self._staged.has_any(chain):
                await self._writer.drain(waiter)
            try:
                link, _ = await self.connector.ask(Op.DELETE, body, waiter, patient=True)
            except UnavailableError:
                self._durability.note_unsent("a deletion")
            else:
                self._durability.note_change(link)

    async def purge(self, selector: bytes, erase: bool, waiter: Waiter) -> PurgeResult:
        try:
            (result,) = await self._administer(Op.PURGE, [selector, b"1" * erase], waiter)
        except UnavailableError:
            return PurgeResult(0, list(map(str, self.connector.paths)))
        return PurgeResult(**json.loads(result))

    async def set_quota(self, selector: bytes, limit_bytes: int | None, waiter: Waiter) -> None:
        limit = b"" if limit_bytes is None else pack_int(min(limit_bytes, 2**62))
        try:
            await self._administer(Op.SET_QUOTA, [selector, limit], waiter)
        except UnavailableError:
            path = self.connector.paths[0]
            raise DriveError(f"cannot save the quota: the server of {path} is away") from None

    async def keep(self, chain: Chain, for_s: float, waiter: Waiter) -> None:
        try:
            await self._administer(Op.KEEP, [chain.pack(), repr(float(for_s)).encode()], waiter)
        except UnavailableError:
            self._durability.note_unsent("a keep")

    def usage(self) -> list[LabelUsage]:
        usage: list[LabelUsage] = []
        at: int | None = 0
        server = None
        while at is not None:
            link, (head, *sets) = self._ask_after_staged("usage", Op.USAGE, pack_int(at))
            if server != (server := link.server["id"]) and at:  # It lists in another order.
                usage, at = [], 0
                continue
            at, rows = json.loads(head)
            for labels, counts in zip(sets, rows, strict=True):
                usage.append(LabelUsage(unpack_labels(labels), *counts))
        return usage

    def quotas(self) -> list[Quota]:
        _, (amounts, *selectors) = self._ask_after_staged("quotas", Op.QUOTAS)
        rows = zip(selectors, json.loads(amounts), strict=True)
        return [Quota(unpack_labels(selector), *counts) for selector, counts in rows]

    def drain(self) -> bool:
        """Waits for what is staged. False if a call that holds an event loop has no time for it."""
        self.lifetime.check()
        if (timeout_s := time_left_s()) is not None and self._requests.is_away():
            return not len(self._staged.index)
        return self._writer.drain_within(timeout_s)

    async def flush(self, waiter: Waiter) -> None:
        with self.lifetime.call(self._meter.flushes) as call:
            await self._flush(call, waiter)

    def begin_close(self) -> None:
        self._durability.reports.note_close()
        self.lifetime.begin_close()

    async def _administer(self, op: Op, fields: list[bytes], waiter: Waiter) -> list[bytes]:
        body = body_of(*fields)
        with self.lifetime.call() as call:
            await self._writer.drain(waiter)
            await self.connector.slots.take(call, waiter)
            return (await self.connector.ask(op, body, waiter, quick=False, patient=True))[1]

    def _ask_after_staged(self, subject: str, op: Op, *fields: bytes) -> tuple[Link, list[bytes]]:
        with contextlib.suppress(UnavailableError):
            if self.drain() and time_left_s() != 0:
                return run_blocking(self._requests.ask(op, body_of(*fields), BLOCKING))
        advice = "" if time_left_s() is None else "; `asyncio.to_thread` lets the call wait longer"
        raise Error(
            f"cannot tell the {subject}: the server of {self.connector.paths[0]} has gone or "
            f"does not answer in time{advice}"
        )

    def _ask_for_stats(self, timeout_s: float | None) -> Stats:
        """Without an answer they are the last known, and all drives count as failed."""
        staged = self._staged.index
        stats = dataclasses.replace(self._stats, failed_drives=self._stats.drives)
        self._traffic.report(self.connector.live())
        with contextlib.suppress(UnavailableError):
            if not run_blocking(self._staged.refresh(BLOCKING, timeout_s)):
                raise UnavailableError
            keys = Chain(staged.coldest(len(staged)))
            own_sizes = staged.sizes(keys, None)
            asking = self._requests.ask(Op.STATS, body_of(keys.pack()), BLOCKING, timeout_s)
            _, (fields, sizes) = run_blocking(asking)
            pairs = zip(own_sizes, unpack_ints(sizes), strict=True)
            unsent = [own for own, size in pairs if own and not size]
            stats = Stats(**json.loads(fields))
            stats = dataclasses.replace(
                stats,
                blocks=stats.blocks + len(unsent),
                stored_bytes=stats.stored_bytes + sum(unsent),
            )
        self._stats = dataclasses.replace(stats, staged_bytes=staged.memory_bytes)
        return self._stats

    async def _flush(self, call: _native.Call, waiter: Waiter) -> None:
        known = self._durability.reports.known()
        await self._writer.drain(waiter)
        self._traffic.report(self.connector.live())
        await self._durability.flush(call, known, waiter)

    def _tick(self) -> None:
        self.connector.slots.tick()
        self._writer.encoding_memory.tick()
        if link := self.connector.live():
            self._pins.restore(link)
            self._traffic.report(link)
        _native.trim_heap(HEAP_IDLE_S)

    def _release(self) -> None:
        with contextlib.ExitStack() as cleanup, _native.Scope(_native.Calls()) as call:
            cleanup.callback(_native.trim_heap, 0)
            cleanup.callback(self._copier.close)
            cleanup.callback(self._writer.close)
            cleanup.callback(self.connector.close)
            cleanup.callback(self._ask_for_stats, _REPORT_TIMEOUT_S)
            for stream in filter(None, [each() for each in self._streams.valuerefs()]):
                cleanup.callback(stream.catch_up, _REPORT_TIMEOUT_S)
            run_blocking(self._flush(call, BLOCKING))
