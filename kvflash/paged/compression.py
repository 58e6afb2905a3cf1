"""Evicts the KVs that recent queries attend to least, after KV-Compress (arXiv 2410.00161).

The public name, `compress`, is the paper's. This is eviction and loses KV; it has nothing to do
with a store's option `compress`, which is lossless.

`score` ranks a sequence's KVs; then `select`, `plan`, `free` and `move` run in that order. A head's
KVs keep their order, so a *slot* is a KV's rank by position among those that its head still has.
"""

import math
import numbers
from dataclasses import dataclass

import numpy as np
import torch

from kvflash.core.units import format_size
from kvflash.paged.allocator import IntArray, PoolFullError
from kvflash.paged.pool import NO_PAGE, PagedSequence, PagePool, pages_of
from kvflash.paged.spill import SpillingPool
from kvflash.paged.step import QUERY_TOKENS

__all__ = ["compress"]

FIRST_TOKENS = 4
POOLED_TOKENS = 7


@dataclass(frozen=True)
class Plan:
    """A reordering that puts each head's survivors first, so that the rest fill whole pages."""

    sources: IntArray
    """`[layer, head, slot]`: the old slot of each new one, or -1 past the head's end."""
    lengths: IntArray
    intact: IntArray
    """`[layer, head]`: how many leading pages lose nothing, and stay as they are."""


def compress(sequence: PagedSequence, ratio: float, *, uniform: bool = False) -> None:
    """Shrinks a sequence to `1 / ratio` of the pages that all its tokens would take.

    The protected KVs stay even if they take more. With `uniform`, every layer and head gets as many
    pages. Raises `PoolFullError`, and changes nothing, if the survivors of pages that other
    sequences hold, or those of a spilled sequence, have no room.
    """
    if not isinstance(sequence, PagedSequence):
        raise TypeError(f"sequence must come from open or fork, not {type(sequence).__name__}")
    if isinstance(ratio, bool) or not isinstance(ratio, numbers.Real):
        raise TypeError(f"ratio must be a number, not {ratio!r}")
    if not 1 <= ratio < math.inf:
        raise ValueError(f"ratio must be 1 or more, such as 4 to keep a quarter, not {ratio!r}")
    sequence.check()
    pool, size = sequence.pool, sequence.pool.block_tokens
    pages = int(pool.block_pages * -(-sequence.tokens // size) / ratio)
    if pages_of(sequence.table).size + sequence.spilled_tokens // size * pool.block_pages <= pages:
        return

    def score_and_evict() -> None:
        lengths = torch.from_numpy(sequence.lengths + sequence.spilled_tokens)
        evict(sequence, select(score(sequence), lengths, pages, size, QUERY_TOKENS, uniform))

    if isinstance(pool, SpillingPool):
        pool.with_recomputation([sequence], score_and_evict)
    else:
        score_and_evict()


@torch.no_grad()
def score(sequence: PagedSequence) -> torch.Tensor:
    """`[layer, head, slot]`, on the CPU: squared attention, summed over the recent queries of a
    head's group, then max-pooled over neighbouring slots."""
    if sequence.queries is None:
        raise ValueError("the sequence has no queries to score its KVs with; run a step first")
    pool, spilled = sequence.pool, sequence.spilled_tokens
    if spilled and isinstance(pool, SpillingPool):
        device = torch.device("cpu")  # Even one layer may not fit the pool's device.
        layers = (pool.read_layer(sequence, layer)[0] for layer in range(pool.grid[0]))
    else:
        device = pool.layout.device
        layers = (pool.read(0, pages) for pages in pool.on_device(sequence.table))
    queries, count = sequence.queries.to(device), sequence.queries.shape[2]
    lengths = sequence.lengths + spilled
    # The slot of each query's own token. The latest KVs are never evicted, so they come last.
    own = torch.from_numpy(lengths[..., None] - count + np.arange(count)).to(device)
    slots = torch.arange(spilled + sequence.table.shape[2] * pool.block_tokens, device=device)
    scores = []
    for layer, keys in enumerate(layers):
        grouped = queries[layer].float().view(len(keys), -1, *queries.shape[2:])
        logits = grouped @ keys.float()[:, None].mT
        logits.masked_fill_(slots > own[layer, :, None, :, None], -math.inf)
        scores.append(logits.softmax(-1).square_().sum((1, 2)))
    # The first tokens are attention sinks. Max pooling would spread their score to neighbours.
    squared = torch.stack(scores).nan_to_num_(0).where(slots >= FIRST_TOKENS, 0)
    return torch.max_pool1d(squared, POOLED_TOKENS, 1, POOLED_TOKENS // 2).cpu()


def select(
    scores: torch.Tensor, lengths: torch.Tensor, pages: int, size: int, latest: int, uniform: bool
) -> torch.Tensor:
    """Which slots survive in `pages` pages of `size`: the first, the `latest`, and the best.

    Each head's KVs are ranked and cut into pages, and the pages with the most score stay.
    """
    slots, ends = torch.arange(scores.shape[2], device=scores.device), lengths[..., None]
    protected = (slots < FIRST_TOKENS) | (slots >= ends - latest)
    scores = scores.masked_fill(protected, math.inf).masked_fill(slots >= ends, -1)
    ranked, order = scores.sort(dim=2, descending=True, stable=True)
    page_scores = ranked.clamp(min=0).view(*lengths.shape, -1, size).sum(3)
    page_scores[ranked[..., ::size] < 0] = -1
    if uniform:
        counts = torch.full_like(lengths, pages // lengths.numel())
    else:
        best = page_scores.flatten().argsort(descending=True, stable=True)[:pages]
        counts = (best // page_scores.shape[2]).bincount(minlength=lengths.numel()).view_as(lengths)
    counts = counts.maximum(page_scores.isinf().sum(2))
    by_rank = slots < (counts * size).minimum(lengths)[..., None]
    return torch.zeros_like(by_rank).scatter_(2, order, by_rank)


def evict(sequence: PagedSequence, survives: torch.Tensor) -> None:
    """Leaves a sequence only the slots in `survives`, which must include those of its queries."""
    pool, lengths = sequence.pool, sequence.lengths + sequence.spilled_tokens
    reordering = plan(survives, lengths, pool.block_tokens)
    if (reordering.lengths == lengths).all():
        return
    if sequence.extents and isinstance(pool, SpillingPool):
        _load_survivors(pool, sequence, reordering)
        return
    old = free(sequence, reordering)
    try:
        move(pool, reordering, old, sequence.table)
    except BaseException:
        sequence.close()  # Its pages are half written, and would give wrong logits.
        raise


@torch.no_grad()
def _load_survivors(pool: SpillingPool, sequence: PagedSequence, reordering: Plan) -> None:
    """`free` and `move` for a spilled sequence: all that survives returns to the pool."""
    size = pool.block_tokens
    needed = np.arange(reordering.sources.shape[2] // size) * size < reordering.lengths[..., None]
    count, old = int(needed.sum()), pages_of(sequence.table)
    if count > (room := pool.room_pages() + int(sequence.tokens % size > 0) * pool.block_pages):
        raise PoolFullError(
            f"a compressed sequence cannot spill, and this one would keep "
            f"{format_size(count * pool.page_bytes)}, where the pool has room for "
            f"{format_size(room * pool.page_bytes)}; raise the ratio"
        )
    survivors = []
    for layer in range(pool.grid[0]):
        sources = torch.from_numpy(reordering.sources[layer])[..., None]
        halves = (
            half.take_along_dim(sources.clamp(min=0), 1).where(sources >= 0, 0)
            for half in pool.read_layer(sequence, layer)
        )
        survivors.append([torch.unflatten(half, 1, (-1, size))[needed[layer]] for half in halves])
    pool.make_room(lambda: count - int((pool.allocator.references[old] == 1).sum()), sequence)
    table = np.full(needed.shape, NO_PAGE)
    table[needed] = pool.allocator.exchange(old, count)
    sequence.table, sequence.lengths, sequence.chain = table, reordering.lengths, None
    try:
        for layer, kv in enumerate(survivors):
            for half, data in zip(pool.kv, kv, strict=True):
                half.index_copy_(0, pool.on_device(pages_of(table[layer])), data.to(half.device))
        pool.drop_extents(sequence)
    except BaseException:
        sequence.close()  # Its pages are half written, and would give wrong logits.
        raise


def plan(survives: torch.Tensor, lengths: IntArray, size: int) -> Plan:
    mask = survives.numpy()
    counts = mask.sum(2)
    sources = np.argsort(~mask, 2, kind="stable")[..., : -(-counts.max() // size) * size]
    sources[np.arange(sources.shape[2]) >= counts[..., None]] = -1
    intact = np.where(counts == lengths, -(-lengths // size), mask.argmin(2) // size)
    return Plan(sources, counts, intact)


def free(sequence: PagedSequence, reordering: Plan) -> IntArray:
    """Releases the pages that change, allocates the survivors' pages, and returns the old table.

    Old pages that are shared or findable are not changed. Nothing may write to the pool between
    this and `move`.
    """
    pool, old = sequence.pool, sequence.table
    ends = -(-reordering.lengths // pool.block_tokens)
    columns = np.arange(old.shape[2])
    changed = columns >= reordering.intact[..., None]
    needed = changed & (columns < ends[..., None])
    table = np.where(changed, NO_PAGE, old)
    table[needed] = pool.allocator.exchange(pages_of(old[changed]), int(needed.sum()))
    sequence.table, sequence.lengths = table[:, :, : ends.max()], reordering.lengths
    sequence.chain = None
    return old


def move(pool: PagePool, reordering: Plan, old: IntArray, new: IntArray) -> None:
    """Copies the survivors from the pages of the `old` table to those of the `new`."""
    size, sources = pool.block_tokens, reordering.sources
    written = (np.arange(new.shape[2]) >= reordering.intact[..., None]) & (new != NO_PAGE)
    pages = np.where(sources < 0, NO_PAGE, np.take_along_axis(old, sources // size, 2))
    source_pages = pages.reshape(*new.shape, size)[written]
    offsets = torch.from_numpy((sources % size).reshape(*new.shape, size)[written])
    slots = pool.on_device(source_pages) * size + offsets.to(pool.layout.device)
    targets = pool.on_device(new[written])
    for half in pool.kv:
        # All are read before any is written, since a new page may be another head's old one.
        survivors = half.flatten(0, 1).index_select(0, slots.flatten())
        half.index_copy_(0, targets, survivors.view(len(targets), *half.shape[1:]))
