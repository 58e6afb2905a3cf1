"""A client's calls, written once for both fronts."""

import atexit
import contextlib
import logging
import os
import threading
from collections.abc import Iterable, Iterator

import numpy as np
import ray

from kvflash import _native
from kvflash.adapters.ray.client_stats import ClientStats
from kvflash.adapters.ray.cluster_view import ClusterView
from kvflash.adapters.ray.links import Wait, block
from kvflash.adapters.ray.payload import Piece, flat, payloads_of
from kvflash.adapters.ray.pins import Pins
from kvflash.adapters.ray.reader import Found, Reader, leading
from kvflash.adapters.ray.writer import Writer
from kvflash.core.buffers import Block
from kvflash.core.errors import DriveError, Error, StoreClosedError
from kvflash.core.stats import PutStatus, Stats
from kvflash.io.waiting import run_blocking

logger = logging.getLogger("kvflash")

Keys = Iterable[bytes]

_TICK_S = 0.5
_UNVOUCHED = "this node's store stopped or does not answer, so recent puts may not be durable"


class Session:
    """Making one blocks. Any thread may call it."""

    def __init__(self, name: str, deadline_s: float, staging_bytes: int) -> None:
        self._view = ClusterView(name, deadline_s)
        self._client_stats = ClientStats(self._view)
        self._pins = Pins(self._view)
        self._writer = Writer(self._view, self._client_stats, staging_bytes)
        self._reader = Reader(self._view, self._writer.send_queue)
        self._pid = os.getpid()
        self._closing = threading.Lock()
        self._closed = threading.Event()
        self._client_stats.stats()
        self._thread = threading.Thread(target=self._run, name="kvflash-client", daemon=True)
        self._thread.start()
        atexit.register(self._close_at_exit)  # After Ray's own, so it runs before that.

    def count(self) -> int:
        self._check()
        run_blocking(self._writer.send_queue.drain(block))
        asked = [link.send("stats", {}) for link in self._view.usable().values()]
        return sum(stats.blocks for each in asked if (stats := run_blocking(each.answer(block))))

    def contains(self, key: bytes) -> bool:
        _NO_BLOCKS.size_of(key)  # For its check of the key.
        return self.sizes([key]) != [None]

    def sizes(self, keys: Keys) -> list[int | None]:
        found = run_blocking(self._reader.find(self._chain(keys), block))
        return [size or None for size in found.sizes]

    def touch(self, keys: Keys) -> None:
        chain = self._chain(keys)
        for link in self._view.usable().values():
            link.send("touch", chain)

    @contextlib.contextmanager
    def pin(self, keys: Keys) -> Iterator[None]:
        with self._pins.hold(self._chain(keys)):
            yield

    def stats(self) -> Stats:
        if self._closed.is_set() or self._pid != os.getpid():
            return self._client_stats.last
        return self._client_stats.stats()

    def put_nowait(self, keys: Keys, blocks: Iterable[Block], start: int) -> list[PutStatus]:
        return self._writer.put_nowait(self._chain(keys), blocks, start)

    async def put(
        self, keys: Keys, blocks: Iterable[Block], start: int, wait: Wait
    ) -> list[PutStatus]:
        return await self._writer.put(self._chain(keys), blocks, start, wait)

    async def match(self, keys: Keys, wait: Wait) -> int:
        return (await self._reader.find(self._chain(keys), wait)).leading

    async def locate(self, keys: Keys, wait: Wait) -> dict[str, int]:
        return await self._reader.locate(self._chain(keys), wait)

    async def get(self, keys: Keys, wait: Wait) -> list[memoryview | None]:
        found = await self._reader.find(self._chain(keys), wait)
        return await self._copies(found, len(found.keys), wait)

    async def get_prefix(self, keys: Keys, wait: Wait) -> list[memoryview]:
        found = await self._reader.find(self._chain(keys), wait)
        views = await self._copies(found, found.leading, wait)
        return [view for view in views[: leading(views)] if view is not None]

    async def get_into(self, keys: Keys, buffers: Iterable[Block], wait: Wait) -> list[bool]:
        chain, payloads = self._chain(keys), payloads_of(buffers, writable=True)
        if len(payloads) != len(chain):
            raise ValueError(f"got {len(chain)} keys but {len(payloads)} buffers")
        wanted = [position for position, payload in enumerate(payloads) if payload.size]
        found = await self._reader.find([chain[position] for position in wanted], wait)
        for position, size in zip(wanted, found.sizes, strict=True):
            if size not in (0, room := payloads[position].size):
                raise ValueError(
                    f"buffers[{position}] has {room} bytes but its block has {size}; "
                    "store.sizes(keys) gives the sizes"
                )
        hits = [False] * len(chain)

        def take(number: int, source: Piece) -> None:
            payloads[wanted[number]].fill(source)
            hits[wanted[number]] = True

        await self._reader.fetch(found, range(len(wanted)), take, wait)
        self._client_stats.add("misses", len(wanted) - sum(hits))
        return hits

    async def delete(self, keys: Keys, wait: Wait) -> list[str]:
        return await self._writer.delete(self._chain(keys), wait)

    async def flush(self, wait: Wait) -> None:
        self._check()
        if not await self._writer.flush(wait):
            raise DriveError(_UNVOUCHED)

    def close(self) -> None:
        """Blocks."""
        self._check_process()
        with self._closing:
            if self._closed.is_set():
                return
            self._closed.set()
            atexit.unregister(self._close_at_exit)
            try:
                # Not an error, since stopping the cluster first is a fair way to end.
                if not run_blocking(self._writer.flush(block)):
                    logger.warning("kvflash: %s", _UNVOUCHED)
            finally:
                self._thread.join(_TICK_S)
                self._writer.send_queue.close()
                self._pins.release_all()
                self._client_stats.stats()

    async def _copies(self, found: Found, count: int, wait: Wait) -> list[memoryview | None]:
        """Of the first `count` blocks. A view of Ray's memory would be read-only, and hold it."""
        views: list[memoryview | None] = [None] * len(found.keys)

        def take(position: int, source: Piece) -> None:
            views[position] = view = _native.allocate(source.size)
            np.copyto(flat(view), source)

        await self._reader.fetch(found, range(count), take, wait)
        self._client_stats.add("misses", sum(view is None for view in views))
        return views

    def _chain(self, keys: Keys) -> list[bytes]:
        self._check()
        return _native.Chain(keys).to_list()

    def _check(self) -> None:
        self._check_process()
        if self._closed.is_set():
            raise StoreClosedError("the client is closed")

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise StoreClosedError("the client was made before a fork; only the parent can use it")

    def _run(self) -> None:
        while not self._closed.wait(_TICK_S) and ray.is_initialized():
            for part in (self._pins, self._client_stats, self._view):
                try:
                    part.tick()
                except Exception:
                    logger.exception("kvflash: a client's housekeeping failed")

    def _close_at_exit(self) -> None:
        with contextlib.suppress(Error):
            self.close()


_NO_BLOCKS = _native.Index()
