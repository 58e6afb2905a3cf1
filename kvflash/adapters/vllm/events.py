"""The events that tell routers which chunks are on flash."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Collection, Iterator

from vllm.v1.kv_offload.base import (
    Locality,
    Medium,
    OffloadingEvent,
    OffloadingKVEventsConfig,
    ReqContext,
)

from kvflash.adapters.backend import Adoption, Backend, result_of

# A restart announces the whole store, and vLLM builds a router's events on the scheduler's thread.
_MAX_NAMES_PER_STEP = 2048


class KvEventPublisher:
    """Passes the store's events on. It is silent if vLLM's events are off, and on a cluster.

    Events wait here until vLLM's next step. Any thread may call.
    """

    def __init__(
        self,
        backend: Backend,
        adoption: Adoption,
        config: OffloadingKVEventsConfig,
        locality: Locality,
    ) -> None:
        self._store = backend.store
        self._adoption = adoption
        self._locality = locality
        self._describes = config.self_describing_kv_events
        self._events: collections.deque[OffloadingEvent] = collections.deque()
        self._contexts: dict[bytes, ReqContext] = {}
        """The request of each chunk that a job is moving. vLLM takes an event's tokens from it."""
        self._with_tokens: set[bytes] = set()
        """Chunks that were announced with their tokens, which vLLM keeps for them as well."""
        self._lock = threading.Lock()
        enabled = config.enable_kv_cache_events
        self._feed = backend.follow(adoption.scope, self._on_change, adoption) if enabled else None

    @contextlib.contextmanager
    def moving(self, names: Collection[bytes], context: ReqContext) -> Iterator[None]:
        """Those of the chunks that are announced meanwhile get this request's tokens."""
        names = names if self._feed else ()
        self._contexts.update(dict.fromkeys(names, context))
        try:
            yield
        finally:
            for name in names:
                self._contexts.pop(name, None)

    async def catch_up(self, chunks: dict[bytes, bytes], context: ReqContext) -> None:
        """Ends a job, given the name and key of each of its chunks that is on flash.

        Chunks of an earlier run or another engine, which routers know by hash only, are announced
        again with their tokens.
        """
        if self._feed is None:
            return
        self._feed.poll()
        scope, adopted = self._adoption.scope, self._adoption.adopted
        old = {name for name, key in chunks.items() if adopted and key != scope.key(name)}
        if not old and (not self._describes or self._with_tokens.issuperset(chunks)):
            return
        # Leased, or a chunk might be announced after its eviction was.
        with await result_of(self._store.submit_lease(chunks.values())) as lease:
            sizes = {name: size for name, size in zip(chunks, lease.sizes, strict=True) if size}
            self._feed.name_old_blocks({chunks[n]: (n, s) for n, s in sizes.items() if n in old})
            with self._lock:
                if self._describes:
                    names = [name for name in sizes if name not in self._with_tokens]
                    self._queue(False, names, None)
                    self._queue(True, names, context)

    def has_events(self) -> bool:
        return bool(self._events)

    def take(self) -> list[OffloadingEvent]:
        events: list[OffloadingEvent] = []
        names = 0
        while self._events and names < _MAX_NAMES_PER_STEP:
            events.append(self._events.popleft())
            names += len(events[-1].keys)
        return events

    def _on_change(self, stored: bool, names: list[bytes], sizes: list[int]) -> None:
        contexts = [self._contexts.get(name) if stored else None for name in names]
        pairs = zip(names, contexts, strict=True)
        with self._lock:
            for _, run in itertools.groupby(pairs, lambda pair: id(pair[1])):
                run_names, (context, *_) = zip(*run, strict=True)
                self._queue(stored, list(run_names), context)

    def _queue(self, stored: bool, names: list[bytes], context: ReqContext | None) -> None:
        if not stored:
            self._with_tokens.difference_update(names)
        elif context is not None and self._describes:
            self._with_tokens.update(names)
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
