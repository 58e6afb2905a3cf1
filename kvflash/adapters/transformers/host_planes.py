"""Fills new planes in CPU memory, whose first page faults cost more than reading them does."""

import contextlib
import ctypes
import mmap
import threading
from collections.abc import Callable, Iterator

import torch

from kvflash.core.units import MIB
from kvflash.paged.layout import Layout

_MADV_POPULATE_WRITE = 23  # From Linux 5.14. Before that it fails, and the copies take the faults.
_MIN_PREFAULT_BYTES = 8 * MIB
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def is_plain_on_host(layout: Layout) -> bool:
    stored_whole = layout.codec is None and layout.layers is None and layout.heads is None
    return stored_whole and layout.device.type == "cpu"


def copier(
    layout: Layout, planes: list[torch.Tensor], first: int
) -> Callable[[torch.Tensor, range], None]:
    """A `decode` for `HostStager.read`, which fills the planes from block `first` on.

    `Layout.decode` checks and slices every plane for each batch, which is too slow for small ones,
    and its OpenMP threads would spin on the cores that the reads need.
    """
    targets, start = [], 0
    for plane, kind in zip(planes, layout.planes, strict=True):
        size = layout.block_tokens * kind.token_bytes
        shape = kind.heads, plane.shape[2] // layout.block_tokens, size // kind.heads
        by_head = plane.view(-1).view(torch.uint8).numpy().reshape(shape)
        targets.append((by_head.swapaxes(0, 1)[first:], slice(start, start + size)))
        start += size

    def copy(rows: torch.Tensor, batch: range) -> None:
        source = rows.numpy()
        for blocks, part in targets:
            target = blocks[batch.start : batch.stop]
            target[:] = source[:, part].reshape(target.shape)

    return copy


@contextlib.contextmanager
def prefaulting(planes: list[torch.Tensor]) -> Iterator[None]:
    """During the `with` block, a thread faults the planes' pages in. It changes no byte."""
    if sum(plane.nbytes for plane in planes) < _MIN_PREFAULT_BYTES:
        yield
        return
    pending = list(planes)

    def populate() -> None:
        with contextlib.suppress(IndexError):
            while True:
                plane = pending.pop()
                lead = plane.data_ptr() % mmap.PAGESIZE
                _madvise(plane.data_ptr() - lead, lead + plane.nbytes, _MADV_POPULATE_WRITE)

    thread = threading.Thread(target=populate, name="kvflash-prefault", daemon=True)
    thread.start()
    try:
        yield
    finally:
        pending.clear()  # After a miss, the rest would only take memory.
        thread.join()
