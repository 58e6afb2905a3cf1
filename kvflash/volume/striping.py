"""The drives in service, and which of them takes each new block."""

import threading
from collections.abc import Container, Sequence

from kvflash import _native
from kvflash.core.units import MIB, whole_pages
from kvflash.log.appender import Appender
from kvflash.log.drive import Drive
from kvflash.log.worker import Keeper
from kvflash.policy.tier import Tier

# A chain changes drives this often: long runs on each, and yet a long chain is read from all.
_RUN_BYTES = 2 * MIB
_LEAST_RUNS_PER_DRIVE = 16


class Lane:
    """A drive in service, with its two threads."""

    def __init__(self, drive: Drive, tier: Tier, copier: _native.Queue, staging_bytes: int) -> None:
        self.drive = drive
        self.keeper = Keeper(drive, tier, copier)
        self.appender = Appender(self.keeper, staging_bytes)
        self.keep_bytes = self.keeper.headroom.keep_bytes

    def start(self) -> None:
        self.keeper.start()
        self.appender.start()

    def stop(self) -> None:
        self.appender.stop()
        self.keeper.stop()

    def room_bytes(self) -> int:
        """What it can take before it has to evict."""
        headroom = self.keeper.headroom
        spare = self.drive.space.free_count - headroom.reserve - headroom.ahead
        return spare * self.drive.geometry.payload_bytes - self.appender.waiting_bytes()


class Spreader:
    """Drives take turns, each in proportion to its size. Those that are full wait for the rest.

    Any thread may call.
    """

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self._lanes = lanes
        self._turns = dict.fromkeys(lanes, 0.0)  # The lowest is next.
        self._current = lanes[0]
        self._run_left_bytes = 0
        self._lock = threading.Lock()

    def spread(
        self, positions: Sequence[int], sizes: Sequence[int], full: Container[Lane] = ()
    ) -> list[tuple[Lane, list[int]]]:
        """Cuts blocks into runs for the drives. It ends where no drive can take a block."""
        lanes = [lane for lane in self._lanes if not lane.drive.failure and lane not in full]
        if len(self._lanes) == 1:
            return [(lane, list(positions)) for lane in lanes]
        runs: list[tuple[Lane, list[int]]] = []
        with _native.Locked(self._lock):
            room = {lane: lane.room_bytes() for lane in lanes}
            for position in positions:
                if (lane := self._lane_for(whole_pages(sizes[position]), room)) is None:
                    break
                if not runs or runs[-1][0] is not lane:
                    runs.append((lane, []))
                runs[-1][1].append(position)
        return runs

    def _lane_for(self, size: int, room: dict[Lane, int]) -> Lane | None:
        lane = self._current
        if self._run_left_bytes <= 0 or lane not in room or size > lane.keep_bytes:
            if not (fitting := [each for each in room if size <= each.keep_bytes]):
                return None
            roomy = [each for each in fitting if room[each] >= size]
            lane = self._current = min(roomy or fitting, key=self._turns.__getitem__)
            self._run_left_bytes = min(_RUN_BYTES, lane.keep_bytes // _LEAST_RUNS_PER_DRIVE)
            # A drive that is passed over saves up no turns, or it would later take all writes.
            now = self._turns[lane]
            self._turns = {each: max(turn, now) for each, turn in self._turns.items()}
        self._run_left_bytes -= size
        room[lane] -= size
        self._turns[lane] += size / lane.keep_bytes
        return lane
