"""The events that tell routers which chunks are on flash."""

import collections
import threading

from vllm.v1.kv_offload.base import (
    Locality,
    Medium,
    OffloadingEvent,
    OffloadingKVEventsConfig,
    ReqContext,
)

from kvflash.adapters.backend import Adoption, Backend

# A restart announces the whole store, and vLLM builds a router's events on the scheduler's thread.
_MAX_NAMES_PER_STEP = 2048


class KvEventPublisher:
    """Any thread may call. It is silent if vLLM's events are off, and on a cluster.

    The store's size bounds the queue: a chunk's events alternate between stored and removed, and
    vLLM takes events at each step that submits jobs.
    """

    def __init__(
        self,
        backend: Backend,
        adoption: Adoption,
        config: OffloadingKVEventsConfig,
        locality: Locality,
    ) -> None:
        self._locality = locality
        self._describes = config.self_describing_kv_events
        self._events: collections.deque[OffloadingEvent] = collections.deque()
        self._without_tokens: set[bytes] = set()
        """Chunks of an earlier run, which were announced without their tokens."""
        self._context: ReqContext | None = None
        self._adding = threading.Lock()
        self._queueing = threading.RLock()
        enabled = config.enable_kv_cache_events
        self._catalog = (
            backend.open_catalog(adoption.scope, self._queue, adoption) if enabled else None
        )

    def add(self, chunks: dict[bytes, bytes], context: ReqContext) -> None:
        """Announces those of a request's chunks that routers do not know, or know by hash only."""
        if self._catalog is None:
            return
        with self._adding:
            self._context = context
            self._catalog.sweep()
            self._catalog.add(list(chunks.values()), list(chunks))
            with self._queueing:
                without_tokens = [name for name in chunks if name in self._without_tokens]
                self._queue(False, without_tokens, [])
                self._queue(True, without_tokens, [])
            self._context = None

    def has_events(self) -> bool:
        return bool(self._events)

    def take(self) -> list[OffloadingEvent]:
        events: list[OffloadingEvent] = []
        names = 0
        while self._events and names < _MAX_NAMES_PER_STEP:
            events.append(self._events.popleft())
            names += len(events[-1].keys)
        return events

    def _queue(self, stored: bool, names: list[bytes], sizes: list[int]) -> None:
        context = self._context if stored else None
        with self._queueing:
            if not stored:
                self._without_tokens.difference_update(names)
            elif context is None and self._describes:
                self._without_tokens.update(names)
            self._events.extend(
                OffloadingEvent(
                    keys=names[start : start + _MAX_NAMES_PER_STEP],
                    medium=Medium.STORAGE,
                    removed=not stored,
                    locality=self._locality,
                    removal_expected=stored,
                    req_context=context,
                )
                for start in range(0, len(names), _MAX_NAMES_PER_STEP)
            )
