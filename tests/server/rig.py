"""Real servers and clients, each in a process of its own."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from kvflash.server import sockets
from kvflash.server.control import join_server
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
