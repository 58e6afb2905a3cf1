"""Running a store's calls as futures, with one thread for all that are in flight."""

import heapq
import itertools
import select
import threading
import time
import types
from collections.abc import Coroutine, Generator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from kvflash import _native
from kvflash.io.descriptors import reserve_standard_streams
from kvflash.io.waiting import completion_of

T = TypeVar("T")

_JOIN_S = 0.1
_WAKE = 0  # The token that resumes no call.


class FutureWaiter:
    """A call runs on the caller's thread until its first wait, and then on the completion thread.

    Any thread may use it.
    """

    def __init__(self) -> None:
        self._tokens = itertools.count(_WAKE + 1)
        self._waiting: dict[int, tuple[Coroutine[Any, Any, Any], Future[Any]]] = {}
        self._timers: list[tuple[float, int, _native.Completion]] = []
        self._lock = threading.Lock()
        self._notifier: _native.Notifier | None = None
        self._thread: threading.Thread | None = None
        self._closed = False

    def submit(self, call: Coroutine[Any, Any, T]) -> Future[T]:
        """What the call raises before its first wait is raised here."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()  # I/O that has begun cannot be taken back.
        try:
            self._resume(call, future)
        except BaseException:
            call.close()
            raise
        return future

    def close(self) -> None:
        """The thread ends with the last call. A hung drive may keep one, and is not waited for."""
        self._closed = True
        self._wake()
        thread = self._thread
        if thread and thread is not threading.current_thread():
            thread.join(_JOIN_S)

    async def settle(self, batches: Sequence[_native.Pending], *, borrowed: bool = True) -> None:
        for batch in reversed(batches):
            if not batch.settled:
                await _suspend(batch)

    async def wait(self, future: Future[Any], timeout_s: float | None) -> None:
        done = completion_of(future)
        if timeout_s is not None and not done.settled:
            with _native.Locked(self._lock):
                heapq.heappush(self._timers, (time.monotonic() + timeout_s, id(done), done))
            self._wake()
        await self.settle([done])

    async def pause(self) -> None:
        await _suspend(None)

    def _resume(self, call: Coroutine[Any, Any, T], future: Future[T]) -> None:
        try:
            batch = call.send(None)
        except StopIteration as stop:
            future.set_result(stop.value)
            return
        with _native.Locked(self._lock):
            if self._notifier is None:
                reserve_standard_streams()
                notifier = _native.Notifier()
                self._thread = threading.Thread(
                    target=self._run, args=(notifier,), name="kvflash-futures", daemon=True
                )
                self._thread.start()
                self._notifier = notifier
            self._waiting[token := next(self._tokens)] = call, future
            if batch is None or not batch.notify(self._notifier, token):
                self._notifier.post(token)

    def _wake(self) -> None:
        if notifier := self._notifier:
            notifier.post(_WAKE)

    def _run(self, notifier: _native.Notifier) -> None:
        poller = select.poll()
        poller.register(notifier.fileno(), select.POLLIN)
        while True:
            with self._lock:
                if self._closed and not self._waiting:
                    self._notifier = None
                    return
                while self._timers and self._timers[0][0] <= time.monotonic():
                    heapq.heappop(self._timers)[2].resolve(True)
                left_s = self._timers[0][0] - time.monotonic() if self._timers else None
            poller.poll(left_s and max(0.0, 1000 * left_s))
            for token in notifier.drain():
                self._resume_waiting(token)

    def _resume_waiting(self, token: int) -> None:
        if waiting := self._waiting.get(token):
            try:
                self._resume(*waiting)
            except BaseException as error:
                waiting[1].set_exception(error)
            del self._waiting[token]


@types.coroutine
def _suspend(until: _native.Pending | None) -> Generator[_native.Pending | None, None, None]:
    yield until
