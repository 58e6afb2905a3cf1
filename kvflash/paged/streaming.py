"""Reads spilled KV a chunk at a time, ahead of the layer that attends to it."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

import torch

from kvflash.client.interface import BlockStore
from kvflash.core.errors import Error
from kvflash.paged.extents import Extent, split_rows
from kvflash.paged.host_buffers import BufferRing, Read
from kvflash.paged.layout import Layout


class PagesLostError(Error):
    """Spilled pages could not be read. Their extents are marked, to be recomputed."""


class SpillReader:
    """Reads for one forward pass: in each layer, the chunks of each context in turn.

    A *context* is one sequence's extents, and a *chunk* as many of them as fit a buffer of the
    ring, which has a row for each token.
    """

    def __init__(
        self,
        store: BlockStore | None,
        layout: Layout,
        ring: BufferRing,
        contexts: Sequence[Sequence[Extent]],
        first_layer: int,
    ) -> None:
        self._store, self._layout, self._ring = store, layout, ring
        self._chunks: list[list[Extent]] = []
        self._contexts: list[range] = []
        """The numbers of each context's chunks."""
        for extents in contexts:
            first, room = len(self._chunks), 0
            for extent in extents:
                if extent.tokens > room:
                    self._chunks.append([])
                    room = len(ring.buffers[0])
                self._chunks[-1].append(extent)
                room -= extent.tokens
            self._contexts.append(range(first, len(self._chunks)))
        self._total_reads = len(self._chunks) * len(layout.planes) // 2
        ring.read_ahead(self._submit, first_layer * len(self._chunks), self._total_reads)

    def chunks(
        self, layer: int, context: int, device: torch.device
    ) -> Iterator[list[torch.Tensor]]:
        """Keys and values, `[head, extent, token, channel]`, valid until the next are taken."""
        for number in self._contexts[context]:
            read, chunk = layer * len(self._chunks) + number, self._chunks[number]
            results, buffer = self._ring.take(self._submit, read, self._total_reads)
            hits = iter(results)
            for extent in chunk:
                extent.is_lost |= layer not in extent.in_ram and not next(hits, False)
            if any(extent.is_lost for extent in chunk):
                raise PagesLostError("spilled pages cannot be read; step with the PagedModel")
            rows, at = buffer[: sum(extent.tokens for extent in chunk)].to(device), 0
            for tokens, run in groupby(extent.tokens for extent in chunk):
                yield split_rows(self._layout, rows[at : (at := at + sum(run))], tokens)

    def close(self) -> None:
        self._ring.drain()

    def _submit(self, read: int, buffer: torch.Tensor) -> Read:
        """Gives a hit or a miss for each extent whose layer is not in RAM. Empty means all miss."""
        layer, number = divmod(read, len(self._chunks))
        chunk = self._chunks[number]
        rows, keys, targets = buffer.numpy(), [], []
        for extent, end in zip(chunk, accumulate(e.tokens for e in chunk), strict=True):
            if layer in extent.in_ram:
                rows[end - extent.tokens : end] = extent.in_ram[layer].numpy()
            else:
                keys += extent.keys[layer : layer + 1]
                targets.append(rows[end - extent.tokens : end].data)
        done = Read()
        if self._store is not None and keys and len(keys) == len(targets):
            try:
                return self._store.submit_get_into(keys, targets)
            except Error:
                pass  # It is closed.
        done.set_result([])
        return done
