"""The calls that block."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvflash
from tests.contract.implementations import CAPACITY, DUPLICATE, STORED, own_threads
from tests.support import KIB, MIB, block, blocks, eventually, key, keys, kv_block


def test_store_is_a_block_store(store):
    assert isinstance(store, kvflash.BlockStore)


@pytest.mark.parametrize("call", ["put", "put_nowait"])
def test_kv_has_its_size_and_bytes_however_it_is_stored(store, call):
    sizes = [20_001, 64 * KIB, 2 * MIB + 3]
    chain, payload = keys(3), [kv_block(key(size), size) for size in sizes]
    assert getattr(store, call)(chain, payload) == [STORED] * 3
    store.flush()
    buffers = list(map(bytearray, sizes))
    assert store.sizes(chain) == sizes
    assert store.get_into(chain, buffers) == [True] * 3
    assert store.get(chain) == buffers == payload
    stats = store.stats()
    assert stats.stored_bytes * stats.compression_ratio <= sum(sizes) + 1


@pytest.mark.parametrize("size", [1, 4095, 4096, 4097, 64 * KIB, MIB + 1, 8 * MIB])
def test_block_of_any_size_reads_back_at_once_and_from_flash(store, size, implementation):
    chain, payload = keys(3), blocks(keys(3), size)
    assert store.put(chain, payload) == [STORED] * 3
    assert store.get(chain) == payload
    store.flush()
    assert store.get(chain) == payload
    assert store.sizes([*chain, key("absent")]) == [size] * 3 + [None]
    if not implementation.ram_bytes:
        assert store.stats().read_bytes >= 3 * size


def test_pieces_of_any_size_and_address_are_written_and_read(store):
    rng = random.Random(3)

    def scattered(size):
        cuts = sorted(
            rng.choice([rng.randrange(size), rng.randrange(size) // 4096 * 4096]) for _ in range(6)
        )
        lengths = np.diff([0, *cuts, size]).tolist()
        shifts = [rng.choice([0, 0, 1, 512]) for _ in lengths]
        return [kvflash.allocate(n + at)[at:] for n, at in zip(lengths, shifts, strict=True)]

    for round_ in range(12):
        chain = keys(4 * round_, 4 * round_ + 4)
        sources = [scattered(rng.randrange(1, 2 * MIB)) for _ in chain]
        for piece in (piece for source in sources for piece in source):
            piece[:] = rng.randbytes(len(piece))
        store.put(chain, sources)
        targets = [scattered(size) for size in store.sizes(chain)]
        assert store.get_into(chain, targets) == [True] * 4
        assert [b"".join(t) for t in targets] == [b"".join(s) for s in sources]


def test_read_stays_within_the_callers_buffer(store):
    store.put([key(0)], [block(key(0), 5000)])
    store.flush()
    page = kvflash.allocate(3 * 4096)
    assert store.get_into([key(0)], [page[4096:9096]]) == [True]
    assert page == bytes(4096) + block(key(0), 5000) + bytes(3192)


def test_arrays_and_tensors_are_blocks_and_buffers(store):
    torch = pytest.importorskip("torch")
    tensor = torch.randn(2, 3, 64, requires_grad=True).to(torch.bfloat16)
    array = np.arange(60, dtype=np.float16).reshape(3, 20)
    store.put(keys(2), [tensor, [array, torch.tensor(7)]])
    targets = [torch.empty_like(tensor), [np.empty_like(array), torch.tensor(0)]]
    assert store.get_into(keys(2), targets) == [True, True]
    assert torch.equal(targets[0], tensor)
    assert (targets[1][0] == array).all()
    assert targets[1][1] == 7


def test_first_write_wins(store):
    assert store.put([key(0), key(0)], [b"first", b"second"]) == [STORED, DUPLICATE]
    assert store.put(keys(2), [b"third", b"new"]) == [DUPLICATE, STORED]
    assert store.put_nowait(keys(1), [b"fourth"]) == [DUPLICATE]
    store.flush()
    assert store.get(keys(2)) == [b"first", b"new"]


def test_start_says_which_keys_the_blocks_are_for(store):
    assert store.put(keys(3), [b"c"], start=2) == [STORED]
    assert store.put(keys(3), [], start=3) == []
    assert store.get(keys(3)) == [None, None, b"c"]


def test_prefix_ends_at_the_first_gap(store):
    store.put(keys(5), blocks(keys(5), 100))
    store.delete([key(2), key("absent")])
    assert store.match(keys(5)) == 2
    assert store.get_prefix(keys(5)) == blocks(keys(2), 100)
    assert store.get_into(keys(1, 3), [bytearray(100), None]) == [True, False]
    assert (len(store), key(1) in store, key(2) in store) == (4, True, False)


def test_empty_lists_and_an_empty_store_are_no_error(store):
    assert store
    assert [store.get([]), store.get_prefix([]), store.put([], [])] == [[]] * 3


@pytest.mark.parametrize("size", [100, MIB])
def test_buffers_belong_to_the_caller_on_both_sides(store, size):
    source = kvflash.allocate(size)
    store.put(keys(1), [source])
    store.put_nowait(keys(2), [source], start=1)
    source[:] = b"x" * size
    for view in store.get(keys(2)):
        view[0] = 1
    store.flush()
    views = store.get(keys(2))
    store.close()
    assert views == [bytes(size)] * 2


@pytest.mark.parametrize("staging", [0, "64KiB"])
def test_put_takes_blocks_larger_than_staging(connect, staging):
    with connect(staging=staging) as store:
        payload = [b"small", block(key(1), 4 * MIB)]
        assert store.put(keys(2), payload) == [STORED] * 2
        assert store.get(keys(2)) == payload


def test_block_deleted_while_staged_can_be_put_anew(store):
    store.put_nowait(keys(1), [b"old"])
    store.delete(keys(1))
    store.put_nowait(keys(1), [b"new"])
    store.flush()
    assert store.get(keys(1)) == [b"new"]
    assert store.stats().staged_bytes == 0


def test_keys_past_the_prefix_count_as_misses(store):
    store.put(keys(1), [b"a"])
    store.get_prefix(keys(5))
    assert (store.stats().flash_hits + store.stats().ram_hits, store.stats().misses) == (1, 4)


def test_room_for_a_chains_tail_never_costs_it_its_head(store):
    store.put(keys(8), blocks(keys(8), MIB))
    for number in range(100, 146):
        store.put([key(number)], [bytes(MIB)])
    assert store.put(keys(36), blocks(keys(36), MIB)) == [DUPLICATE] * 8 + [STORED] * 28
    assert store.match(keys(36)) == 36


def test_any_thread_may_call_the_blocking_store(connect):
    def work(number):
        for step in range(40):
            chain = [key((number, step, i)) for i in range(3)]
            payload = blocks(chain, (1 + step * 7919) % (100 * KIB))
            assert (store.put, store.put_nowait)[step % 2](chain, payload) == [STORED] * 3
            assert store.get_prefix(chain) == payload
            store.delete(chain[2:])
        store.flush()

    before = own_threads()
    with connect() as store, ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
        assert (len(store), store.stats().stored_blocks) == (480, 720)
    eventually(lambda: own_threads() <= before)


async def test_of_racing_puts_exactly_one_is_stored(async_store):
    payloads = blocks(keys(4), MIB)
    results = await asyncio.gather(*(async_store.put([key(0)], [p]) for p in payloads))
    assert sorted(r.value for (r,) in results) == ["duplicate"] * 3 + ["stored"]
    assert await async_store.get([key(0)]) == [payloads[results.index([STORED])]]


def test_largest_block_is_stored_and_one_byte_more_is_refused(store):
    assert store.largest_block_bytes == CAPACITY // 8
    with pytest.raises(ValueError, match="largest block"):
        store.put(keys(1), [bytes(store.largest_block_bytes + 1)])
    assert store.put(keys(1), [bytes(store.largest_block_bytes)]) == [STORED]


def test_keys_and_blocks_may_be_iterators(store):
    assert store.put(iter(keys(2)), iter([b"a", [b"b", b"", b"c"]])) == [STORED] * 2
    assert (
        store.get_into(iter(keys(2)), iter(buffers := [bytearray(1), bytearray(2)])) == [True] * 2
    )
    assert buffers == [b"a", b"bc"]


def test_discard_frees_all_but_pinned_blocks(store):
    store.put(keys(3), [b"a", b"b", b"c"])
    with store.pin(keys(1)):
        store.flush()
        store.discard([*keys(2), key("absent")])
        assert store.sizes(keys(3)) == [1, None, 1]


def test_prefetch_counts_the_leading_blocks_in_ram(connect, implementation):
    with connect() as store:
        store.put(keys(3), blocks(keys(3), KIB))
    with connect() as store:
        assert store.prefetch([*keys(2), key("absent"), key(2)]) == (
            2 if implementation.ram_bytes else 0
        )
        assert store.get(keys(3)) == blocks(keys(3), KIB)


async def test_async_store_has_the_same_calls(async_store):
    store, chain, buffer = async_store, keys(3), bytearray(KIB)
    assert await store.put(chain[:2], blocks(chain[:2], KIB)) == [STORED] * 2
    assert store.put_nowait(chain, blocks(chain[2:], KIB), 2) == [STORED]
    await store.flush()
    assert (
        await asyncio.gather(store.get(chain), store.get_prefix(chain)) == [blocks(chain, KIB)] * 2
    )
    assert await store.get_into(chain[:1], [buffer]) == [True]
    assert not await store.delete(chain[1:])
    assert (await store.match(chain), buffer) == (1, block(chain[0], KIB))
    assert await store.prefetch(chain[1:]) == 0
