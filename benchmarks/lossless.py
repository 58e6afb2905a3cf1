"""Lossless compression in a real store, against the same store without it. The two take turns.

full       the blocks that a full store holds
disk       writes (to the end of a flush) and reads, on the drive of --directory
throttled  the same on a loop device that a cgroup slows down; it needs root
random     space and speed with random bytes
"""

import argparse
import collections
import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import drives
from real_kv import MODELS, real_kv

import kvflash
from kvflash.core.units import MIB, format_size, parse_size

IN_FLIGHT_BYTES, CALL_BYTES = 128 * MIB, 32 * MIB
THROTTLED_BYTES_PER_S = 100_000_000


def cut(data: bytes, block_bytes: int, total_bytes: int) -> list[memoryview]:
    """Blocks on huge pages, which go round the data if it is too short."""
    memory = kvflash.allocate(total_bytes)
    for at in range(0, total_bytes, len(data)):
        memory[at : at + len(data)] = data[: total_bytes - at]
    return [memory[at : at + block_bytes] for at in range(0, total_bytes, block_bytes)]


def held(directory: Path, blocks: list[memoryview], compress: bool) -> int:
    """After twice its capacity has been put."""
    with (
        tempfile.TemporaryDirectory(dir=directory) as path,
        kvflash.open_sync(path, 512 * MIB, compress=compress) as store,
    ):
        for number in range(1024 * MIB // len(blocks[0])):
            store.put([os.urandom(32)], [blocks[number % len(blocks)]])
        store.flush()
        return len(store)


def stream(
    submit: Callable[[list[bytes], list[memoryview]], Future[Any]],
    keys: list[bytes],
    buffers: list[memoryview],
) -> list[Any]:
    """Has as many calls in flight as the buffers allow."""
    count, results = max(1, CALL_BYTES // len(buffers[0])), []
    running: collections.deque[Future[Any]] = collections.deque()
    for at in range(0, len(keys), count):
        if len(running) * count >= len(buffers):
            results += running.popleft().result()
        running.append(submit(keys[at : at + count], buffers[at % len(buffers) :][:count]))
    return results + [each for future in running for each in future.result()]


def measure(
    store: kvflash.SyncStore, blocks: list[memoryview], buffers: list[memoryview], nbytes: int
) -> dict[str, float]:
    """Bytes a second, as put, and CPU seconds for each GB."""
    keys = [os.urandom(32) for _ in range(nbytes // len(blocks[0]))]
    for buffer in buffers:
        buffer[:8] = bytes(8)
    began, cpu_began = time.perf_counter(), time.process_time()
    statuses = stream(store.submit_put, keys, blocks)
    store.flush()
    written, cpu_written = time.perf_counter(), time.process_time()
    hits = stream(store.submit_get_into, keys, buffers)
    read, cpu_read = time.perf_counter(), time.process_time()
    same = all(bytes(a) == bytes(b) for a, b in zip(blocks, buffers, strict=True))
    if set(statuses) != {kvflash.PutStatus.STORED} or not all(hits) or not same:
        raise SystemExit(f"the blocks did not come back whole: {store.stats()}")
    store.delete(keys)
    store.flush()
    return {
        "write": nbytes / (written - began),
        "read": nbytes / (read - written),
        "write CPU": (cpu_written - cpu_began) / nbytes * 1e9,
        "read CPU": (cpu_read - cpu_written) / nbytes * 1e9,
    }


def compare(
    paths: list[Any], data: bytes, block_bytes: int, nbytes: int, args: argparse.Namespace
) -> str:
    """Each round has both on the same pages, since a drive's speed depends on the place."""
    blocks = cut(data, block_bytes, min(nbytes, IN_FLIGHT_BYTES))
    buffers = cut(bytes(MIB), block_bytes, min(nbytes, IN_FLIGHT_BYTES))
    runs: dict[bool, list[dict[str, float]]] = {False: [], True: []}
    for number in range(-1, args.rounds):  # The first touches the pages and the memory.
        for compress in [False] if number < 0 else sorted(runs, reverse=bool(number % 2)):
            with kvflash.open_sync(paths, compress=compress, shared=args.shared) as store:
                result = measure(store, blocks, buffers, nbytes)
            runs[compress] += [result] * (number >= 0)
    parts = []
    for name in ("write", "read"):
        plain, compressed = (statistics.median(run[name] for run in runs[on]) for on in runs)
        cpu = (statistics.median(run[f"{name} CPU"] for run in runs[on]) for on in runs)
        parts.append(
            f"{name} {compressed / plain:.2f} times ({plain / 1e9:.3f} to {compressed / 1e9:.3f} "
            "GB/s; CPU {:.2f} to {:.2f} s/GB)".format(*cpu)
        )
    return ", ".join(parts)


def run(row: str, data: bytes, block_bytes: int, directory: Path, args: argparse.Namespace) -> str:
    parts = []
    if row in ("full", "random") and block_bytes <= 4 * MIB:
        blocks = cut(data, block_bytes, len(data) // block_bytes * block_bytes)
        plain, compressed = (held(directory, blocks, compress) for compress in (False, True))
        parts.append(f"holds {compressed / plain:.3f} times ({plain} to {compressed} blocks)")
    if row in ("disk", "random"):
        with tempfile.TemporaryDirectory(dir=directory) as path:
            kvflash.open_sync(path, args.size * 3 // 2).close()
            parts.append(compare([path], data, block_bytes, args.size, args))
    if row == "throttled":
        with contextlib.ExitStack() as stack:
            device = stack.enter_context(drives.raw_device(directory / "image", 512 * MIB))
            stack.enter_context(
                drives.throttled(
                    [device], "bps", dict.fromkeys(["read", "write"], THROTTLED_BYTES_PER_S)
                )
            )
            parts.append(compare([device], data, block_bytes, 128 * MIB, args))
    return ", ".join(parts)


def main() -> None:
    rows = ["full", "disk", "throttled", "random"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--rows", nargs="+", choices=rows, default=rows)
    add("--models", nargs="+", default=MODELS)
    add("--blocks", nargs="+", default=["256KiB", "2MiB", "32MiB"], help="powers of two")
    add("--size", type=lambda text: parse_size(text, "size"), default="1GiB", help="of a round")
    add("--rounds", type=int, default=5, help="the median counts (%(default)s)")
    add("--shared", action="store_true", help="time a shared store")
    add("--directory", default="/var/tmp")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.directory) as directory:
        for row in args.rows:
            for name in ["bytes"] if row == "random" else args.models:
                data = os.urandom(32 * MIB) if row == "random" else real_kv(name)
                for block_bytes in (parse_size(each, "blocks") for each in args.blocks):
                    if result := run(row, data, block_bytes, Path(directory), args):
                        print(f"{row}, {name}, {format_size(block_bytes)}: {result}", flush=True)


if __name__ == "__main__":
    main()
