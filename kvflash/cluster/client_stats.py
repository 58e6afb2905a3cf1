"""The stats of a client's node."""

import dataclasses
import threading
from collections import Counter
from typing import Any

from kvflash.cluster.cluster_view import ClusterView
from kvflash.cluster.links import Request
from kvflash.cluster.own_store import OwnStore
from kvflash.core.stats import Stats, with_totals

_EMPTY_STATS: dict[str, Any] = {field.name: 0 for field in dataclasses.fields(Stats)} | {
    "eviction_age_s": None,
    "write_amplification": 0.0,
    "compression_ratio": 1.0,
    "drives": 1,
    "ioengine": "",
    "direct_io": False,
    "write_budget_bytes": None,
    "write_budget_left_bytes": None,
    "histograms": {},
    "drive_stats": [],
    "miss_causes": {},
    "drop_causes": {},
    "hit_curve": [],
    "lookups_by_labels": [],
}


class ClientStats:
    """Counts the misses, duplicates and drops that no store sees, and sends them to the node."""

    def __init__(self, cluster: ClusterView, own: OwnStore) -> None:
        self._own = own
        self._cluster = cluster
        self._lock = threading.Lock()
        self._counts = Counter[str]()
        self.last = Stats(**_EMPTY_STATS)
        """The latest stats that the node gave, which a closed client reports."""

    def add(self, field: str, count: int) -> None:
        if count:
            with self._lock:
                self._counts[field] += count

    def stats(self) -> Stats:
        """If the node does not answer, its last stats, with all its drives failed."""
        # Ask the joined store first. That sends this client's counts to the server, so that the
        # totals from the actor include them.
        joined = self._own.call(lambda core: core.stats())
        request = self._send()
        stats: Stats | None = request.blocking_answer() if request else None
        if joined:
            stats = with_totals(joined, vars(stats or self.last))
        if stats:
            self.last = stats
            return stats
        return dataclasses.replace(self.last, failed_drives=self.last.drives)

    def tick(self) -> None:
        if self._counts:
            self._send()

    def _send(self) -> Request | None:
        if (link := self._cluster.usable_own()) is None:
            return None
        with self._lock:
            counts, self._counts = self._counts, Counter()
            return link.send("stats", dict(counts))
