"""Keeps a shared store's counters from being counted once for each process of an engine.

In its multiprocess mode, `prometheus_client` adds up the counters of all processes that have one
folder. That is right for a client's own traffic, but every client sees the same evictions.
"""

import collections
import dataclasses
import fcntl
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvflash.client.interface import BlockStore
from kvflash.core.labels import LabelUsage
from kvflash.core.stats import Stats

_WHOLE_STORE_COUNTERS = (
    *("evicted_blocks", "expired_blocks", "written_bytes", "moved_bytes"),
    *("corrupt_blocks", "read_errors", "write_errors"),
)
_DRIVE_COUNTERS = ("read_bytes", "written_bytes", "reads", "read_s", "errors")


class StoreCounters:
    """Stats for an `Exporter`. The whole store's counters rise only while this holds a file lock.

    One thread at a time may call.
    """

    def __init__(self, store: BlockStore, name: str, folder: Path) -> None:
        self.latest = store.stats()
        """As the store gave them."""
        self._store = store
        self._counts: dict[str, Any] = dict.fromkeys(_WHOLE_STORE_COUNTERS, 0)
        self._drive_counts = collections.defaultdict[str, Any](
            lambda: dict.fromkeys(_DRIVE_COUNTERS, 0)
        )
        digest = hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
        self._lock_file = (folder / f"kvflash-{digest}.lock").open("ab")
        self._has_lock = self._try_lock()

    def stats(self) -> Stats:
        before, self.latest = self.latest, self._store.stats()
        if not self._has_lock:  # What came before this moment, the last holder may have counted.
            self._has_lock = self._try_lock()
        else:
            _add_rise(self._counts, vars(before), vars(self.latest))
            earlier = {drive["path"]: drive for drive in before.drive_stats}
            for drive in self.latest.drive_stats:
                _add_rise(self._drive_counts[drive["path"]], earlier.get(drive["path"], {}), drive)
        drives = [drive | self._drive_counts[drive["path"]] for drive in self.latest.drive_stats]
        return dataclasses.replace(self.latest, **self._counts, drive_stats=drives)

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


def _add_rise(counts: dict[str, Any], before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    for field in counts:
        earlier, now = before.get(field, 0), after[field]
        counts[field] += now - earlier if now >= earlier else now  # A new server's.
