"""When a store may be used: until it is closed, and only in the process that opened it."""

import atexit
import contextlib
import functools
import logging
import multiprocessing.util
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NoReturn

from kvflash import _native
from kvflash.core.errors import Error, StoreClosedError
from kvflash.io.waiting import BLOCKING, Waiter, Wakeup, run_blocking

logger = logging.getLogger("kvflash")

_TICK_S = 0.25
_HEAP_IDLE_S = 2.0
_CLOSER = "kvflash-exit"


class Lifetime:
    """Owns the thread that calls `tick` now and then, and `release` in the end."""

    def __init__(
        self, tick: Callable[[], None], release: Callable[[], None], timeout_s: float, subject: str
    ) -> None:
        self._subject = subject
        self._tick = tick
        self._release = release
        self._timeout_s = timeout_s
        self._calls = _native.Calls()
        self._forked = self._ended = self._reported = False
        self._wake = Wakeup()
        self._closers: deque[_native.Completion] = deque()
        self._failure: Exception | None = None

    def start(self) -> None:
        threading.Thread(target=self._run, name="kvflash-store", daemon=True).start()
        _open.add(self)
        _close_all_when_child_ends(os.getpid(), multiprocessing.parent_process())

    def check(self) -> None:
        if self._calls.closed:
            self._refuse()

    def call(self, latencies: _native.Latencies | None = None) -> _native.Scope:
        """For a `with` block that closing waits for, and whose end releases what it holds."""
        return self._calls.begin(latencies) or self._refuse()

    def begin_close(self) -> None:
        """Refuses new calls at once. The rest happens on the store's own thread."""
        if self._forked:
            self._refuse()
        self._calls.closed = True
        self._wake.set()

    async def close(self, waiter: Waiter) -> None:
        self.begin_close()
        was_reported = self._reported
        self._closers.append(ended := _native.Completion())
        if self._ended:
            self._wake_closers()
        await waiter.settle([ended], borrowed=False)
        self._reported = True
        if self._failure and not was_reported:
            raise self._failure

    def close_at_exit(self) -> None:
        self._timeout_s = 0
        with contextlib.suppress(Error):  # A drive's failure is in the log already.
            run_blocking(self.close(BLOCKING))

    def _refuse(self) -> NoReturn:
        if self._forked:
            raise StoreClosedError(
                f"the {self._subject} was opened before a fork, and only the parent can use it"
            )
        raise StoreClosedError(f"the {self._subject} is closed")

    def _run(self) -> None:
        while not self._calls.closed:
            if not self._wake.wait(_TICK_S):
                self._housekeeping()
        # A call whose event loop has stopped would never end.
        give_up = time.monotonic() + self._timeout_s
        while True:
            if self._housekeeping():
                give_up = time.monotonic() + self._timeout_s
            elif not len(self._calls) or time.monotonic() >= give_up:
                break
            time.sleep(0.001)
        try:
            self._release()
        except Exception as error:
            self._failure = error
        _native.trim_heap(0)
        _open.discard(self)
        del self._tick, self._release
        self._ended = True
        self._wake_closers()

    def _housekeeping(self) -> bool:
        """True while a call has I/O under way."""
        try:
            self._tick()
        except Exception:
            logger.exception("kvflash: housekeeping failed")
        _native.trim_heap(_HEAP_IDLE_S)
        # Finished I/O holds segments until its call goes on, which a stopped loop prevents.
        return self._calls.poll()

    def _wake_closers(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._closers.popleft().resolve(True)


_open: set[Lifetime] = set()


@atexit.register
def _close_all() -> None:
    for lifetime in list(_open):
        lifetime.close_at_exit()


@functools.cache
def _close_all_when_child_ends(pid: int, parent: object) -> None:
    """A forked child of `multiprocessing` ends with `os._exit`, which skips our `atexit` handler.

    The cache makes this run once in each process.
    """
    is_spawned = (
        "--multiprocessing-fork" in sys.orig_argv
        and multiprocessing.get_start_method(allow_none=True) == "spawn"
    )
    if parent is None or is_spawned:
        return
    if multiprocessing.util.is_exiting():
        _close_all_after_threads()
    else:
        multiprocessing.util.Finalize(None, _close_all_after_threads, exitpriority=-sys.maxsize)


def _close_all_after_threads() -> None:
    """The child's target has returned, but its threads may still use a store.

    The child waits for each thread that is not a daemon, so one more of those does the closing.
    """

    def others() -> list[threading.Thread]:
        waited_for = (each for each in threading.enumerate() if not each.daemon)
        return [each for each in waited_for if each.is_alive() and each.name != _CLOSER]

    def close() -> None:
        while threads := others():
            threads[0].join()
        _close_all()

    if others():
        threading.Thread(target=close, name=_CLOSER, daemon=False).start()
    else:  # Newer Pythons wait for the threads first, and for none that starts now.
        _close_all()


def _disown_all() -> None:
    for lifetime in _open:
        lifetime._forked = lifetime._calls.closed = True
    _inherited.extend(_open)  # Their native parts may hold locks, so they are never destroyed.
    _open.clear()


_inherited: list[Lifetime] = []
os.register_at_fork(after_in_child=_disown_all)
