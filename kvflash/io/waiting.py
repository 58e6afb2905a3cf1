"""Waiting for native batches and for other threads, on an event loop or by blocking.

The store's calls are written once, as coroutines that wait only through a `Waiter`. With a
`BlockingWaiter` they never suspend, so `run_blocking` can run them without a loop.
"""

import asyncio
import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from kvflash import _native
from kvflash.io.descriptors import reserve_standard_streams

T = TypeVar("T")


class Waiter(Protocol):
    async def settle(self, batches: Sequence[_native.Pending], *, borrowed: bool = True) -> None:
        """Returns once the batches have settled.

        If the task is cancelled, so are they. Where they `borrowed` the caller's memory, it still
        waits for them, or the end of the call that holds them would block the loop to do so.
        """

    async def wait(self, future: Future[Any], timeout_s: float | None) -> None:
        """Returns when the future is done, or after that many seconds."""

    async def pause(self) -> None:
        """Lets a caller that must not be held up go on, before work that takes CPU time."""


class Wakeup:
    """Wakes one thread. `threading.Event` would do, but Ctrl-C can leave its lock held."""

    def __init__(self) -> None:
        self._signals: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        if self._signals.empty():
            self._signals.put(None)

    def wait(self, timeout_s: float) -> bool:
        """Whether `set` was called since the last wait."""
        try:
            self._signals.get(timeout=timeout_s)
        except queue.Empty:
            return False
        return True


def completion_of(future: Future[Any]) -> _native.Completion:
    done = _native.Completion()
    future.add_done_callback(lambda _: done.resolve(True))
    return done


async def succeeded(work: _native.Completion, waiter: Waiter) -> bool:
    await waiter.settle([work], borrowed=False)
    return not work.error


def start_thread(
    work: Callable[[], T], name: str, outcome: Future[T] | None = None, daemon: bool = True
) -> Future[T]:
    """Runs `work` on a thread of its own, unless its `outcome` is cancelled first.

    An executor would not do, since it refuses work once the main thread has ended.
    """
    done = outcome or Future[T]()

    def run() -> None:
        if done.set_running_or_notify_cancel():
            try:
                done.set_result(work())
            except BaseException as error:
                done.set_exception(error)

    threading.Thread(target=run, name=f"kvflash-{name}", daemon=daemon).start()
    return done


async def run_on_thread(work: Callable[[], T], waiter: Waiter) -> T:
    """The work goes on if the caller is cancelled."""
    await waiter.wait(done := start_thread(work, "labels"), None)
    return done.result()


def wait_for(batch: _native.Pending) -> None:
    while not batch.wait(0.1):  # In steps, so that Ctrl-C gets through.
        pass


def run_blocking(call: Coroutine[Any, Any, T]) -> T:
    try:
        call.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking call suspended")


class BlockingWaiter:
    """Blocks the calling thread, without the GIL. Any thread may use it."""

    async def settle(self, batches: Sequence[_native.Pending], *, borrowed: bool = True) -> None:
        for batch in batches:
            wait_for(batch)

    async def wait(self, future: Future[Any], timeout_s: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            future.exception(timeout_s)

    async def pause(self) -> None:
        pass


BLOCKING = BlockingWaiter()


class LoopWaiter:
    """Suspends a task of one event loop. An eventfd wakes the loop once for each batch."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        reserve_standard_streams()
        self._notifier = _native.Notifier()
        self._tokens = itertools.count()
        self._futures: dict[int, asyncio.Future[None]] = {}
        self._detached = False
        loop.add_reader(self._notifier.fileno(), self._wake)

    def detach(self) -> None:
        """Leaves the loop, as soon as nothing waits. Call it on the loop's thread."""
        self._detached = True
        if not self._futures:
            self.loop.remove_reader(self._notifier.fileno())

    async def settle(self, batches: Sequence[_native.Pending], *, borrowed: bool = True) -> None:
        try:
            for batch in reversed(batches):  # The last is the likeliest to be the only wake-up.
                await self._settle(batch)
        except asyncio.CancelledError:
            for batch in batches:
                batch.cancel()
            for batch in batches:
                while borrowed and not batch.settled:
                    with contextlib.suppress(asyncio.CancelledError):
                        await self._settle(batch)
            raise

    async def wait(self, future: Future[Any], timeout_s: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._settle(completion_of(future))

    async def pause(self) -> None:
        await asyncio.sleep(0)

    async def _settle(self, batch: _native.Pending) -> None:
        token = next(self._tokens)
        if not batch.notify(self._notifier, token):
            return
        if self._detached:
            self.loop.add_reader(self._notifier.fileno(), self._wake)
        future = self._futures[token] = self.loop.create_future()
        try:
            await future
        finally:
            del self._futures[token]
            if self._detached:
                self.detach()

    def _wake(self) -> None:
        for token in self._notifier.drain():
            future = self._futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)
