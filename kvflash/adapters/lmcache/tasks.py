"""One kind of LMCache's tasks: their ids, their results, and the eventfd that signals them."""

import itertools
import logging
import os
import threading
from collections.abc import Coroutine
from typing import Any, Generic, TypeVar

from kvflash.adapters.backend import Jobs

logger = logging.getLogger("kvflash")

Result = TypeVar("Result")


class Tasks(Generic[Result]):
    """Any thread may call. Every task gets a result, or LMCache would wait for it forever."""

    def __init__(self, kind: str, jobs: Jobs) -> None:
        self.fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._kind = kind
        self._jobs = jobs
        self._closed = False
        self._ids = itertools.count()
        self._results: dict[int, Result] = {}
        self._lock = threading.Lock()

    def submit(self, job: Coroutine[Any, Any, Result], failure: Result) -> int:
        task_id = next(self._ids)
        self._jobs.start(self._run(task_id, job, failure))
        return task_id

    def take(self, task_id: int) -> Result | None:
        with self._lock:
            return self._results.pop(task_id, None)

    def take_all(self) -> dict[int, Result]:
        with self._lock:
            results, self._results = self._results, {}
        return results

    def close(self) -> None:
        with self._lock:
            self._closed = True
            os.close(self.fd)

    async def _run(self, task_id: int, job: Coroutine[Any, Any, Result], failure: Result) -> None:
        try:
            result = await job
        except Exception:
            logger.exception("kvflash: a %s task failed", self._kind)
            result = failure
        with self._lock:
            self._results[task_id] = result
            if not self._closed:  # A hung drive can hold a task until the fd is another file's.
                os.eventfd_write(self.fd, 1)
