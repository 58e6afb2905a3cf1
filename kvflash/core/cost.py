"""How long work takes, as it is measured while that runs."""

import math
import time

_WINDOW_S = 2.0


class Cost:
    """The seconds that a unit takes, over about the last two seconds of work.

    Times are those of `time.monotonic`. If threads call at once, one of their samples may be lost.
    """

    def __init__(self) -> None:
        self._totals = 0.0, 0.0
        self._busy_share = 0.0  # When the last piece of work ended.
        self.ended_at = -math.inf
        """When the last piece of work ended."""

    @property
    def unit_s(self) -> float | None:
        seconds, units = self._totals
        return seconds / units if units else None

    def busy_share(self, now: float | None = None) -> float:
        """Of about the last two seconds, how much was spent on work that has ended."""
        idle_s = max(0.0, (time.monotonic() if now is None else now) - self.ended_at)
        return self._busy_share * math.exp(-idle_s / _WINDOW_S)

    def add(self, began_at: float, ended_at: float, units: int) -> None:
        """Time in which earlier work was still running has been counted with that work."""
        seconds = max(0.0, ended_at - max(began_at, self.ended_at))
        kept, (old_seconds, old_units) = math.exp(-seconds / _WINDOW_S), self._totals
        self._busy_share = self.busy_share(ended_at) + 1 - kept
        self.ended_at = max(self.ended_at, ended_at)
        self._totals = old_seconds * kept + seconds, old_units * kept + units
