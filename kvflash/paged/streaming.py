"""Reads spilled KV a chunk at a time, ahead of the layer that attends to it."""

import concurrent.futures
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from itertools import accumulate, groupby

import torch

from kvflash.client.interface import BlockStore
from kvflash.core.errors import Error
from kvflash.paged.extents import Extent, host_rows, split_rows
from kvflash.paged.layout import Layout

BUFFERS = 3


class PagesLostError(Error):
    """Spilled pages could not be read. Their extents are marked, to be recomputed."""


class ReadPlan:
    """What a forward pass reads: in each layer, the chunks of each context in turn.

    A *context* is one sequence's extents, and a *chunk* as many of them as fit a buffer.
    """

    def __init__(self, contexts: Sequence[Sequence[Extent]], chunk_tokens: int) -> None:
        self.chunks: list[list[Extent]] = []
        self.contexts: list[range] = []
        """The numbers of each context's chunks."""
        for extents in contexts:
            first, room = len(self.chunks), 0
            for extent in extents:
                if extent.tokens > room:
                    self.chunks.append([])
                    room = chunk_tokens
                self.chunks[-1].append(extent)
                room -= extent.tokens
            self.contexts.append(range(first, len(self.chunks)))


class ChunkReader:
    """`BUFFERS` host buffers of `chunk_tokens`: the store fills the others while one is used."""

    def __init__(self, store: BlockStore | None, layout: Layout, chunk_tokens: int) -> None:
        self._store, self._layout, self._chunk_tokens = store, layout, chunk_tokens
        self._buffers = [host_rows(layout, chunk_tokens) for _ in range(BUFFERS)]
        self._reads: deque[Future[list[bool]]] = deque()
        self._plan: ReadPlan | None = None
        self._next = 0
        """The place in the plan, counted through all layers, of the first of the reads."""

    def start(self, contexts: Sequence[Sequence[Extent]], layer: int = 0) -> ReadPlan:
        """Begins to read at this layer. Call `stop` in the end."""
        plan = ReadPlan(contexts, self._chunk_tokens)
        self._read_ahead(plan, layer * len(plan.chunks))
        return plan

    def chunks(
        self, plan: ReadPlan, layer: int, context: int, device: torch.device
    ) -> Iterator[list[torch.Tensor]]:
        """Keys and values, `[head, extent, token, channel]`, valid until the next are taken."""
        for number in plan.contexts[context]:
            place, chunk = layer * len(plan.chunks) + number, plan.chunks[number]
            self._read_ahead(plan, place)
            hits = iter(self._reads[0].result())
            self._reads.popleft()
            self._next += 1
            for extent in chunk:
                extent.is_lost |= layer not in extent.in_ram and not next(hits, False)
            if any(extent.is_lost for extent in chunk):
                raise PagesLostError("spilled pages cannot be read; step with the PagedModel")
            rows = self._buffers[place % BUFFERS][: sum(extent.tokens for extent in chunk)]
            rows, at = rows.to(device), 0
            for tokens, run in groupby(extent.tokens for extent in chunk):
                yield split_rows(self._layout, rows[at : (at := at + sum(run))], tokens)

    def stop(self) -> None:
        """Waits for the reads that are left: they still fill the buffers."""
        concurrent.futures.wait(self._reads)
        self._reads.clear()
        self._plan = None

    def _read_ahead(self, plan: ReadPlan, place: int) -> None:
        if plan is not self._plan or place != self._next:
            self.stop()
            self._plan, self._next = plan, place
        end = min(place + BUFFERS, len(plan.chunks) * len(self._layout.planes) // 2)
        for ahead in range(place + len(self._reads), end):
            layer, number = divmod(ahead, len(plan.chunks))
            self._reads.append(self._submit(plan.chunks[number], layer, ahead % BUFFERS))

    def _submit(self, chunk: list[Extent], layer: int, buffer: int) -> Future[list[bool]]:
        """Has a result for each extent whose layer is not in RAM, or none if all of them miss."""
        rows, keys, targets = self._buffers[buffer].numpy(), [], []
        for extent, end in zip(chunk, accumulate(e.tokens for e in chunk), strict=True):
            if layer in extent.in_ram:
                rows[end - extent.tokens : end] = extent.in_ram[layer].numpy()
            else:
                keys += extent.keys[layer : layer + 1]
                targets.append(rows[end - extent.tokens : end].data)
        done: Future[list[bool]] = Future()
        if self._store is not None and keys and len(keys) == len(targets):
            try:
                return self._store.submit_get_into(keys, targets)
            except Error:
                pass  # It is closed.
        done.set_result([])
        return done
