"""Run eviction policies on a request trace, and give their hit ratios.

A request's hits are the longest prefix of its blocks that is present.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from kvflash.cli import arguments, plots
from kvflash.cli.failures import CommandError
from kvflash.cli.plan import trace_options
from kvflash.sizing import replay
from kvflash.sizing.traces.trace import Request
from kvflash.volume.paths import parse_path

Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trace", metavar="TRACE", help=trace_options.FORMATS)
    trace_options.add_arguments(parser)
    add(
        "--policy",
        type=_policies,
        action="extend",
        metavar="P[,P]",
        help=f"of {', '.join(replay.policy_names())}; the last is the offline optimum "
        "(default: lru)",
    )
    add(
        "--blocks",
        type=_capacities,
        action="extend",
        required=True,
        metavar="N[,N]",
        help="the capacities to try, in blocks",
    )
    add(
        "--store",
        metavar="DIR",
        help="go through a real store of N blocks of 64 KiB, made under DIR and removed afterwards",
    )
    add(
        "--write-budget",
        type=arguments.size,
        metavar="SIZE",
        help="the most to write in a day of the trace's clock, with blocks of 64 KiB",
    )
    add("--json", action="store_true", help="print one JSON object for each result")
    add("--plot", metavar="FILE", help="draw hit ratio against capacity (.png, .svg or .pdf)")


def run(args: argparse.Namespace) -> int:
    policies, capacities = dict.fromkeys(args.policy or ["lru"]), dict.fromkeys(args.blocks)
    if args.store == "":
        raise CommandError("--store needs a directory, and got an empty name")
    if args.store:
        parse_path(args.store)  # Before the trace is read.
    if args.store and min(capacities) < replay.MIN_STORE_BLOCKS:
        raise CommandError(
            f"a real store needs --blocks of at least {replay.MIN_STORE_BLOCKS}, "
            f"not {min(capacities)}"
        )
    if args.plot is not None:
        plots.check_plot(args.plot)
    requests = trace_options.read(args).requests
    rows: list[Row] = []
    for policy in policies:
        for capacity in capacities:
            rows.append(row := _measure(requests, policy, capacity, args))
            print(json.dumps(row) if args.json else _table(row, len(rows) == 1), flush=True)
    if args.plot is not None:
        _draw(rows, args.plot, Path(args.trace).name)
    return 0


def _policies(text: str) -> list[str]:
    known = replay.policy_names()
    policy = arguments.checked(str, lambda name: name in known, f"one of {', '.join(known)}")
    return [policy(name.strip().lower()) for name in text.split(",")]


def _capacities(text: str) -> list[int]:
    return [arguments.positive_int(each.strip()) for each in text.split(",")]


def _measure(
    requests: Sequence[Request], policy: str, capacity: int, args: argparse.Namespace
) -> Row:
    label, store, budget = f"{policy}, {capacity} blocks", args.store, args.write_budget
    with tqdm(total=len(requests), desc=label, unit="request", leave=False, disable=None) as bar:
        if store:
            outcome = replay.replay_through_store(
                requests, policy, capacity, store, bar.update, write_budget_bytes=budget
            )
        else:
            outcome = replay.simulate(requests, policy, capacity, bar.update, budget)
    row: Row = {"policy": policy, "capacity_blocks": capacity, "hit_ratio": outcome.hit_ratio}
    if store:
        row["write_amplification"] = outcome.write_amplification
    return row


def _table(row: Row, with_heading: bool) -> str:
    heading = f"{'policy':<10}{'blocks':>10}{'hit ratio':>12}"
    line = f"{row['policy']:<10}{row['capacity_blocks']:>10}{row['hit_ratio']:>12.4f}"
    if "write_amplification" in row:
        heading += f"{'write amplification':>22}"
        line += f"{row['write_amplification']:>22.2f}"
    return f"{heading}\n{line}" if with_heading else line


def _draw(rows: list[Row], path: str, title: str) -> None:
    fields = [field for field in ("hit_ratio", "write_amplification") if field in rows[0]]
    capacities = sorted({row["capacity_blocks"] for row in rows})
    results = {(row["policy"], row["capacity_blocks"]): row for row in rows}
    with plots.plot(path, title, len(fields)) as panels:
        for axes, field in zip(panels, fields, strict=True):
            for policy in dict.fromkeys(row["policy"] for row in rows):
                values = [results[policy, capacity][field] for capacity in capacities]
                style = "k.--" if policy == replay.OPTIMAL else "o-"
                axes.plot(capacities, values, style, label=policy, markersize=4)
            axes.set(xscale="log", xlabel="capacity (blocks)", ylabel=field.replace("_", " "))
            axes.set_ylim(bottom=0)
            if len(capacities) <= 8:
                axes.set_xticks(capacities, [f"{capacity:,}" for capacity in capacities])
                axes.minorticks_off()
        panels[0].legend()
