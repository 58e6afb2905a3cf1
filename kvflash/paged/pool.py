"""The page pool, and the sequences whose KV lies in it.

A page is the keys and values of `block_tokens` tokens, for one head of one layer. So each head can
have its own length, and a block of the store is one page from each. In this package, a *half* is
the keys (0) or the values (1).
"""

import contextlib
import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from kvflash.client.interface import BlockStore, Candidates, Loaded
from kvflash.core.keys import Namespace, count_leading, token_array
from kvflash.core.labels import Labels, PurgeResult, Selector, pack_selector, selects
from kvflash.core.units import MIB, format_size, parse_size
from kvflash.paged.allocator import Allocator, Block, IntArray
from kvflash.paged.extents import Extent
from kvflash.paged.layout import Layout
from kvflash.paged.offload import PageOffloader
from kvflash.paged.stager import BATCH_BYTES, check_store
from kvflash.paged.tenants import with_labels, with_salt
from kvflash.policy import EvictionPolicy
from kvflash.policy.names import POLICIES

__all__ = ["PagePool", "PagedSequence", "PoolStats"]

NO_PAGE = -1
"""Pads a block table."""
Policy = str | EvictionPolicy | Callable[[], EvictionPolicy]
_MAX_AHEAD_BYTES = 64 * MIB


@dataclass(frozen=True)
class PoolStats:
    capacity_bytes: int
    held_bytes: int
    """The pages that open sequences refer to. A shared page counts once."""
    idle_bytes: int
    """The pages that no sequence holds: cached, and evicted when new KV needs them."""
    pool_hits: int
    """Blocks that `open` found in the pool."""
    store_hits: int
    evicted_blocks: int
    spilled_bytes: int = 0
    """The KV that open sequences have outside the pool."""
    recomputed_tokens: int = 0
    """Tokens that were computed again because their spilled KV could not be read."""


class PagePool:
    """KV in pages on `layout.device`, all allocated at once. For one thread at a time.

    Each full block is findable under its key in `namespace` until its pages are reused. Before
    that it is offloaded to `store`, if there is one, with `labels`. The caller closes the store.
    """

    def __init__(
        self,
        layout: Layout,
        namespace: Namespace,
        store: BlockStore | None,
        *,
        capacity: int | str,
        policy: Policy = "lru",
        labels: Labels | None = None,
    ) -> None:
        _check(layout, namespace, store)
        self._labels = with_labels({}, labels)
        self.layout, self.namespace = layout, namespace
        self.block_tokens = layout.block_tokens
        self.grid = len(layout.planes) // 2, layout.planes[0].heads
        """Layers and KV heads."""
        self.block_pages = self.grid[0] * self.grid[1]
        halves = layout.planes[:2]
        self.page_bytes = self.block_tokens * sum(p.channels * p.dtype.itemsize for p in halves)
        pages = parse_size(capacity, "capacity") // self.page_bytes
        if pages < self.block_pages:
            min_bytes = self.block_pages * self.page_bytes
            raise ValueError(f"capacity must hold a block of {min_bytes} bytes, not {capacity!r}")
        evictor = _make_policy(policy)
        # Tensors made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            self.kv = [
                torch.zeros(
                    pages + 1, self.block_tokens, p.channels, dtype=p.dtype, device=layout.device
                )
                for p in halves
            ]
            """Keys and values, `[page, token, channel]`. The last page stays zero, as padding."""
            self._offloader = None if store is None else PageOffloader(store, layout, self.kv)
        ahead_pages = min(pages // 8, _MAX_AHEAD_BYTES // self.page_bytes)
        offload = self._offloader.offload if self._offloader else None
        self.allocator = Allocator(pages, self.page_bytes, evictor, offload, ahead_pages)
        self._pool_hits = self._store_hits = 0

    def __contains__(self, key: bytes) -> bool:
        """Whether this block is findable in the pool itself. It does not count as use."""
        if key in self.allocator.unchecked:
            self._discard_non_finite()
        return key in self.allocator.blocks

    @property
    def available_blocks(self) -> int:
        """How many more blocks sequences can hold, whether that takes evictions or not."""
        return self.allocator.unheld_pages // self.block_pages

    def open(
        self, token_ids: Any = (), *, salt: str | None = None, labels: Labels | None = None
    ) -> "PagedSequence":
        """A sequence with the longest prefix of this prompt that the pool and the store have.

        It ends on a block, and leaves at least one token to compute. Waits for the store's reads,
        and raises `PoolFullError` if they have no room. `salt` replaces the namespace's for this
        sequence, and `labels` add to the pool's.
        """
        namespace, labels = with_salt(self.namespace, salt), with_labels(self._labels, labels)
        tokens = as_tokens(token_ids)
        chain = namespace.keys(tokens[:-1])
        offloader, lookup = self._offloader, Candidates(chain, None, labels)
        earlier_hits = self._store_hits
        sequence = PagedSequence(self, namespace, labels)
        try:
            # The evictions that make room here must not push the prefix out of the store.
            with offloader.store.pin(chain) if offloader else contextlib.nullcontext():
                stored = offloader.has(lookup) if offloader else [False] * len(chain)
                found = (key in self or has for key, has in zip(chain, stored, strict=True))
                self._load(sequence, tokens, chain[: count_leading(found)])
            if offloader:
                offloader.drop_non_finite(chain)
                offloader.store.note(Loaded((self._store_hits - earlier_hits) * self.block_tokens))
        except BaseException:
            sequence.close()
            raise
        return sequence

    def flush(self) -> None:
        """Puts every findable block in the store, waiting for room, and flushes the store."""
        if self._offloader:
            self._offloader.offload(list(self.allocator.blocks.values()), wait=True)
            self._offloader.store.flush()

    def purge(self, labels: Selector, erase: bool = False) -> PurgeResult:
        """Drops the blocks with these labels from the pool, and gives the store's `purge` of them.

        After a purge of the store alone, the pool would offload its copies again.
        """
        pack_selector(labels)
        blocks = self.allocator.blocks.values()
        self.allocator.discard([block for block in blocks if selects(labels, block.labels)])
        return self._offloader.store.purge(labels, erase) if self._offloader else PurgeResult(0, [])

    def stats(self) -> PoolStats:
        allocator = self.allocator
        return PoolStats(
            allocator.capacity_bytes,
            allocator.capacity_bytes - allocator.unheld_pages * self.page_bytes,
            (allocator.unheld_pages - allocator.free_pages) * self.page_bytes,
            self._pool_hits,
            self._store_hits,
            allocator.evicted_blocks,
        )

    def offload_only_while(self, is_model_unchanged: Callable[[], bool]) -> None:
        """Once this gives False, blocks computed since it last gave True stay out of the store."""
        if self._offloader:
            self._offloader.is_model_unchanged = is_model_unchanged

    def note_used(self, sequences: Iterable["PagedSequence"]) -> None:
        """Does nothing here. A pool that spills keeps track of its open sequences."""

    def note_closed(self, sequence: "PagedSequence") -> None:
        """See `note_used`."""

    def on_device(self, table: IntArray) -> torch.Tensor:
        """Page numbers to index `kv` with, the page of zeros for each `NO_PAGE`."""
        return torch.from_numpy(table % len(self.kv[0])).to(self.layout.device)

    def read(self, half: int, pages: torch.Tensor) -> torch.Tensor:
        """The keys (0) or values (1) of `[..., page]`, as a copy `[..., token, channel]`."""
        copied = self.kv[half].index_select(0, pages.flatten())
        return copied.view(*pages.shape[:-1], pages.shape[-1] * self.block_tokens, copied.shape[2])

    def _discard_non_finite(self) -> None:
        """Checks all blocks that steps have filled since the last check.

        This waits for the device, so it is put off until one of them is about to be shared.
        """
        blocks, flags = list(self.allocator.unchecked.values()), []
        pages = self.on_device(np.stack([block.pages.ravel() for block in blocks]))
        step = max(1, BATCH_BYTES // (self.block_pages * self.page_bytes))
        for start in range(0, len(blocks), step):
            keys, values = (self.read(half, pages[start : start + step]) for half in (0, 1))
            flags.append(_finite_rows(keys) & _finite_rows(values))
        pairs = zip(blocks, torch.cat(flags).tolist(), strict=True)
        self.allocator.discard([block for block, is_finite in pairs if not is_finite])
        self.allocator.unchecked.clear()

    def _load(self, sequence: "PagedSequence", tokens: list[int], chain: list[bytes]) -> None:
        """Extends a sequence that has the chain's first blocks by the others, up to a miss."""
        start = sequence.tokens // self.block_tokens
        table, restored = self._fetch(chain, start, sequence.labels)
        sequence.table = np.concatenate([sequence.table, table], 2)
        sequence.lengths = sequence.lengths + table.shape[2] * self.block_tokens
        del chain[start + table.shape[2] :]
        sequence.token_ids, sequence.chain = tokens[: len(chain) * self.block_tokens], chain
        self.allocator.publish(chain, restored)
        self._store_hits += len(restored)
        self._pool_hits += table.shape[2] - len(restored)

    def _fetch(
        self, chain: list[bytes], start: int, labels: Labels
    ) -> tuple[IntArray, list[Block]]:
        """Holds `chain[start:]` up to the first miss. Returns the table, and blocks read back."""
        allocator, keys = self.allocator, chain[start:]
        table = np.full((*self.grid, len(keys)), NO_PAGE)
        for number, key in enumerate(keys):
            if key in self:
                table[:, :, number] = allocator.blocks[key].pages
        allocator.hold(pages_of(table))
        absent, end = [n for n, key in enumerate(keys) if key not in self], 0
        try:
            fresh = allocator.exchange(np.empty(0, np.int64), len(absent) * self.block_pages)
            table[:, :, absent] = fresh.reshape(*self.grid, len(absent))
            blocks = [Block(chain, start + n, table[:, :, n].copy(), labels) for n in absent]
            count = self._offloader.restore(chain, blocks) if self._offloader else 0
            end = [*absent, len(keys)][count]
        finally:
            allocator.release(pages_of(table[:, :, end:]))
        return table[:, :, :end], blocks[:count]


class PagedSequence:
    """One request's KV: a block table, which holds its pages until `close`.

    `PagePool.open` and `fork` make one, and a `Step` extends it.
    """

    def __init__(self, pool: PagePool, namespace: Namespace, labels: Labels) -> None:
        self.pool = pool
        self._namespace, self.labels = namespace, labels
        self.token_ids: list[int] = []
        self.chain: list[bytes] | None = []
        """The keys of its full blocks; None once attention-score eviction has removed a KV."""
        self.extents: tuple[Extent, ...] = ()
        """The KV of its first tokens, if that was spilled. The table has the rest."""
        self.spilled_tokens = 0
        self.family = object()
        """The same object in a sequence and all its forks, which alone may share extents."""
        self.table: IntArray = np.full((*pool.grid, 0), NO_PAGE)
        """`[layer, head, page]`."""
        self.lengths: IntArray = np.full(pool.grid, 0)
        """How many KVs each head has in the table. They lie in order of position, with no gaps."""
        self.queries: torch.Tensor | None = None
        """Its latest queries, `[layer, query head, token, channel]`, scaled."""
        self.stepping = self.closed = False
        pool.note_used([self])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def tokens(self) -> int:
        """How many it has processed, evicted or not. This is the next token's position."""
        return len(self.token_ids)

    @property
    def held_bytes(self) -> int:
        """The size of its pages, shared or not."""
        return pages_of(self.table).size * self.pool.page_bytes

    def fork(self) -> "PagedSequence":
        """A copy that shares every page, until one of the two would write to it."""
        self.check()
        child = copy.copy(self)  # The arrays are only ever replaced, not changed.
        child.token_ids, child.chain = self.token_ids.copy(), copy.copy(self.chain)
        self.pool.allocator.hold(pages_of(self.table))
        self.pool.note_used([self, child])
        return child

    def close(self) -> None:
        """Releases its pages; its full, exact blocks stay findable. Closing again does nothing."""
        if not self.closed:
            self.check()
            self.pool.allocator.release(pages_of(self.table))
            self.table, self.queries, self.closed = self.table[:, :, :0], None, True
            self.pool.note_closed(self)

    def check(self) -> None:
        if self.closed:
            raise ValueError("the sequence is closed; open its tokens again")
        if self.stepping:
            raise ValueError("the sequence is in a step; leave the step's `with` block first")

    def publish(self) -> None:
        """Makes its newly filled blocks findable. If the pool has one already, it shares that."""
        pool, chain = self.pool, self.chain
        if chain is None or len(chain) == self.tokens // pool.block_tokens:
            return
        start, new, table = len(chain), [], self.table.copy()
        chain += self._namespace.keys(self.token_ids)[start:]
        for number in range(start, len(chain)):
            column = number - self.spilled_tokens // pool.block_tokens
            if chain[number] in pool:
                first = pool.allocator.blocks[chain[number]]
                pool.allocator.hold(first.pages)
                pool.allocator.release(table[:, :, column])
                table[:, :, column] = first.pages
            else:
                new.append(Block(chain, number, table[:, :, column].copy(), self.labels))
        self.table = table
        pool.allocator.unchecked.update((block.key, block) for block in new)
        pool.allocator.publish(chain, new)


def pages_of(table: IntArray) -> IntArray:
    pages: IntArray = table[table != NO_PAGE]
    return pages


def as_tokens(token_ids: Any) -> list[int]:
    """From a list, an array or a tensor, of one dimension or of one row."""
    return list(token_array(token_ids).tolist())


def _finite_rows(kv: torch.Tensor) -> torch.Tensor:
    """For each row of `[row, token, channel]`. NaN and infinity both show in the extremes."""
    kv = kv.float() if kv.itemsize == 1 else kv  # torch has no reductions for FP8.
    return kv.amin((1, 2)).isfinite() & kv.amax((1, 2)).isfinite()


def _check(layout: Layout, namespace: Namespace, store: BlockStore | None) -> None:
    if not isinstance(layout, Layout) or not isinstance(namespace, Namespace):
        raise TypeError("a pool needs a Layout, and a Namespace such as layout.namespace(model)")
    check_store(store)
    keys, values = layout.planes[:2]
    if layout.planes != (keys, values) * (len(layout.planes) // 2) or keys.heads != values.heads:
        raise ValueError("pages have one size, so all layers need the same heads and channels")
    if layout.layers is not None or layout.heads is not None:
        raise ValueError("a pool cannot decode from some of the layers or heads; store them all")
    own = layout.namespace(namespace.model)
    if (own.layout, own.block_tokens) != (namespace.layout, namespace.block_tokens):
        raise ValueError("the namespace is not this layout's; make it with layout.namespace(model)")
    if store is not None and layout.block_bytes > (largest := store.largest_block_bytes):
        raise ValueError(
            f"a block has {format_size(layout.block_bytes)}, and the largest that this store "
            f"takes is {format_size(largest)}; lower block_tokens, or use a larger store"
        )


def _make_policy(policy: Any) -> EvictionPolicy:
    if isinstance(policy, str):
        if policy not in POLICIES:
            raise ValueError(f"policy must be one of {', '.join(POLICIES)}, not {policy!r}")
        policy = POLICIES[policy]
    made: EvictionPolicy = policy() if callable(policy) else policy
    if not hasattr(made, "get_eviction_actions"):
        raise TypeError(f"policy must be a name, a policy or its class, not {policy!r}")
    return made
