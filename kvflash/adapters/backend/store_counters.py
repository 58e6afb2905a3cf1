"""Keeps a shared store's counters from being counted once for each process of an engine.

In its multiprocess mode, `prometheus_client` adds up the counters of all processes that have one
folder. That is right for a client's own traffic, but every client sees the same evictions.
"""

import fcntl
import hashlib
import operator
import os
from pathlib import Path
from typing import Any

from kvflash.client.interface import BlockStore
from kvflash.core.labels import LabelUsage
from kvflash.core.stats import STORE_COUNTERS, Stats, increase, merge


class StoreCounters:
    """Stats for an `Exporter`. The whole store's counters rise only while this holds a file lock.

    One thread at a time may call.
    """

    def __init__(self, store: BlockStore, name: str, folder: Path) -> None:
        self.latest = store.stats()
        """The last stats that the store gave, unchanged."""
        self._store = store
        self._reported: dict[str, Any] = {}
        digest = hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
        self._lock_file = (folder / f"kvflash-{digest}.lock").open("ab")
        self._has_lock = self._try_lock()

    def stats(self) -> Stats:
        before, self.latest = self.latest, self._store.stats()
        if not self._has_lock:
            before = self.latest  # The lock's last holder may have counted the rise until now.
            self._has_lock = self._try_lock()
        rise = merge(self.latest, vars(before), STORE_COUNTERS, increase)
        stats = merge(rise, self._reported, STORE_COUNTERS, operator.add)
        self._reported = vars(stats)
        return stats

    def usage(self) -> list[LabelUsage]:
        return self._store.usage()

    def close(self) -> None:
        self._lock_file.close()

    def _try_lock(self) -> bool:
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True
