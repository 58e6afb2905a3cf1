"""The store's events for one scope, by the engine's names, whichever process caused them."""

import contextlib
import itertools
import logging
import operator
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import TypeAlias

from kvflash.adapters.backend.jobs import result_of
from kvflash.adapters.backend.old_catalog import OldCatalog
from kvflash.adapters.backend.scope import Scope
from kvflash.core.errors import StoreClosedError
from kvflash.store.interface import BlockEvent, BlockStore, EventStream

logger = logging.getLogger("kvflash")

Listener: TypeAlias = Callable[[bool, list[bytes], list[int]], None]
"""Gets `stored` (false for blocks that have gone), names and sizes.

Calls come from any thread, one at a time. It must not wait, and may not call the feed.
"""

_POLL_INTERVAL_S = 0.1
_TOUCH_INTERVAL_S = 1.0


class EventFeed:
    """Tells a listener of the blocks that are present, and then of each change, in order.

    Any thread may call. `Backend.follow` makes one.
    """

    def __init__(
        self,
        store: BlockStore,
        events: EventStream,
        scopes: Sequence[Scope],
        old: OldCatalog,
        listener: Listener,
        is_local: bool,
    ) -> None:
        """A name that has a block in several of the `scopes` is told of once for each."""
        self._store = store
        self._events = events
        self._prefixes = tuple(scope.name_prefix for scope in scopes)
        self._is_local = is_local
        self._old = old
        self._listener = listener
        self._lock = threading.Lock()
        """Never held while the store is asked, so a job may take it."""
        self._polling = threading.Lock()
        self._waiting: list[Future[None]] | None = []
        """Jobs that wait for the next poll. It is None once the thread has ended."""
        self._wake = threading.Event()
        self._closing = threading.Event()
        self.poll()
        self._thread = threading.Thread(target=self._run, name="kvflash-events", daemon=True)
        self._thread.start()

    def poll(self) -> None:
        """Tells the listener of the changes so far. It waits for a server, so no job may call."""
        while True:
            with self._polling:
                if not (batch := self._events.take()):
                    return
                with self._lock:
                    self._tell(self._listener, batch, forgets=True)

    async def catch_up(self) -> None:
        """`poll` for a job. If a server does not answer, it ends without the changes."""
        if self._is_local:
            return self.poll()
        polled: Future[None] = Future()
        with self._lock:
            if self._waiting is None:
                return None
            self._waiting.append(polled)
        self._wake.set()
        return await result_of(polled)

    def replay(self, listener: Listener) -> None:
        """Tells `listener` of the blocks that are present, and of the changes meanwhile.

        It walks the whole store. Whoever also follows the feed may hear of a change twice, but the
        last event for each name is right.
        """
        self.poll()
        events = self._store.watch()
        assert events
        with contextlib.closing(events):
            while not self._closing.is_set() and (batch := events.take()):
                with self._lock:
                    self._tell(listener, batch, forgets=False)

    def name_old_blocks(self, blocks: Mapping[bytes, tuple[bytes, int]]) -> None:
        """Gives names and sizes, by key, of leased blocks that an earlier release stored.

        The listener hears of those that its catalog left out.
        """
        with self._lock:
            if new := {key: each for key, each in blocks.items() if key not in self._old.names}:
                self._old.names.update((key, name) for key, (name, _) in new.items())
                events = (BlockEvent(True, key, size, b"") for key, (_, size) in new.items())
                self._tell(self._listener, events, forgets=False)

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        self._thread.join()
        with self._lock, contextlib.suppress(StoreClosedError):
            self._events.close()
            self._old.close()

    def _run(self) -> None:
        touch_due, ending = 0.0, False
        while not ending:
            self._wake.wait(_POLL_INTERVAL_S)
            self._wake.clear()
            ending = self._closing.is_set()
            with self._lock:
                waiting, self._waiting = self._waiting or [], []
            try:
                self.poll()
                if time.monotonic() >= touch_due:
                    touch_due = time.monotonic() + _TOUCH_INTERVAL_S
                    with self._lock:
                        self._old.touch()
            except StoreClosedError:
                ending = True
            except Exception:
                logger.exception("kvflash: cannot pass the store's events on")
            if ending:
                with self._lock:
                    waiting, self._waiting = waiting + self._waiting, None
            for polled in waiting:
                polled.set_result(None)

    def _tell(self, listener: Listener, events: Iterable[BlockEvent], forgets: bool) -> None:
        prefixes, old, changes = self._prefixes, self._old, []
        for stored, key, size, name in events:
            if name.startswith(prefixes):
                changes.append((stored, name[len(prefixes[0]) :], size))
            elif not name and key in old.names:
                changes.append((stored, old.names[key], size))
            if forgets and old.names and (name or not stored):
                old.forget(key)
        for stored, run in itertools.groupby(changes, operator.itemgetter(0)):
            _, names, sizes = zip(*run, strict=True)
            listener(stored, list(names), list(sizes))
