"""The reads and writes that calls have begun."""

import time
from collections.abc import Callable, Sequence

from kvflash import _native
from kvflash.log.drive import Drive

Transfer = _native.Read | _native.Write


class Underway:
    """Sees each one finished, even if its caller was cancelled or its event loop has stopped.

    Until then it holds segments that compaction cannot reuse. Any thread may call.
    """

    def __init__(
        self, now_ns: Callable[[], int], drives: Sequence[Drive], deadline_s: float
    ) -> None:
        self._now_ns = now_ns
        self._drives = drives
        self._deadline_s = deadline_s
        self._began_s = 0.0
        self._transfers: set[Transfer] = set()

    def begin(self, transfer: Transfer) -> None:
        self._began_s = time.monotonic()
        self._transfers.add(transfer)
        transfer.submit()

    def end(self, transfer: Transfer) -> None:
        """Finishes it if it has settled. Otherwise it is cancelled, and left to `sweep`."""
        if not transfer.settled:
            transfer.cancel()
            self._transfers.add(transfer)
            return
        if isinstance(transfer, _native.Write):
            transfer.finish(self._now_ns())
        else:
            transfer.finish()
        self._transfers.discard(transfer)

    def sweep(self) -> bool:
        """Finishes those that have settled. True if others remain that are worth waiting for."""
        for transfer in self._transfers.copy():
            if transfer.settled:
                self.end(transfer)
        # A read whose buffers a hung drive holds may never settle.
        overdue = time.monotonic() - self._began_s > self._deadline_s
        return bool(self._transfers) and not (overdue and any(d.failure for d in self._drives))
