"""kvflash under test, through its public API."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kvflash
from kvflash.bench.driver import drive, drop_page_cache, fill
from kvflash.bench.job import Job, Result, scratch
from kvflash.core.units import MIB, whole_pages


def keys_of(numbers: Iterable[int]) -> list[bytes]:
    return [number.to_bytes(32, "little") for number in numbers]


class StoreTarget:
    """The store checks every byte that it reads against the checksum of what was written."""

    store: kvflash.Store

    def __init__(
        self, paths: list[Path], capacity_bytes: int, ioengine: str, compress: bool = False
    ) -> None:
        self.paths = paths
        self._capacity_bytes = capacity_bytes
        self._ioengine = ioengine
        self._compress = compress

    async def open(self) -> None:
        """Cannot be interrupted: the caller would remove the directory under an opening store."""

        async def open_store() -> None:
            self.store = await kvflash.open(
                self.paths, self._capacity_bytes, ioengine=self._ioengine, compress=self._compress
            )

        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: asyncio.run(open_store())).result()

    async def write(self, numbers: list[int], buffers: list[memoryview]) -> int:
        return (await self.store.put(keys_of(numbers), buffers)).count(kvflash.PutStatus.STORED)

    async def read(self, numbers: list[int], buffers: list[memoryview]) -> list[bool]:
        return await self.store.get_into(keys_of(numbers), buffers)

    async def flush(self) -> None:
        await self.store.flush()

    async def drop_caches(self) -> None:
        await self.store.close()
        drop_page_cache(*self.paths)  # In case the file system refuses O_DIRECT.
        await self.open()


def capacity_for(job: Job) -> int:
    """Room for all that one pass writes, so that nothing is evicted."""
    written = job.numjobs * job.blocks * whole_pages(job.block_bytes)
    passes = 2 if job.rw == "randrw" else 1
    min_bytes = len(job.directories) * max(64 * MIB, 8 * job.block_bytes)
    return max(min_bytes, passes * written * 5 // 4)


@contextlib.asynccontextmanager
async def store_for(job: Job) -> AsyncIterator[StoreTarget]:
    """A new store, which is removed afterwards."""
    with scratch(job.directories) as paths:
        target = StoreTarget(paths, capacity_for(job), job.ioengine, job.compress)
        try:
            await target.open()
            yield target
        finally:
            if hasattr(target, "store"):
                await target.store.close()


async def measure(job: Job, target: StoreTarget) -> Result:
    if job.rw != "write":
        await fill(job, target)
    # Unless pinned, the blocks to be read would be evicted by a long run's writes.
    pinned = range(job.numjobs * job.blocks) if job.rw == "randrw" and job.time_based else ()
    with target.store.pin(keys_of(pinned)):
        return await drive(job, target)


def run_store(job: Job) -> Result:
    async def run() -> Result:
        async with store_for(job) as target:
            result = await measure(job, target)
            stats = target.store.stats()
        result.ioengine, result.direct = stats.ioengine, stats.direct_io
        return result

    return asyncio.run(run())
