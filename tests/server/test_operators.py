"""A shared store whose clients and operators have partial or outdated ideas of it."""

import contextlib
import os
import resource
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kvflash
from kvflash.cli.main import main
from kvflash.client.shared.link import UnavailableError
from kvflash.io.waiting import BLOCKING, run_blocking
from kvflash.server.protocol import Op
from tests.server.rig import (
    client_process,
    is_running,
    server_pid,
    serving,
    shared,
    status,
    stopped,
)
from tests.support import KIB, MIB, eventually, fill, key, keys, readable

COUNT = 100
ALL = list(range(COUNT))
# It pins some blocks. For each line on its stdin, it waits for a server and describes the store.
ENGINE = """
    with kvflash.open_sync(sys.argv[1], shared=True) as store, store.pin(keys(int(sys.argv[2]))):
        print(len(store), flush=True)
        for _ in sys.stdin:
            eventually(lambda: readable(store, range(100)))
            stats = store.stats()
            print(stats.drives, stats.capacity_bytes >> 20, stats.blocks, flush=True)
"""


@pytest.fixture
def drives(tmp_path):
    """Two drives with blocks on both, and a free path."""
    a, b, c = (tmp_path / name for name in "abc")
    with kvflash.open_sync([a, b], "32MiB") as store:
        fill(store, ALL)
    return a, b, c


def command(*arguments):
    return main(list(map(str, arguments)))


@contextlib.contextmanager
def engine_on(path, pinned=0):
    with client_process(ENGINE, path, pinned) as engine:
        engine.stdout.readline()
        yield engine


def view_of(engine):
    print(file=engine.stdin, flush=True)
    return list(map(int, engine.stdout.readline().split()))


def test_clients_that_each_name_one_path_get_one_server_with_all_drives(drives):
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(shared, drives[:2])
    with one, other:
        assert server_pid(one) == server_pid(other)
        assert readable(one, ALL) == readable(other, ALL) == ALL


def test_path_of_a_drive_that_was_away_at_the_start_leads_to_the_server(drives):
    a, b, c = drives
    b.rename(c)
    with shared(a) as one:
        assert not b.exists()
        c.rename(b)
        with shared(b) as other:
            assert server_pid(other) == server_pid(one)


@pytest.mark.parametrize(
    ("lines", "view"),
    [
        (["drive add a c --capacity 48MiB"], [3, 48, COUNT]),
        (["drive remove b a"], [1, 32, COUNT]),
        (["drive add a c", "drive remove c --drive a --drive b"], [1, 32, COUNT]),
    ],
)
def test_client_that_missed_changes_starts_a_server_on_the_store_as_it_is(drives, lines, view):
    a, b, c = drives
    with engine_on(a) as engine:
        pid = status(a)["pid"]
        with stopped(engine.pid):
            for line in lines:
                assert command(*({"a": a, "b": b, "c": c}.get(w, w) for w in line.split())) == 0
            eventually(lambda: not is_running(pid))
        assert view_of(engine) == view


def test_client_does_not_join_another_store_at_a_path_that_was_removed(drives):
    a, b, _ = drives
    with engine_on(a) as engine, contextlib.ExitStack() as stack:
        with stopped(engine.pid):
            assert command("drive", "remove", b, a) == 0
            fill(stack.enter_context(shared(a, "8MiB")), [0])
        assert view_of(engine) == [1, 32, COUNT]


def test_clients_that_resize_together_all_get_the_new_capacity(path):
    barrier = threading.Barrier(6)

    def join(capacity):
        barrier.wait()
        with shared(path, capacity, resize=True) as store:
            return store.stats().capacity_bytes

    with shared(path, "8MiB"), ThreadPoolExecutor(6) as pool:
        for capacity in (12 * MIB, 16 * MIB):
            assert list(pool.map(join, [capacity] * 6)) == [capacity] * 6


def test_serve_that_is_refused_leaves_the_running_server_alone(drives, tmp_path):
    a, b, c = drives
    kvflash.open_sync(other := tmp_path / "other", "1MiB").close()
    assert command("drive", "add", a, c) == command("drive", "remove", a, c) == 0
    with shared(a), shared(other):
        before = [status(each)["open_id"] for each in (a, other)]
        for arguments, cause in [
            ([a, "--capacity=64MiB"], "--resize"),
            ([a, "--capacity=1PiB", "--resize"], "free"),
            ([a, b, c], "drive add"),
            ([a, other], "different stores"),
        ]:
            line = [sys.executable, "-m", "kvflash", "serve", *arguments]
            done = subprocess.run(line, capture_output=True, text=True, timeout=30)
            assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
            assert [status(each)["open_id"] for each in (a, other)] == before


def test_serve_with_one_path_and_a_smaller_capacity_keeps_all_drives_and_pins(drives):
    a, _, _ = drives
    with shared(a) as store, store.pin(keys(8)):
        fill(store, range(COUNT, 600))
        with serving(a, "--capacity=12MiB", "--resize") as server:
            eventually(lambda: server_pid(store) == server.pid)
            assert (store.stats().drives, store.stats().capacity_bytes) == (2, 12 * MIB)
            assert readable(store, range(8)) == list(range(8))


@pytest.mark.parametrize("line", ["drive add a c", "drive remove a b", "resize a 12MiB"])
def test_pins_and_leases_outlast_a_change_and_end_when_they_are_released(drives, line):
    a, b, c = drives
    with shared(a) as store:
        lease = store.submit_lease(keys(40, 48)).result()
        with store.pin(keys(8)):
            fill(store, range(COUNT, 900))
            assert command(*({"a": a, "b": b, "c": c}.get(w, w) for w in line.split())) == 0
            held = [*range(8), *range(40, 48)]
            assert readable(store, held) == held
        lease.release()
        assert store.stats().pinned_bytes == 0


def test_pins_hold_after_a_change_until_their_client_is_back_or_overdue(drives):
    a, _, _ = drives
    with shared(a, deadline_s=4) as store, engine_on(a, pinned=8) as engine, stopped(engine.pid):
        assert command("resize", a, "12MiB") == 0
        fill(store, range(COUNT, 400))
        assert readable(store, range(COUNT)) == list(range(8))
        eventually(lambda: store.stats().pinned_bytes == 0)


def test_change_that_cannot_keep_the_pins_is_refused_without_closing_the_store(drives, capsys):
    a, _, _ = drives
    with shared(a) as store, store.pin(keys(COUNT)):
        assert store.stats().pinned_bytes == COUNT * 64 * KIB
        before = status(a)["open_id"]
        assert command("resize", a, "4MiB") == 1
        assert "pin" in capsys.readouterr().err
        assert (status(a)["open_id"], readable(store, ALL)) == (before, ALL)


def test_server_frees_the_memory_of_the_store_that_a_change_has_closed(path):
    with shared(path, "400MiB") as store:
        for start in range(0, 60_000, 2000):
            store.put(keys(start, start + 2000), [b"x"] * 2000)
        sizes = []
        for capacity in range(401, 407):
            assert command("resize", path, f"{capacity}MiB") == 0
            len(store)
            sizes.append(int(Path(f"/proc/{server_pid(store)}/statm").read_text().split()[1]))
        assert (min(sizes[-2:]) - sizes[0]) * os.sysconf("SC_PAGE_SIZE") < 16 * MIB


def test_server_without_descriptors_rests_says_so_and_recovers(path):
    with shared(path, "8MiB") as store, ThreadPoolExecutor(1) as pool:
        pid, log = server_pid(store), Path(status(path)["log"])
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        joining = pool.submit(shared, path)
        eventually(lambda: "cannot take new clients" in log.read_text())
        eventually(lambda: Path(f"/proc/{pid}/stat").read_text().split()[2] == "S")
        time.sleep(0.6)
        assert log.read_text().count("Too many open files") == 1
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        with joining.result() as other:
            fill(other, [0])
            assert key(0) in store


def test_client_knows_at_once_that_a_stopped_server_is_away_and_when_it_is_back(path):
    with shared(path, "8MiB", deadline_s=60) as store:
        connector = store._core.connector
        with stopped(server_pid(store)):
            assert not connector.is_away()
            with pytest.raises(UnavailableError):
                run_blocking(connector.ask(Op.QUOTAS, b"", BLOCKING, timeout_s=1))
            eventually(connector.is_away)
            assert connector.live()
        eventually(lambda: not connector.is_away())
