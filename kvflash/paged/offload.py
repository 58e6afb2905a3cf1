"""Offloads a pool's blocks to a store and restores them, gathering and scattering their pages."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np
import torch

from kvflash.client.interface import BlockStore, Candidates
from kvflash.core.stats import PutStatus
from kvflash.paged.allocator import Block
from kvflash.paged.layout import Layout
from kvflash.paged.stager import HostStager, drop_non_finite

logger = logging.getLogger("kvflash")

_LOG_INTERVAL_S = 60.0


class PageOffloader:
    """Copies on the caller's thread and stream, so a page is safe to reuse when a call returns."""

    def __init__(self, store: BlockStore, layout: Layout, kv: Sequence[torch.Tensor]) -> None:
        self.store, self._layout, self._kv = store, layout, kv
        block_pages = len(layout.planes) // 2 * layout.planes[0].heads
        self._stager = HostStager(store, layout, len(kv[0]) // block_pages)
        self._log_due = 0.0
        self.is_model_unchanged: Callable[[], bool] = lambda: True
        """It may be slow, so it is called only if a block was computed after its last call."""
        self.ignored_errors: tuple[type[Exception], ...] = ()
        """Errors that end an `offload` early, and are not raised to its caller."""
        self._unchanged_until_ns = 0
        self._has_model_changed = False

    def has(self, keys: Iterable[bytes]) -> list[bool]:
        return [size == self._layout.block_bytes for size in self.store.sizes(keys)]

    def offload(self, blocks: Sequence[Block], wait: bool = False) -> None:
        """Puts those that the store lacks. Without `wait`, it drops what it cannot stage."""
        with contextlib.suppress(*self.ignored_errors):
            self._put_missing(self._of_unchanged_model(blocks), wait)

    def _put_missing(self, blocks: Sequence[Block], wait: bool) -> None:
        stored = self.has(Candidates(block.key for block in blocks))
        for run in _runs([block for block, has in zip(blocks, stored, strict=True) if not has]):
            chain, first, labels = run[0].chain, run[0].number, run[0].labels
            for batch in self._stager.batches(range(first, first + len(run))):
                planes = self._gather(run[batch.start - first : batch.stop - first])
                try:
                    statuses = self._stager.write(chain, batch, planes, labels, wait=wait)
                except ValueError as error:
                    # The store has no room for these labels. Raising would leave the blocks as the
                    # next victims, and so fail every sequence that needs a page.
                    self._log(error)
                    break
                if len(statuses) < len(batch) or PutStatus.DROPPED in statuses:
                    break  # No block after a gap can be restored.

    def restore(self, chain: list[bytes], blocks: Sequence[Block]) -> int:
        """Fills the pages of these blocks of `chain` up to the first miss, and says how many.

        The store counts the whole chain as used, even if the pool had all of it.
        """
        if not blocks:
            self.store.touch(chain)

        def scatter(rows: torch.Tensor, batch: range) -> None:
            pages = self._pages(blocks[batch.start : batch.stop])
            kv = [half.new_empty(*pages.shape, *half.shape[1:]) for half in self._kv]
            self._layout.decode(rows, _planes(kv))
            for half, decoded in zip(self._kv, kv, strict=True):
                half.index_copy_(0, pages.flatten(), decoded.flatten(0, 2))

        return self._stager.read(chain, [block.number for block in blocks], scatter)

    def drop_non_finite(self, chain: list[bytes]) -> None:
        """If the last `restore` ended at NaN or infinity, drops all such blocks of the chain."""
        if self._stager.read_non_finite:
            drop_non_finite(self.store, self._layout, chain)

    def _of_unchanged_model(self, blocks: Sequence[Block]) -> list[Block]:
        """Leaves out the blocks that may have been computed after the model changed."""
        if any(block.created_ns > self._unchanged_until_ns for block in blocks):
            self._has_model_changed = self._has_model_changed or not self.is_model_unchanged()
            if self._has_model_changed:
                self._log("the model's weights or settings have changed; make a new PagedModel")
            else:
                self._unchanged_until_ns = time.monotonic_ns()
        return [block for block in blocks if block.created_ns <= self._unchanged_until_ns]

    def _log(self, error: ValueError | str) -> None:
        if (now := time.monotonic()) >= self._log_due:
            self._log_due = now + _LOG_INTERVAL_S
            logger.warning("kvflash: some of the pool's blocks were not stored: %s", error)

    def _gather(self, blocks: Sequence[Block]) -> Iterator[torch.Tensor]:
        pages = self._pages(blocks)
        halves = (half.index_select(0, pages.flatten()) for half in self._kv)
        return _planes([torch.unflatten(half, 0, pages.shape) for half in halves])

    def _pages(self, blocks: Sequence[Block]) -> torch.Tensor:
        return torch.from_numpy(np.stack([b.pages for b in blocks])).to(self._layout.device)


def _planes(kv: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    for layer in range(kv[0].shape[1]):
        yield from (half[:, layer] for half in kv)


def _runs(blocks: list[Block]) -> list[list[Block]]:
    """Groups consecutive blocks of one sequence. Heads go first, since a tail alone is useless."""
    blocks.sort(key=lambda block: (id(block.chain), block.number))
    groups = groupby(enumerate(blocks), lambda pair: (id(pair[1].chain), pair[1].number - pair[0]))
    runs = [[block for _, block in group] for _, group in groups]
    return sorted(runs, key=lambda run: run[0].number)
