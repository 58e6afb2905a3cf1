"""Requests to an actor, with a deadline, and backoff from an actor that misses it."""

import asyncio
import logging
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray

from kvflash.core.loop_limit import time_left_s
from kvflash.io.waiting import BLOCKING, Waiter, run_blocking

logger = logging.getLogger("kvflash")

_MIN_BACKOFF_S, _MAX_BACKOFF_S = 0.5, 16.0
_PING_AFTER_S = 0.25


class Link:
    """Sends requests to one actor. Any thread may use it."""

    def __init__(self, label: str, actor: Any, deadline_s: float) -> None:
        self.label = label
        self.actor = actor
        self._deadline_s = deadline_s
        self._lock = threading.RLock()
        self._due_s: dict[Future[Any], float] = {}
        self._backoff_s = 0.0
        self._retry_at_s = 0.0
        self._warned = False
        self._probe: Future[Any] | None = None

    @property
    def is_silent(self) -> bool:
        """True from when a call that blocks an event loop gives up on the actor, until it answers.

        Further such calls do not wait for it meanwhile.
        """
        return self._probe is not None and not self._probe.done()

    @property
    def overdue(self) -> bool:
        """Whether an answer is past its deadline. Callers then stop filling Ray's queue."""
        with self._lock:
            oldest_s = next(iter(self._due_s.values()), None)
        if overdue := oldest_s is not None and oldest_s < time.monotonic():
            self._warn_once(f"has not answered in {self._deadline_s:g} s")
        return overdue

    @property
    def usable(self) -> bool:
        return time.monotonic() >= self._retry_at_s and not self.overdue

    def send(self, method: str, *arguments: Any, no_deadline: bool = False) -> "Request":
        """Calls a method of the actor without waiting. Ray has copied the arguments on return.

        `no_deadline` is for requests that wait for a drive. Those time out only if a ping does.
        """
        future: Future[Any]
        try:
            if not ray.is_initialized():  # A call would start a new cluster.
                raise ConnectionError("this process has left Ray")
            future = getattr(self.actor, method).remote(*arguments).future()
        except Exception as error:
            future = Future()
            future.set_exception(error.with_traceback(None))
        return Request(self, future, None if no_deadline else self.start_deadline(future))

    def start_deadline(self, future: Future[Any]) -> float:
        """Gives the time after which the link is `overdue`, unless the request is done by then."""
        with self._lock:
            self._due_s[future] = due_s = time.monotonic() + self._deadline_s
        future.add_done_callback(self._end_deadline)
        return due_s

    def note_silence(self) -> None:
        if not self.is_silent:
            self._probe = self.send("ping").future

    def note_answer(self) -> None:
        self._warned = False

    def note_error(self, error: BaseException) -> None:
        """An error comes at once and costs a caller little, so the next try is soon."""
        self._retry_at_s = max(self._retry_at_s, time.monotonic() + _MIN_BACKOFF_S)
        self._warn_once(f"cannot be used ({type(getattr(error, 'cause', None) or error).__name__})")

    def note_timeout(self) -> None:
        """Each try of a slow actor costs a caller the deadline, so the backoff doubles."""
        with self._lock:
            now_s = time.monotonic()
            if now_s >= self._retry_at_s:
                is_still_slow = now_s - self._retry_at_s < self._deadline_s + _MAX_BACKOFF_S
                doubled_s = min(2 * self._backoff_s, _MAX_BACKOFF_S) if is_still_slow else 0
                self._backoff_s = max(doubled_s, _MIN_BACKOFF_S)
                self._retry_at_s = now_s + self._backoff_s
        self._warn_once(f"has not answered in {self._deadline_s:g} s")

    def _warn_once(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("kvflash: %s %s; going on without it for now", self.label, problem)

    def _end_deadline(self, future: Future[Any]) -> None:
        with self._lock:
            del self._due_s[future]


@dataclass(frozen=True)
class Request:
    link: Link
    future: Future[Any]
    due_s: float | None

    async def answer(self, waiter: Waiter) -> Any:
        """The actor's answer, or None if it failed or is late."""
        due_in_s = None if self.due_s is None else max(0.0, self.due_s - time.monotonic())
        if (timeout_s := time_left_s(due_in_s)) is None:
            await self._wait_while_alive(waiter)
        elif time_left_s() is None or not self.link.is_silent:
            await waiter.wait(self.future, timeout_s)
        if not self.future.done():
            if timeout_s == due_in_s:
                self.link.note_timeout()
            else:  # The wait ended at the event loop's limit, before the actor's deadline.
                self.link.note_silence()
        elif error := self.future.exception():
            self.link.note_error(error)
        else:
            self.link.note_answer()
            return self.future.result()
        return None

    def blocking_answer(self) -> Any:
        return run_blocking(self.answer(BLOCKING))

    async def _wait_while_alive(self, waiter: Waiter) -> None:
        try:
            await waiter.wait(self.future, _PING_AFTER_S)
            while not self.future.done() and not self.link.overdue:
                if not await self.link.send("ping").answer(waiter):
                    break
                await waiter.wait(self.future, _PING_AFTER_S)
        except asyncio.CancelledError:
            # Without a deadline, cancelled puts to a frozen actor would pile up in Ray's memory.
            self.link.start_deadline(self.future)
            raise
