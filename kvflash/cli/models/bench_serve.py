"""Measures the tokens that vLLM serves on your drive: with kvflash, with its fs tier, with no tier.

Clients replay a trace through vLLM's own scheduler, and a clock stands in for the GPU. It needs
vLLM and no GPU. It works in a new directory of its own and removes that afterwards.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib.util
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from kvflash.adapters.vllm.defaults import SHARED_MEMORY
from kvflash.bench.job import scratch
from kvflash.bench.serve import compare
from kvflash.bench.serve.scenario import (
    BLOCK_TOKENS,
    MAX_PROMPT_BLOCKS,
    NO_TIER,
    TIERS,
    Scenario,
    Served,
)
from kvflash.cli import arguments
from kvflash.cli.failures import CommandError
from kvflash.cli.plan import trace_options
from kvflash.cli.plots import check_plot, plot
from kvflash.core.units import KIB, MIB, PAGE_BYTES, format_size
from kvflash.volume.paths import parse_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count, size = parser.add_argument, arguments.positive_int, arguments.size
    add("trace", metavar="TRACE", help=trace_options.FORMATS)
    trace_options.add_arguments(parser)
    add("--directory", default=".", metavar="DIR", help="on the drive to measure (.)")
    add("--requests", type=count, default=1000, metavar="N", help="to replay, at most (1000)")
    add("--start", type=count, default=1, metavar="N", help="the first request to replay (1)")
    add("--bs", type=size, default=256 * KIB, metavar="SIZE", help="KV in a block (256KiB)")
    add(
        "--gpu-rate",
        type=size,
        default=850 * 10**6,
        metavar="SIZE",
        help="the KV that the GPU computes in a second (850MB)",
    )
    add("--buffer", type=count, default=2048, metavar="N", help="blocks in vLLM's buffer (2048)")
    add("--clients", type=count, default=16, metavar="N", help="requests at once (16)")
    add("--tiers", nargs="+", choices=TIERS, default=TIERS, help="those to run (all)")
    add("--rounds", type=count, default=1, metavar="N", help="report the median of N runs (1)")
    add("--output-format", choices=("normal", "json"), default="normal", help="(normal)")
    add("--plot", metavar="FILE", help="also draw the tokens a second and the first token's time")


def run(args: argparse.Namespace) -> int:
    if not (directory := parse_path(args.directory)).is_dir():
        raise CommandError(f"{directory} is not a directory")
    if not 0 < args.bs <= 32 * MIB or args.bs % PAGE_BYTES:
        raise CommandError(f"--bs must be a multiple of 4KiB up to 32MiB, not {args.bs} bytes")
    if not args.gpu_rate:
        raise CommandError("--gpu-rate must be above zero")
    if not importlib.util.find_spec("vllm"):
        raise CommandError("this needs vLLM; install vLLM and kvflash in one environment")
    if args.plot:
        check_plot(args.plot)
    scenario, tiers = _scenario_of(args), list(dict.fromkeys(args.tiers))
    _check_room(Path(SHARED_MEMORY), args.buffer * args.bs, "--buffer or --bs")
    if tiers != [NO_TIER]:
        _check_room(directory, scenario.store_bytes, "--requests or --bs")
    results = compare.compare(scenario, tiers, args.rounds, functools.partial(_empty, directory))
    if args.output_format == "json":
        print(json.dumps({tier: dataclasses.asdict(run) for tier, run in results.items()}))
    else:
        print(compare.as_text(results))
    if args.plot:
        _draw(results, args.plot)
    return 0


def _scenario_of(args: argparse.Namespace) -> Scenario:
    requests = [each for each in trace_options.read(args).requests if each.keys]
    if not (chosen := requests[args.start - 1 :][: args.requests]):
        raise CommandError(f"--start is {args.start}, and the trace has {len(requests)} requests")
    prompts = [each.keys[:MAX_PROMPT_BLOCKS] for each in chosen]
    return Scenario(prompts, args.bs, args.gpu_rate, args.buffer, args.clients)


def _check_room(folder: Path, nbytes: int, flags: str) -> None:
    if nbytes > (free_bytes := shutil.disk_usage(folder).free):
        raise CommandError(
            f"the run needs {format_size(nbytes)} in {folder}, which has "
            f"{format_size(free_bytes)} free; lower {flags}"
        )


@contextlib.contextmanager
def _empty(directory: Path) -> Iterator[Path]:
    with scratch([directory]) as (path,):
        yield path


def _draw(results: dict[str, Served], path: str) -> None:
    names, runs = list(map(compare.name_of, results)), results.values()
    with plot(path, "kvflash-bench serve", panels=2) as (tokens, waits):
        tokens.bar(names, [run.tokens_per_s for run in runs])
        tokens.set(ylabel=f"prompt tokens a second, at {BLOCK_TOKENS} in a block")
        waits.bar(names, [run.first_token_p99_s for run in runs])
        waits.set(ylabel="seconds to the first token, p99")
