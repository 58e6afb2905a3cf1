"""Threads for an engine's jobs, which a hung drive may hold for good."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

logger = logging.getLogger("kvflash")

T = TypeVar("T")


class Workers(Executor):
    """A thread pool that can be left behind: Python's own joins its threads when Python exits."""

    def __init__(self, most: int, name: str, patience_s: float) -> None:
        self._most, self._name, self._patience_s = most, name, patience_s
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._threads = self._unfinished = 0
        self._closed = False
        self._progress_s = 0.0
        self._changed = threading.Condition()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if self._threads < min(self._unfinished + 1, self._most):
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._threads += 1
            self._unfinished += 1
            self._jobs.put((future, lambda: fn(*args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Waits for the jobs for as long as one of them ends every `patience_s`."""
        with self._changed:
            if not self._closed:
                self._closed, self._progress_s = True, time.monotonic()
                for _ in range(self._threads):
                    self._jobs.put(None)
            while wait and self._unfinished:
                if not self._changed.wait(self._progress_s + self._patience_s - time.monotonic()):
                    logger.error("kvflash: closing with %d jobs that do not end", self._unfinished)
                    return

    def _work(self) -> None:
        while job := self._jobs.get():
            _run(*job)
            del job  # It holds the engine's buffers.
            with self._changed:
                self._unfinished -= 1
                self._progress_s = time.monotonic()
                self._changed.notify_all()


def _run(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
