"""Requests to an actor, with a deadline, and the memory of which actors have missed theirs."""

import asyncio
import logging
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray

from kvflash.io.waiting import Waiter

logger = logging.getLogger("kvflash")

_LEAST_REST_S, _MOST_REST_S = 0.5, 16.0
_PING_AFTER_S = 0.25


class Link:
    """The way to one actor. Any thread may use it."""

    def __init__(self, label: str, actor: Any, deadline_s: float) -> None:
        self.label = label
        self.actor = actor
        self._deadline_s = deadline_s
        self._lock = threading.RLock()
        self._due_s: dict[Future[Any], float] = {}
        self._rest_s = 0.0
        self._rests_until_s = 0.0
        self._reported = False

    @property
    def stuck(self) -> bool:
        """An answer is overdue. Nothing more is sent then, which bounds Ray's queue."""
        with self._lock:
            oldest_s = next(iter(self._due_s.values()), None)
        if stuck := oldest_s is not None and oldest_s < time.monotonic():
            self._report(f"has not answered in {self._deadline_s:g} s")
        return stuck

    @property
    def usable(self) -> bool:
        return time.monotonic() >= self._rests_until_s and not self.stuck

    def send(self, method: str, *arguments: Any, patient: bool = False) -> "Request":
        """Ray has copied the arguments when this returns.

        A `patient` request waits for a drive, and may take as long as the actor answers others.
        """
        future: Future[Any]
        try:
            if not ray.is_initialized():  # A call would start a new cluster.
                raise ConnectionError("this process has left Ray")
            future = getattr(self.actor, method).remote(*arguments).future()
        except Exception as error:
            future = Future()
            future.set_exception(error.with_traceback(None))
        return Request(self, future, None if patient else self.watch(future))

    def watch(self, future: Future[Any]) -> float:
        """Gives the time from which the link is stuck, unless the answer has come."""
        with self._lock:
            self._due_s[future] = due_s = time.monotonic() + self._deadline_s
        future.add_done_callback(self._settle)
        return due_s

    def note_answer(self) -> None:
        self._reported = False

    def note_error(self, error: BaseException) -> None:
        """An error comes at once and costs a caller little, so the next try is soon."""
        self._rests_until_s = max(self._rests_until_s, time.monotonic() + _LEAST_REST_S)
        self._report(f"cannot be used ({type(getattr(error, 'cause', None) or error).__name__})")

    def note_timeout(self) -> None:
        """Each try of a slow actor costs a caller the deadline, so tries get rarer."""
        with self._lock:
            now_s = time.monotonic()
            if now_s >= self._rests_until_s:
                again = now_s - self._rests_until_s < self._deadline_s + _MOST_REST_S
                self._rest_s = min(max(2 * self._rest_s * again, _LEAST_REST_S), _MOST_REST_S)
                self._rests_until_s = now_s + self._rest_s
        self._report(f"has not answered in {self._deadline_s:g} s")

    def _report(self, trouble: str) -> None:
        if not self._reported:
            self._reported = True
            logger.warning("kvflash: %s %s; going on without it for now", self.label, trouble)

    def _settle(self, future: Future[Any]) -> None:
        with self._lock:
            del self._due_s[future]


@dataclass(frozen=True)
class Request:
    link: Link
    future: Future[Any]
    due_s: float | None

    async def answer(self, waiter: Waiter) -> Any:
        """The actor's answer, or None if it failed or is late."""
        if self.due_s is not None:
            await waiter.wait(self.future, max(0.0, self.due_s - time.monotonic()))
        else:
            await self._wait_while_alive(waiter)
        if not self.future.done():
            self.link.note_timeout()
        elif error := self.future.exception():
            self.link.note_error(error)
        else:
            self.link.note_answer()
            return self.future.result()
        return None

    async def _wait_while_alive(self, waiter: Waiter) -> None:
        try:
            await waiter.wait(self.future, _PING_AFTER_S)
            while not self.future.done() and not self.link.stuck:
                if not await self.link.send("ping").answer(waiter):
                    break
                await waiter.wait(self.future, _PING_AFTER_S)
        except asyncio.CancelledError:
            self.link.watch(self.future)  # Or cancelled puts would pile up in Ray's memory.
            raise
