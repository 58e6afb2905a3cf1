"""Moves batches of blocks between a cache, on any device, and host memory."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

import torch

import kvflash
from kvflash.core.units import MIB, PAGE_BYTES
from kvflash.paged.layout import Layout

BATCH_BYTES = 16 * MIB


def batches(layout: Layout, blocks: range) -> Iterator[range]:
    """Cuts `blocks` into runs of at most `BATCH_BYTES`, or of one block if that is larger."""
    step = max(1, BATCH_BYTES // layout.block_bytes)
    return (blocks[start : start + step] for start in range(0, len(blocks), step))


def make_shuttle(layout: Layout, blocks: int) -> "Shuttle":
    """Call it on the thread that runs the model, whose CUDA stream the copies must follow."""
    return (CudaShuttle if layout.device.type == "cuda" else Shuttle)(layout, blocks)


class Shuttle:
    """Host memory for one batch, out of `blocks` blocks to move. For one thread at a time."""

    def __init__(self, layout: Layout, blocks: int) -> None:
        self._layout = layout
        count = len(next(batches(layout, range(blocks))))
        # Each block starts on a page, so that the drive reads straight into it.
        stride = -(-layout.block_bytes // PAGE_BYTES) * PAGE_BYTES
        self._host = self._allocate(count * stride).view(count, stride)

    def buffers(self, count: int) -> list[memoryview]:
        """The first `count` blocks, for the store to read or to fill."""
        return [row[: self._layout.block_bytes].data for row in self._host.numpy()[:count]]

    def gather(self, planes: Iterable[torch.Tensor], blocks: range) -> None:
        """Fills the buffers from the planes, which the model may be extending meanwhile."""
        self._pack(planes, blocks, self._host[: len(blocks)])

    def scatter(self, planes: Iterable[torch.Tensor], blocks: range) -> None:
        """Fills the planes, from `Layout.empty`, from the buffers."""
        self._unpack(self._host[: len(blocks)], planes, blocks)

    def _pack(self, planes: Iterable[torch.Tensor], blocks: range, rows: torch.Tensor) -> None:
        self._layout.encode((self._layout.in_plane(plane, blocks) for plane in planes), rows)

    def _unpack(self, rows: torch.Tensor, planes: Iterable[torch.Tensor], blocks: range) -> None:
        self._layout.decode(rows, (self._layout.in_plane(plane, blocks) for plane in planes))

    def _allocate(self, nbytes: int) -> torch.Tensor:
        return torch.frombuffer(kvflash.allocate(nbytes), dtype=torch.uint8)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # torch keeps freed memory for each stream, so every new one would reserve another batch.
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class CudaShuttle(Shuttle):
    """Reorders a batch on the GPU, and moves it in one pinned copy, on a side stream."""

    def __init__(self, layout: Layout, blocks: int) -> None:
        super().__init__(layout, blocks)
        self._compute = torch.cuda.current_stream(layout.device)
        self._side = _side_stream(layout.device)

    def gather(self, planes: Iterable[torch.Tensor], blocks: range) -> None:
        host = self._host[: len(blocks)]
        with self._on_side_stream():
            rows = torch.empty_like(host, device=self._layout.device)
            self._pack(map(self._borrow, planes), blocks, rows)
            host.copy_(rows, non_blocking=True)

    def scatter(self, planes: Iterable[torch.Tensor], blocks: range) -> None:
        with self._on_side_stream():
            # The planes may lie in recycled memory that queued kernels still use.
            self._side.wait_stream(self._compute)
            rows = self._host[: len(blocks)].to(self._layout.device, non_blocking=True)
            self._unpack(rows, planes, blocks)

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        # A thread starts on GPU 0, and leaving `torch.cuda.stream` selects the earlier device in a
        # way that makes a CUDA context on it. Leaving `torch.cuda.device` makes none.
        with torch.cuda.device(self._layout.device), torch.cuda.stream(self._side):
            yield
            self._side.synchronize()

    def _borrow(self, plane: torch.Tensor) -> torch.Tensor:
        # Every step replaces the plane: its kernel may still be queued, and the next step frees it.
        self._side.wait_stream(self._compute)
        plane.record_stream(self._side)
        return plane

    def _allocate(self, nbytes: int) -> torch.Tensor:
        with torch.cuda.device(self._layout.device):  # Pinning needs a context on some GPU.
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
