"""Decides, without waiting, which chunks a request is to load."""

import collections
import logging
from concurrent.futures import Future
from typing import TypeAlias

from vllm.v1.kv_offload.base import LookupResult, get_offload_group_idx
from vllm.v1.kv_offload.config import OffloadingConfig

from kvflash.adapters.backend import Backend, result_of
from kvflash.adapters.vllm.request import Request
from kvflash.client.interface import Lease

logger = logging.getLogger("kvflash")

_MAX_LOADS_PER_CHUNK = 2

Answer: TypeAlias = tuple[list[bytes], Lease]
"""The names that were asked for, and their lease."""


class Lookup:
    """Only vLLM's threads may call, one at a time."""

    def __init__(
        self, backend: Backend, config: OffloadingConfig, buffer_chunks: int, min_tokens: int
    ) -> None:
        self._backend = backend
        self._buffer_chunks = buffer_chunks
        self._min_tokens = min_tokens
        self._full_attention_tokens = {
            group.group_id: group.tokens_per_block * config.cache.blocks_per_chunk
            for group in config.groups
            if group.sliding_window_size_in_chunks is None
        }
        self._offered: dict[Request, set[bytes]] = collections.defaultdict(set)
        """This step's hits. vLLM may ask about each again before it commits to loading them."""
        self._pending: dict[Request, Future[Answer]] = {}
        self._leased: set[Request] = set()
        self._answered_at_once: set[Request] = set()
        """Requests whose lookup needed no round trip. They look up again in the next step, so
        that they see the chunks that were stored or evicted since."""

    def find(self, name: bytes, request: Request) -> LookupResult:
        """A hit is leased until `end_step`, by when vLLM has submitted its load.

        An answer that came late outlives its lease, so in later steps a hit may have been evicted.
        """
        if name in request.failed or not self._may_load(name, request):
            return LookupResult.MISS
        if name not in request.sizes:
            self._ask(name, request)
        if name not in request.sizes:
            return LookupResult.RETRY
        if not request.sizes[name] or not self._is_worth_loading(name, request):
            return LookupResult.MISS
        self._offered[request].add(name)
        return LookupResult.HIT

    def end_step(self) -> None:
        for request in self._leased:
            request.leases.close()
        # Other answers are kept, or their requests would wait for a round trip at each step.
        for request in self._answered_at_once:
            request.sizes.clear()
        self._leased.clear()
        self._answered_at_once.clear()
        self._offered.clear()
        for request in list(self._pending):  # vLLM may never ask about an aborted one again.
            self._collect(request)

    def has_leases(self) -> bool:
        """Whether a lease is held or on its way, so that a further `end_step` must release it."""
        return bool(self._pending or self._leased)

    def _ask(self, name: bytes, request: Request) -> None:
        """Leases all of the request's chunks in one call."""
        is_new = request not in self._pending
        if is_new:
            self._pending[request] = self._backend.jobs.start(self._lease(request, name))
        if self._collect(request) and is_new:
            self._answered_at_once.add(request)

    def _collect(self, request: Request) -> bool:
        """Gives the request its answer, if that has arrived."""
        if not self._pending[request].done():
            return False
        names, lease = self._pending.pop(request).result()
        request.sizes.update(zip(names, lease.sizes, strict=True))
        request.leases.callback(lease.release)
        self._leased.add(request)
        return True

    async def _lease(self, request: Request, name: bytes) -> Answer:
        chain = request.chain([name])
        lease = Lease([None] * len(chain), lambda: None)  # All miss, unless the store answers.
        try:
            if request.has_current_lora():
                lease = await result_of(self._backend.store.submit_lease(chain.values()))
        except Exception:
            logger.exception("kvflash: cannot look chunks up; they are recomputed")
        return list(chain), lease

    def _may_load(self, name: bytes, request: Request) -> bool:
        # vLLM makes room for a hit by evicting any idle chunk from its buffer, even one just
        # loaded for this request, and then asks for that again. Only a miss ends that loop.
        limit = min(self._buffer_chunks, _MAX_LOADS_PER_CHUNK * (request.chunks + 1))
        offered = self._offered[request]
        return name in offered or request.loaded_chunks + len(offered) < limit

    def _is_worth_loading(self, name: bytes, request: Request) -> bool:
        """Applies `min_tokens`. A sliding window or a recurrent state is always worth loading."""
        group = get_offload_group_idx(name)
        position = request.context.get_offload_key_position
        chunk_tokens, first = self._full_attention_tokens.get(group), position(name)
        if request.worth_loading or chunk_tokens is None or first is None:
            return True
        ends = range(first, first + self._min_tokens, chunk_tokens)
        run = [
            other
            for other in request.sizes
            if position(other) in ends and get_offload_group_idx(other) == group
        ]
        request.worth_loading = len(run) >= len(ends) and all(map(request.sizes.get, run))
        return request.worth_loading
