"""A client's RAM tier, and its small puts, beside what other clients do."""

import tracemalloc

import pytest

from kvflash import PutStatus
from kvflash.server.protocol import MAX_SLOW_REQUESTS
from tests.server.rig import kill_server, server_pid, shared, stopped
from tests.support import KIB, MIB, blocks, eventually, keys

ACME, SIZE = {"tenant": "acme"}, 64 * KIB
REMOVALS = {
    "purge": lambda store: store.purge(ACME),
    "delete": lambda store: store.delete(keys(2)),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with shared(path := tmp_path_factory.mktemp("kv"), "32MiB") as store:
        yield path, store


@pytest.fixture
def other(served):
    served[1].delete(keys(100))
    return served[1]


@pytest.fixture
def join(served, other):
    return lambda **options: shared(served[0], **options)


def test_small_put_is_visible_to_other_clients_when_it_returns(join, other):
    with join() as store:
        for each in keys(20):
            assert store.put([each], [each]) == [PutStatus.STORED]
            assert other.put([each], [b"later"]) == [PutStatus.DUPLICATE]
            assert other.get([each]) == [each]
    assert other.stats().read_errors == other.stats().corrupt_blocks == 0


def test_prefetch_brings_what_another_client_has_put_into_ram(join, other):
    other.put(keys(4), blocks(keys(4), SIZE))
    with join(ram="1MiB") as store:
        assert store.prefetch(keys(5)) == 4
        assert store.get(keys(4)) == blocks(keys(4), SIZE)
        stats = store.stats()
        assert (stats.ram_hits, stats.flash_hits, stats.ram_bytes) == (4, 0, 4 * SIZE)


@pytest.mark.parametrize("remove", REMOVALS.values(), ids=REMOVALS)
@pytest.mark.parametrize("write_back", [False, True])
def test_ram_neither_serves_nor_writes_what_another_client_removed(join, other, remove, write_back):
    with join(ram="1MiB", write_back=write_back) as store:
        store.put(keys(2), [b"a", b"b"], labels=ACME)
        store.put(keys(2, 3), [b"c"])
        remove(other)
        assert store.sizes(keys(3)) == [None, None, 1]
        assert store.get(keys(3)) == [None, None, b"c"]
        assert store.put(keys(1), [b"new"], labels=ACME) == [PutStatus.STORED]
    assert other.get(keys(3)) == [b"new", None, b"c"]


def test_ram_does_not_serve_the_old_bytes_of_a_key_that_was_put_anew(join, other):
    with join(ram="1MiB") as store:
        store.put(keys(1), [b"old"])
        other.delete(keys(1))
        other.put(keys(1), [b"new"])
        assert store.get(keys(1)) == [b"new"]


def test_write_back_writes_what_ram_evicts_with_its_labels_and_names(join, other):
    events = other.watch()
    with join(ram="256KiB", write_back=True) as store:
        for number, each in enumerate(keys(12)):
            put = store.submit_put([each], blocks([each], SIZE), 0, ACME, [b"%d" % number])
            assert put.result() == [PutStatus.STORED]
            assert store.stats().ram_bytes <= 256 * KIB
        assert store.get(keys(8, 12)) == blocks(keys(8, 12), SIZE)
        eventually(lambda: other.sizes(keys(12)) == [SIZE] * 8 + [None] * 4)
    assert other.get(keys(12)) == blocks(keys(12), SIZE)
    assert {event.name for event in events.take()} == {b"%d" % number for number in range(12)}
    assert other.purge(ACME).blocks == 12


def test_blocks_that_only_ram_has_outlast_the_server(path):
    with shared(path, "8MiB", ram=MIB, write_back=True) as store:
        store.put(keys(2), [b"a", b"b"])
        kill_server(store)
        assert store.get(keys(2)) == [b"a", b"b"]
    with shared(path) as store:
        assert store.get(keys(2)) == [b"a", b"b"]


def test_write_back_stores_only_what_the_write_budget_lets_it_flush(path):
    with shared(path, "32MiB", ram="8MiB", write_back=True, write_budget="1MiB") as store:
        statuses = [store.put([each], blocks([each], SIZE))[0] for each in keys(24)]
        store.flush()
        assert set(statuses) == {PutStatus.STORED, PutStatus.DROPPED}
        assert store.sizes(keys(24)) == [SIZE if s == PutStatus.STORED else None for s in statuses]


@pytest.mark.parametrize("remove", REMOVALS.values(), ids=REMOVALS)
def test_put_is_no_duplicate_of_a_removed_block_while_the_server_is_late(join, other, remove):
    with join(ram="1MiB", write_back=True) as store:
        store.put(keys(1), [b"old"], labels=ACME)
        # The lock keeps the client's housekeeping from applying the removal first.
        with store._core.transport.outbox.lock:
            remove(other)
            with stopped(server_pid(store)):
                assert store.put_nowait(keys(1), [b"new"]) == [PutStatus.STORED]
        assert store.get(keys(1)) == [b"new"]
        store.flush()
        assert other.get(keys(1)) == [b"new"]


def test_small_puts_that_wait_for_the_server_are_not_copied_again(path):
    count, block = 4 * MAX_SLOW_REQUESTS, bytes(SIZE)
    with shared(path, "32MiB", staging=count * SIZE) as store, stopped(server_pid(store)):
        tracemalloc.start()
        try:
            for each in keys(count):
                assert store.put_nowait([each], [block]) == [PutStatus.STORED]
            futures = store._core.transport.outbox._futures
            futures.submit(futures.pause()).result()  # Each put has gone as far as it can.
            assert tracemalloc.get_traced_memory()[0] < 2 * MAX_SLOW_REQUESTS * SIZE
        finally:
            tracemalloc.stop()
