"""The store's events for one scope, by the engine's names, whichever process caused them."""

import contextlib
import itertools
import logging
import operator
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeAlias

from kvflash.adapters.backend.jobs import result_of
from kvflash.adapters.backend.scope import Scope
from kvflash.client.interface import BlockEvent, BlockStore, EventStream
from kvflash.core.errors import Error, StoreClosedError

logger = logging.getLogger("kvflash")

Listener: TypeAlias = Callable[[bool, list[bytes], list[int]], None]
"""Gets `stored` (false for blocks that have gone), names and sizes.

Calls come from any thread, one at a time. It must not wait, and may not call the feed.
"""

_POLL_INTERVAL_S = 0.1


class EventFeed:
    """Tells a listener of the blocks that are present, and then of each change, in order.

    Any thread may call. `Backend.follow` makes one.
    """

    def __init__(
        self,
        store: BlockStore,
        events: EventStream,
        scope: Scope,
        listener: Listener,
        is_local: bool,
    ) -> None:
        self._store = store
        self._events = events
        self._prefix = scope.name_prefix
        self._is_local = is_local
        self._listener = listener
        self._lock = threading.Lock()
        """Keeps the listeners' calls apart. It is never held while waiting for the store."""
        self._polling = threading.Lock()
        self._next_poll: Future[None] = Future()
        """Done when the thread's next poll has ended, and for good once the thread has."""
        self._wake = threading.Event()
        self._closing = threading.Event()
        self.poll()
        self._thread = threading.Thread(target=self._run, name="kvflash-events", daemon=True)
        self._thread.start()

    def poll(self) -> None:
        """Tells the listener of the changes so far. It blocks, so a job uses `catch_up`."""
        while True:
            with self._polling:
                if not (batch := self._events.take()):
                    return
                with self._lock:
                    self._tell(self._listener, batch)

    async def catch_up(self) -> None:
        """`poll` for a job. If a server does not answer, it ends without the changes."""
        if self._is_local:
            return self.poll()
        polled = self._next_poll
        self._wake.set()
        return await result_of(polled)

    def replay(self, listener: Listener) -> None:
        """Tells `listener` of the blocks that are present, and of the changes meanwhile.

        It walks the whole store. Whoever also follows the feed may hear of a change twice, but the
        last event for each name is right. It raises `Error` if a server is away meanwhile.
        """
        self.poll()
        events = self._store.watch()
        assert events
        with contextlib.closing(events):
            while not self._closing.is_set() and (batch := events.take()):
                with self._lock:
                    self._tell(listener, batch)
        if not (events.has_listed or self._closing.is_set()):
            raise Error("kvflash: cannot list the blocks, since the store's server does not answer")

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        self._thread.join()
        with self._lock, contextlib.suppress(StoreClosedError):
            self._events.close()

    def _run(self) -> None:
        ending = False
        while not ending:
            self._wake.wait(_POLL_INTERVAL_S)
            self._wake.clear()
            ending = self._closing.is_set()
            polled, self._next_poll = self._next_poll, Future()
            try:
                self.poll()
            except StoreClosedError:
                ending = True
            except Exception:
                logger.exception("kvflash: cannot pass the store's events on")
            polled.set_result(None)
        self._next_poll.set_result(None)

    def _tell(self, listener: Listener, events: Iterable[BlockEvent]) -> None:
        changes = [
            (stored, name[len(self._prefix) :], size)
            for stored, _, size, name in events
            if name.startswith(self._prefix)
        ]
        for stored, run in itertools.groupby(changes, operator.itemgetter(0)):
            _, names, sizes = zip(*run, strict=True)
            listener(stored, list(names), list(sizes))
