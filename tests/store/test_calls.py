import asyncio
import linecache
import sys

import numpy as np
import pytest

import kvflash
from kvflash import PutStatus
from tests.support import KIB, MIB, blocks, corrupt_block, eventually, key, keys

STORED, DUPLICATE, DROPPED = PutStatus.STORED, PutStatus.DUPLICATE, PutStatus.DROPPED


async def test_put_nowait_drops_the_tail_that_does_not_fit_staging(open_store):
    async with open_store("64MiB", staging="1MiB") as store:
        payload = [*blocks(keys(4), 300 * KIB), b"would fit"]
        assert store.put_nowait(keys(5), payload) == [STORED] * 3 + [DROPPED] * 2
        assert store.stats().dropped_blocks == 2
        await store.flush()
        assert store.stats().staged_bytes == 0
        assert store.put_nowait(keys(5), payload) == [DUPLICATE] * 3 + [STORED] * 2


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


def test_store_outlives_the_loop_that_opened_it(open_store):
    store = asyncio.run(open_store("64MiB"))
    asyncio.run(store.put(keys(1), blocks(keys(1), MIB)))
    assert asyncio.run(store.get(keys(1))) == blocks(keys(1), MIB)
    asyncio.run(store.close())


async def test_repeat_of_a_dropped_key_is_dropped_too(open_store):
    async with open_store("16MiB", staging=0) as store:
        assert store.put_nowait([key(0)] * 2, [b"a", b"b"]) == [DROPPED] * 2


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
