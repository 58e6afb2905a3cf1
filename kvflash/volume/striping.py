"""The drives in service, and which of them takes each new block."""

import threading
from collections.abc import Container, Sequence

from kvflash import _native
from kvflash.core.units import MIB, whole_pages
from kvflash.log.appender import Appender
from kvflash.log.drive import Drive
from kvflash.log.worker import DriveWorker
from kvflash.policy.tier import Tier
from kvflash.volume.options import Options

# A chain changes drives this often: long runs on each, and yet a long chain is read from all.
_RUN_BYTES = 2 * MIB
_MIN_RUNS_PER_DRIVE = 16


class DriveWriter:
    """A drive in service, with its two threads."""

    def __init__(self, drive: Drive, tier: Tier, copier: _native.Queue, options: Options) -> None:
        self.drive = drive
        self.worker = DriveWorker(drive, tier, copier)
        self.appender = Appender(
            self.worker, options.staging_bytes, copier if options.compress else None
        )
        self.keep_bytes = self.worker.headroom.keep_bytes

    def start(self) -> None:
        self.worker.start()
        self.appender.start()

    def stop(self) -> None:
        self.appender.stop()
        self.worker.stop()

    def room_bytes(self) -> int:
        """What it can take before it has to evict."""
        headroom = self.worker.headroom
        spare = self.drive.allocator.free_count - headroom.reserve - headroom.ahead
        return spare * self.drive.geometry.payload_bytes - self.appender.waiting_bytes()


class Striper:
    """Weighted fair queueing over the drives. A full one is skipped while others have room.

    Any thread may call.
    """

    def __init__(self, writers: Sequence[DriveWriter]) -> None:
        self._writers = writers
        self._virtual_times = dict.fromkeys(writers, 0.0)  # The lowest is next.
        self._current = writers[0]
        self._run_left_bytes = 0
        self._lock = threading.Lock()

    def stripe(
        self, positions: Sequence[int], sizes: Sequence[int], full: Container[DriveWriter] = ()
    ) -> list[tuple[DriveWriter, list[int]]]:
        """Cuts blocks into runs for the drives. It ends where no drive can take a block."""
        writers = [
            writer for writer in self._writers if not writer.drive.failure and writer not in full
        ]
        if len(self._writers) == 1:
            return [(writer, list(positions)) for writer in writers]
        runs: list[tuple[DriveWriter, list[int]]] = []
        with _native.Locked(self._lock):
            room = {writer: writer.room_bytes() for writer in writers}
            for position in positions:
                if (writer := self._writer_for(whole_pages(sizes[position]), room)) is None:
                    break
                if not runs or runs[-1][0] is not writer:
                    runs.append((writer, []))
                runs[-1][1].append(position)
        return runs

    def _writer_for(self, size: int, room: dict[DriveWriter, int]) -> DriveWriter | None:
        writer = self._current
        if self._run_left_bytes <= 0 or writer not in room or size > writer.keep_bytes:
            if not (fitting := [each for each in room if size <= each.keep_bytes]):
                return None
            roomy = [each for each in fitting if room[each] >= size]
            writer = self._current = min(roomy or fitting, key=self._virtual_times.__getitem__)
            self._run_left_bytes = min(_RUN_BYTES, writer.keep_bytes // _MIN_RUNS_PER_DRIVE)
            # A skipped drive must not build up credit, or it would later take all writes.
            now = self._virtual_times[writer]
            self._virtual_times = {
                each: max(turn, now) for each, turn in self._virtual_times.items()
            }
        self._run_left_bytes -= size
        room[writer] -= size
        self._virtual_times[writer] += size / writer.keep_bytes
        return writer
