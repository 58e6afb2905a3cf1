"""Reporting on an open store: its stats, and the log line for lost blocks."""

import dataclasses
import errno
import logging
import operator
from typing import Any

from kvflash import _native
from kvflash.core.stats import DriveStats, DropCause, Stats
from kvflash.log.drive import Drive
from kvflash.volume.history import History
from kvflash.volume.volume import Volume

logger = logging.getLogger("kvflash")

_DROP_CAUSES = [cause.label for cause in DropCause]


class StatsCollector:
    """Any thread may ask for stats."""

    def __init__(self, volume: Volume, ram: _native.Index | None, history: History) -> None:
        self._history = history
        self._volume = volume
        self._ram = _native.Index() if ram is None else ram
        self._errors = (0, 0, 0)
        self._evictions = (0, 0.0)
        self._eviction_age_s: float | None = None

    def blocks(self) -> int:
        return len(self._volume.index) + len(self._ram) - self._ram.shared_count

    def tick(self) -> None:
        counters = self._volume.index.counters
        errors = (self._corrupt_blocks(), counters.read_errors, counters.write_errors)
        if errors != self._errors:
            logger.warning(
                "kvflash: blocks dropped: %d failed their check, %d could not be read, "
                "%d could not be written",
                *map(operator.sub, errors, self._errors),
            )
            self._errors = errors
        self._measure_eviction_age()

    def stats(self) -> Stats:
        """Without traffic, which each client counts for itself."""
        self._measure_eviction_age()
        index, drives = self._volume.index, self._volume.drives
        counters, written = index.counters, index.counters.bytes_written
        return Stats(
            capacity_bytes=self._volume.capacity_bytes,
            blocks=self.blocks(),
            stored_bytes=index.stored_bytes,
            compression_ratio=index.compression_ratio,
            staged_bytes=index.memory_bytes,
            ram_bytes=self._ram.memory_bytes,
            pinned_bytes=index.pinned_bytes + index.pinned_above_bytes,
            evicted_blocks=counters.evicted_blocks,
            expired_blocks=counters.expired_blocks,
            eviction_age_s=self._eviction_age_s,
            written_bytes=written,
            moved_bytes=counters.bytes_moved,
            write_amplification=1 + self._volume.overhead_bytes() / written if written else 1.0,
            write_budget_bytes=self._volume.budget.bytes_per_day,
            write_budget_left_bytes=self._volume.budget.left_bytes(),
            corrupt_blocks=self._corrupt_blocks(),
            read_errors=counters.read_errors,
            write_errors=counters.write_errors,
            drives=len(self._volume.paths),
            failed_drives=self._volume.failed_count(),
            ioengine=drives[0].device.ioengine,
            direct_io=all(drive.device.direct for drive in drives),
            drive_stats=self._drive_stats(),
            **self._history.stats(),
            **_traffic_of(_native.Meter()),
        )

    def _drive_stats(self) -> list[DriveStats]:
        opened = {drive.name: _stats_of(drive) for drive in self._volume.drives}
        unopened = [path for path in map(str, self._volume.paths) if path not in opened]
        blank: Any = dict.fromkeys(DriveStats.__annotations__, 0) | {"failed": True}
        return [*opened.values(), *(blank | {"path": path} for path in unopened)]

    def _corrupt_blocks(self) -> int:
        return self._volume.index.counters.corrupt_blocks + self._ram.counters.corrupt_blocks

    def _measure_eviction_age(self) -> None:
        counters = self._volume.index.counters
        now = counters.evicted_blocks, counters.evicted_age_s
        before, self._evictions = self._evictions, now
        if now[0] > before[0]:
            self._eviction_age_s = (now[1] - before[1]) / (now[0] - before[0])


def with_traffic(stats: Stats, meter: _native.Meter) -> Stats:
    return dataclasses.replace(stats, **_traffic_of(meter), histograms=meter.histograms())


def _traffic_of(meter: _native.Meter) -> dict[str, Any]:
    counts = {name: n for name, n in meter.counts().items() if name in Stats.__annotations__}
    return counts | {"drop_causes": dict(zip(_DROP_CAUSES, meter.drop_causes, strict=True))}


def _stats_of(drive: Drive) -> DriveStats:
    queue, geometry = drive.device.queue, drive.geometry
    read_bytes, written_bytes, reads, read_ns, errors = queue.totals
    return DriveStats(
        path=drive.name,
        failed=queue.failure not in (0, errno.ESHUTDOWN),
        capacity_bytes=drive.superblock.capacity_bytes,
        used_bytes=(geometry.segment_count - drive.allocator.free_count) * geometry.segment_bytes,
        read_bytes=read_bytes,
        written_bytes=written_bytes,
        reads=reads,
        read_s=read_ns / 1e9,
        errors=errors,
    )
