"""Closed standard streams, and a state folder that can take no log."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

import kvflash
from tests.server.rig import is_served_by, running, shared
from tests.support import KIB, eventually, fill, mounted, readable, run_python


def streams(pid):
    return [os.readlink(f"/proc/{pid}/fd/{fd}") for fd in range(3)]


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("closed", [(0, 1, 2), (2,)])
def test_no_descriptor_of_a_store_takes_a_closed_streams_place(path, is_shared, closed):
    source = f"""
        for fd in {closed}:
            os.close(fd)
        with kvflash.open_sync(sys.argv[1], "16MiB", shared={is_shared}) as store:
            assert store.submit_put([key(0)], [block(key(0), 64 * KIB)]).result()
            for fd in {closed}:
                assert os.readlink(f"/proc/self/fd/{{fd}}") == os.devnull
                os.write(fd, bytes(4096))
    """
    run_python(source, path)
    with kvflash.open_sync(path) as store:
        assert len(readable(store, [0])) == 1


def test_client_that_closes_its_streams_later_reconnects_on_other_descriptors(path):
    source = """
        from tests.server.rig import kill_server, shared
        with shared(sys.argv[1], "16MiB") as store:
            fill(store, [0])
            os.closerange(0, 3)
            kill_server(store)
            eventually(lambda: key(0) in store)
            assert {os.readlink(f"/proc/self/fd/{fd}") for fd in range(3)} == {os.devnull}
    """
    run_python(source, path)


def test_commands_run_with_closed_streams(path):
    command = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", sys.executable, "-m", "kvflash"]
    with running([*command, "serve", path, "--capacity", "16MiB"]) as server:
        eventually(lambda: is_served_by(path, server.pid))
        assert streams(server.pid) == [os.devnull] * 3
        assert subprocess.run([*command, "stat", path]).returncode == 0


@pytest.mark.parametrize("lacking", ["inodes", "space"])
@pytest.mark.parametrize("has_fallback", [True, False])
def test_full_state_folder_moves_the_log(tmp_path, path, monkeypatch, lacking, has_fallback):
    limits = "size=64k,nr_inodes=2" if lacking == "inodes" else "size=64k"
    with mounted(tmp_path / "state", "-t", "tmpfs", "-o", limits, "none") as state:
        (state / "kvflash").mkdir()
        with contextlib.suppress(OSError):
            (state / "filler").write_bytes(bytes(64 * KIB))
        monkeypatch.setenv("XDG_STATE_HOME", str(state))
        monkeypatch.setenv("TMPDIR", str(tmp_path if has_fallback else state))
        with shared(path, "16MiB") as store:
            fill(store, range(2))
            command = [sys.executable, "-m", "kvflash", "stat", path, "--json"]
            log = json.loads(subprocess.check_output(command))["server"]["log"]
    assert log.startswith(f"{tmp_path}/kvflash-" if has_fallback else os.devnull)
