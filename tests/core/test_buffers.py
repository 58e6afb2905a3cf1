import itertools
import os
import random
from pathlib import Path

import google_crc32c
import numpy as np
import pytest

import kvflash
from kvflash import _native


def address(view):
    return np.frombuffer(view, np.uint8).ctypes.data


@pytest.mark.parametrize("size", [1, 4096, 100_001, 40 << 20])
def test_allocated_memory_is_aligned_writable_and_zeroed_even_when_reused(size):
    for _ in range(2):
        view = kvflash.allocate(size)
        assert (len(view), address(view) % 4096) == (size, 0)
        assert not np.frombuffer(view, np.uint8).any()
        view[-1] = 1
        del view


def test_live_buffers_never_overlap():
    rng, live = random.Random(1), []
    for _ in range(2000):
        live.append(kvflash.allocate(rng.randrange(1, 300_000)))
        if len(live) > 200:
            live.pop(rng.randrange(len(live)))
    live.sort(key=address)
    assert all(address(a) + len(a) <= address(b) for a, b in itertools.pairwise(live))


def test_impossible_allocation_is_a_memory_error():
    with pytest.raises(MemoryError):
        kvflash.allocate(1 << 60)


@pytest.mark.parametrize("kernel", _native.crc_kernels())
def test_each_checksum_kernel_agrees_with_the_library(kernel):
    number = _native.crc_kernels().index(kernel)
    data = random.Random(2).randbytes(1_100_000)
    large = [*range((128 << 10) - 1, (128 << 10) + 400, 13), 1 << 20]
    for size in [*range(0, 1100, 7), 12287, 12288, 12289, 65536, *large]:
        for start in (0, 3):
            part = data[start : start + size]
            view = memoryview(data)[start : start + size]
            assert _native.crc32c(view, number) == google_crc32c.value(part)


def test_memory_between_live_buffers_goes_back_to_the_system():
    def resident_mib():
        return (
            int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20
        )

    _native.trim_heap(0)
    before = resident_mib()
    kept = [kvflash.allocate(1 << 20) for _ in range(256)][::32]
    kept[0][0] = 1
    _native.trim_heap(0)
    assert resident_mib() - before < 64
    assert kept[0][0] == 1
