"""Runs a job against anything that stores numbered blocks asynchronously."""

import asyncio
import dataclasses
import os
import time
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

import kvflash
from kvflash.bench.job import Job, Result
from kvflash.bench.noise import fill_with_bfloat16
from kvflash.core.errors import Error
from kvflash.core.units import MIB, whole_pages

_CALLS_IN_FLIGHT = (4, 3, 2, 5, 7)  # A job uses the first that divides its iodepth.
_NO_NUMBER = 2**64 - 1
_FILL_BYTES = 32 * MIB


class Target(Protocol):
    async def write(self, numbers: list[int], buffers: list[memoryview]) -> int:
        """Returns how many blocks were stored."""

    async def read(self, numbers: list[int], buffers: list[memoryview]) -> list[bool]: ...

    async def flush(self) -> None: ...

    async def drop_caches(self) -> None:
        """Makes the next reads come from the drive."""


class Buffers:
    """Random blocks on huge pages, each stamped with its number at both ends."""

    def __init__(self, count: int, block_bytes: int, bfloat16: bool = False) -> None:
        """With `bfloat16`, they hold normally distributed values, which compress as KV does."""
        stride = whole_pages(block_bytes)
        memory = kvflash.allocate(count * stride)
        words = np.frombuffer(memory, np.uint64).reshape(count, -1)
        if bfloat16:
            fill_with_bfloat16(words)
        else:
            for row in words:
                row[:] = np.random.SFC64().random_raw(len(row))
        self.views = [memory[i * stride :][:block_bytes] for i in range(count)]
        self._heads, self._tails = words[:, 0], words[:, block_bytes // 8 - 1]

    def stamp(self, numbers: list[int]) -> list[memoryview]:
        count = len(numbers)
        self._heads[:count] = self._tails[:count] = numbers
        return self.views[:count]

    def clear_stamps(self, count: int) -> list[memoryview]:
        """Otherwise a read that moved no data could pass on the stamps of an earlier read."""
        self._heads[:count] = self._tails[:count] = _NO_NUMBER
        return self.views[:count]

    def count_valid(self, numbers: list[int], hits: list[bool]) -> int:
        count = len(numbers)
        heads, tails = self._heads[:count].tolist(), self._tails[:count].tolist()
        if heads == numbers == tails and all(hits):
            return count
        stamps = zip(hits, heads, tails, numbers, strict=True)
        return sum(hit and head == tail == number for hit, head, tail, number in stamps)


async def drive(job: Job, target: Target) -> Result:
    """Measures a job, its final flush included. If the job reads, call `fill` first."""
    calls = next(n for n in (*_CALLS_IN_FLIGHT, job.iodepth) if job.iodepth % n == 0)
    batch = job.iodepth // calls
    schedules = [job.schedule(number, batch) for number in range(job.numjobs)]
    workers = [
        (each, Buffers(batch, job.block_bytes, job.compress))
        for each in schedules
        for _ in range(calls)
    ]
    result = Result(job.block_bytes)
    with result.timing(job) as stop_ns:
        await _run_all([_run_worker(target, *worker, result, stop_ns) for worker in workers])
        if result.write.blocks:
            await target.flush()
    return result


async def fill(job: Job, target: Target) -> None:
    """Writes the blocks that the job will read, and drops the caches."""
    batch = max(1, min(_FILL_BYTES // 2 // job.block_bytes, 256))
    whole = dataclasses.replace(job, rw="read", time_based=False)
    writes = (
        (False, numbers) for n in range(job.numjobs) for _, numbers in whole.schedule(n, batch)
    )
    workers = [Buffers(batch, job.block_bytes, job.compress) for _ in range(2)]
    result = Result(job.block_bytes)
    await _run_all(
        [_run_worker(target, writes, worker, result, float("inf")) for worker in workers]
    )
    if result.errors:
        raise Error(f"{result.errors} of the blocks to be read could not be written")
    await target.flush()
    await target.drop_caches()


def drop_page_cache(*folders: Path) -> None:
    for path in (path for folder in folders for path in folder.iterdir()):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def _run_all(workers: list[Coroutine[Any, Any, None]]) -> None:
    """If one fails, cancels the others, waits for them, and raises its exception."""
    try:
        async with asyncio.TaskGroup() as group:
            for worker in workers:
                group.create_task(worker)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def _run_worker(
    target: Target,
    schedule: Iterator[tuple[bool, list[int]]],
    buffers: Buffers,
    result: Result,
    stop_ns: float,
) -> None:
    for reads, numbers in schedule:
        began_ns = time.perf_counter_ns()
        if reads:
            hits = await target.read(numbers, buffers.clear_stamps(len(numbers)))
            result.read.add(done := buffers.count_valid(numbers, hits), began_ns)
        else:
            result.write.add(done := await target.write(numbers, buffers.stamp(numbers)), began_ns)
        result.errors += len(numbers) - done
        if time.perf_counter_ns() > stop_ns:
            return
