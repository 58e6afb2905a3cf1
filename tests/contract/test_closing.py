"""Closing, and a store that a forked process has inherited."""

import asyncio
import gc
import os
import traceback

import pytest

import kvflash
from tests.contract.implementations import CAPACITY, KEYS_AND_BLOCKS, KEYS_ONLY, STORED, own_threads
from tests.support import KIB, MIB, blocks, eventually, key, keys


def assert_refuses_every_call(store, message):
    calls = dict.fromkeys(KEYS_ONLY, (keys(1),))
    calls |= dict.fromkeys(KEYS_AND_BLOCKS, (keys(1), [bytearray(1)]))
    calls |= {"flush": (), "watch": (), "__len__": (), "__contains__": (key(0),)}
    for name, arguments in calls.items():
        with pytest.raises(kvflash.StoreClosedError, match=message):
            getattr(store, name)(*arguments)


def test_closed_store_refuses_every_call_but_stats_and_close(store):
    store.put(keys(1), [b"a"])
    lease = store.submit_lease(keys(1)).result()
    store.close()
    assert_refuses_every_call(store, "is closed")
    lease.release()
    store.close()
    assert (store.stats().capacity_bytes, store.stats().stored_blocks) == (CAPACITY, 1)


async def test_closed_async_store_refuses_every_call(async_store):
    store = async_store
    await store.close()
    chain, payload = keys(1), [bytearray(1)]
    for call in (store.match, store.get, store.get_prefix, store.delete):
        with pytest.raises(kvflash.StoreClosedError):
            await call(chain)
    for call in (store.put, store.get_into):
        with pytest.raises(kvflash.StoreClosedError):
            await call(chain, payload)
    with pytest.raises(kvflash.StoreClosedError):
        await store.flush()
    for call in (
        lambda: store.put_nowait(chain, payload),
        lambda: store.touch(chain),
        lambda: store.sizes(chain),
        lambda: store.pin(chain).__enter__(),
        lambda: key(0) in store,
        lambda: len(store),
    ):
        with pytest.raises(kvflash.StoreClosedError):
            call()
    assert store.stats().capacity_bytes == CAPACITY


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_is_refused_and_the_parent_goes_on(store):
    store.submit_put(keys(1), [b"a"]).result()
    if not (child := os.fork()):
        try:
            assert_refuses_every_call(store, "fork")
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert store.submit_get_into(keys(1), [bytearray(1)]).result() == [True]


async def test_close_lets_calls_in_flight_finish(async_store, connect):
    put = asyncio.create_task(async_store.put(keys(4), blocks(keys(4), 4 * MIB)))
    await asyncio.sleep(0)
    await asyncio.gather(async_store.close(), async_store.close())
    assert await put == [STORED] * 4
    with connect() as store:
        assert store.match(keys(4)) == 4


def test_close_lets_futures_in_flight_finish(connect):
    payload, buffers = blocks(keys(48), MIB), [bytearray(MIB) for _ in range(4)]
    with connect() as store:
        store.put(keys(4), payload[:4])
        puts = [store.submit_put([key(i)], [payload[i]]) for i in range(4, 8)]
        puts.append(store.submit_put(keys(48), payload[8:], 8))
        read = store.submit_get_into(keys(4), buffers)
    assert all(future.done() for future in [*puts, read])
    assert buffers == payload[:4]
    with connect() as store:
        assert store.get(keys(48)) == payload
    assert [put.result() for put in puts] == [[STORED]] * 4 + [[STORED] * 40]
    assert read.result() == [True] * 4


def test_close_leaves_no_thread_or_descriptor(connect):
    def use(number):
        with connect() as store:
            store.submit_put([key(number)], [bytes(MIB)]).result()
            store.put_nowait([key(-number)], [bytes(KIB)])
            store.submit_lease([key(number)]).result().release()
            store.submit_get_into([key(number)], [bytearray(MIB)]).result()
        return store

    def descriptors():
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    threads = own_threads()
    use(1)  # Libraries make their connections at first use.
    before = descriptors()
    closed = [use(number) for number in range(2, 6)]
    eventually(lambda: own_threads() <= threads and descriptors() <= before)
    del closed  # Only now, since closing must not rely on garbage collection.
