"""A client's calls: the stores of all nodes as one."""

import atexit
import contextlib
import logging
from collections.abc import Iterable

import numpy as np
import ray

from kvflash import _native
from kvflash._native import Chain
from kvflash.adapters.ray.admin import Admin
from kvflash.adapters.ray.client_stats import ClientStats
from kvflash.adapters.ray.cluster_view import ClusterView
from kvflash.adapters.ray.copier import Copier
from kvflash.adapters.ray.payload import Piece, flat, payloads_of
from kvflash.adapters.ray.pins import Pins
from kvflash.adapters.ray.reader import Found, Reader, leading
from kvflash.adapters.ray.writer import Writer
from kvflash.core.buffers import Block
from kvflash.core.errors import DriveError, StoreClosedError
from kvflash.core.labels import LabelUsage, PurgeResult, Quota
from kvflash.core.stats import PutStatus, Stats
from kvflash.io.waiting import BLOCKING, Waiter, run_blocking
from kvflash.store.interface import Lease
from kvflash.store.lifetime import Lifetime
from kvflash.store.puts import PutArguments

logger = logging.getLogger("kvflash")

_NOT_DURABLE = "this node's store stopped or does not answer, so recent puts may not be durable"


class Session:
    """Making one blocks. Any thread may call it."""

    def __init__(self, name: str, deadline_s: float, staging_bytes: int) -> None:
        self._cluster = ClusterView(name, deadline_s)
        self._client_stats = ClientStats(self._cluster)
        self._pins = Pins(self._cluster)
        self._copier = Copier()
        self._writer = Writer(self._cluster, self._client_stats, self._copier, staging_bytes)
        self._reader = Reader(self._cluster, self._writer.send_queue, self._copier)
        self._admin = Admin(self._cluster, self._writer.send_queue)
        self._client_stats.stats()
        self.lifetime = Lifetime(self._tick, self._release, deadline_s, "client")
        self.lifetime.start()
        atexit.register(self.lifetime.close_at_exit)  # After Ray's own, so it runs before that.

    @property
    def largest_block_bytes(self) -> int:
        return self._writer.largest_block_bytes

    def count(self) -> int:
        self.lifetime.check()
        run_blocking(self._writer.send_queue.drain(BLOCKING))
        asked = [link.send("stats", {}) for link in self._cluster.usable().values()]
        return sum(stats.blocks for each in asked if (stats := run_blocking(each.answer(BLOCKING))))

    def touch(self, chain: Chain) -> None:
        self._touch(self._keys(chain))

    def pin(self, chain: Chain) -> contextlib.AbstractContextManager[None]:
        return self._pins.hold(self._keys(chain))

    def watch(self) -> None:
        self.lifetime.check()

    def stats(self) -> Stats:
        try:
            self.lifetime.check()
        except StoreClosedError:
            return self._client_stats.last
        return self._client_stats.stats()

    def put_nowait(self, put: PutArguments) -> list[PutStatus]:
        self.lifetime.check()
        return self._writer.put_nowait(put)

    async def put(self, put: PutArguments, waiter: Waiter) -> list[PutStatus]:
        with self.lifetime.call():
            return await self._writer.put(put, waiter)

    async def match(self, chain: Chain, waiter: Waiter) -> int:
        return (await self._reader.find(self._keys(chain), waiter)).leading

    async def sizes(self, chain: Chain, waiter: Waiter) -> list[int | None]:
        return [size or None for size in (await self._reader.find(self._keys(chain), waiter)).sizes]

    async def lease(self, chain: Chain, waiter: Waiter) -> Lease:
        with self.lifetime.call():
            unsent = self._writer.send_queue.find(keys := chain.to_list())
            sizes = [unsent[i].size if i in unsent else None for i in range(len(keys))]
            return await self._pins.lease(keys, sizes, waiter)

    async def prefetch(self, chain: Chain, waiter: Waiter) -> int:
        """Only this node's blocks are read, into this node's RAM tier."""
        keys, own = self._keys(chain), self._cluster.usable_own()
        return (own and await own.send("prefetch", keys, no_deadline=True).answer(waiter)) or 0

    async def locate(self, chain: Chain, waiter: Waiter) -> dict[str, int]:
        return await self._reader.locate(self._keys(chain), waiter)

    async def get(self, chain: Chain, waiter: Waiter) -> list[memoryview | None]:
        found = await self._reader.find(self._keys(chain), waiter)
        return await self._copies(found, len(found.keys), waiter)

    async def get_prefix(self, chain: Chain, waiter: Waiter) -> list[memoryview]:
        found = await self._reader.find(self._keys(chain), waiter)
        views = await self._copies(found, found.leading, waiter)
        return [view for view in views[: leading(views)] if view is not None]

    async def get_into(self, chain: Chain, buffers: Iterable[Block], waiter: Waiter) -> list[bool]:
        with self.lifetime.call():
            return await self._fill(chain.to_list(), buffers, waiter)

    async def delete(self, chain: Chain, waiter: Waiter) -> list[str]:
        return await self._writer.delete(self._keys(chain), waiter)

    def usage(self) -> list[LabelUsage]:
        self.lifetime.check()
        return self._admin.usage()

    def quotas(self) -> list[Quota]:
        self.lifetime.check()
        return self._admin.quotas()

    async def purge(self, selector: bytes, erase: bool, waiter: Waiter) -> PurgeResult:
        self.lifetime.check()
        return await self._admin.purge(selector, erase, waiter)

    async def set_quota(self, selector: bytes, limit_bytes: int | None, waiter: Waiter) -> None:
        self.lifetime.check()
        await self._admin.set_quota(selector, limit_bytes, waiter)

    async def keep(self, chain: Chain, for_s: float, waiter: Waiter) -> None:
        await self._admin.keep(self._keys(chain), for_s, waiter)

    async def flush(self, waiter: Waiter) -> None:
        self.lifetime.check()
        if not await self._writer.flush(waiter):
            raise DriveError(_NOT_DURABLE)

    def begin_close(self) -> None:
        self.lifetime.begin_close()

    async def _fill(
        self, keys: list[bytes], buffers: Iterable[Block], waiter: Waiter
    ) -> list[bool]:
        payloads = payloads_of(buffers, writable=True)
        if len(payloads) != len(keys):
            raise ValueError(f"got {len(keys)} keys but {len(payloads)} buffers")
        await waiter.pause()
        wanted = [position for position, payload in enumerate(payloads) if payload.size]
        found = await self._reader.find([keys[position] for position in wanted], waiter)
        for position, size in zip(wanted, found.sizes, strict=True):
            if size not in (0, room := payloads[position].size):
                raise ValueError(
                    f"buffers[{position}] has {room} bytes but its block has {size}; "
                    "store.sizes(keys) gives the sizes"
                )
        hits = [False] * len(keys)

        def take(number: int, source: Piece) -> None:
            payloads[wanted[number]].fill(source)
            hits[wanted[number]] = True

        await self._reader.fetch(found, range(len(wanted)), take, waiter)
        if len(wanted) < len(keys):  # The nodes have seen only the keys that have buffers.
            self._touch(keys)
        self._client_stats.add("misses", len(wanted) - sum(hits))
        return hits

    async def _copies(self, found: Found, count: int, waiter: Waiter) -> list[memoryview | None]:
        """Copies the first `count` blocks. A view would be read-only and pin Ray's memory."""
        views: list[memoryview | None] = [None] * len(found.keys)

        def take(position: int, source: Piece) -> None:
            views[position] = view = _native.allocate(source.size)
            np.copyto(flat(view), source)

        await self._reader.fetch(found, range(count), take, waiter)
        self._client_stats.add("misses", sum(view is None for view in views))
        return views

    def _touch(self, keys: list[bytes]) -> None:
        for link in self._cluster.usable().values():
            link.send("touch", keys)

    def _keys(self, chain: Chain) -> list[bytes]:
        self.lifetime.check()
        return chain.to_list()

    def _tick(self) -> None:
        if ray.is_initialized():
            for part in (self._pins, self._client_stats, self._cluster):
                try:
                    part.tick()
                except Exception:  # The others go on, or pins would expire.
                    logger.exception("kvflash: housekeeping failed")

    def _release(self) -> None:
        atexit.unregister(self.lifetime.close_at_exit)
        try:
            # Only a warning, since a program may stop the cluster before it closes its client.
            if not run_blocking(self._writer.flush(BLOCKING)):
                logger.warning("kvflash: %s", _NOT_DURABLE)
        finally:
            self._writer.send_queue.close()
            self._copier.close()
            self._pins.release_all()
            self._client_stats.stats()
