"""Ctrl-C at any line of any call leaves nothing held."""

import asyncio
import contextlib
import gc
import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kvflash
from tests.support import KIB, MIB, PATIENCE_S, block, blocks, fill, key, keys, readable

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
SIZE = 64 * KIB
SOURCE = str(Path(kvflash.__file__).parent)


def interrupt(call, line_number):
    """Raises at the nth line that `call` runs in kvflash, and gives the exception, if any."""
    lines, raised = itertools.count(), []

    def trace(frame, event, _):
        if event == "line" and next(lines) == line_number:
            raised.append(KeyboardInterrupt())
            raise raised[0]
        return trace if frame.f_code.co_filename.startswith(SOURCE) else None

    # In a call's last cleanup, as in a finalizer, the exception is only reported.
    hook = sys.unraisablehook
    sys.unraisablehook = lambda report: report.exc_value in raised or hook(report)
    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            call()
    finally:
        sys.settrace(None)
        sys.unraisablehook = hook
    return raised[0] if raised else None


def calls_on(store):
    numbers = itertools.count(1000, 10)

    def put(method, count):
        chain = keys(start := next(numbers), start + count)
        method(keys(2) + chain, [bytes(SIZE)] * count, 2)

    def pin():
        with store.pin(keys(4)):
            pass

    def flush():
        store.put_nowait([key(next(numbers))], [bytes(SIZE)])
        store.flush()

    return {
        "put": lambda: put(store.put, 9),
        "put_nowait": lambda: put(store.put_nowait, 2),
        "get": lambda: store.get_prefix(keys(4)),
        "get_into": lambda: store.get_into(keys(4), [kvflash.allocate(SIZE) for _ in range(4)]),
        "prefetch": lambda: store.prefetch(keys(4)),
        "delete": lambda: store.delete(keys(2, 4)),
        "pin": pin,
        "flush": flush,
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ram": "128KiB", "write_back": True, "retention": "1h", "policy": "lfu"},
        {"compress": True},
    ],
    ids=["flash", "ram", "compress"],
)
def test_interrupted_calls_hold_no_pin_memory_lock_or_space(path, options):
    store = kvflash.open_sync(path, "8MiB", **options)
    tracebacks = []  # As a notebook keeps them, with their frames.
    for call in calls_on(store).values():
        for line_number in itertools.count():
            store.put(keys(4), [bytes(SIZE)] * 4)
            tracebacks.append(interrupt(call, line_number))
            if tracebacks[-1] is None:
                break
        assert line_number > 3

    def go_on():
        fill(store, range(100_000, 100_400))  # Three times the capacity.
        assert len(readable(store, range(100_000, 100_400))) > 90
        stats = store.stats()
        assert (stats.pinned_bytes, stats.staged_bytes, stats.corrupt_blocks) == (0, 0, 0)
        store.close()
        assert store.stats().ram_bytes == 0

    ThreadPoolExecutor(1).submit(go_on).result(PATIENCE_S)


def test_interrupted_puts_neither_exceed_a_quota_nor_use_it_up(path):
    labels, starts = {"tenant": "acme"}, itertools.count(0, 16)

    def put():
        return store.put(keys(start := next(starts), start + 16), [bytes(SIZE)] * 16, labels=labels)

    with kvflash.open_sync(path, "8MiB") as store:
        store.set_quota(labels, MIB)
        for line_number in itertools.count():
            interrupted = interrupt(put, line_number)
            assert store.quotas()[0].used_bytes <= MIB
            assert put() == [kvflash.PutStatus.STORED] * 16
            if not interrupted:
                break
        assert line_number > 3
        assert (store.stats().pinned_bytes, len(store)) == (0, 16)


def test_interrupted_close_can_be_repeated(path):
    for line_number in itertools.count():
        store = kvflash.open_sync(path, "4MiB")
        assert readable(store, range(line_number)) == list(range(line_number))
        store.put_nowait([key(line_number)], [block(key(line_number), SIZE)])
        interrupted = interrupt(store.close, line_number)
        store.close()
        if not interrupted:
            break
    assert line_number > 3


@pytest.mark.parametrize("failing", ["clock", "policy"])
def test_open_that_fails_late_releases_the_drives(path, failing):
    def fail(*_):
        raise KeyboardInterrupt

    policy = type("Failing", (kvflash.policy.lru.LruPolicy,), {"attach": fail})
    before = len(os.listdir("/proc/self/fd"))
    with pytest.raises(KeyboardInterrupt) as kept:
        kvflash.open_sync(path, "4MiB", **{failing: fail if failing == "clock" else policy})
    assert len(os.listdir("/proc/self/fd")) <= before, kept
    kvflash.open_sync(path, "4MiB").close()


async def test_closed_stores_hold_no_descriptors(open_store, open_sync):
    gc.collect()
    before, closed = len(os.listdir("/proc/self/fd")), []
    for _ in range(3):
        with open_sync("4MiB") as store:
            closed.append(store)
        async with open_store() as store:
            await store.put(keys(9), blocks(keys(9), SIZE))
            closed.append(store)
        await asyncio.sleep(0)
    assert len(os.listdir("/proc/self/fd")) <= before
