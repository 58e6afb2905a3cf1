"""Writes a store ten times over, and reports what it then holds, on disk and in memory."""

import argparse
import os
import tempfile
from pathlib import Path

import kvflash

CAPACITY_BYTES, PASSES = 4 << 30, 10


def resident_mib() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20


def measure(directory: Path, block_bytes: int) -> str:
    batch = [kvflash.allocate(block_bytes) for _ in range(max(1, (16 << 20) // block_bytes))]
    for buffer in batch:
        buffer[:] = os.urandom(block_bytes)
    batches = CAPACITY_BYTES // (block_bytes * len(batch))

    def keys(number: int) -> list[bytes]:
        return [(number * len(batch) + i).to_bytes(32) for i in range(len(batch))]

    with kvflash.open_sync(directory, CAPACITY_BYTES) as store:
        memory = []
        for start in range(0, PASSES * batches, batches):
            for number in range(start, start + batches):
                store.put(keys(number), batch)
            store.flush()
            memory.append(resident_mib())
        hits = sum(sum(store.get_into(keys(n), batch)) for n in range(PASSES * batches))
        on_disk = sum(file.stat().st_blocks * 512 for file in directory.iterdir())
        return (
            f"{block_bytes:>8} B blocks: {hits * block_bytes / CAPACITY_BYTES:.1%} readable, "
            f"{on_disk / CAPACITY_BYTES:.2%} on disk, write amplification "
            f"{store.stats().write_amplification:.3f}, {memory[1]} MiB resident after the second "
            f"pass and {memory[-1]} MiB after the last"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default=".")
    args = parser.parse_args()
    for block_bytes in (64 << 10, 1 << 20, 256 * 23040):  # The last is 256 tokens of SmolLM2.
        with tempfile.TemporaryDirectory(dir=args.directory) as directory:
            print(measure(Path(directory), block_bytes), flush=True)


if __name__ == "__main__":
    main()
