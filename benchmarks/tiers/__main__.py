"""Run it from the repository's root: .venv-ENGINE/bin/python -m benchmarks.tiers ENGINE."""

import argparse
import gc
import importlib
import os
import statistics
import tempfile
import time
from pathlib import Path

os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    LMCACHE_LOG_LEVEL="ERROR",
    LMCACHE_TRACK_USAGE="false",
    OMP_NUM_THREADS="1",  # Or idle torch threads spin while the drive works.
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOGGING_LEVEL="ERROR",
    VLLM_NO_USAGE_STATS="1",
)

import numpy as np

from benchmarks.tiers.harness import DEPTH, OURS, PROMPT_BYTES, Engine, Result, Run
from kvflash.client.control import has_server
from kvflash.core.units import format_size, parse_size

COLUMNS = {
    "store": "Store",
    "load": "Load",
    "longest_ms": "Longest, ms",
    "load_4": "Load 4",
    "median_ms": "Sinking: median, ms",
    "p99_ms": "p99, ms",
    "sinking": "Sunk",
    "both": "Both",
    "store_cpu": "CPU: store",
    "load_4_cpu": "load",
}


def run_once(engine: Engine, name: str, directory: Path, sinking_s: float) -> Result:
    with tempfile.TemporaryDirectory(prefix="kvflash-bench-", dir=directory) as folder:
        result = Run(engine, name, path := Path(folder, "tier")).measure(sinking_s)
        while name == OURS[1] and has_server(path):
            time.sleep(0.7)  # Longer than it waits for a client, which this check is.
    return result


def summarize(results: list[Result]) -> dict[str, float]:
    """Medians of the runs, but latencies are over the loads of all runs."""
    runs = [result.figures for result in results]
    loads_ms = [each for result in results for each in result.busy_loads_ms]
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]} | {
        "longest_ms": max(run["longest_ms"] for run in runs),
        "median_ms": statistics.median(loads_ms),
        "p99_ms": float(np.percentile(loads_ms, 99)),
    }


def report(chunk: str, figures: dict[str, dict[str, float]]) -> None:
    """A ratio is to the peer that is best in that column, and above 1 is better."""
    for name, own in figures.items():
        cells = [f"{own[c]:.0f}" if c.endswith("_ms") else f"{own[c]:.2f}" for c in COLUMNS]
        print(f"| {chunk} | {name} | {' | '.join(cells)} |")
    peers = [own for name, own in figures.items() if name not in OURS]
    for name in [name for name in figures if name in OURS and peers]:
        ratios = [
            min(peer[c] for peer in peers) / figures[name][c]
            if c.endswith(("_ms", "_cpu"))
            else figures[name][c] / max(peer[c] for peer in peers)
            for c in COLUMNS
        ]
        print(f"| {chunk} | {name}, ratio | {' | '.join(f'{r:.2f}' for r in ratios)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["vllm", "lmcache", "sglang"])
    parser.add_argument("--directory", type=Path, required=True, help="on the drive to measure")
    parser.add_argument("--chunks", nargs="+", default=["256KiB", "2MiB", "32MiB"])
    parser.add_argument("--tiers", nargs="+", help="default: all that the engine has")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each tier")
    parser.add_argument("--sinking-s", type=float, default=1.0, help="of loads while sinking")
    args = parser.parse_args()
    sizes = list(map(parse_size, args.chunks))
    if any(PROMPT_BYTES % size or size % (64 << 10) for size in sizes):
        parser.error(f"a chunk must be a power of two from 64 KiB to {format_size(PROMPT_BYTES)}")
    make_engine = importlib.import_module(f"benchmarks.tiers.{args.engine}").Engine
    names = args.tiers or [*OURS, *make_engine.peers]
    if unknown := set(names) - {*OURS, *make_engine.peers}:
        parser.error(f"no tier {unknown.pop()}; there are {', '.join([*OURS, *make_engine.peers])}")
    gc.freeze()  # Or some run would pay for collecting what the imports left.
    print(f"| Chunk | Tier | {' | '.join(COLUMNS.values())} |\n{'| --- ' * (len(COLUMNS) + 2)}|")
    for size in sizes:
        engine: Engine = make_engine(size)
        random = np.random.default_rng(size).bit_generator
        for slot in engine.slots[:DEPTH]:
            slot[:] = random.random_raw(slot.shape)
        engine.slots[DEPTH:] = 0
        results: dict[str, list[Result]] = {name: [] for name in names}
        for turn in range(args.rounds):
            for name in np.roll(names, -turn).tolist():
                results[name].append(run_once(engine, name, args.directory, args.sinking_s))
        report(format_size(size), {name: summarize(each) for name, each in results.items()})


if __name__ == "__main__":
    main()
