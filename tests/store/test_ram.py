import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvflash import PutStatus
from tests.support import KIB, MIB, block, blocks, fill, key, keys, readable

both_modes = pytest.mark.parametrize("write_back", [False, True])


@both_modes
@pytest.mark.parametrize(("call", "size"), [("put", 5000), ("put", MIB), ("put_nowait", MIB)])
def test_fresh_blocks_hit_in_ram(open_sync, write_back, call, size):
    with open_sync("64MiB", ram="8MiB", write_back=write_back) as store:
        assert getattr(store, call)(keys(3), blocks(keys(3), size)) == [PutStatus.STORED] * 3
        store.get(keys(1))[0][0] ^= 1  # The caller's copy, not the tier's.
        assert store.get_prefix(keys(4)) == blocks(keys(3), size)
        assert (store.stats().ram_hits, store.stats().flash_hits, len(store)) == (4, 0, 3)
        assert store.put(keys(1), [b"other"]) == [PutStatus.DUPLICATE]


@both_modes
@pytest.mark.parametrize("staging", ["64KiB", "256MiB"])
def test_ram_stays_within_its_budget_and_what_it_evicts_is_on_flash(open_sync, write_back, staging):
    with open_sync("64MiB", ram="1MiB", staging=staging, write_back=write_back) as store:
        for number in range(100):
            store.put([key(number)], [block(key(number), 64 * KIB)])
            assert store.stats().ram_bytes <= MIB
        assert store.stats().ram_bytes == MIB
        assert readable(store, range(100)) == list(range(100))
    with open_sync() as store:
        assert readable(store, range(100)) == list(range(100))


def test_write_back_writes_only_on_eviction_or_flush(open_sync):
    with open_sync("64MiB", ram="1MiB", write_back=True) as store:
        store.put(keys(16), blocks(keys(16), 64 * KIB))
        store.delete(keys(15, 16))
        time.sleep(0.2)
        assert store.stats().stored_bytes == 0
        store.put(keys(20, 23), blocks(keys(20, 23), 64 * KIB))
        assert store.stats().stored_bytes == 2 * 64 * KIB
        store.flush()
        assert store.stats().written_bytes == 18 * 64 * KIB


def test_flash_hit_is_promoted_head_first(open_sync):
    with open_sync("64MiB") as store:
        store.put(keys(24), blocks(keys(24), 64 * KIB))
    with open_sync(ram="1MiB") as store:
        buffers = [bytearray(64 * KIB) for _ in range(24)]
        assert all(store.get_into(keys(24), buffers))
        assert store.get(keys(24)) == buffers
        assert store.get(keys(16)) == buffers[:16]
        assert (store.stats().ram_hits, store.stats().flash_hits) == (32, 32)


def test_ram_hit_keeps_the_block_on_flash_too(open_sync):
    with open_sync("16MiB", ram="8MiB") as store:
        for start in range(0, 800, 50):
            fill(store, range(start, start + 50))
            assert readable(store, [0]) == [0]
        assert store.stats().flash_hits == 0
    with open_sync() as store:
        assert readable(store, [0, *range(10, 100)]) == [0]


def test_block_that_only_ram_still_has_sinks_again(open_sync):
    with open_sync("8MiB", ram="16MiB") as store:
        fill(store, range(256))
        assert (len(store), store.stats().stored_bytes < 8 * MIB) == (256, True)
        fill(store, [256])
        assert store.stats().written_bytes == 258 * 64 * KIB
        assert readable(store, [0]) == [0]


@both_modes
def test_block_larger_than_ram_is_refused_there_and_evicts_nothing(open_sync, write_back):
    with open_sync("64MiB", ram="1MiB", write_back=write_back) as store:
        fill(store, range(10))
        fill(store, [10], 2 * MIB)
        assert readable(store, [10], 2 * MIB) == [10]
        assert readable(store, range(10)) == list(range(10))
        assert (store.stats().ram_hits, store.stats().ram_bytes) == (10, 640 * KIB)


async def test_prefetch_warms_ram_whether_or_not_it_is_awaited(open_store):
    async with open_store("64MiB") as store:
        await store.put(keys(8), blocks(keys(8), 100_000))
        assert await store.prefetch(keys(8)) == 0
    async with open_store(ram="4MiB") as store:
        store.prefetch(keys(4))
        assert await store.prefetch(keys(10)) == 8
        assert await store.get(keys(8)) == blocks(keys(8), 100_000)
        assert (store.stats().ram_hits, store.stats().flash_hits) == (8, 0)
        store.prefetch(keys(8))


@both_modes
def test_deleted_block_is_in_neither_tier_whatever_races_it(open_sync, write_back):
    def churn(number):
        for step in range(150):
            chain = [key((number, step))]
            store.put(chain, blocks(chain, 64 * KIB))
            racer = pool.submit(store.get, chain)
            store.delete(chain)
            racer.result()
            assert chain[0] not in store
            fill_key = [key((number, step, "stays"))]
            store.put(fill_key, blocks(fill_key, 64 * KIB))

    options = {"ram": "128KiB", "write_back": write_back}
    with open_sync("64MiB", **options) as store, ThreadPoolExecutor(6) as pool:
        list(pool.map(churn, range(3)))
        assert len(store) == 450


def test_write_back_without_ram_is_refused(open_sync):
    with pytest.raises(ValueError, match="needs a RAM tier"):
        open_sync("8MiB", write_back=True)


def test_write_back_takes_no_more_pinned_blocks_than_flash_can_keep(open_sync):
    with open_sync("8MiB", ram="4MiB", write_back=True) as store, store.pin(keys(200)):
        statuses = [store.put([k], blocks([k], 64 * KIB))[0] for k in keys(200)]
        stored = [n for n, status in enumerate(statuses) if status is PutStatus.STORED]
        assert 100 < len(stored) < 128
        assert store.stats().pinned_bytes == len(stored) * 64 * KIB
    with open_sync() as store:
        assert readable(store, range(200)) == stored


def test_pinned_block_stays_in_ram_while_flash_is_full_of_pins(open_sync):
    with open_sync("8MiB", ram="4MiB") as store:
        with store.pin(keys(100)):
            fill(store, range(100))
            for number in range(100, 300):
                fill(store, [number])
            present = [n for n in range(300) if key(n) in store]
            with store.pin(keys(300)):
                for number in present:
                    assert readable(store, [number]) == [number]
                    store.flush()
                assert readable(store, range(300)) == present
        assert len(present) > 128


def test_skipped_keys_of_a_read_take_no_room_in_ram(open_sync):
    with open_sync("16MiB") as store:
        fill(store, range(8))
    with open_sync(ram="256KiB") as store:
        buffers = [None] * 6 + [bytearray(64 * KIB) for _ in range(2)]
        assert store.get_into(keys(8), buffers) == [False] * 6 + [True] * 2
        assert store.stats().ram_bytes == 128 * KIB
