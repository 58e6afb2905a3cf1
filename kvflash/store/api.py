"""The public faces of a store: `Store` for asyncio, `SyncStore` for threads.

`keys` is always a chain, or part of one, in order. docs/api.md has the contract of each call.
"""

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Self

from kvflash._native import Chain
from kvflash.core.buffers import Block
from kvflash.core.errors import StoreClosedError
from kvflash.core.stats import PutStatus, Stats
from kvflash.io.waiting import BlockingWaiter, LoopWaiter, run_blocking
from kvflash.store.local import LocalStore

Keys = Iterable[bytes]


class _Front:
    """The calls that never wait. Any thread may make them."""

    def __init__(self, engine: LocalStore) -> None:
        self._engine = engine

    def __len__(self) -> int:
        return len(self._engine)

    def __bool__(self) -> bool:
        return True  # Or `if store:` would skip an empty one.

    def __contains__(self, key: bytes) -> bool:
        return self._engine.contains(key)

    def put_nowait(self, keys: Keys, blocks: Iterable[Block], start: int = 0) -> list[PutStatus]:
        """Like `put`, but copies on this thread; what does not fit staging is dropped."""
        return self._engine.put_nowait(keys, blocks, start)

    def sizes(self, keys: Keys) -> list[int | None]:
        """The bytes of each block, or None if it is absent."""
        return self._engine.sizes(Chain(keys))

    def touch(self, keys: Keys) -> None:
        """Marks the blocks as used."""
        self._engine.touch(Chain(keys))

    def pin(self, keys: Keys) -> contextlib.AbstractContextManager[None]:
        """Keeps the blocks from eviction, also those that are put meanwhile. Pins nest."""
        return self._engine.pin(Chain(keys))

    def stats(self) -> Stats:
        """Works on a closed store too."""
        return self._engine.stats()


class Store(_Front):
    """A store for asyncio. `kvflash.open` makes one."""

    def __init__(self, engine: LocalStore) -> None:
        super().__init__(engine)
        self._loop_waiter: LoopWaiter | None = None
        self._prefetches: set[asyncio.Task[int]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def put(self, keys: Keys, blocks: Iterable[Block], start: int = 0) -> list[PutStatus]:
        """Stores the blocks of `keys[start:]`, and returns once their buffers may be reused."""
        return await self._engine.put(keys, blocks, start, self._waiter())

    async def match(self, keys: Keys) -> int:
        """How many leading keys are present. It does no I/O and does not count as use."""
        return self._engine.match(Chain(keys))

    async def get(self, keys: Keys) -> list[memoryview | None]:
        """Each block, in memory that the caller now owns, or None."""
        return await self._engine.get(Chain(keys), self._waiter())

    async def get_prefix(self, keys: Keys) -> list[memoryview]:
        """The blocks of the longest leading run that reads back whole."""
        return await self._engine.get_prefix(Chain(keys), self._waiter())

    async def get_into(self, keys: Keys, buffers: Iterable[Block]) -> list[bool]:
        """Reads into buffers of the blocks' sizes. After False, a buffer holds anything."""
        return await self._engine.get_into(Chain(keys), buffers, self._waiter())

    def prefetch(self, keys: Keys) -> asyncio.Task[int]:
        """Starts to read blocks into the RAM tier.

        Awaiting the task is optional; it gives how many leading keys are then in RAM.
        """
        chain, waiter = Chain(keys), self._waiter()

        async def warm() -> int:
            with contextlib.suppress(StoreClosedError):  # Before the task began.
                return await self._engine.prefetch(chain, waiter)
            return 0

        self._prefetches.add(task := asyncio.create_task(warm()))
        task.add_done_callback(self._prefetches.discard)
        return task

    async def delete(self, keys: Keys) -> None:
        """Removes the blocks that are present, pinned or not."""
        self._engine.delete(Chain(keys))

    async def flush(self) -> None:
        """Makes all earlier puts and deletions durable, or raises `DriveError`."""
        await self._engine.flush(self._waiter())

    async def close(self) -> None:
        """Flushes, and releases everything even if that fails. Closing again does nothing."""
        self._engine.begin_close()
        self._detach()
        waiter = LoopWaiter(asyncio.get_running_loop())
        try:
            await self._engine.close(waiter)
        finally:
            waiter.detach()

    def _waiter(self) -> LoopWaiter:
        self._engine.lifetime.check()
        loop, waiter = asyncio.get_running_loop(), self._loop_waiter
        if waiter is None or waiter.loop is not loop:
            self._detach()
            waiter = self._loop_waiter = LoopWaiter(loop)
        return waiter

    def _detach(self) -> None:
        waiter, self._loop_waiter = self._loop_waiter, None
        if waiter is not None:
            with contextlib.suppress(RuntimeError):  # Its loop is closed.
                waiter.loop.call_soon_threadsafe(waiter.detach)


class SyncStore(_Front):
    """The calls of `Store`, blocking. `kvflash.open_sync` makes one. Any thread may call it."""

    _waiter = BlockingWaiter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def put(self, keys: Keys, blocks: Iterable[Block], start: int = 0) -> list[PutStatus]:
        return run_blocking(self._engine.put(keys, blocks, start, self._waiter))

    def match(self, keys: Keys) -> int:
        return self._engine.match(Chain(keys))

    def get(self, keys: Keys) -> list[memoryview | None]:
        return run_blocking(self._engine.get(Chain(keys), self._waiter))

    def get_prefix(self, keys: Keys) -> list[memoryview]:
        return run_blocking(self._engine.get_prefix(Chain(keys), self._waiter))

    def get_into(self, keys: Keys, buffers: Iterable[Block]) -> list[bool]:
        return run_blocking(self._engine.get_into(Chain(keys), buffers, self._waiter))

    def prefetch(self, keys: Keys) -> int:
        return run_blocking(self._engine.prefetch(Chain(keys), self._waiter))

    def delete(self, keys: Keys) -> None:
        self._engine.delete(Chain(keys))

    def flush(self) -> None:
        run_blocking(self._engine.flush(self._waiter))

    def close(self) -> None:
        run_blocking(self._engine.close(self._waiter))
