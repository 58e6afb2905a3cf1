"""Starting, joining and ending a server."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import kvflash
from kvflash.policy.lru import LruPolicy
from tests.server.rig import client_process, is_running, server_pid, serving, status
from tests.support import KIB, MIB, blocks, eventually, fill, key, keys, readable


def join(path, capacity=None, **options):
    return kvflash.open_sync(path, capacity, shared=True, **options)


def test_eight_processes_at_once_get_one_server_and_write_a_block_once(path):
    source = """
        print(flush=True); input()
        with kvflash.open_sync(sys.argv[1], "64MiB", shared=True) as store:
            print(store._core.connector.link.server["pid"], flush=True); input()
            statuses = store.put(keys(8), blocks(keys(8), MIB))
            assert store.get(keys(8)) == blocks(keys(8), MIB)
            print(statuses.count(kvflash.PutStatus.STORED), flush=True); input()
    """
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(client_process(source, path)) for _ in range(8)]

        def step():
            for client in clients:
                print(file=client.stdin, flush=True)
            return [client.stdout.readline() for client in clients]

        assert [client.stdout.readline() for client in clients] == ["\n"] * 8
        (pid,) = set(map(int, step()))
        assert sum(map(int, step())) == 8
        assert status(path)["stats"]["written_bytes"] == 8 * MIB
        step()
        assert [client.wait() for client in clients] == [0] * 8
    eventually(lambda: not is_running(pid))
    assert os.listdir(path) == ["kvflash.log"]


def test_server_outlives_its_starter_and_the_group_of_that(path):
    source = (
        "store = kvflash.open_sync(sys.argv[1], '8MiB', shared=True); print(flush=True); input()"
    )
    with client_process(source, path, start_new_session=True) as starter:
        starter.stdout.readline()
        with join(path) as store:
            pid = server_pid(store)
            os.killpg(starter.pid, signal.SIGKILL)
            starter.wait()
            fill(store, range(3))
            assert (server_pid(store), readable(store, range(3))) == (pid, [0, 1, 2])
            assert f"[{pid}] kvflash: serving {path}" in Path(status(path)["log"]).read_text()


def test_store_moves_between_local_and_shared_use(tmp_path):
    paths = [tmp_path / ("long" * 40), tmp_path / "b"]  # Longer than a socket's address.
    for turn, shared in enumerate([False, True, False, True]):
        with kvflash.open_sync(paths, "32MiB", shared=shared) as store:
            fill(store, range(50 * turn, 50 * turn + 50))
            assert readable(store, range(200)) == list(range(50 * turn + 50))


def test_owner_is_named_to_whoever_does_not_share(path):
    in_use = functools.partial(pytest.raises, kvflash.StoreInUseError)
    with kvflash.open_sync(path, "8MiB"), in_use(match=f"process {os.getpid()}.*shared=True"):
        join(path)
    with join(path) as store, in_use(match=f"process {server_pid(store)}"):
        kvflash.open_sync(path)


def test_conflict_names_both_values_and_what_is_left_out_is_the_servers(tmp_path, path):
    with join(path, "8MiB", policy="lfu", retention="1h"):
        for options, text in [
            ({"capacity": "16MiB"}, "capacity is 16 MiB.*has 8 MiB"),
            ({"policy": "lru"}, "policy is 'lru'.*has 'lfu'"),
            ({"retention": 60}, "retention is 60 s.*has 3600 s"),
            ({"write_budget": "1GiB"}, "write_budget is 1 GiB.*has none"),
        ]:
            with pytest.raises(ValueError, match=text):
                join(path, **options)
        with pytest.raises(ValueError, match=f"other, but .* has only {path}"):
            join([path, tmp_path / "other"])
        (tmp_path / "link").symlink_to(path)
        with join(tmp_path / "link", deadline_s=3, staging="1MiB") as other:
            assert other.stats().capacity_bytes == 8 * MIB


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"write_back": True}, "needs a RAM tier"),
        ({"policy": LruPolicy}, "must be a name"),
        ({"clock": lambda: 0}, "no clock"),
    ],
)
def test_options_of_one_process_are_refused(path, options, cause):
    with pytest.raises(ValueError, match=cause):
        join(path, **options)


def test_failure_to_open_is_that_of_a_local_store_and_leaves_nothing(tmp_path):
    with pytest.raises(kvflash.CapacityError, match="pass a smaller capacity"):
        join(tmp_path / "new" / "kv", "9000TiB")
    assert os.listdir(tmp_path) == []
    (tmp_path / "notes").touch()
    with pytest.raises(kvflash.NotAStoreError, match="holds other files"):
        join(tmp_path)
    assert os.listdir(tmp_path) == ["notes"]


def test_other_version_of_the_protocol_is_named(path, monkeypatch):
    with join(path, "8MiB"):
        monkeypatch.setattr("kvflash.server.greeting.VERSION", 99)
        with pytest.raises(kvflash.Error, match=r"version 99, but .* version \d+;"):
            join(path)


def test_serve_takes_over_and_clients_carry_on_through_its_restart(path):
    with join(path, "16MiB") as store, store.pin(keys(2)):
        events = store.watch()
        store.put(keys(2), blocks(keys(2), 64 * KIB))
        assert [event.key for event in events.take()] == keys(2)
        with serving(path, "--retention", "1h") as server:
            eventually(lambda: server_pid(store) == server.pid)
            second = subprocess.run(
                [sys.executable, "-m", "kvflash", "serve", path], capture_output=True, text=True
            )
            assert (second.returncode, f"process {server.pid}" in second.stderr) == (1, True)
            store.put([key(2)], [b"unflushed"])
            server.terminate()
            assert server.wait() == 0
        eventually(lambda: server_pid(store) != server.pid)
        store.flush()
        assert status(path)["settings"]["retention"] == 3600
        assert store.stats().pinned_bytes == 128 * KIB
        assert [(event.stored, event.key) for event in events.take()] == [(True, key(2))]
        assert events.take() == []


def test_resize_option_resizes_the_running_store(path):
    with join(path, "8MiB") as first:
        fill(first, range(20))
        with join(path, "32MiB", resize=True) as second:
            assert second.largest_block_bytes == 4 * MIB
        assert readable(first, range(20)) == list(range(20))
        assert first.stats().capacity_bytes == 32 * MIB
