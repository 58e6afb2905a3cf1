"""Damage, failing drives, compaction and the store's limits, with several clients."""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvflash
from kvflash import PutStatus
from kvflash.cli.main import main
from tests.faults.rig import Rig
from tests.server.late_writes import assert_intact, go_on, overfill, stopped_in_mid_write
from tests.server.rig import assert_clean, kill_server, quarantined, shared, status
from tests.support import KIB, MIB, block, corrupt_block, eventually, fill, key, keys, readable

SIZE = 64 * KIB


@pytest.fixture
def rig(tmp_path):
    with contextlib.ExitStack() as undo:
        yield Rig(tmp_path, undo)


def put(store, number, **options):
    return store.put([key(number)], [block(key(number), SIZE)], **options)[0]


def together(path, work):
    """Runs `work` on three new clients at once, each with its number."""

    def run(number):
        with shared(path) as store:
            return work(store, number)

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(run, range(3)))


def test_damaged_block_misses_for_all_and_can_be_put_again(path):
    with shared(path, "8MiB") as one, shared(path) as other:
        fill(one, range(3))
        corrupt_block(path, block(key(1), SIZE), 100)
        assert readable(one, range(3)) == [0, 2]
        assert (key(1) in other, other.stats().corrupt_blocks) == (False, 1)
        fill(other, [1])
        assert readable(one, range(3)) == [0, 1, 2]


def test_pinned_blocks_always_hit_while_compaction_moves_them(path):
    done, hot = threading.Event(), range(0, 600, 10)
    with shared(path, "16MiB") as writer, shared(path) as reader, ThreadPoolExecutor(1) as pool:
        present = []

        def read():
            while not done.is_set():
                numbers = present.copy()
                assert readable(reader, numbers) == numbers

        with reader.pin(map(key, hot)):
            reading = pool.submit(read)
            try:
                for number in range(hot.stop):
                    assert put(writer, number) == PutStatus.STORED
                    present += [number] * (number in hot)
                writer.flush()
            finally:
                done.set()
            reading.result()
        assert writer.stats().moved_bytes > 0 and writer.stats().corrupt_blocks == 0


def test_raw_device_is_shared_and_survives_a_kill_and_a_late_write(rig):
    device = rig.loop(16 * MIB)
    assert main(["format", str(device)]) == 0
    with shared(device, deadline_s=1) as store:
        with stopped_in_mid_write(device) as client:
            kill_server(store)
            numbers = overfill(store, 10)
            go_on(client)
        assert_intact(store, numbers)
        eventually(lambda: not quarantined(device))
    assert_clean(device)


def test_drive_that_vanishes_costs_only_its_blocks_and_every_client_is_told(rig, path):
    disk = rig.disk()
    with shared([path, disk.path], "32MiB") as one, shared(path) as other:
        fill(one, range(100))
        put(one, 100), put(other, 101)
        disk.vanish()
        assert 0 < len(readable(other, range(100))) < 100
        for number in range(200, 300):
            put(one, number)
        for client in (one, other):
            with pytest.raises(kvflash.DriveError, match="out of service"):
                client.flush()
        fill(other, range(300, 340))
        assert readable(one, range(300, 340)) == list(range(300, 340))


def test_drive_that_hangs_is_left_out_and_the_other_serves(rig, path):
    disk = rig.disk()
    with shared([path, disk.path], "32MiB", deadline_s=1) as store:
        fill(store, range(100))
        with disk.frozen():
            for number in range(100, 200):
                put(store, number)
            eventually(lambda: any(drive["failure"] for drive in status(path)["drives"]))
            with pytest.raises(kvflash.DriveError, match="out of service"):
                store.flush()
            fill(store, range(200, 240))
            assert readable(store, range(200, 240)) == list(range(200, 240))
            assert readable(store, range(100))


def test_clients_spend_one_write_budget(path):
    def work(store, client):
        return [put(store, 1000 * client + n) for n in range(100)].count(PutStatus.STORED)

    with kvflash.open_sync(path.with_name("local"), "64MiB", write_budget="2MiB") as local:
        alone = work(local, 0)
    with shared(path, "64MiB", write_budget="2MiB"):
        assert 0 < sum(together(path, work)) <= alone + 1 < 100


def test_use_by_any_client_keeps_a_block_from_expiring(path):
    with shared(path, "8MiB", retention=2) as one, shared(path) as other:
        put(one, 0), put(one, 1)  # A slow flush could outlast the retention.
        while key(1) in one:
            assert readable(other, [0]) == [0]
            time.sleep(0.05)
        assert readable(one, range(2)) == [0]


def test_quota_binds_all_clients_together_and_spares_other_tenants(path):
    def work(store, client):
        for number in range(1000 * client, 1000 * client + 100):
            put(store, number, labels={"tenant": "a"})

    with shared(path, "16MiB") as store:
        store.set_quota({"tenant": "a"}, "2MiB")
        fill(store, range(5000, 5100))
        together(path, work)
        assert MIB < store.quotas()[0].used_bytes <= 2 * MIB
        assert len(readable(store, range(5000, 5100))) == 100


def test_adaptive_policy_serves_several_clients(path):
    def work(store, client):
        rng, hits = random.Random(client), 0
        for _ in range(80):
            start = 4 * int(rng.paretovariate(0.4))
            hits += len(readable(store, numbers := range(start, start + 4)))
            chain = keys(numbers.start, numbers.stop)
            rng.choice([store.put, store.put_nowait])(chain, [block(k, SIZE) for k in chain])
        return hits

    with shared(path, "8MiB", policy="adaptive") as store:
        assert min(together(path, work)) > 50
        assert store.stats().evicted_blocks and not store.stats().corrupt_blocks
    assert_clean(path)
