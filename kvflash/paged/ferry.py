"""Carries blocks between a pool's pages and a store, in the bytes of their layout."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, takewhile

import numpy as np
import torch

from kvflash.core.buffers import allocate
from kvflash.core.stats import PutStatus
from kvflash.core.units import MIB, whole_pages
from kvflash.paged.allocator import Block
from kvflash.paged.layout import Layout
from kvflash.store.api import SyncStore

_BATCH_BYTES = 16 * MIB


class Ferry:
    """Copies on the caller's thread and stream, so a page is safe to reuse when a call returns."""

    def __init__(self, store: SyncStore, layout: Layout, kv: Sequence[torch.Tensor]) -> None:
        self.store = store
        self._layout = layout
        self._kv = kv
        raw_bytes = layout.block_tokens * sum(plane.token_bytes for plane in layout.planes)
        self._batch = max(1, _BATCH_BYTES // raw_bytes)
        # Each block starts on a page, so that the drive reads straight into it.
        nbytes = self._batch * whole_pages(layout.block_bytes)
        if layout.device.type == "cuda":
            with torch.cuda.device(layout.device):  # Pinning needs a context on some GPU.
                host = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        else:
            host = torch.frombuffer(allocate(nbytes), dtype=torch.uint8)
        self._host = host.view(self._batch, -1)
        self._buffers = [row[: layout.block_bytes].data for row in self._host.numpy()]

    def has(self, keys: Iterable[bytes]) -> list[bool]:
        return [size == self._layout.block_bytes for size in self.store.sizes(keys)]

    def sink(self, blocks: Sequence[Block], wait: bool = False) -> None:
        """Offers the store those that it lacks. Without `wait`, it drops what it cannot stage."""
        put = self.store.put if wait else self.store.put_nowait
        stored = self.has(block.key for block in blocks)
        for run in _runs([block for block, has in zip(blocks, stored, strict=True) if not has]):
            for batch in self._batches(run):
                self._encode(batch)
                chain = batch[0].chain[: batch[-1].number + 1]
                if PutStatus.DROPPED in put(chain, self._buffers[: len(batch)], batch[0].number):
                    break  # No block after a gap can be restored.

    def restore(self, blocks: Sequence[Block]) -> int:
        """Fills the pages of the leading blocks that read back whole, and says how many."""
        restored = 0
        for batch in self._batches(blocks):
            read = self.store.get_into([block.key for block in batch], self._buffers[: len(batch)])
            if whole := batch[: sum(takewhile(bool, read))]:
                self._decode(whole)
            restored += len(whole)
            if len(whole) < len(batch):
                break
        return restored

    def _encode(self, blocks: Sequence[Block]) -> None:
        host, pages = self._host[: len(blocks)], self._pages(blocks)
        rows = host if pages.is_cpu else torch.zeros_like(host, device=pages.device)
        kv = [torch.unflatten(h.index_select(0, pages.flatten()), 0, pages.shape) for h in self._kv]
        self._layout.encode(_planes(kv), rows)
        host.copy_(rows)

    def _decode(self, blocks: Sequence[Block]) -> None:
        pages = self._pages(blocks)
        kv = [half.new_empty(*pages.shape, *half.shape[1:]) for half in self._kv]
        self._layout.decode(self._host[: len(blocks)].to(pages.device), _planes(kv))
        for half, decoded in zip(self._kv, kv, strict=True):
            half.index_copy_(0, pages.flatten(), decoded.flatten(0, 2))

    def _pages(self, blocks: Sequence[Block]) -> torch.Tensor:
        return torch.from_numpy(np.stack([b.pages for b in blocks])).to(self._layout.device)

    def _batches(self, blocks: Sequence[Block]) -> Iterator[Sequence[Block]]:
        return (blocks[n : n + self._batch] for n in range(0, len(blocks), self._batch))


def _planes(kv: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    return (half[:, layer] for layer in range(kv[0].shape[1]) for half in kv)


def _runs(blocks: list[Block]) -> Iterator[list[Block]]:
    """Neighbours in a chain, heads first: victims come tail first, but a tail alone is useless."""
    blocks.sort(key=lambda block: (id(block.chain), block.number))
    groups = groupby(enumerate(blocks), lambda pair: (id(pair[1].chain), pair[1].number - pair[0]))
    runs = [[block for _, block in group] for _, group in groups]
    return iter(sorted(runs, key=lambda run: run[0].number))
