import pytest

from kvflash import PutStatus
from tests.support import KIB, MIB, Clock, blocks, fill, key, keys, readable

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


def test_nothing_expires_by_default(open_sync):
    clock = Clock()
    with open_sync("16MiB", clock=clock) as store:
        fill(store, [0])
        clock.now += 1000 * DAY
        assert readable(store, [0]) == [0]


@pytest.mark.parametrize("call", ["put", "put_nowait"])
def test_write_budget_admits_or_drops_whole_chains_and_refills(open_sync, call):
    clock = Clock()
    with open_sync("64MiB", write_budget="10MiB", clock=clock) as store:
        put = getattr(store, call)
        assert put(keys(6), blocks(keys(6), MIB)) == [STORED] * 6
        assert put(keys(12), blocks(keys(12), MIB)) == [DUPLICATE] * 6 + [DROPPED] * 6
        assert put(keys(8), blocks(keys(8), MIB)) == [DUPLICATE] * 6 + [STORED] * 2
        clock.now += DAY / 2
        assert put(keys(20, 26), blocks(keys(20, 26), MIB)) == [STORED] * 6
        assert put(keys(30, 32), blocks(keys(30, 32), MIB)) == [DROPPED] * 2


def test_restart_does_not_refill_the_write_budget(open_sync):
    options = {"write_budget": "10MiB", "clock": Clock()}
    for run, status in enumerate([STORED, DROPPED]):
        with open_sync("64MiB", **options) as store:
            assert store.put([key(run)], [bytes(6 * MIB)]) == [status]


def test_compaction_and_directories_count_against_the_write_budget(open_sync):
    with open_sync("8MiB", write_budget="24MiB", clock=Clock()) as store:
        for number in range(600):
            store.touch(keys(0, 60, 2))
            store.put([key(number)], [bytes(64 * KIB)])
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
