"""A pool whose open sequences may hold more KV than it does.

A sequence's first tokens are in its extents, and the rest in its pages. Only full blocks are
spilled. A sequence that lost KVs to attention-score eviction never is, since what it holds could
not be recomputed from its tokens.
"""

import contextlib
import functools
import itertools
import logging
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

import numpy as np
import torch

from kvflash.client.interface import BlockStore
from kvflash.core.errors import StoreClosedError
from kvflash.core.keys import Namespace, count_leading
from kvflash.core.labels import Labels
from kvflash.core.units import MIB, parse_size
from kvflash.paged.attention import RunningAttention
from kvflash.paged.extents import Extent, ExtentStore, token_bytes
from kvflash.paged.host_buffers import BufferRing
from kvflash.paged.layout import Layout
from kvflash.paged.pool import PagedSequence, PagePool, Policy, PoolStats, pages_of
from kvflash.paged.streaming import PagesLostError, SpillReader

logger = logging.getLogger("kvflash")

T = TypeVar("T")

CHUNK_BYTES = 8 * MIB
_CHUNK_BUFFERS = 3


class ForwardPass(Protocol):
    """What a model needs of a `Step`."""

    token_ids: torch.Tensor
    positions: torch.Tensor

    def attend(
        self,
        layer: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float | None = None,
    ) -> torch.Tensor: ...


class SpillingPool(PagePool):
    """Spills to `store`, and up to `spill_ram` bytes of what that does not take to host memory.

    `run` runs the model through a forward pass, to recompute pages that cannot be read.
    """

    def __init__(
        self,
        layout: Layout,
        namespace: Namespace,
        store: BlockStore | None,
        *,
        capacity: int | str,
        policy: Policy,
        labels: Labels | None,
        spill_ram: int | str,
        run: Callable[[ForwardPass], object],
    ) -> None:
        ram_bytes = parse_size(spill_ram, "spill_ram")
        super().__init__(layout, namespace, store, capacity=capacity, policy=policy, labels=labels)
        self._run = run
        if self._offloader:
            # Sequences outlive a store that is closed under them, as they do one that fails.
            self._offloader.ignored_errors = (StoreClosedError,)
        layer_bytes = self.block_tokens * token_bytes(layout)
        chunk_blocks = max(1, min(CHUNK_BYTES, self.allocator.capacity_bytes // 8) // layer_bytes)
        # Larger extents are read faster, and leave more of the pool unused after a spill.
        max_blocks = min(chunk_blocks, self.available_blocks // 4)
        if store is not None:
            max_blocks = min(max_blocks, store.largest_block_bytes // layer_bytes)
        self._extent_blocks = max(1, max_blocks)
        chunk_tokens = chunk_blocks * self.block_tokens
        self._store = store
        self._ring = BufferRing(layout.device, chunk_tokens, token_bytes(layout), _CHUNK_BUFFERS)
        self._extents = ExtentStore(
            store, layout, self._extent_blocks * self.block_tokens, ram_bytes
        )
        self._extents.extent_labels(self._labels)  # Raises now if the labels are too many.
        # Weak, since a cycle would keep a dropped pool's device memory until the next collection.
        self._last_used = weakref.WeakKeyDictionary[PagedSequence, int]()
        self._clock = itertools.count()
        self._recomputed_tokens = 0

    def stats(self) -> PoolStats:
        return replace(
            super().stats(),
            spilled_bytes=self._extents.spilled_bytes,
            recomputed_tokens=self._recomputed_tokens,
        )

    def note_used(self, sequences: Iterable[PagedSequence]) -> None:
        self._last_used.update(dict.fromkeys(sequences, next(self._clock)))

    def note_closed(self, sequence: PagedSequence) -> None:
        self._last_used.pop(sequence, None)
        self.drop_extents(sequence)

    def drop_extents(self, sequence: PagedSequence) -> None:
        if sequence.extents:
            sequence.extents, sequence.spilled_tokens = (), 0
            self._free_unused_extents()

    def roll_back(self, sequence: PagedSequence, fork: PagedSequence) -> None:
        """Undoes the sequence's steps since this fork was made, and closes the fork."""
        sequence.__dict__, fork.__dict__ = fork.__dict__, sequence.__dict__
        self.note_used([sequence])
        fork.close()
        self.note_closed(fork)  # The failed step may have closed the other before the swap.

    def room_pages(self) -> int:
        """How many pages would be unheld if all that can be spilled were."""
        references = self.allocator.references.copy()
        for sequence in self._last_used:
            np.subtract.at(references, sequence.table[:, :, : self._spillable_blocks(sequence)], 1)
        return int((references == 0).sum())

    def make_room(self, wanted: Callable[[], int], spared: PagedSequence | None = None) -> None:
        """Spills until `wanted()` pages are unheld, or nothing if that cannot be reached.

        The least recently used sequence goes first, and among those of one step, the largest.
        `spared` is never spilled.
        """
        if wanted() <= self.allocator.unheld_pages or wanted() > self.room_pages():
            return
        while wanted() > self.allocator.unheld_pages:
            victims = [s for s in self._last_used if s is not spared and self._spillable_blocks(s)]
            if not victims:
                return
            self._spill(min(victims, key=lambda s: (self._last_used[s], -s.table.shape[2])), spared)

    def with_recomputation(self, sequences: Sequence[PagedSequence], work: Callable[[], T]) -> T:
        """Runs `work`, which reads these sequences. Recomputes lost extents, and retries.

        An extent that is lost a second time goes to RAM, so the retries end.
        """
        recomputed: set[Extent] = set()
        while True:
            try:
                for sequence in sequences:
                    for number, extent in enumerate(sequence.extents):
                        if extent.is_lost:
                            self._recompute(sequence, number, use_store=extent not in recomputed)
                            recomputed.add(extent)
                return work()
            except PagesLostError:
                self._extents.mark_missing({e for sequence in sequences for e in sequence.extents})
                if not recomputed:
                    logger.warning("kvflash: recomputing spilled pages that cannot be read")

    def start_reading(self, contexts: Sequence[Sequence[Extent]], layer: int = 0) -> SpillReader:
        """Begins to read these sequences' extents, at this layer. Close the reader in the end."""
        return SpillReader(self._store, self.layout, self._ring, contexts, layer)

    def read_layer(self, sequence: PagedSequence, layer: int) -> list[torch.Tensor]:
        """All its keys and values on the host, `[head, slot, channel]`, padded to whole pages."""
        cpu, pages = torch.device("cpu"), self.on_device(sequence.table[layer])
        with contextlib.closing(self.start_reading([sequence.extents], layer)) as reader:
            chunks = reader.chunks(layer, 0, cpu)
            parts = [[half.flatten(1, 2).clone() for half in kv] for kv in chunks]
        parts.append([self.read(half, pages).cpu() for half in (0, 1)])
        return [torch.cat(halves, 1) for halves in zip(*parts, strict=True)]

    def _load(self, sequence: PagedSequence, tokens: list[int], chain: list[bytes]) -> None:
        self._extents.extent_labels(sequence.labels)  # Raises now if the labels are too many.
        while (start := sequence.tokens // self.block_tokens) < len(chain):
            stop = len(chain)
            if self._pages_to_hold(chain[start:]) > self.allocator.unheld_pages:
                stop = min(stop, start + max(1, self.room_pages() // self.block_pages))
                self.make_room(functools.partial(self._pages_to_hold, chain[start:stop]))
            super()._load(sequence, tokens, chain[:stop])
            if sequence.tokens < stop * self.block_tokens:
                return

    def _free_unused_extents(self) -> None:
        self._extents.free_all_but({e for sequence in self._last_used for e in sequence.extents})

    def _pages_to_hold(self, keys: list[bytes]) -> int:
        """How many more pages would be held if a sequence took these blocks."""
        blocks, references = self.allocator.blocks, self.allocator.references
        held = (np.count_nonzero(references[blocks[key].pages]) for key in keys if key in blocks)
        return len(keys) * self.block_pages - int(sum(held))

    def _spillable_blocks(self, sequence: PagedSequence) -> int:
        if sequence.chain is None or sequence.stepping:
            return 0
        return int(sequence.lengths[0, 0]) // self.block_tokens

    def _spill(self, victim: PagedSequence, spared: PagedSequence | None) -> None:
        """Moves its first blocks to a new extent, for itself and the forks that hold them too."""
        blocks, holders = min(self._extent_blocks, self._spillable_blocks(victim)), []
        forks = [other for other in self._last_used if other.family is victim.family]
        for other in forks:
            if other.extents == victim.extents:
                width = min(blocks, self._spillable_blocks(other)) if other is not spared else 0
                same = (other.table[:, :, :width] == victim.table[:, :, :width]).all((0, 1))
                if common := count_leading(same.tolist()):
                    blocks = common
                    holders.append(other)
        start, tokens = victim.spilled_tokens, blocks * self.block_tokens
        group = None
        if victim.extents and sum(victim.extents[-1] in f.extents for f in forks) == len(holders):
            group = victim.extents[-1].group  # The same sequences hold both.
        try:
            extent = self._extents.new(start, tokens, victim.labels, group)
            for layer, pages in enumerate(self.on_device(victim.table[:, :, :blocks])):
                self._extents.write(extent, layer, (self.read(half, pages) for half in (0, 1)))
            self._offload_now((victim.chain or [])[start // self.block_tokens :][:blocks])
        except BaseException:
            self._free_unused_extents()
            raise
        for holder in holders:
            pages_given_up = holder.table[:, :, :blocks]
            holder.table, holder.lengths = holder.table[:, :, blocks:], holder.lengths - tokens
            holder.extents, holder.spilled_tokens = (*holder.extents, extent), start + tokens
            self.allocator.release(pages_of(pages_given_up))

    def _offload_now(self, keys: list[bytes]) -> None:
        """Stores these blocks now, waiting for room.

        A later eviction does not wait. A long prompt fills the store's staging, so that eviction
        would drop a block and leave a gap in the chain.
        """
        if self._offloader:
            blocks = [self.allocator.blocks[key] for key in keys if key in self]
            self._offloader.offload(blocks, wait=True)

    def _recompute(self, sequence: PagedSequence, number: int, use_store: bool) -> None:
        extent = sequence.extents[number]
        write = functools.partial(self._extents.write, extent, use_store=use_store)
        with contextlib.closing(self.start_reading([sequence.extents[:number]])) as reader:
            self._run(_Recomputation(sequence, extent, reader, write))
        extent.is_lost = False
        self._recomputed_tokens += extent.tokens


class _Recomputation:
    """A forward pass over an extent's tokens. It writes their KV there, and so needs no pages."""

    def __init__(
        self,
        sequence: PagedSequence,
        extent: Extent,
        reader: SpillReader,
        write: Callable[[int, Iterable[torch.Tensor]], None],
    ) -> None:
        self._reader, self._write, device = reader, write, sequence.pool.layout.device
        start, stop = extent.start, extent.start + extent.tokens
        self.token_ids = torch.tensor(sequence.token_ids[start:stop], device=device)
        self.positions = torch.arange(start, stop, device=device)

    def attend(
        self,
        layer: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float | None = None,
    ) -> torch.Tensor:
        self._write(layer, (keys, values))
        attention = RunningAttention(queries, len(keys), scale)
        attention.add(keys, values, causal=True)
        for chunk_keys, chunk_values in self._reader.chunks(layer, 0, keys.device):
            attention.add_runs(chunk_keys, chunk_values)
        return attention.result()
