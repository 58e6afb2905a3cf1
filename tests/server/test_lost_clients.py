"""A client that is killed or stopped harms nobody, and leaves nothing behind."""

import asyncio
import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvflash
from tests.server.late_writes import SIZE, assert_intact, go_on, overfill, stopped_in_mid_write
from tests.server.rig import (
    assert_clean,
    descriptors,
    kill_server,
    quarantined,
    server_pid,
    shared,
    status,
)
from tests.support import MIB, PATIENCE_S, blocks, eventually, fill, keys, readable


@pytest.mark.parametrize("server", ["stays", "is killed"])
def test_late_write_harms_no_block(path, server):
    with shared(path, "16MiB", deadline_s=1) as store:
        fill(store, range(2))
        with stopped_in_mid_write(path) as client:
            if server == "is killed":
                kill_server(store)
            eventually(lambda: not status(path)["clients"][1:])
            assert store.stats().pinned_bytes == 0
            numbers = overfill(store, 10)
            held = quarantined(path)
            go_on(client)
        assert_intact(store, numbers)
        assert held
        eventually(lambda: not quarantined(path))
    assert_clean(path)


def test_late_write_harms_no_block_of_a_local_store(path):
    with contextlib.ExitStack() as stack:
        with shared(path, "16MiB", deadline_s=1):
            client = stack.enter_context(stopped_in_mid_write(path))
            eventually(lambda: not status(path)["clients"][1:])
        with kvflash.open_sync(path) as store:
            numbers = overfill(store)
            client.send_signal(signal.SIGCONT)
            (drive,) = store._core.transport.volume.drives
            eventually(lambda: not drive.device.locked_ranges() and not drive.quarantined)
            assert_intact(store, numbers)
        assert client.wait() == 0
    assert_clean(path)


def test_store_is_not_resized_under_a_late_write(path):
    with shared(path, "16MiB", deadline_s=1) as store, stopped_in_mid_write(path) as client:
        with pytest.raises(kvflash.StoreInUseError, match="stopped process"):
            shared(path, "8MiB", resize=True)
        go_on(client)
        assert store.stats().capacity_bytes == 16 * MIB


def test_client_that_is_stopped_with_much_of_the_space_leaves_the_rest_in_use(path):
    with shared(path, "16MiB", deadline_s=1) as store, stopped_in_mid_write(path, 80) as client:
        numbers = overfill(store, 10)
        assert readable(store, numbers[-32:]) == list(numbers[-32:])
        go_on(client)


def test_killed_clients_leak_no_space_pin_or_descriptor(path):
    with shared(path, "16MiB") as store:
        overfill(store, times=2)
        before = len(store), descriptors(server_pid(store))
        for _ in range(2):
            store.put(keys(2), blocks(keys(2), SIZE))
            with stopped_in_mid_write(path, 64):
                assert store.stats().pinned_bytes == 2 * SIZE
            eventually(lambda: store.stats().pinned_bytes == 0)
        eventually(lambda: not quarantined(path))
        assert_intact(store, overfill(store, 10_000, times=2))
        assert len(store) >= 0.9 * before[0]
        eventually(lambda: descriptors(server_pid(store)) == before[1])
    assert_clean(path)


async def test_client_whose_loop_is_blocked_in_mid_write_holds_nobody_up_for_ever(path):
    with shared(path, "16MiB", deadline_s=1) as other, ThreadPoolExecutor(1) as pool:
        async with kvflash.open(path, shared=True) as store:
            chains = [keys(start, start + 32) for start in range(0, 320, 32)]
            puts = [asyncio.ensure_future(store.put(each, blocks(each, SIZE))) for each in chains]
            await asyncio.sleep(0)
            store.stats()  # By its reply the server has given out the places.
            chain = keys(1000, 1064)
            pool.submit(other.put, chain, blocks(chain, SIZE)).result(timeout=PATIENCE_S)
            small = keys(1100, 1107)  # The server stages these, and a flush waits for them.
            other.put(small, blocks(small, SIZE))
            pool.submit(other.flush).result(timeout=PATIENCE_S)
            await asyncio.gather(*puts)
            assert_intact(other, overfill(other, 2000, times=1))
