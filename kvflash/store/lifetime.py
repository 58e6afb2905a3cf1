"""When a store may be used: until it is closed, and only in the process that opened it."""

import atexit
import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from kvflash.core.errors import Error, StoreClosedError

logger = logging.getLogger("kvflash")

_TICK_S = 0.25


class Lifetime:
    """Owns the thread that calls `tick` now and then, and `release` in the end.

    `tick` says whether I/O is under way. A call that closing must not cut short runs inside
    `with lifetime:`.
    """

    def __init__(
        self, tick: Callable[[], bool], release: Callable[[], None], patience_s: float
    ) -> None:
        self._tick = tick
        self._release = release
        self._patience_s = patience_s
        self._refusal: str | None = None
        self._calls: list[None] = []  # A counter that needs no lock.
        self._closing = threading.Event()
        self._closed: Future[None] = Future()
        _open.add(self)
        threading.Thread(target=self._run, name="kvflash-store", daemon=True).start()

    def check(self) -> None:
        if self._refusal:
            raise StoreClosedError(self._refusal)

    def __enter__(self) -> None:
        self._calls.append(None)
        if self._refusal:
            self._calls.pop()
            self.check()

    def __exit__(self, *exception: object) -> None:
        self._calls.pop()

    def close(self) -> Future[None]:
        """Refuses new calls at once. Only the first to close hears of a failure."""
        if self._refusal == _FORKED:
            self.check()
        if self._refusal is None:
            self._refusal = "the store is closed"
            self._closing.set()
            return self._closed
        quiet: Future[None] = Future()
        self._closed.add_done_callback(lambda _: quiet.set_result(None))
        return quiet

    def _run(self) -> None:
        while not self._closing.wait(_TICK_S):
            self._keep_house()
        # A call whose event loop has stopped would never end.
        give_up = time.monotonic() + self._patience_s
        while True:
            if self._keep_house():
                give_up = time.monotonic() + self._patience_s
            elif not self._calls or time.monotonic() >= give_up:
                break
            time.sleep(0.001)
        failure = None
        try:
            self._release()
        except Exception as error:
            failure = error
        _open.discard(self)
        del self._tick, self._release
        if failure:
            self._closed.set_exception(failure)
        else:
            self._closed.set_result(None)

    def _keep_house(self) -> bool:
        try:
            return self._tick()
        except Exception:
            logger.exception("kvflash: housekeeping failed")
            return False


_FORKED = "the store was opened before a fork, and only the parent can use it"
_open: set[Lifetime] = set()


@atexit.register
def _close_all() -> None:
    for lifetime in list(_open):
        lifetime._patience_s = 0
        with contextlib.suppress(Error):  # The drive's failure is in the log already.
            lifetime.close().result()


def _disown_all() -> None:
    for lifetime in _open:
        lifetime._refusal = _FORKED
    _inherited.extend(_open)  # Their native parts may hold locks, so they are never destroyed.
    _open.clear()


_inherited: list[Lifetime] = []
os.register_at_fork(after_in_child=_disown_all)
