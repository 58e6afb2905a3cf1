"""Host memory between a device and a store, and the reads that fill it ahead of their use."""

import concurrent.futures
from collections import deque
from collections.abc import Callable

import torch

from kvflash.core.buffers import allocate

Read = concurrent.futures.Future[list[bool]]
Submit = Callable[[int, torch.Tensor], Read]
"""Starts the read with this number, of a numbered series, into this buffer."""


def host_buffer(device: torch.device, rows: int, row_bytes: int) -> torch.Tensor:
    """`[row, byte]`: page-aligned, so that a drive needs no copy, and pinned for a GPU."""
    with torch.inference_mode(False):
        if device.type != "cuda":
            return torch.frombuffer(allocate(rows * row_bytes), dtype=torch.uint8).view(rows, -1)
        with torch.cuda.device(device):  # Or pinning creates a context on GPU 0.
            return torch.empty(rows, row_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)


class BufferRing:
    """While one of its `depth` buffers is used, the store fills the others. For one thread."""

    def __init__(self, device: torch.device, rows: int, row_bytes: int, depth: int) -> None:
        self.buffers = [host_buffer(device, rows, row_bytes) for _ in range(depth)]
        self._reads: deque[Read] = deque()
        self._head: tuple[Submit, int] | None = None
        """The series and the number of the first of `_reads`."""

    def read_ahead(self, submit: Submit, number: int, total: int) -> None:
        """Starts reads into all free buffers, from read `number` on. Call `drain` in the end."""
        if self._head != (submit, number):
            self.drain()
            self._head = submit, number
        depth = len(self.buffers)
        for ahead in range(number + len(self._reads), min(number + depth, total)):
            self._reads.append(submit(ahead, self.buffers[ahead % depth]))

    def take(self, submit: Submit, number: int, total: int) -> tuple[list[bool], torch.Tensor]:
        """Waits for that read. Gives its hits, and its buffer, valid until the next call."""
        self.read_ahead(submit, number, total)
        hits = self._reads[0].result()
        self._reads.popleft()
        self._head = submit, number + 1
        return hits, self.buffers[number % len(self.buffers)]

    def drain(self) -> None:
        """Waits for reads that a miss or an interrupt left running: they still fill the buffers."""
        concurrent.futures.wait(self._reads)
        self._reads.clear()
        self._head = None
