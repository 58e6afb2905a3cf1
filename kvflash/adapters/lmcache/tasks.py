"""One kind of LMCache's tasks: their numbers, their results, and the eventfd that tells of them."""

import itertools
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Generic, TypeVar

logger = logging.getLogger("kvflash")

Result = TypeVar("Result")


class Tasks(Generic[Result]):
    """Any thread may call. Every task gets a result, or LMCache would wait for it forever."""

    def __init__(self, kind: str, executor: Executor | None) -> None:
        """Without an executor, a task runs on the thread that submits it."""
        self.fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._kind = kind
        self._executor = executor
        self._numbers = itertools.count()
        self._results: dict[int, Result] = {}
        self._lock = threading.Lock()

    def submit(self, work: Callable[[], Result], failure: Result) -> int:
        number = next(self._numbers)
        if self._executor is None:
            self._run(number, work, failure)
        else:
            self._executor.submit(self._run, number, work, failure)
        return number

    def take(self, number: int) -> Result | None:
        with self._lock:
            return self._results.pop(number, None)

    def take_all(self) -> dict[int, Result]:
        with self._lock:
            results, self._results = self._results, {}
        return results

    def close(self) -> None:
        """No task may be running."""
        os.close(self.fd)

    def _run(self, number: int, work: Callable[[], Result], failure: Result) -> None:
        try:
            result = work()
        except Exception:
            logger.exception("kvflash: a %s task failed", self._kind)
            result = failure
        with self._lock:
            self._results[number] = result
        os.eventfd_write(self.fd, 1)
