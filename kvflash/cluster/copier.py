"""Keeps large copies off event loops, and off the thread that completes all futures."""

from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from kvflash.core.units import MIB
from kvflash.io.waiting import BLOCKING, Waiter

T = TypeVar("T")

_THREADS = 4
_LARGE_BYTES = MIB


class Copier:
    """Unlike `run_on_thread`, it has a fixed number of threads. Any thread may call it."""

    def __init__(self) -> None:
        self._threads = futures.ThreadPoolExecutor(_THREADS, "kvflash-copy")

    async def run(self, copy: Callable[[], T], nbytes: int, waiter: Waiter) -> T:
        """Even if cancelled, it ends only when `copy` no longer uses the caller's buffers."""
        if waiter is BLOCKING or nbytes < _LARGE_BYTES:
            return copy()
        try:
            job = self._threads.submit(copy)
        except RuntimeError:  # It is closed, or Python is exiting.
            return copy()
        try:
            await waiter.wait(job, None)
        finally:
            if not job.cancel():
                futures.wait([job])
        return job.result()

    def close(self) -> None:
        self._threads.shutdown(wait=False)
