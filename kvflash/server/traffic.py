"""The counters that each client keeps for itself, and reports to the server."""

import threading

from kvflash import _native
from kvflash.server.link import Link
from kvflash.server.protocol import TRAFFIC_FIELDS, Op, pack_json


class Traffic:
    """Any thread may call."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(TRAFFIC_FIELDS, 0)
        self._reported = self.counts.copy()
        self._lock = threading.Lock()

    def add(self, **counts: int) -> None:
        with _native.Locked(self._lock):
            for name, count in counts.items():
                self.counts[name] += count

    def report(self, link: Link | None) -> None:
        with _native.Locked(self._lock):
            if link is None or self.counts == self._reported:
                return
            before, self._reported = self._reported, self.counts.copy()
            added = {name: count - before[name] for name, count in self.counts.items()}
        link.post(Op.TRAFFIC, pack_json(added))
