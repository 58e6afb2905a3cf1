"""Reads one long chain from one throttled loop device and from four. Needs root."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import kvflash

BLOCK_BYTES, BLOCKS, DRIVES = 1 << 20, 256, 4
CGROUPS = Path("/sys/fs/cgroup")


@contextlib.contextmanager
def raw_device(image: Path, size: int) -> Iterator[str]:
    with image.open("wb") as file:
        file.truncate(size)
    device = subprocess.check_output(["losetup", "--find", "--show", image], text=True).strip()
    try:
        subprocess.run([sys.executable, "-m", "kvflash", "format", device], check=True, stdout=2)
        yield device
    finally:
        subprocess.run(["losetup", "--detach", device], check=True)


@contextlib.contextmanager
def throttled(devices: list[str], bytes_per_s: int) -> Iterator[None]:
    """Moves this process into a cgroup of its own, of version 1 or 2, that limits reads."""
    version_1 = (CGROUPS / "blkio").is_dir()
    root = CGROUPS / "blkio" if version_1 else CGROUPS
    entries = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    controller = "blkio" if version_1 else ""
    home = root / next(path for _, names, path in entries if controller in names.split(","))[1:]
    group = (home if version_1 else root) / f"kvflash-drives-{os.getpid()}"
    group.mkdir()
    try:
        for device in devices:
            number = os.stat(device).st_rdev
            name = f"{os.major(number)}:{os.minor(number)}"
            if version_1:
                (group / "blkio.throttle.read_bps_device").write_text(f"{name} {bytes_per_s}")
            else:
                (group / "io.max").write_text(f"{name} rbps={bytes_per_s}")
        (group / "cgroup.procs").write_text(str(os.getpid()))
        yield
    finally:
        (home / "cgroup.procs").write_text(str(os.getpid()))
        group.rmdir()


def read_chain(store: kvflash.SyncStore, keys: list[bytes], block: bytes) -> float:
    began = time.perf_counter()
    found = store.get_prefix(keys)
    elapsed = time.perf_counter() - began
    if [bytes(view) == block for view in found] != [True] * len(keys):
        raise SystemExit(f"the chain did not come back whole: {store.stats()}")
    return len(keys) * len(block) / elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default="/var/tmp", help="where the images go (%(default)s)")
    parser.add_argument("--mb-per-s", type=int, default=50, help="of each device (%(default)s)")
    parser.add_argument("--rounds", type=int, default=3, help="the median counts (%(default)s)")
    args = parser.parse_args()
    if os.geteuid() != 0:
        raise SystemExit("loop devices and cgroups need root")
    keys, block = [os.urandom(32) for _ in range(BLOCKS)], os.urandom(BLOCK_BYTES)
    capacity = 2 * BLOCKS * BLOCK_BYTES
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=args.directory)))
        sizes = [capacity, *[capacity // DRIVES] * DRIVES]
        devices = [
            stack.enter_context(raw_device(directory / str(number), size))
            for number, size in enumerate(sizes)
        ]
        stack.enter_context(throttled(devices, args.mb_per_s * 10**6))
        stores = [stack.enter_context(kvflash.open_sync(d)) for d in (devices[:1], devices[1:])]
        for store in stores:
            store.put(keys, [block] * BLOCKS)
            store.flush()
        rounds = [[read_chain(store, keys, block) for store in stores] for _ in range(args.rounds)]
    one, four = (statistics.median(speeds) / 1e6 for speeds in zip(*rounds, strict=True))
    result = {"one_drive_mb_s": one, "four_drives_mb_s": four, "speed_up": four / one}
    print(json.dumps({name: round(value, 2) for name, value in result.items()}))


if __name__ == "__main__":
    main()
