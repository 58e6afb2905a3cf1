"""A limit on what the calls that are running hold together, with a queue for the others."""

import collections
import contextlib
import functools
import itertools
import weakref

from kvflash import _native
from kvflash.io.waiting import Waiter

_Queue = collections.OrderedDict[_native.Completion, int]


class Semaphore:
    """Any thread may call.

    Each waiter has its own turns. Those of an event loop never end while that is blocked, as by a
    call that waits for a staged block, or once it has stopped.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._queues = weakref.WeakKeyDictionary[Waiter, _Queue]()

    async def take(self, call: _native.Call, waiter: Waiter, count: int = 1) -> None:
        """Holds that many until the call ends. One that wants more than the limit runs alone."""
        if (queue := self._queues.get(waiter)) is None:
            queue = self._queues.setdefault(waiter, _Queue())
        turn = _native.Completion()
        call.hold(_native.Deferred(functools.partial(self._pass_on, queue)))
        call.hold(_native.Deferred(functools.partial(queue.pop, turn, None)))
        queue[turn] = min(count, self._limit)
        if len(queue) == 1:
            return
        if len(queue) > self._limit or sum(each for _, each in self._head(queue)) > self._limit:
            self._pass_on(queue)
            await waiter.settle([turn], borrowed=False)

    def tick(self) -> None:
        """Ctrl-C may have kept a call from passing its own on."""
        for waiter in filter(None, [each() for each in self._queues.keyrefs()]):
            self._pass_on(self._queues[waiter])

    def _pass_on(self, queue: _Queue) -> None:
        left = self._limit
        for turn, count in self._head(queue) if queue else ():
            if (left := left - count) < 0:
                return
            turn.resolve(True)

    def _head(self, queue: _Queue) -> list[tuple[_native.Completion, int]]:
        """There is no lock, since a call that has become garbage may end at any point."""
        while True:
            with contextlib.suppress(RuntimeError):  # Another thread has changed the queue.
                return list(itertools.islice(queue.items(), self._limit))
