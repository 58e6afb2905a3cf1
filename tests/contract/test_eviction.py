"""What keeps a block in a full store: leases, pins, use, and its place in its chain."""

import itertools

import pytest

from tests.contract.implementations import CAPACITY, DUPLICATE, STORED
from tests.support import MIB, block, blocks, eventually, key, keys

_fillers = itertools.count(1000)


def add_fillers(store, count=CAPACITY // (4 * MIB) + 4, size=4 * MIB):
    """By default, more than the store holds."""
    for number in itertools.islice(_fillers, count):
        assert store.put([key(number)], [block(key(0), size)]) == [STORED]
        store.flush()


def test_lease_gives_sizes_and_keeps_its_blocks_until_released(store):
    store.put(keys(2), blocks(keys(2), MIB))
    store.put_nowait(keys(3), [b"staged"], 2)
    first = store.submit_lease([*keys(3), key("absent")]).result()
    with store.submit_lease(keys(1)).result() as second:
        assert (first.sizes, second.sizes) == ([MIB, MIB, 6, None], [MIB])
        add_fillers(store)
        assert store.get(keys(3)) == [*blocks(keys(2), MIB), b"staged"]
        first.release()
        first.release()  # This must not end the other lease.
        add_fillers(store)
        assert store.sizes(keys(3)) == [MIB, None, None]
    eventually(lambda: store.stats().pinned_bytes == 0)


async def test_async_leases_and_pins_keep_blocks_from_a_discard(async_store):
    store = async_store
    await store.put(keys(4), [b"a", b"b", b"c", b"d"])
    await store.flush()
    with await store.lease([key(0), key("absent")]) as lease, store.pin([key(1)]):
        assert lease.sizes == [1, None]
        async with store.pin([key(2)]):
            store.discard(keys(4))
            assert await store.get(keys(4)) == [b"a", b"b", b"c", None]
        store.discard(keys(4))
        assert await store.get(keys(4)) == [b"a", b"b", None, None]
    eventually(lambda: store.stats().pinned_bytes == 0)


async def test_async_pin_ends_when_its_block_raises(async_store):
    await async_store.put(keys(1), [b"a"])
    await async_store.flush()
    with pytest.raises(KeyError):
        async with async_store.pin(keys(1)):
            assert async_store.stats().pinned_bytes == 4096
            raise KeyError
    assert async_store.stats().pinned_bytes == 0


def test_lease_does_not_prevent_deletion(store):
    store.put(keys(1), [b"a"])
    with store.submit_lease(keys(1)).result():
        store.delete(keys(1))
        assert store.get(keys(1)) == [None]
    assert store.submit_lease([]).result().sizes == []


def test_pins_nest_and_cover_blocks_that_are_put_meanwhile(store):
    with store.pin(keys(1)):
        with store.pin(keys(2)):
            store.put(keys(2), blocks(keys(2), MIB))
        add_fillers(store)
        assert store.sizes(keys(2)) == [MIB, None]


def test_pin_holds_only_inside_its_block_and_decorates_a_function(store):
    store.put([key(0)], [b"x"])
    store.flush()
    pin = store.pin([key(0)])
    assert store.stats().pinned_bytes == 0
    assert pin(store.stats)().pinned_bytes == 4096
    assert store.stats().pinned_bytes == 0


@pytest.mark.parametrize(("call", "is_use"), [("touch", True), ("match", False), ("sizes", False)])
def test_touch_counts_as_use_and_a_lookup_does_not(store, call, is_use):
    store.put(keys(1), [block(key(0), MIB)])
    for _ in range(5):
        add_fillers(store, 4)
        getattr(store, call)(keys(1))
    assert (key(0) in store) == is_use


def test_gap_is_a_duplicate_that_stores_and_counts_nothing(store):
    store.put(keys(1), [b"a"])
    statuses = store.submit_put(keys(5), [None, b"c", None, b"e"], 1).result()
    assert statuses == [DUPLICATE, STORED, DUPLICATE, STORED]
    assert store.submit_put(keys(2), [None, None]).result() == [DUPLICATE] * 2
    assert store.get(keys(5)) == [b"a", None, b"c", None, b"e"]
    assert (store.stats().stored_blocks, store.stats().duplicate_blocks) == (3, 0)


@pytest.mark.parametrize("flush_between", [False, True])
def test_chain_put_with_gaps_is_evicted_tail_first_and_after_older_blocks(
    store, implementation, flush_between
):
    chain, older = keys(6), key("older")
    store.submit_put(chain, [b"a", None] * 3).result()
    store.put([older], [b"a"])
    if flush_between:
        store.flush()
    store.submit_put(chain, [None, b"a"] * 3).result()
    store.flush()
    assert implementation.eviction_order(store) == [older, *reversed(chain)]
