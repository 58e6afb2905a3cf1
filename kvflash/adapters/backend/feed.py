"""The store's events for one scope, by the engine's names, whichever process caused them."""

import contextlib
import itertools
import logging
import operator
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from kvflash.adapters.backend.old_catalog import OldCatalog
from kvflash.adapters.backend.scope import Scope
from kvflash.core.errors import StoreClosedError
from kvflash.store.interface import BlockEvent, BlockStore, EventStream

logger = logging.getLogger("kvflash")

Listener: TypeAlias = Callable[[bool, list[bytes], list[int]], None]
"""Gets `stored` (false for blocks that have gone), names and sizes.

Calls come from any thread, one at a time. It must be quick, and may not call the feed.
"""

_POLL_INTERVAL_S = 0.1
_POLLS_PER_TOUCH = 10


class EventFeed:
    """Tells a listener of the blocks that are present, and then of each change, in order.

    Any thread may call. `Backend.follow` makes one.
    """

    def __init__(
        self,
        store: BlockStore,
        events: EventStream,
        scope: Scope,
        old: OldCatalog,
        listener: Listener,
    ) -> None:
        self._store = store
        self._events = events
        self._prefix = scope.name_prefix
        self._old = old
        self._listener = listener
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self.poll()
        self._thread = threading.Thread(target=self._run, name="kvflash-events", daemon=True)
        self._thread.start()

    def poll(self) -> None:
        """Tells the listener of the changes so far, without waiting for the feed's own thread."""
        while True:
            with self._lock:
                if not (batch := self._events.take()):
                    return
                self._tell(self._listener, batch, forgets=True)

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
        self._thread.join()
        with self._lock, contextlib.suppress(StoreClosedError):
            self._events.close()
            self._old.close()

    def _run(self) -> None:
        for count in itertools.count():
            closing = self._closing.wait(_POLL_INTERVAL_S)
            try:
                self.poll()
                if count % _POLLS_PER_TOUCH == 0:
                    with self._lock:
                        self._old.touch()
            except StoreClosedError:
                return
            except Exception:
                logger.exception("kvflash: cannot pass the store's events on")
            if closing:
                return

    def _tell(self, listener: Listener, events: Iterable[BlockEvent], forgets: bool) -> None:
        prefix, old, changes = self._prefix, self._old, []
        for stored, key, size, name in events:
            if name.startswith(prefix):
                changes.append((stored, name[len(prefix) :], size))
            elif not name and key in old.names:
                changes.append((stored, old.names[key], size))
            if forgets and old.names and (name or not stored):
                old.forget(key)
        for stored, run in itertools.groupby(changes, operator.itemgetter(0)):
            _, names, sizes = zip(*run, strict=True)
            listener(stored, list(names), list(sizes))
