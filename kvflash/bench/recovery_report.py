"""What the recovery benchmark measured, and the verdict on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import kvflash
from kvflash.core.units import format_size

MODES = ("recompute", "flash", "ram")
GATE = 0.25
"""The smallest share of recompute's time to first token that flash must save."""
_PERCENTILES = {"p50": 50, "p99": 99}
_FAILURES = {
    "same_tokens": "the modes gave different tokens",
    "flash_from_drive": "not all of flash's blocks came from the drive",
    "ram_from_ram": "not all of RAM's blocks came from the RAM tier",
    "gate": f"flash with sinking does not take {GATE:.0%} less time to first token than recompute",
}


@dataclass(frozen=True)
class FirstVisit:
    sink_s: list[float]
    """For each conversation, from its first token until its KV was durable."""
    block_bytes: int
    device: str
    threads: int
    stats: kvflash.Stats


@dataclass(frozen=True)
class Served:
    """Times run from the moment when all the conversations arrived."""

    ttft_s: list[float]
    elapsed_s: float
    answers: list[list[int]]
    cached_tokens: int
    restore_s: float


@dataclass(frozen=True)
class ReturnVisit:
    served: Served
    open_s: float
    ram_hits: int
    flash_hits: int
    drive_read_bytes: int
    stored_bytes: int
    """What the blocks that were read take on the drive, by the store's count."""
    evicted_blocks: int
    """From the page pool."""


@dataclass(frozen=True)
class Measured:
    first: FirstVisit
    returns: dict[str, list[ReturnVisit]]
    """The rounds of each mode."""
    restorable_blocks: int
    pool_blocks: int


def describe(measured: Measured) -> dict[str, Any]:
    """The JSON fields. Figures are of each mode's median round; checks are of every round."""
    first = measured.first
    runs = {mode: _median(measured.returns[mode]) for mode in MODES}
    modes: dict[str, dict[str, Any]] = {
        mode: _speed(run.served)
        | {
            "cached_tokens": run.served.cached_tokens,
            "restore_s": run.served.restore_s,
            "open_s": run.open_s,
            "drive_read_bytes": run.drive_read_bytes,
            "evicted_blocks": run.evicted_blocks,
        }
        for mode, run in runs.items()
    }
    modes["flash_with_sinking"] = _speed(runs["flash"].served, first.sink_s)

    def ratio(over: str, under: str) -> dict[str, float]:
        return {p: modes[over]["ttft_s"][p] / modes[under]["ttft_s"][p] for p in _PERCENTILES}

    saved = {p: 1 - share for p, share in ratio("flash_with_sinking", "recompute").items()}
    checks = _checks(measured) | {"gate": min(saved.values()) >= GATE}
    return {
        "device": first.device,
        "threads": first.threads,
        "ioengine": first.stats.ioengine,
        "direct_io": first.stats.direct_io,
        "pool_bytes": measured.pool_blocks * first.block_bytes,
        "written_bytes": first.stats.written_bytes,
        "sink_s": sum(first.sink_s),
        "modes": modes,
        "recompute_over_flash": ratio("recompute", "flash"),
        "flash_over_ram": ratio("flash", "ram"),
        "ttft_reduction": saved,
        "checks": checks,
        "passed": all(checks.values()),
    }


def _median(runs: list[ReturnVisit]) -> ReturnVisit:
    return sorted(runs, key=lambda run: float(np.median(run.served.ttft_s)))[len(runs) // 2]


def _speed(served: Served, sink_s: Sequence[float] = ()) -> dict[str, Any]:
    # A conversation waits for its own KV to be written, and for that of all served before it.
    order = np.argsort(served.ttft_s)
    ttft_s = np.array(served.ttft_s, float)[order]
    if sink_s:
        ttft_s += np.cumsum(np.take(sink_s, order))
    return {
        "ttft_s": {name: float(np.percentile(ttft_s, p)) for name, p in _PERCENTILES.items()},
        "tokens_per_s": sum(map(len, served.answers)) / (served.elapsed_s + sum(sink_s)),
    }


def _checks(measured: Measured) -> dict[str, bool]:
    returns, blocks = measured.returns, measured.restorable_blocks
    answers = [run.served.answers for runs in returns.values() for run in runs]
    return {
        "same_tokens": all(answer == answers[0] for answer in answers),
        "flash_from_drive": all(
            (run.flash_hits, run.ram_hits) == (blocks, 0)
            and run.drive_read_bytes >= run.stored_bytes
            for run in returns["flash"]
        ),
        "ram_from_ram": all(
            (run.flash_hits, run.ram_hits) == (0, blocks) for run in returns["ram"]
        ),
    }


def failures(result: dict[str, Any]) -> list[str]:
    return [_FAILURES[name] for name, held in result["checks"].items() if not held]


def as_text(result: dict[str, Any]) -> Iterator[str]:
    def both(field: str, style: str) -> str:
        return ", ".join(f"{value:{style}} at {p}" for p, value in result[field].items())

    yield (
        f"{result['model']}: {result['conversations']} conversations of "
        f"{result['prompt_tokens']:,} tokens, {result['max_new_tokens']} new tokens each"
    )
    yield f"prefill ran on {result['device']} (torch threads: {result['threads']})"
    yield f"the page pool holds {format_size(result['pool_bytes'])}"
    yield f"sinking {format_size(result['written_bytes'])} took {result['sink_s']:.2f} s"
    yield f"\n{'':20}{'TTFT p50':>12}{'TTFT p99':>12}{'tokens/s':>12}"
    for name, mode in result["modes"].items():
        times = "".join(f"{seconds:10.3f} s" for seconds in mode["ttft_s"].values())
        yield f"{name.replace('_', ' '):20}{times}{mode['tokens_per_s']:12.2f}"
    yield f"\nrecompute / flash: {both('recompute_over_flash', '.1f')}"
    yield f"flash / ram: {both('flash_over_ram', '.2f')}"
    yield f"saved, with sinking: {both('ttft_reduction', '.0%')}; the gate is {GATE:.0%}"
    yield "PASS" if result["passed"] else "FAIL"
