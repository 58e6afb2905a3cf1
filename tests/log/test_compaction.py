import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvflash import PutStatus
from tests.support import KIB, MIB, Clock, blocks, disk_bytes, fill, key, keys, readable


@pytest.mark.parametrize("size", [4 * KIB, 64 * KIB, 700_001])
def test_full_store_keeps_the_newest_blocks_and_most_of_its_capacity(path, open_sync, size):
    count = 3 * 16 * MIB // size
    with open_sync("16MiB") as store:
        fill(store, range(count), size)
        held = readable(store, range(count), size)
    assert len(held) * size > 0.78 * 16 * MIB
    assert set(range(count - count // 4, count)) <= set(held)
    assert disk_bytes(path) <= 16 * MIB
    with open_sync() as store:
        assert readable(store, range(count), size) == held


def test_warm_blocks_are_moved_and_survive_reopening(open_sync):
    warm = range(0, 200, 5)
    with open_sync("32MiB") as store:
        fill(store, range(200))
        for start in range(200, 1400, 100):
            assert readable(store, warm) == list(warm)
            fill(store, range(start, start + 100))
        assert store.stats().moved_bytes > 0
    with open_sync() as store:
        assert set(warm) <= set(held := readable(store, range(200)))
        assert len(held) < 100


def test_chain_loses_its_tail_before_its_head(open_sync):
    with open_sync("32MiB") as store:
        store.put(keys(300), blocks(keys(300), 64 * KIB))
        fill(store, range(1000, 1300))
        present = sum(k in store for k in keys(300))
        assert 100 < store.match(keys(300)) < 200
        assert present - store.match(keys(300)) < 40  # Given up, but not yet reclaimed.


def test_recency_survives_a_restart(open_sync):
    with open_sync("32MiB") as store:
        fill(store, range(400))
        store.touch(keys(100))
    with open_sync() as store:
        fill(store, range(1000, 1300))
        assert store.match(keys(100)) == 100
        assert not any(k in store for k in keys(110, 250))


def test_pinned_blocks_are_never_evicted_and_can_go_afterwards(open_sync):
    pinned = range(0, 150, 3)
    with open_sync("16MiB") as store:
        with store.pin(map(key, pinned)):
            with store.pin(map(key, pinned)):
                fill(store, range(500))
            fill(store, range(500, 1000))
            assert all(key(number) in store for number in pinned)
            assert store.stats().pinned_bytes == 50 * 64 * KIB
        fill(store, range(1000, 1500))
        assert len(readable(store, pinned)) <= 3  # The segment of the last moves is still open.


@pytest.mark.parametrize("size", [64 * KIB, MIB])
def test_store_full_of_pins_drops_and_then_recovers(open_sync, size):
    count = 20 * MIB // size
    with open_sync("16MiB") as store:
        with store.pin(keys(count)):
            statuses = [store.put([k], blocks([k], size))[0] for k in keys(count)]
            stored = statuses.count(PutStatus.STORED)
            assert statuses[stored:] == [PutStatus.DROPPED] * (count - stored)
            assert readable(store, range(count), size) == list(range(stored))
            assert 0.7 * 16 * MIB < stored * size < 16 * MIB
        fill(store, range(1000, 1000 + count), size)


def test_random_access_stays_within_the_copy_budget(open_sync):
    rng = random.Random(5)
    with open_sync("128MiB") as store:
        for _ in range(20_000):
            chain = [key(rng.randrange(3500))]
            store.put(chain, [bytes(64 * KIB)])
        store.flush()
        stats = store.stats()
    assert stats.moved_bytes > 0.1 * stats.written_bytes
    assert stats.write_amplification < 2


def test_reads_that_race_compaction_get_the_right_bytes_or_a_miss(open_sync):
    def write(start):
        fill(store, range(start, start + 600), 100_000)

    def read(seed):
        rng = random.Random(seed)
        return sum(len(readable(store, rng.sample(range(1200), 30), 100_000)) for _ in range(60))

    with open_sync("16MiB") as store, ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write, start) for start in (0, 600)]
        assert sum(pool.map(read, (1, 2))) > 0
        for writer in writers:
            writer.result()
        assert store.stats().corrupt_blocks == 0


def test_stats_give_the_age_at_which_blocks_are_evicted(open_sync):
    clock = Clock()
    with open_sync("16MiB", clock=clock) as store:
        fill(store, range(200))
        assert store.stats().eviction_age_s is None
        clock.now += 500
        fill(store, range(200, 300))
        assert store.stats().eviction_age_s == pytest.approx(500)
        assert store.stats().evicted_blocks == 300 - len(store)
