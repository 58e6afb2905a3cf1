"""Reads and writes 1 MiB blocks through the public API, interleaved with fio on the same drive."""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import kvflash

BLOCK_BYTES, TOTAL_BYTES, BATCH, JOBS = 1 << 20, 2 << 30, 8, 4


async def run_kvflash(directory: Path) -> tuple[float, float]:
    keys = [os.urandom(32) for _ in range(TOTAL_BYTES // BLOCK_BYTES)]
    buffers = [[kvflash.allocate(BLOCK_BYTES) for _ in range(BATCH)] for _ in range(JOBS)]
    for buffer in (buffer for job in buffers for buffer in job):
        buffer[:] = os.urandom(BLOCK_BYTES)

    async def sweep(call: Callable[..., Awaitable[object]]) -> None:
        starts = iter(range(0, len(keys), BATCH))

        async def job(own: list[memoryview]) -> None:
            for start in starts:
                await call(keys[start : start + BATCH], own)

        await asyncio.gather(*map(job, buffers))

    async with kvflash.open(directory, TOTAL_BYTES * 5 // 4) as store:
        began = time.perf_counter()
        await sweep(store.put)
        await store.flush()
        written = time.perf_counter()
        await sweep(store.get_into)
        read = time.perf_counter()
        if not store.stats().written_bytes == store.stats().read_bytes == TOTAL_BYTES:
            raise SystemExit(f"not all blocks went to the drive and back: {store.stats()}")
    return TOTAL_BYTES / (written - began), TOTAL_BYTES / (read - written)


def run_fio(directory: Path) -> tuple[float, float]:
    def bandwidth(rw: str) -> float:
        options = f"--name=f --rw={rw} --bs={BLOCK_BYTES} --size={TOTAL_BYTES} --direct=1"
        options += f" --ioengine=io_uring --iodepth={BATCH * JOBS} --end_fsync=1"
        output = subprocess.check_output(
            ["fio", *options.split(), "--output-format=json"],
            cwd=directory,
            env=os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"},
        )
        return float(json.loads(output)["jobs"][0][rw]["bw_bytes"])

    return bandwidth("write"), bandwidth("read")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default=".")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    ours, fio = [], []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory(dir=args.directory) as directory:
            ours.append(asyncio.run(run_kvflash(Path(directory))))
        with tempfile.TemporaryDirectory(dir=args.directory) as directory:
            fio.append(run_fio(Path(directory)))
    for column, name in enumerate(("write", "read")):
        a, b = (statistics.median(run[column] for run in runs) for runs in (ours, fio))
        print(f"{name}: kvflash {a / 1e9:.2f} GB/s, fio {b / 1e9:.2f} GB/s, ratio {a / b:.2f}")


if __name__ == "__main__":
    main()
