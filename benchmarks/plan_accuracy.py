"""Checks `kvflash plan` against a replay of the same trace through real stores.

It prints one JSON object for each case, and fails if a hit ratio is off by more than 3% of the
replay's, or the bytes written by more than 15%. Nothing is timed, so a tmpfs will do.
"""

import argparse
import json
from pathlib import Path

from kvflash.cli import arguments
from kvflash.cli.failures import run_guarded
from kvflash.cli.parser import Parser
from kvflash.sizing.accuracy import compare
from kvflash.sizing.fleet import Fleet
from kvflash.sizing.traces.trace import read_trace

# The fleet, its layout, and the write budget as a share of what would be written without one.
CASES = {
    "one": (Fleet(), "shared", None),
    "private": (Fleet(8, 2, "round-robin"), "private", None),
    "sticky": (Fleet(8, 2, "sticky"), "private", None),
    "hosts": (Fleet(8, 2, "random"), "shared", None),
    "budget": (Fleet(), "shared", 0.5),
    "hosts-budget": (Fleet(8, 2, "sticky"), "shared", 0.5),
}


def run(args: argparse.Namespace) -> int:
    passed = True
    for path in args.traces:
        requests = read_trace(path)
        blocks = len({key for request in requests for key in request.keys}) * args.percent // 100
        for case in args.case or CASES:
            fleet, layout, share = CASES[case]
            stores = fleet.layouts()[layout]
            found = compare(requests, fleet, stores, blocks, args.block_size, args.dir, share)
            passed &= abs(found.hit_error) <= 0.03 and abs(found.written_error) <= 0.15
            figures = {name: round(value, 4) for name, value in found._asdict().items()}
            print(json.dumps({"trace": Path(path).name, "case": case} | figures), flush=True)
    return 0 if passed else 1


def main() -> int:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("traces", nargs="+", metavar="TRACE", help="as for kvflash replay")
    add("--dir", required=True, help="where the stores are made, and removed again")
    add("--case", choices=list(CASES), action="append", help="may be repeated (default: all)")
    add(
        "--percent",
        type=arguments.positive_int,
        default=20,
        help="the fleet's capacity, of the trace's distinct blocks (default: %(default)s)",
    )
    add("--block-size", type=arguments.size, default="16KiB", help="(default: %(default)s)")
    args = parser.parse_args()
    return run_guarded(parser.prog, lambda: run(args))


if __name__ == "__main__":
    raise SystemExit(main())
