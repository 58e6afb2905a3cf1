"""The events that tell routers which chunks are on flash."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Collection, Iterator
from typing import NamedTuple

from vllm.v1.kv_offload.base import (
    Locality,
    Medium,
    OffloadingEvent,
    OffloadingKVEventsConfig,
    ReqContext,
)

from kvflash.adapters.backend import Backend, EventFeed, Scope, result_of
from kvflash.adapters.vllm import releases
from kvflash.client.interface import Candidates
from kvflash.core.errors import Error

# A restart announces the whole store, and vLLM builds a router's events on the scheduler's thread.
_MAX_NAMES_PER_STEP = 2048


class _Change(NamedTuple):
    """What routers have yet to hear of a chunk: that it has gone, that it is there, or both."""

    removed: bool
    stored: bool
    context: ReqContext | None = None


class KvEventPublisher:
    """Passes the store's events on. It is silent if vLLM's events are off, and on a cluster.

    Changes wait here until vLLM's next step, which an idle engine does not take while others fill
    a shared store. So there is one for each chunk, and none for a chunk that came and went.
    Any thread may call.
    """

    def __init__(
        self, backend: Backend, config: OffloadingKVEventsConfig, locality: Locality
    ) -> None:
        self._backend = backend
        self._locality = locality
        self._sends_tokens = config.self_describing_kv_events
        self._changes: collections.OrderedDict[bytes, _Change] = collections.OrderedDict()
        self._contexts: dict[bytes, ReqContext] = {}
        """The request of each chunk that a job is moving. vLLM takes an event's tokens from it."""
        self._with_tokens: set[bytes] = set()
        """Chunks that were announced with their tokens, which vLLM keeps for them as well."""
        self._lock = threading.Lock()
        self._enabled = config.enable_kv_cache_events
        self._feed: EventFeed | None = None

    def follow(self, scope: Scope) -> None:
        """Withdraws the previous scope's chunks, and announces this one's. It blocks."""
        if self._feed:
            with contextlib.suppress(Error):  # Routers keep stale chunks, but the engine goes on.
                self._feed.replay(lambda _, names, sizes: self._on_change(False, names, sizes))
            self._feed.close()
        if self._enabled:
            self._feed = self._backend.follow(scope, self._on_change)

    @contextlib.contextmanager
    def attributed_to(self, names: Collection[bytes], context: ReqContext) -> Iterator[None]:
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
        await self._feed.catch_up()
        if not self._sends_tokens or self._with_tokens.issuperset(chunks):
            return
        # Leased, or a chunk might be announced after its eviction was.
        leased = self._backend.store.submit_lease(Candidates(chunks.values()))
        with await result_of(leased) as lease:
            present = [name for name, size in zip(chunks, lease.sizes, strict=True) if size]
            with self._lock:
                names = [name for name in present if name not in self._with_tokens]
                self._queue(False, names, None)
                self._queue(True, names, context)

    def has_events(self) -> bool:
        return bool(self._changes)

    def take(self) -> list[OffloadingEvent]:
        with self._lock:
            count = min(len(self._changes), _MAX_NAMES_PER_STEP)
            changes = [self._changes.popitem(last=False) for _ in range(count)]
        removed = [name for name, change in changes if change.removed]
        events = [self._event(False, removed, None)] if removed else []
        stored = [(name, change.context) for name, change in changes if change.stored]
        for _, run in itertools.groupby(stored, lambda pair: id(pair[1])):
            names, (context, *_) = zip(*run, strict=True)
            events.append(self._event(True, list(names), context))
        return events

    def _on_change(self, stored: bool, names: list[bytes], sizes: list[int]) -> None:
        with self._lock:
            for name in names:
                # A slow server's event can come after `catch_up` has announced the chunk.
                if not (stored and name in self._with_tokens):
                    self._queue(stored, [name], self._contexts.get(name))

    def _queue(self, stored: bool, names: list[bytes], context: ReqContext | None) -> None:
        if not stored:
            self._with_tokens.difference_update(names)
        elif context is not None and self._sends_tokens:
            self._with_tokens.update(names)
        for name in names:
            waiting = self._changes.pop(name, None)
            if stored:
                self._changes[name] = _Change(bool(waiting and waiting.removed), True, context)
            elif waiting is None or waiting.removed:
                self._changes[name] = _Change(True, False)

    def _event(
        self, stored: bool, names: list[bytes], context: ReqContext | None
    ) -> OffloadingEvent:
        return OffloadingEvent(
            keys=names,
            medium=Medium.STORAGE,
            removed=not stored,
            locality=self._locality,
            removal_expected=stored,
            **(releases.event_origin(context, names) if context else {}),
        )
