"""Runs a function in a new process, which never outlives the call."""

import multiprocessing
import multiprocessing.forkserver
import os
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

T = TypeVar("T")
Tick = Callable[[], object]


def preload(modules: list[str]) -> None:
    """Starts the process that the others are forked from. All it does is import `modules`."""
    multiprocessing.set_forkserver_preload(modules)
    _start_server()


def _start_server() -> None:
    # The fork server runs with `python -c`, which would import from the working directory.
    safe_path = os.environ.get("PYTHONSAFEPATH", "")
    os.environ["PYTHONSAFEPATH"] = "1"
    # Its children inherit this, so that Ctrl-C reaches only the parent, which ends them.
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        signal.signal(signal.SIGINT, before)
        os.environ["PYTHONSAFEPATH"] = safe_path  # Empty is the same as unset.


def in_new_process(work: Callable[[Tick], T], tick: Tick) -> T:
    """Returns or raises what `work` does. It gets a callback that calls `tick` here."""
    _start_server()
    context = multiprocessing.get_context("forkserver")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run_in_child, args=(work, sender))
    with receiver:
        with sender:
            process.start()
        try:
            while (message := receiver.recv()) is None:
                tick()
        except EOFError:
            process.join()
            raise ChildProcessError(
                f"the measuring process died with status {process.exitcode}; is memory short?"
            ) from None
        finally:
            process.kill()
            process.join()
    if isinstance(message, Exception):
        raise message
    result: T = message[0]
    return result


def _run_in_child(work: Callable[[Tick], Any], sender: Connection) -> None:
    try:
        if not _parent_is_alive():
            return
        message: object = (work(lambda: sender.send(None)),)
    except Exception as error:
        error.add_note(traceback.format_exc())
        message = error
    if _parent_is_alive():
        sender.send(message)


def _parent_is_alive() -> bool:
    parent = multiprocessing.parent_process()
    return parent is not None and parent.is_alive()
