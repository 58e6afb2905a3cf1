"""What labels and names cost in memory and bandwidth, and how a purge bears on reads."""

import argparse
import hashlib
import multiprocessing
import os
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import kvflash

BLOCKS, BATCH, TENANTS = 1_000_000, 1000, 10
MIB = 1 << 20


def keys(start: int, count: int) -> list[bytes]:
    return [number.to_bytes(32) for number in range(start, start + count)]


def labels(tenant: int) -> dict[str, str]:
    return {"tenant": f"tenant-{tenant}", "model": "org/model-8b-instruct", "engine": "vllm"}


def fill(path: Path, labelled: bool, named: bool) -> None:
    block = kvflash.allocate(4096)
    with kvflash.open_sync(path, "6GiB") as store:
        for batch in range(BLOCKS // BATCH):
            chain = keys(batch * BATCH, BATCH)
            # As vLLM's: a hash, and the number of a group of layers.
            names = [hashlib.sha256(key).digest() + bytes(4) for key in chain] if named else None
            tags = labels(batch % TENANTS) if labelled else None
            store.submit_put(chain, [block] * BATCH, labels=tags, names=names).result()


def resident_bytes_of_open(path: Path) -> int:
    def resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    before = resident()
    with kvflash.open_sync(path) as store:
        assert len(store) == BLOCKS
        time.sleep(3)  # The store gives back its buffers.
        return resident() - before


def bytes_a_block(path: Path) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(resident_bytes_of_open, path).result() / BLOCKS


def read_latencies(store: kvflash.SyncStore, beside: Callable[[], object]) -> list[float]:
    """Of blocks of the last tenant, who is never purged."""
    buffer, latencies, rng = kvflash.allocate(4096), [], random.Random(0)
    (thread := threading.Thread(target=beside)).start()
    while thread.is_alive():
        batch = rng.randrange(BLOCKS // BATCH // TENANTS) * TENANTS + TENANTS - 1
        chain = keys(batch * BATCH + rng.randrange(BATCH), 1)
        began = time.perf_counter()
        assert store.get_into(chain, [buffer]) == [True]
        latencies.append(time.perf_counter() - began)
    return latencies


def measure_purge(path: Path) -> None:
    idle, beside, times = [], [], []
    with kvflash.open_sync(path) as store:

        def purge() -> None:
            began = time.perf_counter()
            assert store.purge({"tenant": f"tenant-{len(times)}"}).blocks == BLOCKS // TENANTS
            times.append(time.perf_counter() - began)

        for _ in range(5):
            idle += read_latencies(store, lambda: time.sleep(0.5))
            beside += read_latencies(store, purge)
    before, during = (statistics.quantiles(each, n=100)[98] * 1e6 for each in (idle, beside))
    print(f"purge of 100,000 blocks: {times[0]:.2f} s of a million, at most {max(times):.2f} s")
    print(f"p99 of a read: {during:.0f} us beside it, {before:.0f} us idle, {during / before:.2f}x")


def measure_bandwidth(directory: Path, block_bytes: int, rounds: int) -> None:
    """Labelled and unlabelled take turns, 256 MiB at a time, since the drive's speed drifts."""
    batch = [kvflash.allocate(block_bytes) for _ in range(16 * MIB // block_bytes)]
    for buffer in batch:
        buffer[:] = os.urandom(block_bytes)
    seconds = {(call, tagged): [] for call in ("put", "get") for tagged in (False, True)}
    with kvflash.open_sync(directory, "2GiB") as store:
        for turn in range(2 * rounds):
            tagged = turn % 4 in (1, 2)
            chains = [keys((16 * turn + n) * len(batch), len(batch)) for n in range(16)]
            began = time.perf_counter()
            for chain in chains:
                store.put(chain, batch, labels=labels(turn % TENANTS) if tagged else None)
            store.flush()
            seconds["put", tagged].append((written := time.perf_counter()) - began)
            assert all(all(store.get_into(chain, batch)) for chain in chains)
            seconds["get", tagged].append(time.perf_counter() - written)
    for call in ("put", "get"):
        plain, labelled = (statistics.median(seconds[call, each]) for each in (False, True))
        print(f"{call} of {block_bytes >> 10} KiB blocks: {plain / labelled:.3f} of unlabelled")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default=".")
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    memory = []
    for labelled, named in [(False, False), (True, False), (True, True)]:
        with tempfile.TemporaryDirectory(dir=args.directory) as directory:
            fill(Path(directory), labelled, named)
            memory.append(bytes_a_block(Path(directory)))
            if named:
                measure_purge(Path(directory))
    print(
        f"memory: {memory[0]:.1f} bytes a block, {memory[1] - memory[0]:.1f} more for labels, "
        f"and {memory[2] - memory[1]:.1f} more for a name"
    )
    for block_bytes in (64 << 10, MIB):
        with tempfile.TemporaryDirectory(dir=args.directory) as directory:
            measure_bandwidth(Path(directory), block_bytes, args.rounds)


if __name__ == "__main__":
    main()
