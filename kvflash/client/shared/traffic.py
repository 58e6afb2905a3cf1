"""What each client measures for itself, and reports to the server."""

import threading

from kvflash import _native
from kvflash.client.shared.link import Link
from kvflash.server.protocol import TRAFFIC_FIELDS, Op, pack_json


class Traffic:
    """Any thread may call."""

    def __init__(self, meter: _native.Meter) -> None:
        self.meter = meter
        self._counts = dict.fromkeys(TRAFFIC_FIELDS, 0)
        self._reported = self.counts(), meter.pack()
        self._lock = threading.Lock()

    def counts(self) -> dict[str, int]:
        return self._counts | {
            "looked_up_blocks": self.meter.looked_up_blocks,
            "found_blocks": self.meter.found_blocks,
        }

    def add(self, **counts: int) -> None:
        with _native.Locked(self._lock):
            for name, count in counts.items():
                self._counts[name] += count

    def report(self, link: Link | None) -> None:
        with _native.Locked(self._lock):
            counts, packed = now = self.counts(), self.meter.pack()
            if link is None or now == self._reported:
                return
            (counts_before, packed_before), self._reported = self._reported, now
        added = {name: count - counts_before[name] for name, count in counts.items()}
        measured = _native.Meter()
        measured.add(packed, 1)
        measured.add(packed_before, -1)
        link.post(Op.TRAFFIC, pack_json(added), measured.pack())
