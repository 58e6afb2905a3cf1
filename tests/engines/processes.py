"""Engines in processes of their own, and faults of the server that they share."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
from concurrent.futures import ProcessPoolExecutor

from tests.server.rig import status

_EXIT_TIMEOUT_S = 10
_engine = None


def _make(kind, arguments, keywords):
    global _engine
    _engine = kind(*arguments, **keywords)
    return os.getpid()


def _call(function, arguments):
    return function(_engine, *arguments)


class EngineProcess:
    """It is forked from a process that has imported `kind`, since that takes many seconds."""

    def __init__(self, kind, *arguments, **keywords):
        context = multiprocessing.get_context("forkserver")
        package = kind.__module__.rpartition(".")[0]
        context.set_forkserver_preload([f"{package}.conftest", kind.__module__])
        self._pool = ProcessPoolExecutor(1, context)
        self._pid = self._pool.submit(os.getpid).result(120)
        self._made = self._pool.submit(_make, kind, arguments, keywords)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        """Lets the process exit, so that kvflash closes its store and the store's server ends."""
        children = [each for each in multiprocessing.active_children() if each.pid == self._pid]
        self._pool.shutdown(wait=False, cancel_futures=True)
        for child in children:
            if not multiprocessing.connection.wait([child.sentinel], _EXIT_TIMEOUT_S):
                self.kill()

    def submit(self, function, *arguments):
        """Calls `function(engine, *arguments)` there."""
        self._made.result(120)
        return self._pool.submit(_call, function, arguments)

    def run(self, function, *arguments):
        return self.submit(function, *arguments).result(120)

    def kill(self):
        if pid := self._pid:
            self._pid = None
            os.kill(pid, signal.SIGKILL)
            self._pool.shutdown()


@contextlib.contextmanager
def stopped_server(path):
    os.kill(pid := status(path)["pid"], signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def kill_server(path):
    os.kill(status(path)["pid"], signal.SIGKILL)
