"""Where spilled KV lies: pinned in a store, or in host memory if the store does not take it.

An *extent* is a run of whole blocks of one sequence. Each of its layers is one block of the store,
under a random key, with no codec:

    | keys | values |        each: [head][token][channel]

Extents are freed by `purge`, not `delete`: a drive that misses a `delete` is wiped when it returns.
So those that will be freed together have a label in common, the number of their *group*.
"""

import contextlib
import itertools
import logging
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from kvflash.client.interface import BlockStore, Candidates, Offer
from kvflash.core.errors import Error
from kvflash.core.keys import KEY_BYTES
from kvflash.core.labels import Labels
from kvflash.core.stats import PutStatus
from kvflash.core.units import format_size
from kvflash.paged.allocator import PoolFullError
from kvflash.paged.host_buffers import host_buffer
from kvflash.paged.layout import Layout
from kvflash.paged.owners import OWNER_LABEL, new_owner, purge_dead_owners
from kvflash.paged.tenants import with_labels

logger = logging.getLogger("kvflash")

GROUP_LABEL = "spill_group"
_INTERVAL_S = 60.0


@dataclass(eq=False)
class Extent:
    start: int
    tokens: int
    group: str
    labels: Labels
    keys: list[bytes] = field(default_factory=list, repr=False)
    """One for each layer, or none if it stays out of the store."""
    in_ram: dict[int, torch.Tensor] = field(default_factory=dict, repr=False)
    """The rows of the layers that the store does not have."""
    pin: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    is_lost: bool = False


def token_bytes(layout: Layout) -> int:
    """The keys and values of one token in one layer."""
    return sum(plane.token_bytes for plane in layout.planes[:2])


def split_rows(layout: Layout, rows: torch.Tensor, tokens: int) -> list[torch.Tensor]:
    """The keys and values of extents of `tokens` each, as `[head, extent, token, channel]`."""
    planes, extents = layout.planes[:2], rows.view(len(rows) // tokens, -1)
    halves = extents.split_with_sizes([tokens * plane.token_bytes for plane in planes], 1)
    return [
        half.view(plane.dtype).view(-1, plane.heads, tokens, plane.channels).transpose(0, 1)
        for half, plane in zip(halves, planes, strict=True)
    ]


class ExtentStore:
    """Writes and frees a pool's extents, of up to `max_tokens` each."""

    def __init__(
        self, store: BlockStore | None, layout: Layout, max_tokens: int, ram_bytes: int
    ) -> None:
        self._store, self._layout, self._ram_limit_bytes = store, layout, ram_bytes
        self._layers = len(layout.planes) // 2
        self._rows = host_buffer(layout.device, max_tokens, token_bytes(layout))
        self._owner = new_owner()
        self._extents: set[Extent] = set()
        self._ram_bytes = 0
        self._log_due = self._purge_due = 0.0
        self._purge_dead_owners()

    @property
    def spilled_bytes(self) -> int:
        return sum(e.tokens for e in self._extents) * self._layers * token_bytes(self._layout)

    def extent_labels(self, labels: Labels, group: str = "0") -> Labels:
        """A sequence's labels plus the two that its extents add. Raises if that is too many."""
        return with_labels(labels, {OWNER_LABEL: self._owner, GROUP_LABEL: group})

    def new(self, start: int, tokens: int, labels: Labels, group: str | None) -> Extent:
        """`write` each of its layers next. It takes room until `free_all_but` frees it."""
        self._purge_dead_owners()
        if group is None:
            # Numbers are reused, or each sequence would add a series to the metrics.
            taken = {extent.group for extent in self._extents}
            group = next(name for name in map(str, itertools.count()) if name not in taken)
        extent = Extent(start, tokens, group, self.extent_labels(labels, group))
        self._extents.add(extent)
        if self._store is not None:
            keys = [secrets.token_bytes(KEY_BYTES) for _ in range(self._layers)]
            # A client of a shared store may pin only so many keys.
            with contextlib.suppress(Error, ValueError):
                extent.pin.enter_context(self._store.pin(keys))
                extent.keys = keys
        return extent

    def write(
        self, extent: Extent, layer: int, kv: Iterable[torch.Tensor], use_store: bool = True
    ) -> None:
        """From keys and values, each `[head, token, channel]`. Waits for the store."""
        if layer in extent.in_ram:
            return
        rows = self._rows[: extent.tokens]
        for half, given in zip(split_rows(self._layout, rows, extent.tokens), kv, strict=True):
            half[:, 0].copy_(given)
        if use_store and self._put(extent, layer, rows):
            return
        if self._ram_bytes + rows.numel() > self._ram_limit_bytes:
            raise PoolFullError(self._no_room())
        if self._store is not None and (now := time.monotonic()) >= self._log_due:
            self._log_due = now + _INTERVAL_S
            logger.warning("kvflash: the store does not take spilled pages, so they stay in RAM")
        extent.in_ram[layer] = rows.clone()
        self._ram_bytes += rows.numel()

    def mark_missing(self, extents: Iterable[Extent]) -> None:
        """Marks as lost those that the store has given up, with no read."""
        for extent in extents:
            keys = [key for layer, key in enumerate(extent.keys) if layer not in extent.in_ram]
            if self._store is not None and keys:
                try:
                    extent.is_lost |= None in self._store.sizes(Candidates(keys))
                except Error:
                    extent.is_lost = True

    def free_all_but(self, extents: set[Extent]) -> None:
        freed = self._extents - extents
        self._extents -= freed
        self._ram_bytes -= sum(rows.numel() for e in freed for rows in e.in_ram.values())
        groups = {e.group for e in freed if e.keys} - {e.group for e in self._extents}
        with contextlib.suppress(Error), contextlib.ExitStack() as unpin:
            for extent in freed:
                extent.in_ram.clear()
                unpin.push(extent.pin)
            if self._store is not None:
                for group in groups:
                    self._store.purge({OWNER_LABEL: self._owner, GROUP_LABEL: group})

    def _put(self, extent: Extent, layer: int, rows: torch.Tensor) -> bool:
        if self._store is None or not extent.keys:
            return False
        key = Offer([extent.keys[layer]], whole=True)  # An open sequence needs every layer.
        try:
            # A put would not replace a damaged block. Reading it makes the store drop it.
            if extent.is_lost and self._store.get(key)[0] is not None:
                return True
            return self._store.put(key, [rows.numpy().data], 0, extent.labels) == [PutStatus.STORED]
        except (Error, ValueError):  # It is closed, or has no room for another set of labels.
            return False

    def _purge_dead_owners(self) -> None:
        if self._store is not None and (now := time.monotonic()) >= self._purge_due:
            self._purge_due = now + _INTERVAL_S
            with contextlib.suppress(Error):
                purge_dead_owners(self._store)

    def _no_room(self) -> str:
        ram = f"spill_ram, {format_size(self._ram_limit_bytes)}, is used up"
        if self._store is None:
            return f"no room to spill pages: {ram}; raise it, pass a store, or close a sequence"
        return (
            f"no room to spill pages: the store does not take them (it is full of pinned blocks, "
            f"at a quota or a write budget, failed or closed), and {ram}; make room in either, or "
            f"close a sequence"
        )
