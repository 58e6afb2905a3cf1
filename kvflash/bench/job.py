"""A benchmark job, in fio's terms: its parameters, its order of calls, and its result."""

import contextlib
import itertools
import resource
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

T = TypeVar("T")

PATTERNS = ("write", "read", "randread", "randrw")


@dataclass(frozen=True)
class Job:
    rw: str
    block_bytes: int
    size_bytes: int
    """For each of the `numjobs`."""
    iodepth: int
    """Blocks in flight, for each of the `numjobs`."""
    numjobs: int = 1
    rwmixread: int = 50
    runtime_s: float | None = None
    time_based: bool = False
    directories: tuple[Path, ...] = (Path(),)
    ioengine: str = "auto"
    compress: bool = False

    @property
    def blocks(self) -> int:
        """For each of the `numjobs`."""
        return self.size_bytes // self.block_bytes

    @property
    def total_bytes(self) -> int:
        return self.numjobs * self.blocks * self.block_bytes

    def schedule(self, number: int, batch: int) -> Iterator[tuple[bool, list[int]]]:
        """Yields (is a read, block numbers) for each call of a job. Writes are of new blocks."""
        rng, first = np.random.default_rng(number), number * self.blocks
        fresh = itertools.count(self.numjobs * self.blocks + number, self.numjobs)
        share = {"write": 0, "randrw": self.rwmixread}.get(self.rw, 100)
        # Reads and writes take turns, so that even a short run has the stated mix.
        read_credit = 50
        for _ in itertools.count() if self.time_based else range(1):
            order = first + np.arange(self.blocks)
            if self.rw.startswith("rand"):
                rng.shuffle(order)
            for start in range(0, self.blocks, batch):
                numbers = order[start : start + batch].tolist()
                reads, read_credit = divmod(read_credit + share, 100)
                yield bool(reads), numbers if reads else [next(fresh) for _ in numbers]


@dataclass
class IoStats:
    """The reads or the writes of a run. Only valid blocks count."""

    blocks: int = 0
    latencies_ns: list[int] = field(default_factory=list)
    """One for each call."""

    def add(self, blocks: int, began_ns: int) -> None:
        if blocks:
            self.blocks += blocks
            self.latencies_ns.append(time.perf_counter_ns() - began_ns)


@dataclass
class Result:
    block_bytes: int
    read: IoStats = field(default_factory=IoStats)
    write: IoStats = field(default_factory=IoStats)
    errors: int = 0
    """Blocks that missed, were dropped or were wrong."""
    elapsed_s: float = 0
    user_s: float = 0
    system_s: float = 0
    ioengine: str = ""
    direct: bool = True

    @property
    def nbytes(self) -> int:
        return (self.read.blocks + self.write.blocks) * self.block_bytes

    @property
    def bytes_per_s(self) -> float:
        return self.nbytes / self.elapsed_s

    @property
    def cpu_s_per_gb(self) -> float:
        return (self.user_s + self.system_s) / max(1, self.nbytes) * 1e9

    @contextlib.contextmanager
    def timing(self, job: Job) -> Iterator[float]:
        """Measures what is inside it, and gives the `perf_counter_ns` at which to stop."""
        before, began = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter()
        yield (began + (job.runtime_s or float("inf"))) * 1e9
        self.elapsed_s = time.perf_counter() - began
        after = resource.getrusage(resource.RUSAGE_SELF)
        self.user_s = after.ru_utime - before.ru_utime
        self.system_s = after.ru_stime - before.ru_stime


def median_run(runs: Sequence[T], speed: Callable[[T], float]) -> T:
    """Of an even number of runs, the slower of the middle two."""
    return sorted(runs, key=speed)[(len(runs) - 1) // 2]


@contextlib.contextmanager
def scratch(directories: Sequence[Path]) -> Iterator[list[Path]]:
    """A new, empty directory in each, which is removed afterwards."""
    with contextlib.ExitStack() as cleanup:
        yield [
            Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kvflash-bench-", dir=d)))
            for d in directories
        ]
