"""A server's figures and health, which other threads can read without its event loop."""

import time

from kvflash import _native
from kvflash.core.errors import StoreClosedError
from kvflash.core.labels import LabelUsage
from kvflash.core.stats import Stats
from kvflash.server.served import ServedStore
from kvflash.volume.stats import with_traffic

_STALLED_S = 60.0


class Monitor:
    """The server's thread updates it, and any thread may read."""

    def __init__(self) -> None:
        self.store: ServedStore | None = None
        """None unless it is being served."""
        self.meter = _native.Meter()
        """The traffic of all clients, also of those that have left."""
        self._ticked_s: float | None = None

    def tick(self) -> None:
        self._ticked_s = time.monotonic()

    def is_alive(self) -> bool:
        """The event loop turns, or the store is still being opened."""
        return self._ticked_s is None or time.monotonic() < self._ticked_s + _STALLED_S

    def is_ready(self) -> bool:
        return self.store is not None and self.is_alive()

    def stats(self) -> Stats:
        """With the traffic of all clients."""
        return with_traffic(self._served().stats(), self.meter)

    def usage(self) -> list[LabelUsage]:
        return self._served().allocator.usage()

    def _served(self) -> ServedStore:
        if (store := self.store) is None:
            raise StoreClosedError("the store is not open")
        return store
