import asyncio
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvflash
from kvflash import PutStatus
from tests.support import KIB, MIB, Clock, block, blocks, eventually, fill, key, keys, readable

DAY = 86400
STORED, DUPLICATE, DROPPED = PutStatus.STORED, PutStatus.DUPLICATE, PutStatus.DROPPED


@pytest.mark.parametrize("ram", [0, "4MiB"])
def test_blocks_expire_when_unused_for_the_retention_window(open_sync, ram):
    clock = Clock()
    with open_sync("16MiB", retention="3d", clock=clock, ram=ram) as store:
        fill(store, range(4))
        clock.now += 2 * DAY
        store.touch([key(1)])
        with store.pin([key(2)]):
            clock.now += 2 * DAY
            assert [k in store for k in keys(4)] == [False, True, True, False]
        assert store.stats().expired_blocks == 2
        fill(store, [0])
    clock.now += 2 * DAY
    with open_sync(retention="3d", clock=clock) as store:
        assert readable(store, range(4)) == [0, 2]


@pytest.mark.parametrize("ram", [0, "4MiB"])
@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("jump_s", [365 * DAY, -365 * DAY, 1e30])
def test_blocks_expire_on_time_after_the_clock_was_wrong(path, ram, restart, jump_s):
    clock = Clock()
    options = {"retention": "1h", "clock": clock, "ram": ram}
    store = kvflash.open_sync(path, "16MiB", **options)
    right, clock.now = clock.now, clock.now + jump_s
    fill(store, [0])
    clock.now = right
    if restart:
        store.close()
        store = kvflash.open_sync(path, **options)
    with store:
        fill(store, [1])
        clock.now += 3000
        assert key(1) in store
        clock.now += 1000
        assert (key(1) in store, len(store)) == (False, 0)


def test_write_budget_refills_on_time_after_the_clock_was_ahead(path):
    clock = Clock()
    with kvflash.open_sync(path, "64MiB", write_budget="10MiB", clock=clock) as store:
        clock.now += 365 * DAY
        assert store.put([key(0)], [bytes(6 * MIB)]) == [STORED]
        clock.now -= 365 * DAY
        assert store.put([key(1)], [bytes(6 * MIB)]) == [DROPPED]
        clock.now += DAY
        assert store.put([key(1)], [bytes(6 * MIB)]) == [STORED]


def test_call_expires_few_blocks_but_never_finds_an_expired_one(path, monkeypatch):
    clock, count = Clock(), 12_000
    with kvflash.open_sync(path, "64MiB", retention="1h", clock=clock) as store:
        store.put(keys(count), [b"x"] * count)
        with monkeypatch.context() as patch:
            patch.setattr("kvflash.volume.expiry.Expiry.finish", lambda _: None)
            clock.now += DAY
            assert store.sizes(keys(2)) == [None, None]  # A chain's head is the last to expire.
            assert store.stats().expired_blocks < count / 2
        eventually(lambda: store._core.transport.index.counters.expired_blocks == count)


@pytest.mark.parametrize("options", [{}, {"ram": "1MiB", "write_back": True}], ids=["flash", "ram"])
def test_threads_keep_staging_within_its_cap(path, options):
    numbers = itertools.count(step=256)

    def write(store):
        for _ in range(15):
            store.put_nowait(keys(start := next(numbers), start + 256), [bytes(4 * KIB)] * 256)
            yield store.stats().staged_bytes

    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with kvflash.open_sync(path, "64MiB", staging="2MiB", **options) as store:
            peaks = list(ThreadPoolExecutor(16).map(lambda _: max(write(store)), range(16)))
    finally:
        sys.setswitchinterval(interval_s)
    assert MIB // 2 < max(peaks) <= 2 * MIB


def test_nothing_expires_by_default(open_sync):
    clock = Clock()
    with open_sync("16MiB", clock=clock) as store:
        fill(store, [0])
        clock.now += 1000 * DAY
        assert readable(store, [0]) == [0]


@pytest.mark.parametrize("call", ["put", "put_nowait"])
def test_write_budget_admits_a_head_as_far_as_it_fits_and_refills(open_sync, call):
    clock = Clock()
    with open_sync("64MiB", write_budget="10MiB", clock=clock) as store:
        put = getattr(store, call)
        assert put(keys(6), blocks(keys(6), MIB)) == [STORED] * 6
        assert put(keys(12), blocks(keys(12), 3 * MIB // 2))[6:] == [STORED] * 2 + [DROPPED] * 4
        clock.now += DAY / 2
        assert put(keys(20, 25), blocks(keys(20, 25), MIB)) == [STORED] * 5
        assert put(keys(30, 32), blocks(keys(30, 32), 2 * MIB)) == [DROPPED] * 2


def test_restart_does_not_refill_the_write_budget(open_sync):
    options = {"write_budget": "10MiB", "clock": Clock()}
    for run, status in enumerate([STORED, DROPPED]):
        with open_sync("64MiB", **options) as store:
            assert store.put([key(run)], [bytes(6 * MIB)]) == [status]


def test_compaction_and_directories_count_against_the_write_budget(open_sync):
    with open_sync("8MiB", write_budget="24MiB", clock=Clock()) as store:
        for number in range(600):
            store.touch(keys(0, 60, 2))
            store.put([key(number)], [block(key(number), 64 * KIB)])
            store.flush()
        stats = store.stats()
    assert stats.write_amplification > 1.1
    assert 23 * MIB < stats.written_bytes * stats.write_amplification < 24.5 * MIB


def test_writing_back_revives_no_expired_block(open_sync):
    clock = Clock()
    options = {"retention": "1d", "clock": clock, "ram": "1MiB", "write_back": True}
    with open_sync("16MiB", **options) as store:
        store.put([key(0)], [b"flushed too late"])
        clock.now += 2 * DAY
        store.flush()
        assert len(store) == 0
        store.put([key(1)], [b"counted too late"])
        clock.now += 2 * DAY
        assert store.stats().blocks == 0
        store.put([key(2)], [b"closed too late"])
        clock.now += 2 * DAY
    with open_sync(**options) as store:
        assert len(store) == 0


def test_restarts_do_not_renew_a_block_that_was_put_while_the_clock_was_ahead(path):
    clock, present = Clock(), []
    with kvflash.open_sync(path, "4MiB", clock=lambda: clock() + 365 * DAY) as store:
        fill(store, [0])
    for _ in range(4):
        with kvflash.open_sync(path, retention="60h", clock=clock) as store:
            present.append(key(0) in store)
        clock.now += DAY
    assert present == [True, True, True, False]


async def test_cancelled_put_gives_back_the_write_budget_that_it_did_not_use(path):
    options = {"write_budget": "40MiB", "ram": "64MiB", "write_back": True, "clock": Clock()}
    async with kvflash.open(path, "256MiB", **options) as store:
        for number in range(4):
            task = asyncio.create_task(store.put([key(number)], [bytes(30 * MIB)]))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        await store.put([key(9)], [bytes(30 * MIB)])
        assert len(store) == 1


async def test_flush_lets_the_loop_run_while_it_passes_over_expired_blocks(path, monkeypatch):
    monkeypatch.setattr("kvflash.client.client.Client._tick", lambda _: None)
    options = {"ram": "64MiB", "write_back": True, "retention": "1h", "clock": Clock()}
    async with kvflash.open(path, "64MiB", **options) as store:
        await store.put(keys(12_000), [b"x"] * 12_000)
        options["clock"].now += DAY
        flush = asyncio.create_task(store.flush())
        await asyncio.sleep(0)
        assert store._core.transport.ram.index.counters.expired_blocks < 6000
        await flush
        assert (len(store), store.stats().written_bytes) == (0, 0)
