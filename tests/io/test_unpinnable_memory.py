"""Aligned memory that the kernel cannot pin for O_DIRECT, as some accelerators' host memory is."""

import ctypes
import mmap
import os

import pytest

import kvflash
from tests.support import KIB, MIB, key, keys, kv_block

MEMFD_SECRET = 447
# Several in one request, one with a tail that is no whole page, and one cut into requests.
SIZES = [4 * KIB, 64 * KIB, 12 * KIB + 100, MIB + 512 * KIB]


@pytest.fixture
def buffers():
    """One of each size, after an ordinary one, so that a request fails part of the way through."""
    if (fd := ctypes.CDLL(None).syscall(MEMFD_SECRET, 0)) < 0:
        pytest.skip("this kernel has no memfd_secret")
    os.ftruncate(fd, 2 * MIB)
    memory = memoryview(mmap.mmap(fd, 2 * MIB))
    os.close(fd)
    secret = [memory[128 * KIB * n :][:size] for n, size in enumerate(SIZES)]
    return [memoryview(mmap.mmap(-1, 8 * KIB)), *secret]


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_it_is_written_and_read_through_a_copy(open_sync, buffers, shared, compress):
    chain = keys(len(buffers))
    payloads = [kv_block(key(n), len(buffer)) for n, buffer in enumerate(buffers)]
    for buffer, payload in zip(buffers, payloads, strict=True):
        buffer[:] = payload
    with open_sync("32MiB", shared=shared, compress=compress) as store:
        assert set(store.submit_put(chain, buffers).result()) == {kvflash.PutStatus.STORED}
        store.flush()
        assert list(map(bytes, store.get(chain))) == payloads
        for buffer in buffers:
            buffer[:] = bytes(len(buffer))
        assert all(store.get_into(chain, buffers))
        assert list(map(bytes, buffers)) == payloads
        stats = store.stats()
    assert (stats.failed_drives, stats.read_errors, stats.write_errors) == (0, 0, 0)
