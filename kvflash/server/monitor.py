"""A server's figures and health, which other threads can read without its event loop."""

import collections
import dataclasses
import time
from typing import Any

from kvflash import _native
from kvflash.core.errors import StoreClosedError
from kvflash.core.labels import LabelUsage
from kvflash.core.stats import Stats
from kvflash.server.protocol import TRAFFIC_FIELDS
from kvflash.server.served import ServedStore

_STALLED_S = 60.0


class Monitor:
    """The server's thread updates it, and any thread may read."""

    def __init__(self) -> None:
        self.store: ServedStore | None = None
        """None unless it is being served."""
        self.traffic = collections.Counter(dict.fromkeys(TRAFFIC_FIELDS, 0))
        """Of all clients, also those that have left."""
        self._meter = _native.Meter()
        self._ticked_s: float | None = None

    def add_traffic(self, counts: dict[str, int], packed_meter: bytes) -> None:
        self._meter.add(packed_meter, 1)
        self.traffic.update(counts)

    def tick(self) -> None:
        self._ticked_s = time.monotonic()

    def is_alive(self) -> bool:
        """The event loop turns, or the store is still being opened."""
        return self._ticked_s is None or time.monotonic() < self._ticked_s + _STALLED_S

    def is_ready(self) -> bool:
        return self.store is not None and self.is_alive()

    def stats(self) -> Stats:
        """With the traffic of all clients."""
        stats = self._served().stats()
        traffic: dict[str, Any] = {n: self.traffic[n] for n in TRAFFIC_FIELDS if hasattr(stats, n)}
        return dataclasses.replace(stats, **traffic, histograms=self._meter.histograms())

    def usage(self) -> list[LabelUsage]:
        return self._served().usage()

    def _served(self) -> ServedStore:
        if (store := self.store) is None:
            raise StoreClosedError("the store is not open")
        return store
