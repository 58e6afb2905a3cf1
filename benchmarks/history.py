"""Hits under a write budget, the hit curve beside replays, and the time that both take."""

import argparse
import dataclasses
import itertools
import os
import time
from pathlib import Path

from kvflash import _native
from kvflash.sizing import replay
from kvflash.sizing.traces.trace import Request, read_trace

DAYS, DAY_S, PAGE = 30, 86400, bytes(4096)


def hit_ratio_of_heads(requests: list[Request], blocks_a_day: float) -> float:
    """Each head is written as far as it fits a budget that holds one day's worth."""
    present, credit, hits = set(), blocks_a_day, 0
    for chain in (request.keys for request in requests):
        hits += (found := len(list(itertools.takewhile(present.__contains__, chain))))
        credit = min(blocks_a_day, credit + blocks_a_day * DAYS / len(requests))
        present.update(written := chain[found : found + int(credit)])
        credit -= len(written)
    return hits / sum(len(request.keys) for request in requests)


def budgets(requests: list[Request], distinct: int, directory: Path) -> None:
    step_s = DAYS * DAY_S / len(requests)
    spread = [dataclasses.replace(each, time_s=n * step_s) for n, each in enumerate(requests)]
    for share in (0.1, 0.25):
        blocks, budget = int(1.3 * share * distinct), share * distinct / DAYS
        limit = {"write_budget_bytes": int(budget * replay.BLOCK_BYTES)}
        ours = replay.replay_through_store(spread, "lru", blocks, directory, **limit).hit_ratio
        print(f"  budget {share:.0%}: {ours:.3f}; heads {hit_ratio_of_heads(spread, budget):.3f}")


def curve(requests: list[Request], distinct: int, directory: Path) -> None:
    curves = []
    for share in (0.025, 0.05, 0.1):
        size = int(share * distinct) * len(PAGE)
        with replay.scratch_store(directory, size, compress=False) as store:
            for chain in (request.keys for request in requests):
                found = store.match(chain)
                store.put(chain, [PAGE] * (len(chain) - found), found)
            curves.append([point["hit_ratio"] for point in store.stats().hit_curve])
    half, middle, twice = curves
    print(
        f"  curve at 5%: half {middle[1]:.3f} for a real {half[2]:.3f}, "
        f"twice {middle[3]:.3f} for a real {twice[2]:.3f}"
    )


def time_for_each_key(requests: list[Request]) -> None:
    """The native calls of a request, on an index with the history and on one without."""
    chains = [_native.Chain(request.keys) for request in requests]
    seconds = {}
    for kind in ["none", "causes", "ranking"] * 3:
        index, history, spent_s = _native.Index(), _native.History(), 0.0
        if kind != "none":
            history.set_limits(2**40, 0)
            history.attach(index)
        for chain in chains:
            new = index.absent(chain, 0, None)[0]
            began = time.perf_counter()
            if kind != "none":
                history.note_lookup(index, chain, True)
            if kind == "ranking":
                history.admission.choose(chain, new, 0.5, len(index))
            index.track(chain, 0)
            index.touch(chain, 0)
            spent_s += time.perf_counter() - began
        seconds[kind] = min(spent_s, seconds.get(kind, spent_s))
    causes, both = (
        (seconds[k] - seconds["none"]) / sum(map(len, chains)) for k in list(seconds)[1:]
    )
    print(f"  for each key: {causes * 1e6:.2f} us, and {both * 1e6:.2f} with ranking")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--directory", type=Path, default=Path())
    args = parser.parse_args()
    for trace in args.traces:
        requests = [request for request in read_trace(trace) if request.keys]
        distinct = len(set().union(*(request.keys for request in requests)))
        print(os.path.basename(trace))
        time_for_each_key(requests)
        budgets(requests, distinct, args.directory)
        curve(requests, distinct, args.directory)


if __name__ == "__main__":
    main()
