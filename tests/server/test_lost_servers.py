"""A server that is killed or stopped."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvflash
from kvflash import PutStatus
from tests.server.rig import (
    assert_clean,
    kill_server,
    running,
    server_pid,
    serving,
    shared,
    status,
    stopped,
)
from tests.support import KIB, PATIENCE_S, block, eventually, fill, key, keys, needs_root, readable

SIZE = 64 * KIB


def put(store, number):
    return store.put([key(number)], [block(key(number), SIZE)])


def drain(events):
    taken = []
    while more := events.take():
        taken += [(event.stored, event.key) for event in more]
    return taken


def test_flush_raises_only_to_those_who_may_have_lost_something(path):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(shared(path, "16MiB")) for _ in range(6)]
        flushed, reader, *unflushed = clients
        fill(flushed, range(10))
        assert readable(reader, range(10)) == list(range(10))
        put(unflushed[0], 20)
        assert put(unflushed[1], 20) == [PutStatus.DUPLICATE]
        unflushed[2].delete([key(21)])
        unflushed[3].put_nowait([key(22)], [b"staged"])
        eventually(lambda: key(22) in reader and not unflushed[3].stats().staged_bytes)
        kill_server(reader)
        for client in unflushed:
            with pytest.raises(kvflash.DriveError, match="ended without a flush"):
                client.flush()
        for client in clients:
            client.flush()
            assert readable(client, range(10)) == list(range(10))
        assert set(map(server_pid, clients)) == {status(path)["pid"]}
    assert_clean(path)


@needs_root
def test_flush_reports_each_kill_of_a_server_that_always_has_the_same_pid(path):
    """As one has in a container."""
    unshare = ["unshare", "--pid", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("cannot make a pid namespace here")
    with shared(path, "8MiB") as store:
        for number in range(2):
            with running([*unshare, sys.executable, "-m", "kvflash", "serve", path]):
                eventually(lambda: server_pid(store) == 1)
                put(store, number)
            eventually(lambda: server_pid(store) != 1)
            with pytest.raises(kvflash.DriveError, match="ended without a flush"):
                store.flush()


def test_pins_leases_and_events_carry_on_with_the_next_server(path):
    with shared(path, "8MiB") as store, shared(path) as other:
        fill(store, range(4))
        events = store.watch()
        known = {key for _, key in drain(events)}
        lease = store.submit_lease([key(1)]).result()
        with store.pin([key(0)]):
            put(other, 5)
            known.update(key for _, key in drain(events))
            kill_server(store)
            with pytest.raises(kvflash.DriveError):
                other.flush()
            fill(other, range(100, 400))
            assert readable(store, [0, 1, 150]) == [0, 1]
            assert store.stats().pinned_bytes == 2 * SIZE

        def is_up_to_date():
            for is_stored, key_ in drain(events):
                assert (key_ in known) != is_stored
                (known.add if is_stored else known.remove)(key_)
            return known == {each for each in keys(400) if each in store}

        eventually(is_up_to_date)
        lease.release()
        assert store.stats().pinned_bytes == 0


def test_calls_miss_while_the_server_is_stopped_and_then_go_on(path):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(16) as pool:
        with shared(path, "8MiB") as patient:
            fill(patient, range(4))
            store = stack.enter_context(shared(path, deadline_s=1))
        put(store, 4)
        pid, events = server_pid(store), store.watch()
        calls = [
            (lambda: store.match(keys(4)), 0),
            (lambda: store.sizes(keys(2)), [None, None]),
            (lambda: store.get(keys(2)), [None, None]),
            (lambda: store.get_prefix(keys(2)), []),
            (lambda: store.get_into(keys(1), [kvflash.allocate(SIZE)]), [False]),
            (lambda: store.submit_lease(keys(1)).result().sizes, [None]),
            (lambda: put(store, 5), [PutStatus.DROPPED]),
            (lambda: store.touch(keys(1)), None),
            (lambda: store.purge({"tenant": "a"}).unreached, [str(path)]),
            (events.take, []),
            (lambda: store.stats().drives, 1),
        ]
        with stopped(pid):
            for _ in range(2):  # Before the client has given up on the server, and after.
                futures = [pool.submit(call) for call, _ in calls]
                assert [each.result(PATIENCE_S) for each in futures] == [miss for _, miss in calls]
                for call in (store.usage, store.quotas):
                    with pytest.raises(kvflash.Error, match="does not answer"):
                        call()
            with pytest.raises(kvflash.DriveError, match="does not answer"):
                store.flush()
        eventually(lambda: readable(store, range(6)) == list(range(5)))
        store.flush()  # The same server has it all.
        assert server_pid(store) == pid


def test_what_never_reaches_a_stopped_server_is_reported_by_flush(path):
    # The first client sets the server's deadline, which must outlast a slow sync.
    with shared(path, "8MiB"), shared(path, deadline_s=0.3) as store:
        for change, cause in [
            (lambda: store.delete(keys(1)), "did not reach"),
            (lambda: store.put_nowait(keys(1), [b"staged"]), "lost"),
        ]:
            with stopped(server_pid(store)):
                change()
                eventually(lambda: not store._core.connector.live())
                eventually(lambda: not store.stats().staged_bytes)
            eventually(store._core.connector.live)
            with pytest.raises(kvflash.DriveError, match=cause):
                store.flush()
            store.flush()


def test_close_returns_and_tells_the_truth_while_the_server_is_stopped(path):
    with serving(path, "--capacity", "8MiB") as server:
        idle, busy = shared(path, deadline_s=0.5), shared(path, deadline_s=0.5)
        put(busy, 0)
        with stopped(server.pid):
            idle.close()
            with pytest.raises(kvflash.DriveError, match="does not answer"):
                busy.close()


def test_clients_start_one_server_for_one_that_was_killed_while_stopped(path):
    with contextlib.ExitStack() as stack:
        with shared(path, "8MiB") as patient:
            fill(patient, range(4))
            one, other = (stack.enter_context(shared(path, deadline_s=0.5)) for _ in range(2))
        with stopped(pid := server_pid(one)):
            assert (one.match(keys(4)), other.match(keys(4))) == (0, 0)
            time.sleep(0.1)  # So that both wait for its greeting.
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: one.match(keys(4)) == other.match(keys(4)) == 4)
        assert server_pid(one) == server_pid(other) != pid
