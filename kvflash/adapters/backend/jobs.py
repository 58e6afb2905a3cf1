"""An engine's jobs: coroutines that wait for a store's futures, and so need no thread each."""

import concurrent.futures
import logging
import types
from collections.abc import Coroutine, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

logger = logging.getLogger("kvflash")

T = TypeVar("T")


@types.coroutine
def result_of(future: Future[T]) -> Generator[Future[T], None, T]:
    """How a job waits. It runs on no event loop, so it cannot await asyncio's objects."""
    if not future.done():
        yield future
    return future.result()


class Jobs:
    """A job starts on the caller's thread, and resumes on the thread that completes its future.

    That is the store's or the event feed's, so a job must never block. Any thread may call.
    """

    def __init__(self) -> None:
        self._running: set[Future[Any]] = set()

    def start(self, job: Coroutine[Any, Any, T]) -> Future[T]:
        done: Future[T] = Future()
        done.set_running_or_notify_cancel()

        def resume(_: object = None) -> None:
            try:
                job.send(None).add_done_callback(resume)
            except StopIteration as stop:
                done.set_result(stop.value)
            except Exception as error:
                done.set_exception(error)

        self._running.add(done)
        done.add_done_callback(self._running.discard)
        resume()
        return done

    def drain(self, timeout_s: float) -> None:
        """Waits for the jobs, but gives up if none ends for `timeout_s`, as on a hung drive."""
        while running := self._running.copy():
            if not concurrent.futures.wait(running, timeout_s, "FIRST_COMPLETED").done:
                logger.error("kvflash: closing with %d jobs that do not end", len(running))
                return
