"""Runs `lmcache bench l2` on kvflash and on LMCache's own O_DIRECT adapters, in turns.

Run it with .venv-lmcache/bin/python. A run counts only if every operation succeeded, the bytes were
verified, and the drive's own counters rose by the payload within each of the two phases.

kvflash asks the kernel for huge pages under LMCache's memory, and the baselines do not. So each
kind also runs as "+huge", for which this script asks on its behalf.

A run's "write" and "read" are the GB/s of its median round. "write_mean" and "read_mean" cover all
its rounds, also one that met kvflash's sync, of which the baselines do none.
"""

import argparse
import contextlib
import gc
import io
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ.update(DO_NOT_TRACK="1", LMCACHE_TRACK_USAGE="false", LMCACHE_DISABLE_BANNER="1")
os.environ.setdefault("LMCACHE_LOG_LEVEL", "ERROR")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Or idle torch threads spin while the drive works.

# Imported once here, so that each run, which is a fork, starts at once.
import lmcache.cli.commands.bench.l2_adapter_bench.runner
import lmcache.v1.distributed.l2_adapters.raw_block_l2_adapter  # noqa: F401
from lmcache.cli.commands.bench.l2_adapter_bench import data as bench_data
from lmcache.cli.main import main as lmcache_main
from lmcache.v1.distributed.l2_adapters.factory import load_all_adapters

from kvflash.adapters.lmcache.memory import ask_for_huge_pages

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
PHASES = {"write": "op_0", "read": "op_2"}


@dataclass(frozen=True)
class Shape:
    object_kib: int
    keys: int
    in_flight: int
    targets: tuple[float, float]
    """kvflash over the best baseline, for writes and reads."""

    def __str__(self) -> str:
        return f"{self.object_kib}k:{self.keys}x{self.in_flight}"

    @property
    def round_bytes(self) -> int:
        return self.object_kib * KIB * self.keys * self.in_flight


# 32 keys and one task in flight are the command's defaults.
SHAPES = [
    Shape(64, 32, 1, (2.0, 1.5)),
    Shape(64, 128, 4, (2.0, 1.5)),
    Shape(1024, 32, 1, (1.0, 1.0)),
    Shape(32768, 4, 1, (1.0, 1.0)),
]
Contender = Callable[[Path, Shape, int], dict[str, Any]]


def kvflash(folder: Path, shape: Shape, nbytes: int) -> dict[str, Any]:
    plugin = {"module_path": "kvflash.adapters.lmcache", "class_name": "KVFlashAdapter"}
    params = {"path": str(folder / "kv"), "capacity": max(4 * nbytes, 16 * GIB)}
    return {"type": "plugin", **plugin, "adapter_params": params}


def fs_native(workers: int) -> Contender:
    def spec(folder: Path, shape: Shape, nbytes: int) -> dict[str, Any]:
        options = {"use_odirect": True, "num_workers": workers}
        return {"type": "fs_native", "base_path": str(folder / "fs"), **options}

    return spec


def raw_block(engine: str, workers: int) -> Contender:
    def spec(folder: Path, shape: Shape, nbytes: int) -> dict[str, Any]:
        with (device := folder / "raw").open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, 2 * nbytes + GIB)
        options = {"use_odirect": True, "io_engine": engine, "device_path": str(device)}
        options |= {"num_store_workers": workers, "num_load_workers": workers}
        return {"type": "raw_block", "slot_bytes": (shape.object_kib + 4) * KIB, **options}

    return spec


BASELINES = {
    "fs_native/4": fs_native(4),
    "fs_native/16": fs_native(16),
    "raw_block/io_uring": raw_block("io_uring", 4),
    "raw_block/posix": raw_block("posix", 4),
}
HUGE_BASELINES = {f"{n}+huge": BASELINES[n] for n in ("fs_native/16", "raw_block/io_uring")}
CONTENDERS: dict[str, Contender] = {"kvflash": kvflash, **BASELINES, **HUGE_BASELINES}


def use_huge_pages() -> None:
    describe = bench_data.create_l1_memory_desc

    def describe_and_ask(*arguments: Any, **options: Any) -> Any:
        ask_for_huge_pages(pool := describe(*arguments, **options))
        return pool

    bench_data.create_l1_memory_desc = describe_and_ask


class Tap(io.StringIO):
    """The command's output. It reads the drive's counters as each phase is announced."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        device = folder.stat().st_dev
        self._stat = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
        self._marks: dict[str, list[str]] = {}

    def write(self, text: str) -> int:
        if text.startswith("[") and (phase := text[1:].partition("]")[0]) not in self._marks:
            self._marks[phase] = self._stat.read_text().split()
        return super().write(text)

    def drive_bytes(self, phase: str) -> int:
        start, end, field = ("Store", "Lookup", 6) if phase == "write" else ("Load", "Verify", 2)
        return 512 * (int(self._marks[end][field]) - int(self._marks[start][field]))


def run(name: str, shape: Shape, folder: Path, nbytes: int) -> dict[str, float]:
    """GB/s of each phase, and the drive's bytes over the payload's."""
    if name in HUGE_BASELINES:
        use_huge_pages()
    rounds = max(2, nbytes // shape.round_bytes)
    payload_bytes = (rounds + 1) * shape.round_bytes  # With the round that warms up.
    spec, output, tap = CONTENDERS[name](folder, shape, payload_bytes), folder / "out", Tap(folder)
    flags = f"--data-size-kb={shape.object_kib} --num-keys={shape.keys} --rounds={rounds} "
    flags += f"--in-flight={shape.in_flight} --l1-align-bytes=4096 --no-skip-verify --format=json"
    command = ["bench", "l2", f"--l2-adapter={json.dumps(spec)}", f"--output={output}"]
    with contextlib.redirect_stdout(tap), contextlib.suppress(SystemExit):
        lmcache_main([*command, *flags.split()])
    if "data verified OK" not in tap.getvalue():
        raise RuntimeError(f"{name} at {shape} was not verified:\n{tap.getvalue()[-2000:]}")
    metrics, figures = json.loads(output.read_text())["metrics"], {}
    for phase, section in PHASES.items():
        result, share = metrics[section], tap.drive_bytes(phase) / payload_bytes
        if result["total_success"] != rounds * shape.keys * shape.in_flight:
            raise RuntimeError(f"{name} at {shape} failed to {phase} some objects: {result}")
        if share < 1:
            raise RuntimeError(f"{name} at {shape}: the drive saw {share:.1%} of the {phase}s")
        figures[phase] = shape.round_bytes / result["duration_p50_ms"] / 1e6
        figures[f"{phase}_mean"] = shape.round_bytes / result["duration_avg_ms"] / 1e6
        figures[f"drive_{phase}_ratio"] = share
    return figures


def run_apart(name: str, shape: Shape, directory: Path, nbytes: int) -> dict[str, float]:
    os.sync()  # Or the last run's deletions would be written during this one.
    with (
        tempfile.TemporaryDirectory(prefix="kvflash-bench-", dir=directory) as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process,
    ):
        return process.submit(run, name, shape, Path(folder), nbytes).result()


def compare(shape: Shape, directory: Path, nbytes: int, turns: int) -> dict[str, Any]:
    names = list(CONTENDERS)
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    for turn in range(turns):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            runs[name].append(run_apart(name, shape, directory, nbytes))
    medians = {
        name: {field: round(statistics.median(r[field] for r in each), 3) for field in each[0]}
        for name, each in runs.items()
    }
    report: dict[str, Any] = {"shape": str(shape), "medians": medians}
    fields = [*PHASES, *(f"{phase}_mean" for phase in PHASES)]
    for phase, target in zip(fields, 2 * shape.targets, strict=True):
        ratio, huge_ratio = (
            round(medians["kvflash"][phase] / max(medians[name][phase] for name in group), 2)
            for group in (BASELINES, HUGE_BASELINES)
        )
        report[phase] = {"target": target, "ratio": ratio, "ratio_to_huge": huge_ratio}
        figures = ", ".join(f"{name} {medians[name][phase]:.2f}" for name in names)
        ratios = f"{ratio}x (target {target}), {huge_ratio}x to +huge"
        print(f"{shape} {phase}: {ratios}; GB/s: {figures}", file=sys.stderr)
    return report


def main() -> None:
    shapes = {str(shape): shape for shape in SHAPES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, required=True, help="on the drive to measure")
    parser.add_argument("--shape", action="append", choices=shapes, help="default: all of them")
    parser.add_argument("--turns", type=int, default=5, help="runs of each contender")
    parser.add_argument("--mib", type=int, help="for each run; default: 96 at 64 KiB, else 512")
    args = parser.parse_args()
    load_all_adapters()
    gc.collect()
    gc.freeze()  # Or some run would pay 0.2 s to collect what the imports left.
    for shape in [shapes[name] for name in args.shape or shapes]:
        nbytes = MIB * (args.mib or (96 if shape.object_kib < 1024 else 512))
        print(json.dumps(compare(shape, args.directory, nbytes, args.turns)), flush=True)


if __name__ == "__main__":
    main()
