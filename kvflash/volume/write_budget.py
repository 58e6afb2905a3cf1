"""The write budget, which limits drive wear."""

import threading
from collections.abc import Callable

from kvflash import _native

_DAY_S = 86400


class WriteBudget:
    """A debt that writes add to and time pays off. Any thread may call.

    The debt may reach one day's budget, so that much can be written in a burst.
    """

    def __init__(
        self,
        bytes_per_day: int | None,
        clock: Callable[[], float],
        overhead_bytes: Callable[[], int],
        debt_bytes: float = 0,
        since_s: float | None = None,
    ) -> None:
        """`overhead_bytes` is a running total of what compaction and commits have written, less
        what compression has saved.
        """
        self.bytes_per_day = bytes_per_day
        self.limited = bytes_per_day is not None
        self._bytes_per_day = bytes_per_day or 0
        self._clock = clock
        self._overhead_bytes = overhead_bytes
        self._charged_bytes = 0
        self._debt_bytes = debt_bytes
        self._since_s = clock() if since_s is None else since_s
        self._lock = threading.Lock()

    def allows(self, nbytes: int) -> bool:
        return not self.limited or self.state()[0] + nbytes <= self._bytes_per_day

    def left_bytes(self) -> int | None:
        """It takes no lock, which a forked child could find held."""
        if not self.limited:
            return None
        return max(
            0, self._bytes_per_day - int(self._debt_at(self._clock(), self._overhead_bytes()))
        )

    def spend(self, nbytes: int) -> bool:
        """Takes all of `nbytes` from the budget, or none."""
        if not self.limited:
            return True
        with _native.Locked(self._lock):
            self._catch_up()
            if self._debt_bytes + nbytes > self._bytes_per_day:
                return False
            self._debt_bytes += nbytes
            return True

    def refund(self, nbytes: int) -> None:
        with _native.Locked(self._lock):
            self._debt_bytes = max(0, self._debt_bytes - nbytes)

    def state(self) -> tuple[int, float]:
        """The debt and its time, for the next open."""
        with _native.Locked(self._lock):
            self._catch_up()
            return int(self._debt_bytes), self._since_s

    def _catch_up(self) -> None:
        now_s, overhead = self._clock(), self._overhead_bytes()
        self._debt_bytes = self._debt_at(now_s, overhead)
        self._since_s, self._charged_bytes = now_s, overhead

    def _debt_at(self, now_s: float, overhead: int) -> float:
        paid = max(0, now_s - self._since_s) * self._bytes_per_day / _DAY_S
        return max(0, self._debt_bytes + overhead - self._charged_bytes - paid)
