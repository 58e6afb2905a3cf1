"""Cancellation and closing against I/O. `tools/sanitize` makes these find memory errors too."""

import asyncio
import collections
import contextlib
import random
import threading
import time

import pytest

import kvflash
from tests.support import KIB, MIB, block, key

SIZES = [100, 64 * KIB, 300_001, MIB]
PAYLOADS = {key(n): block(key(n), SIZES[n % 4]) for n in range(80)}


def aligned(data):
    buffer = kvflash.allocate(len(data))
    buffer[:] = data
    return buffer


def a_call(store, rng, found):
    """One call with its own buffers, which are garbage as soon as it ends, and its check.

    The check counts the hits and misses of each kind of read in `found`.
    """
    chain = rng.sample(sorted(PAYLOADS), 4)
    wanted = [PAYLOADS[k] for k in chain]
    buffers = [rng.choice([kvflash.allocate, bytearray])(len(data)) for data in wanted]

    def check_hits(hits):
        assert all(b == data for hit, b, data in zip(hits, buffers, wanted, strict=True) if hit)
        found.update(("get_into", hit) for hit in hits)

    def check_views(views):
        assert all(view in (None, data) for view, data in zip(views, wanted, strict=True))
        found.update(("get", view is not None) for view in views)

    return rng.choice(
        [
            (lambda: store.put(chain, list(map(aligned, wanted))), len),
            (lambda: store.put(chain, wanted), len),
            (lambda: store.put_nowait(chain, wanted), len),
            (lambda: store.get(chain), check_views),
            (lambda: store.get_into(chain, buffers), check_hits),
            (lambda: store.prefetch(chain), int),
            (lambda: store.delete(chain[:1]), bool),
            (store.flush, bool),
        ]
    )


def assert_reads_hit(found):
    """The store holds about half of the payloads."""
    for call in ("get", "get_into"):
        assert found[call, True] > max(10, found[call, False] / 10), found


@pytest.mark.parametrize("ram", [0, "3MiB"])
async def test_cancelling_and_closing_race_io_on_a_loop(open_store, ram):
    rng, found = random.Random(7), collections.Counter()

    async def call(store):
        make, check = a_call(store, rng, found)
        with contextlib.suppress(kvflash.StoreClosedError):
            result = make()
            check(result if isinstance(result, list) else await result)

    for _ in range(8):
        store = await open_store("16MiB", ram=ram)
        tasks = []
        for _ in range(10):
            tasks += [asyncio.create_task(call(store)) for _ in range(8)]
            await asyncio.sleep(rng.choice([0, 0.001]))
            for task in rng.sample(tasks[-16:], 4):
                task.cancel()
        tasks += [asyncio.create_task(call(store)) for _ in range(8)]
        await asyncio.sleep(0)
        await store.close()
        await asyncio.wait(tasks)
        assert not [task.exception() for task in tasks if not task.cancelled() and task.exception()]
        assert store.stats().corrupt_blocks == store.stats().write_errors == 0
    assert_reads_hit(found)


@pytest.mark.parametrize("options", [{}, {"ram": "3MiB", "write_back": True}], ids=["flash", "ram"])
def test_closing_races_io_from_threads(open_sync, options):
    failures, calls, found = [], [], collections.Counter()

    def work(store, rng):
        try:
            while True:
                make, check = a_call(store, rng, found)
                calls.append(check(make()))
        except kvflash.StoreClosedError:
            pass
        except BaseException as error:
            failures.append(error)

    for round_ in range(6):
        store = open_sync("16MiB", **options)
        rngs = [random.Random(4 * round_ + n) for n in range(4)]
        threads = [threading.Thread(target=work, args=(store, rng)) for rng in rngs]
        for thread in threads:
            thread.start()
        while len(calls) < 100 * (round_ + 1) and not failures:
            time.sleep(0.005)
        store.close()
        for thread in threads:
            thread.join()
        assert (failures, store.stats().corrupt_blocks) == ([], 0)
    assert_reads_hit(found)
