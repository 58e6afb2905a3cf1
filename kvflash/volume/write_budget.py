"""The write budget, which limits drive wear."""

import collections
import math
import threading
from collections.abc import Callable

from kvflash import _native
from kvflash.core.units import DAY_S

_HOUR_S = 3600
# Fewer puts in a day tell too little about the traffic to ration it.
_MIN_PUTS = 64
# The rest are shares of a day's budget. On its first day, a store may get this far ahead of an even
# pace before it takes its traffic for more than fits.
_FIRST_DAY_LEAD = 0.4
# The debt that rationing aims for. It starts low, so that the first day's credit lasts, and rises
# to a level that leaves room for bursts and for the swing between day and night.
_FIRST_DEBT, _DEBT_A_DAY, _STEADY_DEBT = 0.25, 0.4, 0.8
_IDLE_DEBT = 0.05  # Below this, credit is about to go unused.
_STIFFNESS = 4


class WriteBudget:
    """A debt that writes add to and time pays off. Any thread may call.

    The debt may reach one day's budget, so that much can be written in a burst.
    """

    def __init__(
        self,
        bytes_per_day: int | None,
        clock: Callable[[], float],
        overhead_bytes: Callable[[], int] = int,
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
        self._first_debt = max(_FIRST_DEBT, self._debt_at(clock(), 0) / (bytes_per_day or 1))
        self._age_s = 0.0  # Since the first put.
        self._hours = collections.deque[list[int]](maxlen=24)
        """The puts and the bytes that were offered in each hour of the last day."""

    def left_bytes(self) -> int | None:
        """It takes no lock, which a forked child could find held."""
        if not self.limited:
            return None
        return max(
            0, self._bytes_per_day - int(self._debt_at(self._clock(), self._overhead_bytes()))
        )

    def share_to_write(self, offered_bytes: int) -> float:
        """Notes a put. Gives the share of what is offered that keeps writes at an even pace."""
        if not (day := self._bytes_per_day):
            return 1
        with _native.Locked(self._lock):
            self._catch_up()
            if not self._hours:
                self._hours.append([0, 0])
            self._hours[-1][0] += 1
            self._hours[-1][1] += offered_bytes
            puts, nbytes = map(sum, zip(*self._hours, strict=True))
            days, debt = self._age_s / DAY_S, self._debt_bytes / day
        fits = nbytes <= day * min(1, days + _FIRST_DAY_LEAD)
        if fits or puts < _MIN_PUTS or self._age_s < _HOUR_S or debt < _IDLE_DEBT:
            return 1
        aim = min(_STEADY_DEBT, self._first_debt + _DEBT_A_DAY * days)
        return float(day * min(1, days) / nbytes * math.exp(_STIFFNESS * (aim - debt)))

    def spend(self, nbytes: int) -> bool:
        """Takes all of `nbytes` from the budget, or none."""
        if not self.limited:
            return True
        with _native.Locked(self._lock):
            self._catch_up()
            if int(self._debt_bytes) + nbytes > self._bytes_per_day:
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
        if self._hours:
            hour = self._age_s // _HOUR_S
            self._age_s += min(DAY_S, max(0, now_s - self._since_s))
            self._hours.extend([0, 0] for _ in range(int(self._age_s // _HOUR_S - hour)))
        self._debt_bytes = self._debt_at(now_s, overhead)
        self._since_s, self._charged_bytes = now_s, overhead

    def _debt_at(self, now_s: float, overhead: int) -> float:
        paid = max(0, now_s - self._since_s) * self._bytes_per_day / DAY_S
        return max(0, self._debt_bytes + overhead - self._charged_bytes - paid)
