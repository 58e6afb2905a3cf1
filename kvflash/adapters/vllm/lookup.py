"""Decides, without waiting, which chunks a request is to load."""

import collections
import contextlib
import itertools
import logging

from vllm.v1.kv_offload.base import LookupResult, get_offload_group_idx
from vllm.v1.kv_offload.config import OffloadingConfig

from kvflash.adapters.backend import Backend
from kvflash.adapters.vllm.request import Request

logger = logging.getLogger("kvflash")

_MOST_LOADS_PER_CHUNK = 2


class Lookup:
    """Only vLLM's threads, which take turns, may call."""

    def __init__(
        self, backend: Backend, config: OffloadingConfig, buffer_chunks: int, min_tokens: int
    ) -> None:
        self._backend = backend
        self._store = backend.store
        self._buffer_chunks = buffer_chunks
        self._min_tokens = min_tokens
        self._full_attention_tokens = {
            group.group_id: group.tokens_per_block * config.cache.blocks_per_chunk
            for group in config.groups
            if group.sliding_window_size_in_chunks is None
        }
        self._pins = contextlib.ExitStack()
        self._offered: collections.Counter[Request] = collections.Counter()

    def find(self, name: bytes, request: Request) -> LookupResult:
        """A local hit is pinned until `end_step`, by when vLLM has submitted its load."""
        if name in request.failed or not self._may_load_more(request):
            return LookupResult.MISS
        if not self._backend.local and not self._has_answer(name, request):
            return LookupResult.RETRY
        if not self._is_present(name, request) or not self._is_worth_loading(name, request):
            return LookupResult.MISS
        if self._backend.local:
            self._pins.enter_context(self._store.pin(request.keys(name)))
            if not self._is_present(name, request):  # Compaction came first.
                return LookupResult.MISS
        self._offered[request] += 1
        return LookupResult.HIT

    def end_step(self) -> None:
        self._pins.close()
        self._offered.clear()

    def _may_load_more(self, request: Request) -> bool:
        # vLLM makes room for a hit by evicting any idle chunk from its buffer, even one just
        # loaded for this request, and then asks for that again. Only a miss ends the circle.
        most = min(self._buffer_chunks, _MOST_LOADS_PER_CHUNK * max(1, len(request.positions)))
        return request.loaded_chunks + self._offered[request] < most

    def _is_present(self, name: bytes, request: Request) -> bool:
        if self._backend.local:
            return any(key in self._store for key in request.keys(name))
        return request.answers.get(name, False)

    def _is_worth_loading(self, name: bytes, request: Request) -> bool:
        """A window or a recurrent state always is: it stands for the whole prefix."""
        group = get_offload_group_idx(name)
        chunk_tokens, first = self._full_attention_tokens.get(group), request.positions.get(name)
        if request.worth_loading or chunk_tokens is None or first is None:
            return True
        ends = range(first, first + self._min_tokens, chunk_tokens)
        run = [
            other
            for other, end in request.positions.items()
            if end in ends and get_offload_group_idx(other) == group
        ]
        request.worth_loading = len(run) >= len(ends) and all(
            self._is_present(other, request) for other in run
        )
        return request.worth_loading

    def _has_answer(self, name: bytes, request: Request) -> bool:
        """Asks a cluster about all of the request's chunks at once."""
        if request.question is not None and request.question.done():
            request.answers.update(request.question.result())
            request.question = None
        if name not in request.answers and request.question is None:
            chain = request.chain([name])
            request.question = self._backend.readers.submit(self._ask, request, chain)
        return name in request.answers

    def _ask(self, request: Request, chain: dict[bytes, bytes]) -> dict[bytes, bool]:
        try:
            chain = request.find(chain)
            sizes = self._store.sizes(chain.values())
            # Pins would cost two more round trips to every node, and the load is a step away.
            self._store.touch(list(itertools.compress(chain.values(), sizes)))
            return dict(zip(chain, map(bool, sizes), strict=True))
        except Exception:
            logger.exception("kvflash: cannot look chunks up; they are recomputed")
            return dict.fromkeys(chain, False)
