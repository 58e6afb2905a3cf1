"""The policy's unit of time: the usual gap between two requests."""

# The share of a step that each request adds, whatever the clock says. The clock predicts reuse
# better than the count of requests does, but it may stand still.
_COUNTED_SHARE = 0.3
_MEAN_OVER_REQUESTS = 20_000
# A night without traffic, or a clock that is set anew, must not make all blocks equally old.
_LONGEST_STEP = 100.0
_SET_BACK_S = 1.0


class Pace:
    """Normalizes a clock of any speed, even one that stops or goes back, to steps of about 1."""

    def __init__(self) -> None:
        self._last_s: float | None = None
        self._gaps = 0
        self._mean_gap_s = 0.0

    def step(self, now_s: float) -> float:
        """How far time has moved since the last request. Always more than 0."""
        last_s, self._last_s = self._last_s, now_s
        if last_s is None:
            return 1.0
        if now_s < last_s - _SET_BACK_S:  # An earlier jump ahead may have inflated the mean.
            self._gaps, self._mean_gap_s = 0, 0.0
            return 1.0
        gap_s = max(0.0, now_s - last_s)
        if self._mean_gap_s:
            gap_s = min(gap_s, _LONGEST_STEP * self._mean_gap_s)
        self._gaps = min(self._gaps + 1, _MEAN_OVER_REQUESTS)
        self._mean_gap_s += (gap_s - self._mean_gap_s) / self._gaps
        if not self._mean_gap_s:
            return 1.0
        return _COUNTED_SHARE + (1 - _COUNTED_SHARE) * min(gap_s / self._mean_gap_s, _LONGEST_STEP)
