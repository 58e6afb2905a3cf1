"""What an engine loads and stores while its drive is behind.

A hit is worth loading only while the drive keeps up. When it is behind, a GPU that has nothing else
to do serves more by computing some hits again. A store is worth waiting for only while it leaves
the engine room to load.
"""

import time
from dataclasses import dataclass

from kvflash.core.cost import Cost

TOO_SLOW = "the drives write more slowly than KV arrives"
# Each store job pins its part of the engine's buffer, and a load cannot start without a free part.
_MAX_SHARE_FOR_STORES = 0.5
# A drive that loads for less of the time than this has a queue only for a moment.
_BUSY_SHARE = 0.5
# A drive that seemed slow gets few loads, and so could never prove to be fast again.
_FORGET_SPEED_S = 30.0


def room_to_store(wanted: int, pinned: int, buffer: int, heads_hit: bool = True) -> int:
    """How much of a store job to write, from its head. The caller drops the rest at once.

    Other store jobs hold `pinned` of the engine's `buffer`, and all three have the same unit.
    `heads_hit` is false for a model whose prompts hit only with their windows or recurrent states.
    """
    room = max(0, int(buffer * _MAX_SHARE_FOR_STORES) - pinned)
    return wanted if not pinned or (room and not heads_hit) else min(wanted, room)


def fullness_of(pinned: int, buffer: int) -> float:
    """How much of their room in the `buffer` the store jobs take."""
    return pinned / max(1, buffer * _MAX_SHARE_FOR_STORES)


class Loads:
    """The loads that are under way, and the drive's speed. Any thread may call."""

    def __init__(self) -> None:
        self.cost = Cost()
        """Of the unit in which the caller counts, such as a chunk."""
        self._running: dict[object, tuple[float, int]] = {}

    def begin(self, load: object, units: int) -> None:
        self._running[load] = time.monotonic(), units

    def end(self, load: object, loaded_units: int = 0) -> None:
        """Only the first call for a load counts."""
        if (running := self._running.pop(load, None)) and loaded_units:
            self.cost.add(running[0], time.monotonic(), loaded_units)

    def are_behind(self) -> bool:
        """Whether the drive has been loading for most of the last seconds."""
        return self.cost.busy_share() > _BUSY_SHARE

    def times_s(self) -> tuple[float, float] | None:
        """How long a unit takes to load, and the loads that are under way. None if unknown."""
        loads, now = list(self._running.copy().values()), time.monotonic()
        if not loads and now > self.cost.ended_at + _FORGET_SPEED_S:
            self.cost = Cost()
        if not (unit_s := self.cost.unit_s):
            return None
        begun_s = now - max(loads[0][0], self.cost.ended_at) if loads else 0
        first, *later = [units * unit_s for _, units in loads] or [0]
        # A load that is overdue may well take as long again, as on a drive that has stalled.
        return unit_s, abs(first - begun_s) + sum(later)


@dataclass(frozen=True)
class Outlook:
    """What a request with a hit faces. Times are at the measured speeds."""

    queue_s: float
    """For the drive to end the loads that it has."""
    load_s: float
    """For the drive to read the hit."""
    recompute_s: float
    """For the GPU to compute the hit."""
    rest_s: float
    """For the GPU to compute the tokens after the hit."""
    other_work_s: float
    """For the GPU to compute the other prompts that wait for no load."""
    drive_is_behind: bool

    def share_to_load(self) -> float:
        """How much of the hit to load, from its head. The engine computes the rest."""
        if self.queue_s + self.load_s <= self.recompute_s:
            return 1.0
        # The engine asks about no further request until it has computed this one, and the drive
        # has enough to do until then.
        if self.drive_is_behind and self.queue_s >= self.recompute_s + self.rest_s:
            return 0.0
        # The drive has time to spare, so it gets what arrives before the GPU runs out of work.
        return min(1.0, max(0.0, (self.other_work_s - self.queue_s) / self.load_s))
