"""The reads and writes that calls have begun."""

from collections.abc import Callable

from kvflash import _native

Transfer = _native.Read | _native.Write


class Underway:
    """Sees each one finished, even if its caller was cancelled or its event loop has stopped.

    Until then it holds segments that compaction cannot reuse. Any thread may call.
    """

    def __init__(self, now_ns: Callable[[], int]) -> None:
        self._now_ns = now_ns
        self._transfers: set[Transfer] = set()

    def begin(self, transfer: Transfer) -> None:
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
        """Finishes those that have settled. True if others remain."""
        for transfer in self._transfers.copy():
            if transfer.settled:
                self.end(transfer)
        return bool(self._transfers)
