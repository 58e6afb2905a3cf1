"""Runs a store on the simulated disk, collects crash points, and checks what each would leave."""

import contextlib
import errno
import os
import random
from collections import Counter
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np

import kvflash
from kvflash.io.device import Opener
from kvflash.log import files
from kvflash.volume.survey import survey
from tests.crash import tenants, workload
from tests.crash.disk import Disk, after_power_loss, unpack
from tests.crash.workload import Ledger, Workload, cached_key
from tests.support import MIB, log_file


@dataclass
class Point:
    phase: str
    image: dict
    ledger: Ledger


@dataclass
class Simulation:
    root: object
    seed: int
    skipped: tuple = (None, ())
    dense: bool = False
    """Whether long scenarios take many crash points from each run."""
    drives: str = "a"
    capacity: int = MIB
    fill_share: float | None = 1.0
    """How much of a new store's room a recovered one must have; None where it has no equal."""
    load_type: type = Workload
    checked: Counter = field(default_factory=Counter)
    moved_bytes: int = 0

    def __post_init__(self):
        self.rng = random.Random(self.seed)
        self.noise = np.random.default_rng(self.seed)
        self.image, self.ledger, self.points = {}, Ledger(), []
        self._store = None

    def paths(self, drives=None, under="live"):
        return [self.root / under / name for name in drives or self.drives]

    @contextlib.contextmanager
    def powered(self, phase, odds=1.0):
        """Within this, the given share of the moments at risk become crash points."""
        self.phase, self.odds = phase, odds
        self._disk = Disk(self.root / "live", self.image, self._at_risk, self.skipped)
        with self._disk.attached():
            yield
            self.image = self._disk.image()

    @contextlib.contextmanager
    def running(self, phase, odds=1.0, drives=None, sizes=workload.MIXED_SIZES, **options):
        """Opens the store, gives a workload on it, and closes it."""
        first = len(self.points)
        away = set(self.paths()) - set(self.paths(drives))
        with self.powered(phase, odds), _unreadable(away):
            capacity = None if drives else self.capacity
            # "auto" chooses by the clock, and a seed must give the same run each time.
            store = kvflash.open_sync(self.paths(drives), capacity, **{"compress": False} | options)
            with store:
                load = self.load_type(store, self.ledger, random.Random(self.rng.random()), sizes)
                self._store, self.phase = store, "working"
                if drives or phase == "shrinking":
                    self._forget_evicted(self.points[first:])
                try:
                    yield load
                    self.phase = "closing"
                    load.read()
                    load.flush()
                finally:
                    store.close()
                    self.ledger, self._store = self._promised(), None
            self.moved_bytes += store._core.transport.index.counters.bytes_moved

    def work(self, load, steps):
        for _ in range(steps):
            load.step()
            if self.rng.random() < 0.1 * self.odds:
                self.mark()

    def mark(self):
        """Makes this moment a crash point."""
        with self._disk.lock:
            # The ledger is read first for what was flushed, and last for what is still there.
            before = self._promised()
            image = self._disk.image()
            after = self._promised()
            still = [n for n, serial in after.flushed.items() if before.flushed.get(n) == serial]
            self.points.append(Point(self.phase, image, before.narrowed(still)))

    def crash_at(self, point):
        """Goes on from a kill, after which unsynced writes are still at risk, or a power loss."""
        killed = self.rng.random() < 0.5
        self.image = point.image if killed else after_power_loss(point.image, self.noise)
        self.ledger = point.ledger.narrowed(point.ledger.flushed)

    def take_points(self):
        points, self.points = self.points, []
        return points

    def check_points(self, check=None):
        points = self.take_points()
        for point in points:
            unpack(after_power_loss(point.image, self.noise), self.root / "crashed")
            try:
                (check or self.check)(point, self.paths(under="crashed"))
            except Exception as error:
                error.add_note(f"crash point {self.checked.total()}, while {point.phase}")
                raise
            self.checked[point.phase] += 1
        return points

    def check(self, point, paths):
        workload.check_fsck(paths)
        self.check_opening(point, paths)

    def check_opening(self, point, paths):
        resizing = point.phase in ("shrinking", "growing")
        options = {"capacity": self.capacity}
        if resizing:  # The user either tries again or takes the store as it is.
            _check_listed(paths, point.ledger)
            options = self.rng.choice([{}, options | {"resize": True}])
        ledger, has_tenants = point.ledger, self.load_type is tenants.TenantWorkload
        if has_tenants:
            tenants.check_before_opening(paths, ledger)
            # Under this load pinned blocks go cold, so a full store may evict them once it opens.
            _check_listed(paths, ledger.narrowed(ledger.hot))
            ledger = replace(ledger, hot=set())
        with kvflash.open_sync(paths, **options) as store:
            workload.check_store(store, ledger, may_evict=resizing)
            if has_tenants:
                tenants.check_tenants(store, paths, ledger)
            if self.fill_share:
                workload.check_files(store, paths)
                if self.rng.random() < 0.05:
                    workload.check_room(store, len(paths), self.fill_share)

    def _at_risk(self):
        if self.noise.random() < self.odds:
            self.mark()

    def _promised(self):
        """A flushed block is owed for as long as the running store has not evicted it."""
        ledger = self.ledger
        numbers = list(ledger.flushed)
        if self._store is not None:
            size_of = self._store._core.transport.index.size_of
            numbers = [n for n in numbers if n in ledger.hot or size_of(cached_key(n))]
        return ledger.narrowed(numbers)

    def _forget_evicted(self, points):
        self.ledger.flushed = self._promised().flushed
        for point in points:
            point.ledger = point.ledger.narrowed(self.ledger.flushed)


def _unreadable(paths):
    """Leaving a drive out of the list is not enough, since the others lead to it."""
    find_log = files.find_log

    def failing(path):
        if path in paths:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return find_log(path)

    return mock.patch.object(files, "find_log", failing)


def _check_listed(paths, ledger):
    with survey([path for path in paths if log_file(path).exists()], Opener()) as found:
        lost = [n for n in ledger.flushed if not found.index.size_of(cached_key(n))]
    assert not lost, f"flushed blocks are lost: {lost}"
