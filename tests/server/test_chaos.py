"""Clients and servers that are killed and stopped at random moments, under load."""

import contextlib
import os
import random
import signal
import time

import pytest

from tests.server.rig import (
    assert_clean,
    client_process,
    kill_server,
    quarantined,
    server_pid,
    shared,
    status,
)
from tests.support import MIB, blocks, disk_bytes, eventually, key, keys

CAPACITY = 32 * MIB
CLIENTS = 3
# Small blocks are kept, so one that is missing was lost and not evicted. Large ones fill the store.
WORKER = """
    import itertools, logging, random, select
    logging.disable(logging.WARNING)
    path, first, journal = sys.argv[1], int(sys.argv[2]), open(sys.argv[3], "a", buffering=1)
    rng = random.Random(first)
    store = kvflash.open_sync(path, shared=True, deadline_s=1)
    print(flush=True)
    records, flushed = itertools.count(first), []

    def size_of(start):
        return random.Random(start).choice([1, 5000, 64 * KIB, 300 * KIB])

    def churn():
        start = 4 * rng.randrange(400)
        chain, size = keys(start, start + 4), size_of(start)
        expected = blocks(chain, size)
        with store.pin(chain):
            buffers = [kvflash.allocate(size) for _ in chain]
            hits = store.get_into(chain, buffers)
            assert all(got == want for got, want, hit in zip(buffers, expected, hits) if hit)
            rng.choice([store.put, store.put_nowait])(chain, expected)
            assert all(got in (None, want) for got, want in zip(store.get(chain), expected))

    def record():
        chain = [key(number := next(records))]
        victim = flushed.pop(0) if flushed and rng.random() < 0.3 else None
        with store.pin(chain):
            (status,) = store.put(chain, blocks(chain, 100))
            store.keep(chain, "1h")
            if victim:
                print("deleting", victim, file=journal)
                store.delete([key(victim)])
            churn()
            try:
                store.flush()
            except kvflash.DriveError:
                return
        if status.value == "stored":
            flushed.append(number)
            print("flushed", number, file=journal)
        if victim:
            print("deleted", victim, file=journal)

    while not select.select([sys.stdin], [], [], 0.002)[0]:
        record() if rng.random() < 0.5 else churn()
    try:
        store.close()
    except kvflash.DriveError:
        pass
"""


def read_journal(journal):
    """The numbers of the blocks that must be there, and of those that must not."""
    last = {int(n): what for what, n in map(str.split, journal.read_text().splitlines())}
    return ([n for n in last if last[n] == wanted] for wanted in ("flushed", "deleted"))


@pytest.mark.timeout(1200)
def test_nothing_flushed_is_lost_and_no_byte_is_wrong(path, tmp_path, request):
    seed = request.config.getoption("--crash-seed")
    rounds = 200 if request.config.getoption("--long") else 5
    print(f"--crash-seed {seed}")
    rng, journal = random.Random(seed), tmp_path / "journal"
    firsts = iter(range(10**6 * (1 + 1000 * seed), 10**15, 10**6))
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(shared(path, CAPACITY, deadline_s=1))

        def start():
            return stack.enter_context(client_process(WORKER, path, next(firsts), journal))

        def pause(pid, for_s):
            os.kill(pid, signal.SIGSTOP)
            try:
                time.sleep(for_s)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)

        clients = [start() for _ in range(CLIENTS)]
        assert [client.stdout.readline() for client in clients] == ["\n"] * CLIENTS
        faults = ["kill client", "stop client", "kill server", "stop server", "end server"]
        for fault in rng.sample(faults * (rounds // len(faults)), rounds):
            time.sleep(rng.uniform(0, 0.3))
            eventually(store._core.connector.live)
            assert [client.poll() for client in clients] == [None] * CLIENTS
            chosen, for_s = rng.randrange(CLIENTS), rng.choice([0.05, 0.3, 1.3])
            if fault == "kill client":
                clients[chosen].kill()
                clients[chosen] = start()
            elif fault == "stop client":
                pause(clients[chosen].pid, for_s)
            elif fault == "stop server":
                pause(server_pid(store), for_s)
            else:
                kill_server(store, signal.SIGKILL if fault == "kill server" else signal.SIGTERM)
            assert disk_bytes(path) <= CAPACITY
        eventually(lambda: journal.exists() and next(read_journal(journal)))
        for client in clients:
            client.stdin.close()
        assert [client.wait() for client in clients] == [0] * CLIENTS
        eventually(store._core.connector.live)
        eventually(lambda: not quarantined(path) and len(status(path)["clients"]) == 1)
        kill_server(store)
        present, absent = (list(map(key, numbers)) for numbers in read_journal(journal))
        print(f"{len(present)} flushed blocks and {len(absent)} flushed deletions")
        assert present and store.get(present) == blocks(present, 100)
        assert not any(store.sizes(absent))
        listed = [each for each in keys(1600) if each in store]
        assert listed and None not in store.get(listed)
        assert store.stats().corrupt_blocks == 0
    assert disk_bytes(path) <= CAPACITY
    assert_clean(path)
