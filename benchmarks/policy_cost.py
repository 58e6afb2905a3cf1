"""The adaptive policy's CPU for each key in a real store, beside LRU's; and its cost at scale.

Blocks are one page, so that moving bytes hides as little as it can. `serve` gets and puts each
request of a trace in a full store. `no I/O` touches and puts chains that are wholly present, so it
is the index and the policy alone. It prints one JSON object for each result.
"""

import argparse
import gc
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import kvflash
from kvflash import _native
from kvflash.cli import arguments
from kvflash.cli.failures import run_guarded
from kvflash.cli.parser import Parser
from kvflash.core.units import PAGE_BYTES
from kvflash.sizing.traces.trace import Request, read_trace

BLOCK = bytes(PAGE_BYTES)
CAPACITY_BLOCKS = 8192
SCALE_BLOCKS = 1_000_000
SCALE_CHAIN_BLOCKS = 32


def cpu_ns_per_key(requests: list[Request], policy: str, directory: str) -> dict[str, float]:
    now_s = 0.0
    with (
        tempfile.TemporaryDirectory(dir=directory) as path,
        kvflash.open_sync(
            path, CAPACITY_BLOCKS * PAGE_BYTES, policy=policy, staging="1MiB", clock=lambda: now_s
        ) as store,
    ):
        began = time.process_time_ns()
        for request in requests:
            now_s, chain = request.time_s, request.keys
            start = len(store.get_prefix(chain))
            store.put(chain, [BLOCK] * (len(chain) - start), start=start)
        store.flush()
        serve = (time.process_time_ns() - began) / sum(len(each.keys) for each in requests)
        # The same chains for each policy, and few enough that none is evicted.
        chains, distinct = [], set[bytes]()
        store.purge({"tenant": None})  # All, since none has that label.
        for request in requests:
            distinct.update(request.keys)
            if len(distinct) > CAPACITY_BLOCKS // 2:
                break
            chains.append(request.keys)
            store.put(request.keys, [BLOCK] * len(request.keys))
        store.flush()
        chains *= 1 + 2000 // len(chains)
        began = time.process_time_ns()
        for chain in chains:
            store.touch(chain)
            store.put(chain, [], start=len(chain))
        return {"serve": serve, "no I/O": (time.process_time_ns() - began) / sum(map(len, chains))}


def compare(path: str, args: argparse.Namespace) -> None:
    requests = read_trace(path)[: args.requests]
    gc.freeze()
    runs = [
        {policy: cpu_ns_per_key(requests, policy, args.dir) for policy in ("lru", "adaptive")}
        for _ in range(3)
    ]
    for work in runs[0]["lru"]:
        lru, adaptive = (statistics.median(run[name][work] for run in runs) for name in runs[0])
        row = {"lru_ns": round(lru), "adaptive_ns": round(adaptive)}
        ratio = round(adaptive / lru, 2)
        print(json.dumps({"trace": Path(path).name, "work": work, **row, "ratio": ratio}))


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def at_scale() -> None:
    """The policy alone, with new chains until it remembers all the evicted keys that it may."""
    before, policy, slowest_ns = resident_bytes(), _native.Adaptive(), 0
    for number in range(5 * SCALE_BLOCKS // SCALE_CHAIN_BLOCKS):
        chain = _native.Chain.unpack(os.urandom(32 * SCALE_CHAIN_BLOCKS))
        began = time.thread_time_ns()
        policy.created(chain.head(policy.admit(chain, SCALE_BLOCKS, number)))
        policy.touched(chain, number)
        policy.removed(_native.Chain(policy.victims(max(0, policy.held_count - SCALE_BLOCKS))))
        slowest_ns = max(slowest_ns, time.thread_time_ns() - began)
    row = {
        "blocks": policy.held_count,
        "bytes_per_block": round((resident_bytes() - before) / policy.held_count),
        "slowest_request_ms": round(slowest_ns / 1e6, 2),
    }
    print(json.dumps(row))


def run(args: argparse.Namespace) -> int:
    at_scale()
    for path in args.traces:
        compare(path, args)
    return 0


def main() -> int:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("traces", nargs="*", metavar="TRACE", help="as for kvflash replay")
    add("--dir", required=True, help="where the stores are made, and removed again")
    add("--requests", type=arguments.positive_int, default=2000, help="(default: %(default)s)")
    args = parser.parse_args()
    return run_guarded(parser.prog, lambda: run(args))


if __name__ == "__main__":
    raise SystemExit(main())
