"""LMCache's L1 memory, as the store reads and writes it."""

import ctypes
import functools
import mmap
from typing import Any

from lmcache.v1.distributed.internal_api import L1MemoryDesc
from lmcache.v1.memory_management import MemoryObj

from kvflash.core.buffers import Block
from kvflash.core.units import KIB

_MAX_COPIED_BYTES = 128 * KIB


def bytes_of(memory: MemoryObj) -> Block:
    """The same bytes as `memory.byte_array`, which is several times slower to get."""
    nbytes, address = memory.get_size(), memory.data_ptr
    if not mmap.PAGESIZE <= nbytes <= _MAX_COPIED_BYTES:
        return _array_type(nbytes).from_address(address)
    # Small objects go faster through the store's own buffers, which are on huge pages. It uses
    # those for a block whose pieces are not whole pages, so split off one byte.
    return [_array_type(1).from_address(address), _array_type(nbytes - 1).from_address(address + 1)]


def ask_for_huge_pages(pool: L1MemoryDesc) -> None:
    """It affects only pages that are not faulted in yet, and the kernel may refuse.

    Each scattered 4 KiB page takes one DMA descriptor, and a drive's queue has few of them.
    """
    skipped = -pool.ptr % mmap.PAGESIZE
    if (length := (pool.size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        start = ctypes.c_void_p(pool.ptr + skipped)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


@functools.lru_cache(maxsize=1024)
def _array_type(nbytes: int) -> Any:
    return ctypes.c_ubyte * nbytes
