"""Measures kvflash on your drives, in fio's manner and through the public API.

It works in a new directory of its own and removes that afterwards. Data is random, reads are cold
and checked, and a write counts once it is flushed. `kvflash-bench serve` measures the tokens that
vLLM serves, and `kvflash-bench recovery` a real model; each has a --help of its own.
"""

import argparse
import functools
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kvflash.bench import report
from kvflash.bench.baselines import fio_gets_huge_pages
from kvflash.bench.compare import OURS, Contenders, all_contenders, fio_contenders, race
from kvflash.bench.job import PATTERNS, Job
from kvflash.bench.store import run_store
from kvflash.cli import arguments
from kvflash.cli.failures import INTERRUPTED, CommandError, run_guarded
from kvflash.cli.models import bench_serve, recovery
from kvflash.cli.parser import Parser
from kvflash.cli.plots import check_plot, plot
from kvflash.core.units import GIB, KIB, MIB, PAGE_BYTES, format_size
from kvflash.volume.paths import parse_path
from kvflash.volume.raw import IOENGINES

_PLOT_BLOCK_BYTES = (16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 32 * MIB)
_PLOT_DEPTHS = (1, 2, 4, 8, 16, 32, 64, 128)
_MAX_BYTES_IN_FLIGHT = 8 * GIB
_OTHER_BENCHMARKS = {"serve": bench_serve, "recovery": recovery}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv and (other := _OTHER_BENCHMARKS.get(argv[0])):
        parser = Parser(prog=f"kvflash-bench {argv[0]}", description=other.__doc__)
        other.add_arguments(parser)
        command = functools.partial(other.run, parser.parse_args(argv[1:]))
    else:
        parser = Parser(prog="kvflash-bench", description=__doc__)
        _add_arguments(parser)
        args = parser.parse_args(argv)
        command = functools.partial(_run, _job_of(args, parser), args)
    return run_guarded(parser.prog, command, terminated=INTERRUPTED)


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, arguments.positive_int
    add("--rw", choices=PATTERNS, default="read", help="what to do (read)")
    add("--rwmixread", type=int, default=50, metavar="PERCENT", help="reads in randrw (50)")
    add("--bs", type=_fio_size, default=MIB, metavar="SIZE", help="bytes in a block (1m)")
    add("--size", type=_fio_size, default=GIB, metavar="SIZE", help="bytes for each job (1g)")
    add(
        "--iodepth",
        type=count,
        metavar="N",
        help="blocks in flight for each job (128 MiB of them, from 4 to 2048)",
    )
    add("--numjobs", type=count, default=1, metavar="N", help="jobs, all on one store (1)")
    add(
        "--runtime",
        type=arguments.duration,
        metavar="TIME",
        help="stop after this long, such as 10 or 2m",
    )
    add("--time_based", action="store_true", help="go round again until --runtime is over")
    add("--directory", default=".", metavar="DIR[:DIR...]", help="one on each drive (.)")
    add("--ioengine", choices=IOENGINES, default="auto", help="how kvflash does its I/O (auto)")
    add("--compress", action="store_true", help="compress; blocks are then random bfloat16 values")
    add("--output-format", choices=("normal", "json"), default="normal", help="(normal)")
    add("--compare", action="store_true", help="also run fio and other baselines, in turns")
    add(
        "--rounds",
        type=count,
        metavar="N",
        help="report the median of N runs (1; 3 with --compare)",
    )
    add("--plot", metavar="FILE", help="also draw bandwidth against block size and depth")


def _fio_size(text: str) -> int:
    """As in fio, 4k and 4KB are both 4096."""
    return arguments.size(re.sub(r"(?i)(?<=[kmgtp])b\s*$", "", text))


def _default_depth(block_bytes: int) -> int:
    return max(4, min(2048, 128 * MIB // block_bytes))


def _job_of(args: argparse.Namespace, parser: Parser) -> Job:
    if not 16 <= args.bs <= 256 * MIB:
        parser.error(f"--bs must be from 16 bytes to 256m, not {args.bs}")
    depth = args.iodepth or _default_depth(args.bs)
    for wrong, message in [
        (args.size < args.bs, "--size must be at least --bs"),
        (not 0 <= args.rwmixread <= 100, "--rwmixread must be from 0 to 100"),
        (args.time_based and not args.runtime, "--time_based needs --runtime"),
        (args.compare and args.bs % PAGE_BYTES, "--compare needs a --bs that is a multiple of 4k"),
        (
            depth * args.numjobs * max(args.bs, PAGE_BYTES) > _MAX_BYTES_IN_FLIGHT,
            f"the buffers would take over {format_size(_MAX_BYTES_IN_FLIGHT)}; lower --iodepth",
        ),
    ]:
        if wrong:
            parser.error(message)
    names = [name.replace(r"\:", ":") for name in re.split(r"(?<!\\):", args.directory) if name]
    return Job(
        rw=args.rw,
        block_bytes=args.bs,
        size_bytes=args.size,
        iodepth=depth,
        numjobs=args.numjobs,
        rwmixread=args.rwmixread,
        runtime_s=args.runtime,
        time_based=args.time_based,
        directories=tuple(Path(os.path.expanduser(name)) for name in names or "."),
        ioengine=args.ioengine,
        compress=args.compress,
    )


def _run(job: Job, args: argparse.Namespace) -> int:
    for directory in job.directories:
        if not directory.is_dir():
            # A URL has been split at its colon, and is recognized only as a whole.
            parse_path(args.directory if "://" in args.directory else directory)
            raise CommandError(f"{directory} is not a directory")
    if args.plot:
        check_plot(args.plot)
    rounds = args.rounds or (3 if args.compare else 1)
    ours = {(OURS, ""): lambda: run_store(job)}
    contenders, skipped = all_contenders(job) if args.compare else (ours, {})
    measurements, failed = race(contenders, rounds)
    for name, cause in (skipped | failed).items():
        print(f"kvflash-bench: no {name} baseline: {cause}", file=sys.stderr)
    if "fio" in measurements and not fio_gets_huge_pages():
        warnings.warn("before glibc 2.35 fio gets no huge pages, which flatters us", stacklevel=1)
    if job.time_based and not measurements[OURS].median.direct:
        warnings.warn("without O_DIRECT, only the first pass reads the drive", stacklevel=1)
    errors = sum(run.errors for run in measurements[OURS].runs)
    result = {"jobs": [report.describe_job(job, measurements[OURS].median, errors)]}
    if args.compare:
        result["baselines"] = report.describe_baselines(measurements)
    print(json.dumps(result) if args.output_format == "json" else "\n".join(report.as_text(result)))
    if errors:
        raise CommandError(f"{errors} blocks missed, were dropped or were wrong, and do not count")
    if args.plot:
        _draw(job, args.plot, rounds, with_fio="fio" in measurements)
    return 0


def _draw(job: Job, path: str, rounds: int, with_fio: bool) -> None:
    by_size = {
        format_size(size): replace(job, block_bytes=size, iodepth=_default_depth(size))
        for size in _PLOT_BLOCK_BYTES
        if size <= job.size_bytes
        and size * _default_depth(size) * job.numjobs <= _MAX_BYTES_IN_FLIGHT
    }
    by_depth = {
        str(depth): replace(job, iodepth=depth)
        for depth in _PLOT_DEPTHS
        if depth == 1 or depth * job.numjobs * job.block_bytes <= GIB
    }
    labels = ("block size", f"blocks of {format_size(job.block_bytes)} in flight")
    with plot(path, f"kvflash-bench --rw={job.rw}", panels=2) as panels:
        for axes, label, points in zip(panels, labels, (by_size, by_depth), strict=True):
            lines: dict[str, dict[str, float]] = {}
            for tick, point in points.items():
                contenders: Contenders = {(OURS, ""): functools.partial(run_store, point)}
                if with_fio:  # By size, fio's best settings count. By depth, it gets ours.
                    shapes = list(fio_contenders(point).items())
                    contenders |= dict(shapes if points is by_size else shapes[:1])
                for name, measurement in race(contenders, rounds)[0].items():
                    if any(run.errors for run in measurement.runs):
                        raise CommandError(f"blocks missed or were wrong at {label} {tick}")
                    lines.setdefault(name, {})[tick] = measurement.median.bytes_per_s / 1e9
            for name, line in lines.items():
                axes.plot(list(line), list(line.values()), marker="o", label=name)
            axes.set(xlabel=label, ylabel="GB/s", ylim=(0, None))
            if lines:
                axes.legend()


if __name__ == "__main__":
    sys.exit(main())
