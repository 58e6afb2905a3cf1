"""One forward pass over a batch of sequences: room for its KV, and attention from pages."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import torch
from torch.nn.functional import scaled_dot_product_attention

from kvflash.paged.allocator import IntArray
from kvflash.paged.attention import RunningAttention
from kvflash.paged.pool import NO_PAGE, PagedSequence, PagePool, as_tokens, pages_of
from kvflash.paged.spill import SpillingPool
from kvflash.paged.streaming import SpillReader

__all__ = ["Step"]

QUERY_TOKENS = 32
"""How many of its latest queries a sequence keeps, to score its KVs with."""
_CHUNK_TOKENS = 256  # Bounds the mask of a long prompt that follows a prefix.


@dataclass(frozen=True)
class _Group:
    """Adjacent sequences with the same number of new tokens, which attend in one call."""

    rows: slice
    count: int
    pages: torch.Tensor
    """`[layer, sequence and head, page]`."""
    past: torch.Tensor
    """`[layer, sequence and head]`: the KVs from before the step."""
    widths: list[int]
    """For each layer, the most pages that a head has."""
    is_first: bool
    """Whether none of them has any KV from before the step."""
    spilled: PagedSequence | None
    """A sequence that has extents is a group of its own."""


class Step:
    """Extends each sequence by its own tokens, of any number, with no padding.

    The tokens lie end to end in `token_ids` and `positions`. Inside `with`, call `attend` once for
    each layer. Entering raises `PoolFullError` if there is no room; after that or any other error,
    the sequences are as they were.
    """

    def __init__(self, sequences: Iterable[PagedSequence], token_ids: Iterable[Any]) -> None:
        self.sequences, self.tokens = _checked(sequences, token_ids)
        self.pool = pool = self.sequences[0].pool
        self.ends = list(accumulate(map(len, self.tokens)))
        """Where each sequence's tokens end."""
        flat = [token for tokens in self.tokens for token in tokens]
        self.token_ids = torch.tensor(flat, device=pool.layout.device)
        pairs = zip(self.sequences, self.tokens, strict=True)
        positions = np.concatenate([s.tokens + np.arange(len(tokens)) for s, tokens in pairs])
        self.positions = torch.from_numpy(positions).to(pool.layout.device)
        self._starts = [sequence.tokens for sequence in self.sequences]
        self._queries: dict[int, torch.Tensor] = {}
        self._groups: list[_Group] = []
        self._reader: SpillReader | None = None

    def __enter__(self) -> Self:
        for sequence, start in zip(self.sequences, self._starts, strict=True):
            sequence.check()
            if sequence.tokens != start:
                raise ValueError("a sequence has grown since this step was made; make a new step")
        try:
            self._make_room()
            self._reserve()
            self._upload_tables()
            if isinstance(self.pool, SpillingPool) and any(group.spilled for group in self._groups):
                contexts = [g.spilled.extents if g.spilled else () for g in self._groups]
                self._reader = self.pool.start_reading(contexts)
        except BaseException:
            self._end()
            raise
        for sequence in self.sequences:
            sequence.stepping = True
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        try:
            if kind is None:
                self._commit()
        finally:
            self._end()

    @torch.no_grad()
    def attend(
        self,
        layer: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float | None = None,
    ) -> torch.Tensor:
        """Writes a layer's new KV and gives its causal attention. All are `[head, token, channel]`.

        Positions must be in the queries and keys already. Neighbouring query heads share a KV head.
        """
        self._check(layer, queries, keys, values)
        for half, new in zip(self.pool.kv, (keys, values), strict=True):
            half.flatten(0, 1).index_copy_(0, self._slots[layer], new.flatten(0, 1))
        scale = queries.shape[2] ** -0.5 if scale is None else scale
        outputs = []
        for number, group in enumerate(self._groups):
            new_kv = [_by_sequence(part, group) for part in (queries, keys, values)]
            if group.spilled:
                output = self._attend_spilled(number, layer, scale, *(part[0] for part in new_kv))
            else:
                output = self._attend(group, layer, scale, *new_kv)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        self._queries[layer] = queries.index_select(1, self._scoring_rows) * scale
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).transpose(0, 1)

    def _attend(self, group: _Group, layer: int, scale: float, *new: torch.Tensor) -> torch.Tensor:
        """The step's queries, keys, values and result are `[sequence, head, token, channel]`."""
        queries, keys, values = new
        if group.is_first:
            shares = queries.shape[1] != keys.shape[1]
            return scaled_dot_product_attention(
                queries, keys, values, is_causal=True, scale=scale, enable_gqa=shares
            )
        pages = group.pages[layer, :, : group.widths[layer]]
        keys, values = (self.pool.read(half, pages)[:, None] for half in (0, 1))
        grouped = queries.reshape(len(pages), -1, *queries.shape[2:])
        output = _attend_ragged(grouped, keys, values, group.past[layer], scale)
        return output.reshape(*queries.shape[:3], -1)

    def _attend_spilled(
        self, number: int, layer: int, scale: float, *new: torch.Tensor
    ) -> torch.Tensor:
        """For one sequence, whose queries, keys and values are `[head, token, channel]`."""
        queries, keys, values = new
        group = self._groups[number]
        assert group.spilled and self._reader
        attention = RunningAttention(queries, len(keys), scale)
        held = int(group.spilled.lengths[0, 0])
        if group.count == 1:
            held += 1  # Its KV is in the pages already, and needs no mask.
        else:
            attention.add(keys, values, causal=True)
        if held:
            pages = group.pages[layer]
            attention.add(self.pool.read(0, pages)[:, :held], self.pool.read(1, pages)[:, :held])
        for keys, values in self._reader.chunks(layer, number, queries.device):
            attention.add_runs(keys, values)
        return attention.result()[None]

    def _make_room(self) -> None:
        if isinstance(pool := self.pool, SpillingPool):
            pool.note_used(self.sequences)
            wanted = sum(map(count_new_pages, self.sequences, map(len, self.tokens)))
            pool.make_room(lambda: wanted)

    def _reserve(self) -> None:
        """Allocates the pages that each head will write, and copies a shared one on write."""
        pool = self.pool
        tables, masks = zip(*map(_new_pages, self.sequences, map(len, self.tokens)), strict=True)
        old = np.concatenate([table[mask] for table, mask in zip(tables, masks, strict=True)])
        if not len(old):
            return
        shared = [half.index_select(0, pool.on_device(pages_of(old))) for half in pool.kv]
        fresh = pool.allocator.exchange(pages_of(old), len(old))
        parts = np.split(fresh, np.cumsum([mask.sum() for mask in masks]))
        for sequence, table, mask, part in zip(self.sequences, tables, masks, parts, strict=False):
            table[mask] = part
            sequence.table = table
        try:
            for half, content in zip(pool.kv, shared, strict=True):
                half.index_fill_(0, pool.on_device(fresh), 0)  # A stale NaN would pass any mask.
                half.index_copy_(0, pool.on_device(fresh[old != NO_PAGE]), content)
        except BaseException:
            for sequence in self.sequences:  # Their last pages may not hold their KV.
                sequence.close()
            raise

    def _upload_tables(self) -> None:
        """Copies the slot mapping and the block tables to the device, once for all layers."""
        pool, size, device = self.pool, self.pool.block_tokens, self.pool.layout.device
        latest: list[int] = []
        slots, row = [], 0
        for sequence, tokens, end in zip(self.sequences, self.tokens, self.ends, strict=True):
            offsets = sequence.lengths[..., None] + np.arange(len(tokens))
            pages = np.take_along_axis(sequence.table, offsets // size, 2)
            slots.append(pages * size + offsets % size)
            latest += range(end - min(len(tokens), QUERY_TOKENS), end)
        self._slots = torch.from_numpy(np.concatenate(slots, 2)).to(device).flatten(1)
        self._scoring_rows = torch.tensor(latest, device=device)
        for (count, _), run in groupby(zip(self.sequences, self.tokens, strict=True), _group_key):
            members = [sequence for sequence, _ in run]
            self._groups.append(_make_group(pool, members, count, row))
            row += count * len(members)

    def _check(self, layer: int, queries: torch.Tensor, *kv: torch.Tensor) -> None:
        if not self._groups:
            raise ValueError("attend must be called inside the step's `with` block")
        if layer not in range(self.pool.grid[0]):
            raise ValueError(f"layer must be from 0 to {self.pool.grid[0] - 1}, not {layer!r}")
        for name, given, plane in zip(
            ("keys", "values"), kv, self.pool.layout.planes, strict=False
        ):
            shape = (plane.heads, self.ends[-1], plane.channels)
            if given.shape != shape or given.dtype != plane.dtype:
                raise ValueError(
                    f"{name} must be {plane.dtype} {list(shape)}, not {given.dtype} "
                    f"{list(given.shape)}"
                )
        if queries.shape[1:] != kv[0].shape[1:] or len(queries) % len(kv[0]):
            raise ValueError(
                f"queries must be shaped as the keys, {list(kv[0].shape)}, or have a multiple of "
                f"their heads, not {list(queries.shape)}"
            )

    def _commit(self) -> None:
        layers = range(self.pool.grid[0])
        if missed := [layer for layer in layers if layer not in self._queries]:
            raise ValueError(f"the step never attended in layer {missed[0]}, so it is undone")
        counts = [min(len(tokens), QUERY_TOKENS) for tokens in self.tokens]
        parts = torch.stack([self._queries[layer] for layer in layers]).split_with_sizes(counts, 2)
        pairs = zip(self.sequences, parts, strict=True)
        queries = [_latest_queries(sequence.queries, new) for sequence, new in pairs]
        for sequence, tokens, latest in zip(self.sequences, self.tokens, queries, strict=True):
            sequence.token_ids += tokens
            sequence.lengths, sequence.queries = sequence.lengths + len(tokens), latest
        for sequence in self.sequences:
            sequence.publish()

    def _end(self) -> None:
        """Gives back the pages that an unfinished step took."""
        reader, self._reader, self._groups, self._queries = self._reader, None, [], {}
        for sequence, start in zip(self.sequences, self._starts, strict=True):
            sequence.stepping = False
            if sequence.tokens == start and not sequence.closed:
                ends = -(-sequence.lengths // self.pool.block_tokens)
                spare = np.arange(sequence.table.shape[2]) >= ends[..., None]
                self.pool.allocator.release(pages_of(sequence.table[spare]))
                sequence.table = np.where(spare, NO_PAGE, sequence.table)[:, :, : ends.max()]
        if reader:
            reader.close()


def count_new_pages(sequence: PagedSequence, tokens: int) -> int:
    """How many pages a step of this many tokens would allocate for the sequence."""
    size, lengths = sequence.pool.block_tokens, sequence.lengths
    added = -(-(lengths + tokens) // size) + -lengths // size
    # One token copies the same shared pages as any number would.
    return int(added.sum() + _new_pages(sequence, 1)[1][lengths % size > 0].sum())


def _new_pages(sequence: PagedSequence, tokens: int) -> tuple[IntArray, npt.NDArray[np.bool_]]:
    """The sequence's table, widened for `tokens`, and a mask of entries that need a new page."""
    pool, size = sequence.pool, sequence.pool.block_tokens
    ends = -(-(sequence.lengths + tokens) // size)
    table = _widened(sequence.table, ends.max())
    numbers = np.arange(table.shape[2])
    mask = (numbers >= sequence.lengths[..., None] // size) & (numbers < ends[..., None])
    mask[mask] = (table[mask] == NO_PAGE) | pool.allocator.is_shared(table[mask])
    return table, mask


def _group_key(pair: tuple[PagedSequence, list[int]]) -> tuple[int, object]:
    sequence, tokens = pair
    # A group is padded to its longest, so its lengths stay within a factor of two.
    return len(tokens), sequence if sequence.extents else sequence.tokens.bit_length()


def _checked(
    sequences: Iterable[PagedSequence], token_ids: Iterable[Any]
) -> tuple[list[PagedSequence], list[list[int]]]:
    batch = list(sequences) if isinstance(sequences, Iterable) else [None]
    checked = [sequence for sequence in batch if isinstance(sequence, PagedSequence)]
    if len(checked) < len(batch):
        raise TypeError("sequences must be a list of what open or fork gave, even if of one")
    tokens = [as_tokens(each) for each in token_ids]
    if not checked or len(tokens) != len(checked) or not all(tokens):
        raise ValueError(
            f"a step needs one or more sequences, and one or more tokens for each; got "
            f"{len(checked)} sequences, and lists of {[len(each) for each in tokens]} tokens"
        )
    if len(set(checked)) < len(checked):
        raise ValueError("a sequence can be in a step only once; fork it")
    if any(sequence.pool is not checked[0].pool for sequence in checked):
        raise ValueError("the sequences of a step must be of one pool")
    return checked, tokens


def _make_group(pool: PagePool, members: Sequence[PagedSequence], count: int, row: int) -> _Group:
    width = max(sequence.table.shape[2] for sequence in members)
    table = np.concatenate([_widened(sequence.table, width) for sequence in members], 1)
    past = np.concatenate([sequence.lengths for sequence in members], 1)
    return _Group(
        slice(row, row + count * len(members)),
        count,
        pool.on_device(table),
        torch.from_numpy(past).to(pool.layout.device),
        (-(-(past.max(1) + count) // pool.block_tokens)).tolist(),
        is_first=not past.any(),
        spilled=members[0] if members[0].extents else None,
    )


def _attend_ragged(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    past: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """Causal attention with each KV head as a batch entry, since their `past` lengths differ."""
    _, shared, count, _ = queries.shape
    slots, past = torch.arange(keys.shape[2], device=past.device), past[:, None, None, None]
    if count == 1:  # A KV head's query heads are passed as tokens, so its KV is read only once.
        tokens = queries.transpose(1, 2)
        return scaled_dot_product_attention(tokens, keys, values, slots <= past, scale=scale)
    keys, values = keys.expand(-1, shared, -1, -1), values.expand(-1, shared, -1, -1)
    outputs = []
    for start in range(0, count, _CHUNK_TOKENS):
        rows = slice(start, min(start + _CHUNK_TOKENS, count))
        seen = slice(len(slots) - (count - rows.stop))
        mask = slots[seen] <= past + slots[rows, None]
        outputs.append(
            scaled_dot_product_attention(
                queries[:, :, rows], keys[:, :, seen], values[:, :, seen], mask, scale=scale
            )
        )
    return torch.cat(outputs, 2)


def _by_sequence(packed: torch.Tensor, group: _Group) -> torch.Tensor:
    heads, _, channels = packed.shape
    return packed[:, group.rows].view(heads, -1, group.count, channels).transpose(0, 1)


def _widened(table: IntArray, width: int) -> IntArray:
    wide = np.full((*table.shape[:2], width), NO_PAGE)
    wide[:, :, : table.shape[2]] = table
    return wide


def _latest_queries(old: torch.Tensor | None, new: torch.Tensor) -> torch.Tensor:
    if old is None:
        return new.clone()  # A view would keep the whole batch's queries alive.
    return torch.cat([old[:, :, max(0, old.shape[2] + new.shape[2] - QUERY_TOKENS) :], new], 2)
