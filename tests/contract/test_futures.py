"""The calls that give futures."""

import queue
import threading

from tests.contract.implementations import DUPLICATE, STORED
from tests.support import KIB, MIB, block, blocks, key, keys


def test_many_futures_are_in_flight_with_no_thread_each(store):
    def run(submit):
        futures = [submit(i) for i in range(200)]
        for future in futures:
            future.add_done_callback(lambda _: callers.add(threading.current_thread()))
        assert threading.active_count() <= before + 2
        return [future.result() for future in futures]

    payload, buffers = blocks(keys(200), 64 * KIB), [bytearray(64 * KIB) for _ in range(200)]
    store.submit_put([key("first")], [b"a"]).result()
    before, callers = threading.active_count(), set()
    assert run(lambda i: store.submit_put([key(i)], [payload[i]])) == [[STORED]] * 200
    leases = run(lambda i: store.submit_lease([key(i)]))
    assert [lease.sizes for lease in leases] == [[64 * KIB]] * 200
    assert run(lambda i: store.submit_get_into([key(i)], [buffers[i]])) == [[True]] * 200
    assert buffers == payload
    assert len(callers - {threading.current_thread()}) <= 1


def test_future_cannot_be_cancelled(store):
    future = store.submit_put(keys(1), [bytes(4 * MIB)])
    assert not future.cancel()
    assert future.result() == [STORED]


def test_buffer_may_be_reused_once_its_put_is_done(store):
    source = bytearray(block(key(0), MIB))
    store.submit_put(keys(1), [source]).result()
    source.clear()  # It raises if the store still holds the memory.
    assert store.get(keys(1)) == blocks(keys(1), MIB)


def test_read_skips_none_and_misses_what_is_absent(store):
    store.submit_put(keys(2), [b"a", b"b"]).result()
    buffers = [None, bytearray(1), bytearray(1)]
    assert store.submit_get_into(keys(3), buffers).result() == [False, True, False]
    assert buffers[1] == b"b"
    assert store.submit_put([], []).result() == store.submit_get_into([], []).result() == []


def test_of_racing_futures_exactly_one_is_stored(store):
    payloads = blocks(keys(4), MIB)
    futures = [store.submit_put(keys(1), [payload]) for payload in payloads]
    results = [future.result() for future in futures]
    assert (results.count([STORED]), results.count([DUPLICATE])) == (1, 3)
    assert store.get(keys(1)) == [payloads[results.index([STORED])]]


def test_callback_may_submit_and_its_error_harms_no_other_future(store):
    reads = queue.SimpleQueue()
    put = store.submit_put(keys(1), [bytes(4 * MIB)])
    put.add_done_callback(lambda _: 1 / 0)
    put.add_done_callback(lambda _: reads.put(store.submit_get_into(keys(1), [bytearray(4 * MIB)])))
    assert reads.get(timeout=30).result(30) == [True]
