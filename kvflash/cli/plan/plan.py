"""Work out how much flash a model's KV cache needs, and whether it pays.

For each capacity: the hit ratio, how long blocks stay, the time to first token, drive life and
cost, with shared and with private stores. The verdict says how many drives to buy for the time to
first token to fall by 25%. Only the model is required; the report lists every value it assumed.
"""

import argparse
import contextlib
import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from kvflash.cli import arguments, plots
from kvflash.cli.arguments import checked
from kvflash.cli.failures import CommandError
from kvflash.cli.plan import trace_options
from kvflash.cli.plan.plot import draw
from kvflash.cli.plan.report import render
from kvflash.core.units import MIB
from kvflash.sizing import costs
from kvflash.sizing.curve import WRITE_AMPLIFICATION
from kvflash.sizing.fleet import MAX_REPLICAS, ROUTINGS, Fleet
from kvflash.sizing.models.model_config import DTYPE_BYTES, KvShape, kv_shape, load_config
from kvflash.sizing.planner import Planner, verdict
from kvflash.sizing.purchase import Drive
from kvflash.sizing.traces.rows import DEFAULT_BLOCK_TOKENS
from kvflash.sizing.traces.trace import Trace
from kvflash.sizing.workload import (
    DEFAULT_REQUESTS_PER_S,
    AssumedWorkload,
    TracedWorkload,
    Workload,
)

_CAPACITIES = "16GiB,64GiB,256GiB,1TiB,4TiB,16TiB"

_positive = checked(float, lambda n: 1e-12 <= n <= 1e18, "a number above zero")
_share = checked(arguments.non_negative_float, lambda n: n < 1, "a share below 1, such as 0.5")
_ratio = checked(float, lambda n: 1 <= n <= 1000, "from 1 to 1000, such as 1.35")
_size = checked(arguments.size, lambda n: 0 < n < 1 << 63, "above zero and below 8192PiB")
_count = checked(
    arguments.digits, lambda n: 1 <= n <= MAX_REPLICAS, f"a whole number from 1 to {MAX_REPLICAS}"
)
_routing = checked(str, lambda name: name in ROUTINGS, f"one of {', '.join(ROUTINGS)}")
# A bare 3.84 or 960 is a size whose unit was forgotten.
_drive_size = checked(_size, lambda n: n >= MIB, "1MiB or more, such as 3.84TB")


def _sizes(text: str) -> list[int]:
    return sorted(set(map(_size, text.split(","))))


def _bandwidth(text: str) -> int:
    # "Gb/s" would be read as bytes, eight times too many.
    if text.strip().removesuffix("/s").endswith("b") and not text.islower():
        raise argparse.ArgumentTypeError(f"it must be in bytes, such as 6GB/s, not {text!r}")
    return _size(text.strip().removesuffix("/s"))


# Flag: type, metavar, default, help. `_fill_defaults` applies them, so the report can mark each.
_OPTIONS: dict[str, tuple[Any, str, str, str]] = {
    "--prompt-tokens": (arguments.positive_int, "N", "8192", "without a trace: the mean prompt"),
    "--reuse": (_share, "SHARE", "0.5", "without a trace: the share of tokens seen before"),
    "--reuse-gap": (
        arguments.duration,
        "TIME",
        "10m",
        "without a trace: the mean time until they return",
    ),
    "--replicas": (_count, "N", "1", "copies of the model, which share the requests"),
    "--hosts": (_count, "N", "1", "machines that the replicas are spread over"),
    "--routing": (_routing, "|".join(ROUTINGS), "random", "how a request finds its replica"),
    "--capacity": (_sizes, "SIZE[,SIZE]", _CAPACITIES, "to compare, each for all stores together"),
    "--ram": (arguments.size, "SIZE", "0", "a replica's prefix cache in GPU or host memory"),
    "--compression-ratio": (_ratio, "N", "1", "of lossless compression, as kvflash stat shows it"),
    "--prefill-speed": (_positive, "N", "10000", "tokens a second that one request is computed at"),
    "--read-bandwidth": (_bandwidth, "SIZE", "6GB/s", "of a host's drives, on the way to the GPU"),
    "--write-bandwidth": (_bandwidth, "SIZE", "3GB/s", "of a host's drives, sustained"),
    "--drive-size": (_drive_size, "SIZE", "3.84TB", "of one drive that you would buy"),
    "--drive-read-bandwidth": (_bandwidth, "SIZE", "6GB/s", "of one such drive"),
    "--drive-write-bandwidth": (_bandwidth, "SIZE", "3GB/s", "of one such drive, sustained"),
    "--dwpd": (_positive, "N", "1", "rated drive writes a day, over five years"),
    "--drive-price": (arguments.non_negative_float, "N", "150", "for one TB"),
    "--gpu-price": (arguments.non_negative_float, "N", "2.5", "an hour of what does the prefill"),
}
_ONLY_WITHOUT_TRACE = ("--prompt-tokens", "--reuse", "--reuse-gap")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model = parser.add_mutually_exclusive_group(required=True).add_argument
    model(
        "--model",
        metavar="NAME_OR_PATH",
        help="a config.json of at most 16 MiB, its folder, or a name on the Hub",
    )
    model("--kv-bytes", type=_size, metavar="SIZE", help="KV for each token, in place of a model")
    add = parser.add_argument
    add("--dtype", choices=list(DTYPE_BYTES), help="of the KV (default: the config's)")
    add("--trace", metavar="FILE", help=trace_options.FORMATS)
    trace_options.add_arguments(parser, "--tokenizer")
    add(
        "--rate", type=_positive, metavar="N", help="requests a second (default: the trace's, or 1)"
    )
    for flag, (kind, metavar, default, text) in _OPTIONS.items():
        add(flag, type=kind, metavar=metavar, help=f"{text} (default: {default})")
    add(
        "--write-budget",
        type=_size,
        metavar="SIZE",
        help="the most that all stores together write in a day (default: no limit)",
    )
    add(
        "--plot",
        metavar="FILE",
        help="draw hit ratio, time to first token and drive life (.png, .svg or .pdf)",
    )
    add("--json", action="store_true", help="print one JSON object in place of the report")


def run(args: argparse.Namespace) -> int:
    defaults = _fill_defaults(args)
    fleet = Fleet(args.replicas, args.hosts, args.routing)
    if args.plot is not None:
        plots.check_plot(args.plot)
    shape = _shape(args)
    trace = _trace(args, defaults)
    with _workload(args, trace, fleet) as workload:
        plan = _plan(args, shape, fleet, workload)
    plan["notes"] += [*trace.notes, *trace.warnings] if trace else []
    print(json.dumps(plan) if args.json else render(plan, shape.formula, defaults))
    if args.plot is not None:
        draw(plan, args.plot, args.model or f"{args.kv_bytes:,} bytes a token")
    return 0


def _fill_defaults(args: argparse.Namespace) -> set[str]:
    """Gives the flags that took their defaults. Refuses those that would have no effect."""
    if args.kv_bytes and args.dtype:
        raise CommandError("--dtype needs --model; --kv-bytes is used as it is")
    traced = args.trace is not None
    defaults = set() if args.rate or traced else {"--rate"}
    for flag, (kind, _, default, _) in _OPTIONS.items():
        name = flag[2:].replace("-", "_")
        given = getattr(args, name) is not None
        if traced and flag in _ONLY_WITHOUT_TRACE:
            if given:
                raise CommandError(f"{flag} has no effect with --trace")
        elif not given:
            setattr(args, name, kind(default))
            defaults.add(flag)
    # One drive is no faster than all of a host's.
    if "--drive-read-bandwidth" in defaults:
        args.drive_read_bandwidth = min(args.drive_read_bandwidth, args.read_bandwidth)
    if "--drive-write-bandwidth" in defaults:
        args.drive_write_bandwidth = min(args.drive_write_bandwidth, args.write_bandwidth)
    return defaults


def _shape(args: argparse.Namespace) -> KvShape:
    if args.kv_bytes:
        return KvShape(args.kv_bytes, "as given")
    config = load_config(args.model)
    try:
        return kv_shape(config, args.dtype)
    except ValueError as error:
        raise CommandError(
            f"cannot size the KV of {args.model}: {error}; --kv-bytes gives the size outright"
        ) from None


def _trace(args: argparse.Namespace, defaults: set[str]) -> Trace | None:
    if (trace := trace_options.read_if_given(args, args.model)) is not None:
        args.block_tokens = trace.block_tokens or DEFAULT_BLOCK_TOKENS
        if trace.block_tokens is None:
            defaults.add("--block-tokens")
    return trace


@contextlib.contextmanager
def _workload(args: argparse.Namespace, trace: Trace | None, fleet: Fleet) -> Iterator[Workload]:
    if trace is None:
        rate = args.rate or DEFAULT_REQUESTS_PER_S
        yield AssumedWorkload(fleet, rate, args.prompt_tokens, args.reuse, args.reuse_gap)
        return
    requests = trace.requests
    total = len(requests) * (len(set(fleet.layouts().values())) + bool(args.ram))
    with tqdm(total=total, unit="request", leave=False, disable=None, delay=0.5) as bar:
        yield TracedWorkload(fleet, requests, args.block_tokens, args.rate, bar.update)


def _plan(
    args: argparse.Namespace, shape: KvShape, fleet: Fleet, workload: Workload
) -> dict[str, Any]:
    """The JSON object, which the report is also made from."""
    setup = costs.Setup(
        kv_bytes_per_token=shape.bytes_per_token,
        requests_per_s=workload.requests_per_s,
        prompt_tokens=workload.prompt_tokens,
        prefill_tokens_per_s=args.prefill_speed,
        read_bytes_per_s=args.read_bandwidth,
        write_bytes_per_s=args.write_bandwidth,
        dwpd=args.dwpd,
        drive_price_per_tb=args.drive_price,
        gpu_price_per_hour=args.gpu_price,
        compression_ratio=args.compression_ratio,
    )
    ram_hit_ratio = 0.0
    if args.ram:
        ram_tokens = args.ram * fleet.replicas / setup.kv_bytes_per_token
        ((ram, _),) = workload.points([ram_tokens], fleet.replicas)
        ram_hit_ratio = ram.hit_ratio
    drive = Drive(args.drive_size, args.drive_read_bandwidth, args.drive_write_bandwidth)
    planner = Planner(fleet, workload, setup, drive, ram_hit_ratio, args.write_budget)
    layouts = planner.layouts(args.capacity)
    one_cache = [
        {field.name: row[field.name] for field in dataclasses.fields(costs.Outcome)}
        for row in layouts[0]["capacities"]
    ]
    assumptions = dataclasses.asdict(setup) | {
        "trace": args.trace,
        "block_tokens": args.block_tokens,
        "reuse": args.reuse,
        "reuse_gap_s": args.reuse_gap,
        "ram_bytes": args.ram,
        **dataclasses.asdict(fleet),
        **{f"drive_{name}": value for name, value in dataclasses.asdict(drive).items()},
        "peak_ratio": workload.peak_ratio,
        "write_budget_bytes": args.write_budget,
        "usable_share": costs.USABLE_SHARE,
        "write_amplification": WRITE_AMPLIFICATION,
    }
    return {
        "kv_bytes_per_token": assumptions.pop("kv_bytes_per_token"),
        "window_kv_bytes_per_token": shape.window_bytes_per_token,
        "window_tokens": shape.window_tokens,
        "recurrent_state_bytes": shape.state_bytes,
        "break_even_read_bytes_per_s": setup.break_even_read_bytes_per_s,
        "break_even_prefill_tokens_per_s": setup.break_even_prefill_tokens_per_s,
        "baseline_hit_ratio": ram_hit_ratio,
        "baseline_ttft_s": costs.baseline_ttft_s(setup, ram_hit_ratio),
        "worth_it": any(row["worth_it"] for row in one_cache),
        "capacities": one_cache,
        "layouts": layouts,
        "verdict": verdict(layouts),
        "assumptions": assumptions,
        "notes": [*shape.notes, *workload.notes],
    }
