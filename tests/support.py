"""Keys and blocks that can be made again from a number, and other things that tests share."""

import contextlib
import hashlib
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest

KIB, MIB = 1 << 10, 1 << 20
# For what must happen. A loaded machine may take 20 s to restart a Ray actor, and Ray waits 60 s
# for a worker that fails to start before it tries another.
PATIENCE_S = 120
ROOT = Path(__file__).parent.parent
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount")


def key(number):
    return hashlib.sha256(str(number).encode()).digest()


def keys(*bounds):
    return [key(number) for number in range(*bounds)]


def block(key, size):
    return np.random.default_rng(int.from_bytes(key[:8])).bytes(size)


def blocks(keys, size):
    return [block(key, size) for key in keys]


def kv_block(key, size):
    """Normally distributed values in bfloat16, which compress as KV does."""
    values = np.random.default_rng(int.from_bytes(key[:8])).standard_normal(size // 2 + 1, "f4")
    return values.view(np.uint16)[1::2].tobytes()[:size]


def log_file(path):
    return path / "kvflash.log"


@contextlib.contextmanager
def unplugged(*paths):
    """These drives are away meanwhile. Leaving one out of a list is not enough for that."""
    with contextlib.ExitStack() as plug_in:
        for path in paths:
            if path.exists():
                plug_in.callback(path.rename(f"{path}.unplugged").rename, path)
        yield


def disk_bytes(path):
    return sum(max(f.stat().st_blocks * 512, f.stat().st_size) for f in (path, *path.iterdir()))


def flip_bit(file, offset):
    with open(file, "r+b") as handle:
        (byte,) = os.pread(handle.fileno(), 1, offset)
        os.pwrite(handle.fileno(), bytes([byte ^ 1]), offset)


def corrupt_block(path, payload, at=0):
    offset = log_file(path).read_bytes().index(payload[:64])
    flip_bit(log_file(path), offset + at)


def eventually(condition, patience_s=PATIENCE_S):
    give_up = time.monotonic() + patience_s
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.01)


def idle(for_s, folder):
    """Sleeps for `for_s`, plus the time for which the CPU or `folder`'s disk stalls."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        for _ in range(round(for_s * 10)):
            time.sleep(0.1)
            file.write(b"x")
            os.fsync(file.fileno())


def python_command(source, *arguments):
    preamble = (
        f"import os, sys; sys.path.append({str(ROOT)!r})\n"
        "import kvflash\nfrom tests.support import *\n"
    )
    return [sys.executable, "-c", preamble + textwrap.dedent(source), *map(str, arguments)]


def run_python(source, *arguments, returncode=0):
    """Runs `source` in a new process, in which kvflash and this module are imported."""
    done = subprocess.run(
        python_command(source, *arguments), capture_output=True, text=True, timeout=PATIENCE_S
    )
    assert done.returncode == returncode, done.stderr
    return done


@contextlib.contextmanager
def mounted(point, *arguments):
    point.mkdir(exist_ok=True)
    done = subprocess.run(["mount", *map(str, arguments), point], capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"cannot mount here: {done.stderr.strip()}")
    try:
        yield point
    finally:
        if subprocess.run(["umount", point], capture_output=True).returncode:
            subprocess.run(["umount", "--lazy", point], check=True)


class Clock:
    def __init__(self):
        self.now = 1e9

    def __call__(self):
        return self.now


def fill(store, numbers, size=64 * KIB):
    """Puts each block as a chain of its own."""
    for number in numbers:
        (status,) = store.put([key(number)], [block(key(number), size)])
        assert status.value == "stored"
    store.flush()


def readable(store, numbers, size=64 * KIB):
    """Those of the blocks that hit. Any that has wrong bytes fails the test."""
    numbers = list(numbers)
    found = dict(zip(numbers, store.get(map(key, numbers)), strict=True))
    assert all(view in (None, block(key(n), size)) for n, view in found.items())
    return [number for number, view in found.items() if view is not None]
