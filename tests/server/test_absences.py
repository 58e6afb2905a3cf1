"""Answers that must not look like success while a server, a client or a drive is away."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

import kvflash
from kvflash.cli.main import main
from kvflash.server import daemon
from tests.server.late_writes import SIZE, stopped_in_mid_write
from tests.server.rig import server_pid, shared, status, stopped
from tests.support import (
    block,
    eventually,
    fill,
    key,
    keys,
    log_file,
    needs_root,
    readable,
    unplugged,
)


def test_erasure_of_a_closed_store_names_the_drive_that_a_stopped_client_may_write_to(path):
    with contextlib.ExitStack() as stack:
        with shared(path, "16MiB", deadline_s=1):
            client = stack.enter_context(stopped_in_mid_write(path))
            eventually(lambda: not status(path)["clients"][1:])
        with kvflash.open_sync(path) as store:
            assert store.purge({"tenant": None}, erase=True).unreached == [str(path)]
            client.send_signal(signal.SIGCONT)
            eventually(lambda: not store.purge({"tenant": None}, erase=True).unreached)
            assert block(key(900_000), SIZE)[:64] not in log_file(path).read_bytes()


def test_first_listing_is_unfinished_while_the_server_is_stopped_and_then_goes_on(path):
    with shared(path, "8MiB") as other, shared(path, deadline_s=0.3) as store:
        fill(other, range(3))
        events = store.watch()
        with stopped(server_pid(store)):
            assert (events.take(), events.has_listed) == ([], False)
        eventually(store._core.connector.live)
        store._core.connector.deadline_s = 60
        assert {event.key for event in events.take()} == set(keys(3))
        assert (events.take(), events.has_listed) == ([], True)


def test_first_listing_waits_for_the_server_that_follows_a_killed_one(path):
    with shared(path, "8MiB", deadline_s=60) as store:
        fill(store, range(3))
        os.kill(server_pid(store), signal.SIGKILL)
        assert {event.key for event in store.watch().take()} == set(keys(3))


@pytest.mark.parametrize("removal", ["delete", "purge"])
def test_block_that_was_put_again_outlasts_its_kept_copy_on_a_returning_drive(tmp_path, removal):
    a, b, numbers = tmp_path / "a", tmp_path / "b", list(range(100))
    with kvflash.open_sync([a, b], "32MiB") as store:
        for number in numbers:
            store.put([key(number)], [b"old" * 20_000], labels={"old": str(number < 80)})
        store.keep(keys(100), "1h")
    with unplugged(b), kvflash.open_sync(a) as store:
        assert not all(store.sizes(keys(80)))
        store.delete(keys(80)) if removal == "delete" else store.purge({"old": "True"})
        fill(store, range(80))
    for _ in range(2):
        with kvflash.open_sync(a) as store:
            assert readable(store, range(80)) == numbers[:80]
            assert store.get(keys(80, 100)) == [b"old" * 20_000] * 20
            assert store.stats().pinned_bytes < 21 * 60 * 1024


def test_only_the_first_removal_of_a_dead_drive_warns_of_its_file(tmp_path, capsys):
    a, b, c = paths = [tmp_path / name for name in "abc"]
    kvflash.open_sync(paths, "12MiB").close()

    def warns(path):
        assert main(["drive", "remove", str(a), str(path)]) == 0
        return "could not be cleared" in capsys.readouterr().err

    assert (warns(b), warns(b)) == (False, False)
    with unplugged(c):
        assert (warns(c), warns(c)) == (True, False)


@needs_root
@pytest.mark.parametrize(("owner", "is_used"), [(0, True), (1234, False)])
def test_log_goes_into_no_folder_that_only_looks_like_ours(tmp_path, owner, is_used):
    """In this user namespace, our own user and every other one read as 65534."""
    as_nobody = ["unshare", "--user", "--map-user=65534", "--map-group=65534"]
    if subprocess.run([*as_nobody, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a user namespace here")
    (folder := tmp_path / "kvflash").mkdir()
    folder.chmod(0o777)
    os.chown(folder, owner, owner)
    program = f"import {daemon.__name__} as daemon; daemon._log_path('kv')"
    environment = os.environ | {"XDG_STATE_HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    subprocess.run([*as_nobody, sys.executable, "-c", program], env=environment, check=True)
    assert any(folder.iterdir()) == is_used


def test_keeps_of_blocks_that_are_still_to_be_put_outlast_changes(path):
    with shared(path, "8MiB") as store:
        store.keep(keys(4), "1h")
        store.keep(keys(1), 0)
        for capacity in ("12MiB", "16MiB"):
            assert main(["resize", str(path), capacity]) == 0
        fill(store, range(6))
        assert store.stats().pinned_bytes == 3 * SIZE
