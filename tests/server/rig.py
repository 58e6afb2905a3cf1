"""Real servers and clients, each in a process of its own."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import kvflash
from kvflash.cli import fsck
from kvflash.client.control import join_server
from kvflash.server import sockets
from tests.support import eventually, python_command


def status(*paths):
    with join_server(paths) as store:
        return store.status()


def server_pid(client):
    return client._core.connector.link.server["pid"]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def is_served_by(path, pid):
    peer = sockets.connect([path])
    with peer or contextlib.nullcontext():
        return bool(peer) and sockets.credentials(peer)[0] == pid


@contextlib.contextmanager
def running(command, **options):
    """Its stdin and stdout are pipes of text. It is killed in the end."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def client_process(source, *arguments, **options):
    return running(python_command(source, *arguments), **options)


@contextlib.contextmanager
def serving(path, *arguments):
    command = [sys.executable, "-m", "kvflash", "serve", *map(os.fspath, (path, *arguments))]
    with running(command) as process:
        eventually(lambda: is_served_by(path, process.pid) or process.poll() is not None)
        yield process


def shared(paths, capacity=None, **options):
    return kvflash.open_sync(paths, capacity, shared=True, **options)


def descriptors(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


def quarantined(path):
    return sum(drive["quarantined_segments"] for drive in status(path)["drives"])


def is_stopped(pid):
    states = [task.read_text() for task in Path(f"/proc/{pid}/task").glob("*/stat")]
    return all(state.rpartition(")")[2].split()[0] == "T" for state in states)


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: is_stopped(pid))
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def kill_server(client, number=signal.SIGKILL):
    """Returns once the client has joined the next one."""
    link = client._core.connector.link
    os.kill(link.server["pid"], number)
    eventually(lambda: client._core.connector.link is not link)


def assert_clean(*paths):
    assert fsck.main(list(map(str, paths))) == 0
