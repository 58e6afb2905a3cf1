"""What the metrics cost: the time of one call's recording, over the time of that call.

Recording cannot be turned off, and a drive's noise is far above its cost. So it is timed alone.
"""

import argparse
import functools
import itertools
import os
import statistics
import tempfile
import time
import timeit

import kvflash
from kvflash import _native

SHAPES = [(1, 4 << 10), (1, 64 << 10), (16, 64 << 10), (16, 1 << 20)]


def best_s(call, number=20_000):
    return min(timeit.repeat(call, timer=time.thread_time, number=number, repeat=15)) / number


def recording_s():
    """The time that each call, and each lookup, gains."""
    meter, calls, chain = _native.Meter(), _native.Calls(), _native.Chain([bytes(32)])

    def call(latencies):
        with calls.begin(latencies):
            pass

    timed, untimed = (best_s(functools.partial(call, each)) for each in (meter.reads, None))
    lookup = best_s(lambda: meter.note_match(time.monotonic_ns(), chain, 1)) - best_s(lambda: 1)
    return timed - untimed, lookup


def per_block_s():
    """An upper bound: taking the age of a block is less work than all of `touch`."""
    index, chain = _native.Index(), _native.Chain(i.to_bytes(32) for i in range(1000))
    index.track(chain, 0)
    return best_s(lambda: index.touch(chain, time.time_ns()), 200) / len(chain)


def median_s(call, rounds):
    return statistics.median(timeit.repeat(call, number=1, repeat=rounds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default=".", help="on the drive to measure")
    args = parser.parse_args()
    (call_s, lookup_s), block_s = recording_s(), per_block_s()
    request_s = best_s(time.monotonic_ns)
    print(f"recording: {call_s * 1e9:.0f} ns a call, {lookup_s * 1e9:.0f} ns a lookup")
    print(f"at most {block_s * 1e9:.0f} ns a block and {request_s * 1e9:.0f} ns a request")
    for shared in (False, True):
        with (
            tempfile.TemporaryDirectory(dir=args.directory) as path,
            kvflash.open_sync(path, "1GiB", shared=shared) as store,
        ):
            for count, size in SHAPES:
                cost_s = call_s + count * (block_s + request_s)
                measure(store, "shared" if shared else "local", count, size, cost_s, lookup_s)
            print(f"stats(): {median_s(store.stats, 200) * 1e6:.0f} us")


def measure(store, kind, count, size, cost_s, lookup_s):
    buffers = [_native.allocate(size) for _ in range(count)]
    chains = [[os.urandom(32) for _ in buffers] for _ in range(25)]
    unwritten, unread = iter(chains), itertools.cycle(chains)
    put_s = median_s(lambda: store.submit_put(next(unwritten), buffers).result(), len(chains))
    store.flush()
    get_s = median_s(lambda: store.get_into(next(unread), buffers), 50)
    match_s = median_s(lambda: store.match(chains[0]), 500)
    results = [("get", get_s, cost_s), ("put", put_s, cost_s), ("match", match_s, lookup_s)]
    shares = (f"{name} {took * 1e6:.1f} us, {cost / took:.2%}" for name, took, cost in results)
    print(f"{kind}, {count} x {size >> 10} KiB: {'; '.join(shares)}")


if __name__ == "__main__":
    main()
