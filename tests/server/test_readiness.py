"""What `kvflash serve` tells systemd, on a real notify socket."""

import contextlib
import socket
import subprocess
import sys

import pytest

from tests.server.rig import is_running, running, server_pid, serving, shared, status
from tests.support import PATIENCE_S, eventually

SERVE = [sys.executable, "-m", "kvflash", "serve"]


@pytest.fixture
def listen(monkeypatch):
    def bind(address):
        listener = held.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        listener.bind(address)
        listener.settimeout(PATIENCE_S)
        monkeypatch.setenv("NOTIFY_SOCKET", address.replace("\0", "@"))
        return listener

    with contextlib.ExitStack() as held:
        yield bind


@pytest.mark.parametrize("prefix", ["", "\0"], ids=["path", "abstract"])
def test_server_says_when_it_is_ready_and_when_it_stops(listen, path, prefix):
    systemd = listen(f"{prefix}{path.parent}/n")
    with running([*SERVE, path, "--capacity=8MiB"]) as server:
        assert systemd.recv(100) == b"READY=1"
        assert (path / "kvflash.log").exists()
        assert status(path)["pid"] == server.pid
        server.terminate()
        assert systemd.recv(100) == b"STOPPING=1"
        assert server.wait() == 0


def test_server_that_fails_or_that_an_engine_started_says_nothing(listen, path):
    systemd = listen(f"{path.parent}/n")
    assert subprocess.run([*SERVE, path, "--capacity=900TiB"], capture_output=True).returncode == 1
    with shared(path, "8MiB") as store:
        pid = server_pid(store)
    eventually(lambda: not is_running(pid))
    systemd.setblocking(False)
    with pytest.raises(BlockingIOError):
        systemd.recv(100)


def test_notify_socket_that_is_gone_does_not_stop_the_server(path, monkeypatch, capfd):
    monkeypatch.setenv("NOTIFY_SOCKET", f"{path.parent}/gone")
    with serving(path, "--capacity=8MiB") as server:
        assert status(path)["pid"] == server.pid
    assert "cannot send READY=1" in capfd.readouterr().err
