"""One run of one tier: it stores prompts, loads them, and loads them while it stores others."""

import abc
import contextlib
import functools
import hashlib
import itertools
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from kvflash.client.control import join_server
from kvflash.client.interface import BlockStore
from kvflash.core.units import GIB, MIB, PAGE_BYTES

PROMPT_BYTES = 128 * MIB
DEPTH = 4
"""Prompts in flight. The engine's memory has this many slots for stores, then as many for loads."""
MEMORY_BYTES = 2 * DEPTH * PROMPT_BYTES
CAPACITY_BYTES = 8 * GIB
OURS = ("kvflash", "kvflash/shared")

_POLL_S = 0.0005
_LOADING_S = 0.6
"""Longer than the time between two of kvflash's commits."""

Job = Iterator[None]
"""It yields while it waits, and raises if any chunk failed."""


class Tier(abc.ABC):
    """An open tier. One thread drives it, as an engine's scheduler does."""

    kvflash: BlockStore | None = None

    @abc.abstractmethod
    def store(self, prompt: int, slot: int) -> Job: ...

    @abc.abstractmethod
    def load(self, prompt: int, slot: int) -> Job:
        """Looks the prompt up first."""

    @abc.abstractmethod
    def poll(self) -> None:
        """Collects what has finished."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def uncache(self, prompt: int) -> Job:
        """A tier that reads through the page cache must drop the prompt from there."""
        return iter(())


class Engine(Protocol):
    """Made for one size of chunk. All its tiers use the same memory."""

    peers: Iterable[str]
    slots: np.ndarray[Any, np.dtype[np.uint64]]
    """That memory, with a slot for each index of the first axis."""

    def open(self, name: str, folder: Path) -> Tier: ...


def our_options(name: str, folder: Path) -> dict[str, Any]:
    return {"path": str(folder), "capacity": CAPACITY_BYTES, "shared": name == OURS[1]}


@functools.cache
def chunk_hashes(prompt: int, chunks: int) -> list[bytes]:
    return [hashlib.sha256(b"%d %d" % (prompt, chunk)).digest() for chunk in range(chunks)]


def require(condition: object, failure: str) -> None:
    if not condition:
        raise RuntimeError(failure)


@dataclass
class Result:
    figures: dict[str, float] = field(default_factory=dict)
    """GB/s, CPU seconds for each GB, and milliseconds."""
    busy_loads_ms: list[float] = field(default_factory=list)


class Run:
    def __init__(self, engine: Engine, name: str, folder: Path) -> None:
        # One word of each page, which is quick enough to check after every load.
        self._words = engine.slots[..., :: PAGE_BYTES // 8]
        self._name, self._folder = name, folder
        self._tier = engine.open(name, folder)
        self._clocks = [time.CLOCK_PROCESS_CPUTIME_ID]
        if server := join_server([folder]) if name == OURS[1] else None:
            with contextlib.closing(server):
                self._clocks.append((~server.status()["pid"] << 3) | 2)  # Its CPU-time clock.
        self._prompts = [itertools.count(slot, DEPTH) for slot in range(DEPTH)]
        self._result = Result()

    def measure(self, sinking_s: float) -> Result:
        with contextlib.closing(self._tier):
            os.sync()
            self._store_together()
            self._load_after_storing()
            self._load_together()
            self._load_while_sinking(sinking_s)
        return self._result

    def _store_together(self) -> None:
        with self._phase("store", "write"):
            self._drive(map(self._store_next, range(DEPTH)))
            self._sync()

    def _load_after_storing(self) -> None:
        """No sync comes between, so the loads meet any that the tier makes later."""
        self._drive(map(self._store_next, range(DEPTH)))
        times_ms: list[float] = []
        self._drive([self._load_in_turn(time.perf_counter() + _LOADING_S, times_ms)])
        self._result.figures["load"] = PROMPT_BYTES / np.mean(times_ms) / 1e6
        self._result.figures["longest_ms"] = max(times_ms)
        self._sync()

    def _load_together(self) -> None:
        self._drive(map(self._tier.uncache, range(DEPTH)))
        self._words[DEPTH:] = 0
        with self._phase("load_4", "read"):
            self._drive(self._tier.load(prompt, DEPTH + prompt) for prompt in range(DEPTH))
        require(np.array_equal(self._words[:DEPTH], self._words[DEPTH:]), "wrong bytes")

    def _load_while_sinking(self, seconds: float) -> None:
        times_ms, figures = self._result.busy_loads_ms, self._result.figures
        started, written, stored = time.perf_counter(), self._drive_bytes("write"), 0

        def sink(slot: int) -> Job:
            nonlocal stored
            while "sinking" not in figures:
                yield from self._store_next(slot)
                stored += PROMPT_BYTES

        def load() -> Job:
            yield from self._load_in_turn(started + seconds, times_ms)
            # The drive misses what is in the page cache, and the tier's count what is half done.
            sunk = max(stored, self._drive_bytes("write") - written)
            elapsed_ns = 1e9 * (time.perf_counter() - started)
            figures["sinking"] = sunk / elapsed_ns
            figures["both"] = (sunk + len(times_ms) * PROMPT_BYTES) / elapsed_ns

        self._drive([*map(sink, range(DEPTH)), load()])

    def _store_next(self, slot: int) -> Job:
        """Prompt `n` has the bytes of slot `n % DEPTH`."""
        return self._tier.store(next(self._prompts[slot]), slot)

    def _load_in_turn(self, until: float, times_ms: list[float]) -> Job:
        before = self._drive_bytes("read")
        while time.perf_counter() < until:
            prompt = len(times_ms) % DEPTH
            yield from self._tier.uncache(prompt)
            self._words[DEPTH] = 0
            started = time.perf_counter()
            yield from self._tier.load(prompt, DEPTH)
            times_ms.append(1000 * (time.perf_counter() - started))
            require(np.array_equal(self._words[DEPTH], self._words[prompt]), "wrong bytes")
        self._require_at_drive("read", before, len(times_ms) * PROMPT_BYTES)

    def _drive(self, jobs: Iterable[Job]) -> None:
        running = list(jobs)
        while running := [job for job in running if next(job, True) is None]:
            time.sleep(_POLL_S)
            self._tier.poll()

    def _sync(self) -> None:
        if self._tier.kvflash:
            self._tier.kvflash.flush()
        os.sync()

    @contextlib.contextmanager
    def _phase(self, name: str, direction: str) -> Iterator[None]:
        nbytes, before = DEPTH * PROMPT_BYTES, self._drive_bytes(direction)
        started, cpu_s = time.perf_counter(), self._cpu_s()
        yield
        self._result.figures[name] = nbytes / (time.perf_counter() - started) / 1e9
        self._result.figures[f"{name}_cpu"] = (self._cpu_s() - cpu_s) / nbytes * 1e9
        self._require_at_drive(direction, before, nbytes)

    def _require_at_drive(self, direction: str, before: int, nbytes: int) -> None:
        share = (self._drive_bytes(direction) - before) / nbytes
        require(share >= 1, f"{self._name}: the drive saw only {share:.1%} of the {direction}s")

    def _drive_bytes(self, direction: str) -> int:
        device = self._folder.parent.stat().st_dev
        counters = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat").read_text()
        return 512 * int(counters.split()[2 if direction == "read" else 6])

    def _cpu_s(self) -> float:
        return sum(map(time.clock_gettime, self._clocks))
