"""Puts each block in the store as it fills, on a thread beside the decode loop."""

import ctypes
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from transformers import StoppingCriteria

from kvflash.adapters.transformers.layout import planes_of
from kvflash.core.errors import Error
from kvflash.core.keys import Namespace
from kvflash.core.labels import Labels
from kvflash.core.stats import PutStatus
from kvflash.paged.layout import Layout
from kvflash.paged.stager import HostStager
from kvflash.store.interface import BlockStore

_DROPPED = (
    "the store dropped it; it may be too small, at a quota, full of pinned or kept blocks, "
    "or unable to write"
)


def _use_one_openmp_thread() -> None:
    """Keeps a codec from starting a second OpenMP team, which would slow every step of decoding.

    `torch.set_num_threads` would also reach every thread that starts later.
    """
    torch.get_num_threads()  # torch sets a thread's count at its first use, so that comes first.
    if set_threads := getattr(ctypes.CDLL(None), "omp_set_num_threads", None):
        set_threads(1)


class BackgroundWriter(StoppingCriteria):
    """Serves one call. It is a stopping criterion only for `generate` to call after each token.

    No queue of blocks is needed: the cache only grows, so the thread copies from it whenever the
    store has room. A slow drive costs decoding neither time nor memory.
    """

    def __init__(
        self,
        store: BlockStore,
        namespace: Namespace,
        layout: Layout,
        cache: Any,
        first_block: int,
        labels: Labels,
    ) -> None:
        self._store = store
        self._namespace = namespace
        self._layout = layout
        self._cache = cache
        self._labels = labels
        self._thread = ThreadPoolExecutor(1, "kvflash-writer", _use_one_openmp_thread)
        self._job: Future[None] | None = None
        self._token_ids: torch.Tensor | None = None
        self._next_block = first_block
        self._stopped = False
        self.stored_blocks = 0
        self.failure: str | None = None
        """Why writing ended early, if it did."""

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> Any:
        self._token_ids = input_ids
        if self._job is None or self._job.done():
            self._advance()
        return input_ids.new_zeros(1, dtype=torch.bool)

    def finish(self) -> None:
        """Returns once the store has been offered every full block."""
        self._advance()
        self._join()

    def write(self, token_ids: torch.Tensor) -> None:
        """Offers the store every full block of tokens that have all been run, and waits."""
        self._submit(token_ids)
        self._join()

    def close(self) -> None:
        """Skips the blocks that are not yet written, and joins the thread."""
        self._stopped = True
        self._thread.shutdown()

    def _join(self) -> None:
        if self._job is not None:
            self._job.result()

    def _advance(self) -> None:
        self._join()
        if self._token_ids is not None and not self._stopped:
            # The newest token has been chosen but not run, so it has no KV yet.
            self._submit(self._token_ids[:, :-1])

    def _submit(self, token_ids: torch.Tensor) -> None:
        full = token_ids.shape[1] // self._layout.block_tokens
        if blocks := range(self._next_block, full):
            self._next_block = full
            stager = HostStager(self._store, self._layout, len(blocks), side_stream=True)
            self._job = self._thread.submit(self._put, token_ids.cpu(), blocks, stager)

    # The caller's tensors may be inference tensors, and that mode is set for each thread.
    @torch.inference_mode()
    def _put(self, token_ids: torch.Tensor, blocks: range, stager: HostStager) -> None:
        keys = self._namespace.keys(token_ids.numpy())
        for batch in stager.batches(blocks):
            if self._stopped:
                return
            planes = (self._layout.in_plane(plane, batch) for plane in planes_of(self._cache))
            try:
                statuses = stager.write(keys, batch, planes, self._labels)
            except (Error, ValueError, MemoryError, torch.OutOfMemoryError) as error:
                self.failure, self._stopped = str(error) or type(error).__name__, True
                return
            self.stored_blocks += statuses.count(PutStatus.STORED)
            if PutStatus.DROPPED in statuses:
                # No block after a gap can be restored.
                self.failure, self._stopped = _DROPPED, True
