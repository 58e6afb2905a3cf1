import asyncio
import linecache
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvflash
from kvflash import PutStatus
from tests.support import KIB, MIB, block, blocks, corrupt_block, eventually, key, keys

STORED, DUPLICATE, DROPPED = PutStatus.STORED, PutStatus.DUPLICATE, PutStatus.DROPPED


@pytest.mark.parametrize("size", [1, 4095, 4096, 4097, 64 * KIB, MIB + 1, 8 * MIB])
async def test_block_of_any_size_reads_back_at_once_and_from_flash(store, size):
    chain, payload = keys(3), blocks(keys(3), size)
    assert await store.put(chain, payload) == [STORED] * 3
    assert await store.get(chain) == payload
    await store.flush()
    assert await store.get(chain) == payload
    assert store.sizes([*chain, key("absent")]) == [size] * 3 + [None]
    assert store.stats().read_bytes >= 3 * size


async def test_pieces_of_any_size_and_address_are_written_and_read(store):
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
        await store.put(chain, sources)
        targets = [scattered(size) for size in store.sizes(chain)]
        assert await store.get_into(chain, targets) == [True] * 4
        assert [b"".join(t) for t in targets] == [b"".join(s) for s in sources]


async def test_read_stays_within_the_callers_buffer(store):
    await store.put([key(0)], [block(key(0), 5000)])
    await store.flush()
    page = kvflash.allocate(3 * 4096)
    assert await store.get_into([key(0)], [page[4096:9096]]) == [True]
    assert page == bytes(4096) + block(key(0), 5000) + bytes(3192)


async def test_arrays_and_tensors_are_blocks_and_buffers(store):
    torch = pytest.importorskip("torch")
    tensor = torch.randn(2, 3, 64, requires_grad=True).to(torch.bfloat16)
    array = np.arange(60, dtype=np.float16).reshape(3, 20)
    await store.put(keys(2), [tensor, [array, torch.tensor(7)]])
    targets = [torch.empty_like(tensor), [np.empty_like(array), torch.tensor(0)]]
    assert await store.get_into(keys(2), targets) == [True, True]
    assert torch.equal(targets[0], tensor)
    assert (targets[1][0] == array).all()
    assert targets[1][1] == 7


async def test_first_write_wins(store):
    assert await store.put([key(0), key(0)], [b"first", b"second"]) == [STORED, DUPLICATE]
    assert await store.put(keys(2), [b"third", b"new"]) == [DUPLICATE, STORED]
    assert store.put_nowait(keys(1), [b"fourth"]) == [DUPLICATE]
    assert await store.get(keys(2)) == [b"first", b"new"]


async def test_of_racing_puts_exactly_one_is_stored(store):
    payloads = blocks(keys(4), MIB)
    results = await asyncio.gather(*(store.put([key(0)], [p]) for p in payloads))
    assert sorted(r.value for (r,) in results) == ["duplicate"] * 3 + ["stored"]
    assert await store.get([key(0)]) == [payloads[results.index([STORED])]]


async def test_start_says_which_keys_the_blocks_are_for(store):
    assert await store.put(keys(3), [b"c"], start=2) == [STORED]
    assert await store.put(keys(3), [], start=3) == []
    assert await store.get(keys(3)) == [None, None, b"c"]


async def test_prefix_ends_at_the_first_gap(store):
    await store.put(keys(5), blocks(keys(5), 100))
    await store.delete([key(2), key("absent")])
    assert await store.match(keys(5)) == 2
    assert await store.get_prefix(keys(5)) == blocks(keys(2), 100)
    assert await store.get_into(keys(1, 3), [bytearray(100), None]) == [True, False]
    assert (len(store), key(1) in store, key(2) in store) == (4, True, False)


async def test_empty_lists_and_an_empty_store_are_no_error(store):
    assert store
    assert [await store.get([]), await store.get_prefix([]), await store.put([], [])] == [[]] * 3


@pytest.mark.parametrize("size", [100, MIB])
async def test_buffers_belong_to_the_caller_on_both_sides(store, size):
    source = kvflash.allocate(size)
    await store.put(keys(1), [source])
    store.put_nowait(keys(2), [source], start=1)
    source[:] = b"x" * size
    for view in await store.get(keys(2)):
        view[0] = 1
    await store.flush()
    views = await store.get(keys(2))
    await store.close()
    assert views == [bytes(size)] * 2


async def test_put_nowait_drops_the_tail_that_does_not_fit_staging(open_store):
    async with open_store("64MiB", staging="1MiB") as store:
        payload = [*blocks(keys(4), 300 * KIB), b"would fit"]
        assert store.put_nowait(keys(5), payload) == [STORED] * 3 + [DROPPED] * 2
        assert store.stats().dropped_blocks == 2
        await store.flush()
        assert store.stats().staged_bytes == 0
        assert store.put_nowait(keys(5), payload) == [DUPLICATE] * 3 + [STORED] * 2


@pytest.mark.parametrize("staging", [0, "64KiB"])
async def test_put_takes_blocks_larger_than_staging(open_store, staging):
    async with open_store("64MiB", staging=staging) as store:
        payload = [b"small", block(key(1), 4 * MIB)]
        assert await store.put(keys(2), payload) == [STORED] * 2
        assert await store.get(keys(2)) == payload


async def test_block_deleted_while_staged_can_be_put_anew(store):
    store.put_nowait(keys(1), [b"old"])
    await store.delete(keys(1))
    store.put_nowait(keys(1), [b"new"])
    await store.flush()
    assert await store.get(keys(1)) == [b"new"]
    assert store.stats().staged_bytes == 0


async def test_flipped_bit_is_a_miss_and_is_not_read_again(store, path, caplog):
    payload = blocks(keys(3), 20 * KIB)
    await store.put(keys(3), payload)
    await store.flush()
    corrupt_block(path, payload[1], at=20 * KIB - 1)
    assert await store.get_prefix(keys(3)) == payload[:1]
    assert await store.get(keys(3)) == [payload[0], None, payload[2]]
    assert store.stats().corrupt_blocks == 1
    eventually(lambda: "1 failed their check" in caplog.text)
    assert await store.put(keys(3), payload) == [DUPLICATE, STORED, DUPLICATE]
    assert await store.get(keys(3)) == payload


async def test_nothing_lands_in_the_buffers_of_a_cancelled_read(store):
    await store.put(keys(6), blocks(keys(6), 8 * MIB))
    buffers = [np.frombuffer(kvflash.allocate(8 * MIB), np.uint8) for _ in range(6)]
    task = asyncio.create_task(store.get_into(keys(6), buffers))
    await asyncio.sleep(0)
    while not task.done():
        task.cancel()
        await asyncio.sleep(0)
    for buffer in buffers:
        buffer[:] = 0
    assert await store.get(keys(6)) == blocks(keys(6), 8 * MIB)
    assert not any(buffer.any() for buffer in buffers)


async def test_cancelled_calls_leak_no_space(store):
    payload = blocks(keys(4), 4 * MIB)
    for round_ in range(30):
        chain = keys(4 * round_, 4 * round_ + 4)
        tasks = [asyncio.create_task(c) for c in (store.put(chain, payload), store.get(keys(120)))]
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert all(got in (None, p) for got, p in zip(await store.get(chain), payload, strict=True))
    assert await store.put(keys(200, 212), payload * 3) == [STORED] * 12


async def test_close_lets_calls_in_flight_finish(open_store):
    store = await open_store("64MiB")
    put = asyncio.create_task(store.put(keys(4), blocks(keys(4), 4 * MIB)))
    await asyncio.sleep(0)
    await asyncio.gather(store.close(), store.close())
    assert await put == [STORED] * 4
    async with open_store() as store:
        assert await store.match(keys(4)) == 4


def test_store_outlives_the_loop_that_opened_it(open_store):
    store = asyncio.run(open_store("64MiB"))
    asyncio.run(store.put(keys(1), blocks(keys(1), MIB)))
    assert asyncio.run(store.get(keys(1))) == blocks(keys(1), MIB)
    asyncio.run(store.close())


def test_any_thread_may_call_the_blocking_store(open_sync):
    def work(number):
        for step in range(40):
            chain = [key((number, step, i)) for i in range(3)]
            payload = blocks(chain, (1 + step * 7919) % (300 * KIB))
            assert (store.put, store.put_nowait)[step % 2](chain, payload) == [STORED] * 3
            assert store.get_prefix(chain) == payload
            store.delete(chain[2:])
        store.flush()

    before = set(threading.enumerate())
    with open_sync("256MiB") as store, ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
        assert (len(store), store.stats().stored_blocks) == (480, 720)
    eventually(lambda: set(threading.enumerate()) <= before)


async def test_repeat_of_a_dropped_key_is_dropped_too(open_store):
    async with open_store("16MiB", staging=0) as store:
        assert store.put_nowait([key(0)] * 2, [b"a", b"b"]) == [DROPPED] * 2


async def test_keys_past_the_prefix_count_as_misses(store):
    await store.put(keys(1), [b"a"])
    await store.get_prefix(keys(5))
    assert (store.stats().flash_hits, store.stats().misses) == (1, 4)


async def test_room_for_a_chains_tail_never_costs_it_its_head(store):
    await store.put(keys(8), blocks(keys(8), MIB))
    for number in range(100, 146):
        await store.put([key(number)], [bytes(MIB)])
    assert await store.put(keys(36), blocks(keys(36), MIB)) == [DUPLICATE] * 8 + [STORED] * 28
    assert await store.match(keys(36)) == 36


async def test_chain_longer_than_the_store_keeps_its_head_and_says_so(store):
    await store.put(keys(30), blocks(keys(30), MIB))
    statuses = await store.put(keys(90), blocks(keys(30, 90), MIB), start=30)
    stored = statuses.count(STORED)
    assert statuses == [STORED] * stored + [DROPPED] * (60 - stored)
    assert await store.match(keys(90)) == 30 + stored > 50


def test_read_on_a_stopped_loop_holds_up_neither_writes_nor_closing(open_store):
    loop = asyncio.new_event_loop()
    store = loop.run_until_complete(open_store("16MiB", deadline_s=1))
    loop.run_until_complete(store.put(keys(12), blocks(keys(12), MIB)))
    stranded = loop.create_task(store.get(keys(12)))
    loop.run_until_complete(asyncio.sleep(0))
    store.put_nowait(keys(20, 32), blocks(keys(20, 32), MIB))
    asyncio.run(store.close())
    assert loop.run_until_complete(stranded) == blocks(keys(12), MIB)
    assert store.stats().written_bytes == 24 * MIB
    loop.close()


@pytest.mark.parametrize("call", ["put_nowait", "put"])
def test_interrupt_at_any_line_of_a_put_leaves_the_store_whole(open_sync, call):
    def interrupt_after(lines):
        def trace(frame, event, arg):
            nonlocal lines
            if not frame.f_code.co_filename.endswith(("flash.py", "appender.py", "engine.py")):
                return None
            # A signal is never handled between the last statement of a `with` and its exit.
            text = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            if event == "line" and "with " not in text and (lines := lines - 1) == 0:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)

    with open_sync("16MiB", deadline_s=1) as store:
        for line in range(1, 90):
            interrupt_after(line)
            try:
                getattr(store, call)(keys(2 * line, 2 * line + 2), [bytes(300 * KIB)] * 2)
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
        store.flush()
        assert store.stats().staged_bytes == 0
        assert store.put(keys(500, 512), [bytes(MIB)] * 12) == [STORED] * 12


async def test_skipping_a_present_block_is_no_miss(store):
    await store.put(keys(1), [b"a"])
    assert await store.get_into(keys(2), [None, None]) == [False, False]
    assert store.stats().misses == 1


def test_pin_holds_only_inside_its_block_and_decorates_a_function(path):
    with kvflash.open_sync(path, "4MiB") as store:
        store.put([key(0)], [b"x"])
        pin = store.pin([key(0)])
        assert store.stats().pinned_bytes == 0
        assert pin(store.stats)().pinned_bytes == 4096
        assert store.stats().pinned_bytes == 0
