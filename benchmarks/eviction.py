"""Compares a real store's hits with those of an exact cache of the same capacity.

Each trace runs at 5, 10 and 25% of its distinct blocks, and so does uniformly random access.
It prints one JSON object for each run.
"""

import argparse
import json
import random
from pathlib import Path

from real_kv import MODELS, real_kv
from tqdm import tqdm

from kvflash.cli import arguments
from kvflash.cli.failures import run_guarded
from kvflash.cli.parser import Parser
from kvflash.sizing.replay import policy_names, replay_through_store, simulate
from kvflash.sizing.traces.trace import Request, key_of, read_trace

PERCENTS = (5, 10, 25)
UNIFORM_DISTINCT_BLOCKS = 20_000
UNIFORM_REQUESTS = 60_000


def uniform_trace() -> list[Request]:
    """Requests of one block each, so that nothing which is written together dies together."""
    ids = random.Random(0).choices(range(UNIFORM_DISTINCT_BLOCKS), k=UNIFORM_REQUESTS)
    return [Request(number / 100, [key_of(each)]) for number, each in enumerate(ids)]


def compare(name: str, requests: list[Request], args: argparse.Namespace) -> None:
    distinct = len({key for request in requests for key in request.keys})
    kv = real_kv(MODELS[0]) if args.compress else None
    for percent in args.percent or PERCENTS:
        capacity = distinct * percent // 100
        exact = simulate(requests, args.policy, capacity)
        with tqdm(total=len(requests), desc=f"{name} {percent}%", leave=False, disable=None) as bar:
            real = replay_through_store(requests, args.policy, capacity, args.dir, bar.update, kv)
        share = round(real.hit_blocks / exact.hit_blocks, 4) if exact.hit_blocks else None
        row = {
            "trace": name,
            "policy": args.policy,
            "compress": args.compress,
            "capacity_percent": percent,
            "capacity_blocks": capacity,
            "exact_hit_ratio": round(exact.hit_ratio, 4),
            "hit_ratio": round(real.hit_ratio, 4),
            "share_of_exact_hits": share,
            "write_amplification": round(real.write_amplification or 0, 3),
        }
        print(json.dumps(row), flush=True)


def run(args: argparse.Namespace) -> int:
    for path in args.traces:
        compare(Path(path).name, read_trace(path), args)
    if not args.no_uniform:
        compare("uniform", uniform_trace(), args)
    return 0


def main() -> int:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("traces", nargs="*", metavar="TRACE", help="as for kvflash replay")
    add("--dir", required=True, help="where the stores are made, and removed again")
    add("--policy", default="lru", choices=policy_names(), help="(default: %(default)s)")
    add(
        "--percent",
        type=arguments.positive_int,
        action="append",
        help="a capacity to try in place of the three; may be repeated",
    )
    add("--compress", action="store_true", help="store real bfloat16 KV, compressed")
    add("--no-uniform", action="store_true", help="run the traces only")
    args = parser.parse_args()
    return run_guarded(parser.prog, lambda: run(args))


if __name__ == "__main__":
    raise SystemExit(main())
