"""Which callers have yet to be told that accepted blocks were lost."""

import asyncio
import contextvars
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvflash.core.errors import DriveError


class Losses(NamedTuple):
    """All that a store has lost since it was opened. Each part only grows."""

    causes: frozenset[str] = frozenset()
    """Each is a message, such as that a drive is out of service."""
    blocks: int = 0
    unsent_changes: int = 0
    """Deletions and keeps that did not reach a shared store's server."""

    def common(self, other: "Losses") -> "Losses":
        return Losses(self.causes & other.causes, *map(min, self[1:], other[1:]))

    def union(self, other: "Losses") -> "Losses":
        return Losses(self.causes | other.causes, *map(max, self[1:], other[1:]))

    def raise_beyond(self, known: "Losses") -> None:
        if causes := self.causes - known.causes:
            raise DriveError(min(causes))
        if self.blocks > known.blocks:
            raise DriveError(f"{self.blocks - known.blocks} blocks were lost to write errors")
        if (count := self.unsent_changes - known.unsent_changes) > 0:
            raise DriveError(f"{count} deletions or keeps did not reach the store's server")


@dataclass
class _Unflushed:
    """The puts of one task or thread since its last flush."""

    known: Losses
    """What had been lost before the first of them."""
    told_to_child: Losses | None = None
    """What a task that it started has been told since, as with `wait_for(store.flush())`."""
    child: "weakref.ref[Any] | None" = None


class LossReports:
    """Decides for which losses a flush raises. Any thread may call.

    It raises for a loss that nobody had been told of when it began. It also raises for one that
    came after a put of its own task or thread, or of the task that started it.
    """

    def __init__(self, current: Callable[[], Losses]) -> None:
        self._current = current
        self._reported = Losses()
        self._unflushed: weakref.WeakKeyDictionary[object, _Unflushed] = weakref.WeakKeyDictionary()
        # Where a task has put blocks and ended, as with `gather`, any other may flush for it.
        self._orphaned_loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()

    def note_put(self) -> None:
        if (caller := _caller()) not in self._unflushed:
            self._unflushed[caller] = _Unflushed(self._current())
            if isinstance(caller, asyncio.Task):
                caller.remove_done_callback(self._note_end)
                caller.add_done_callback(self._note_end)
            _last_to_put.set(weakref.ref(caller))

    def known(self) -> Losses:
        """The losses for which a flush that this caller begins now need not raise."""
        known = self._reported
        if own := self._unflushed.get(_caller()):
            child = own.child and own.child()
            is_told = child is None or (isinstance(child, asyncio.Task) and child.done())
            return known.common((is_told and own.told_to_child) or own.known)
        if parent := self._of_parent():
            return known.common(parent.told_to_child or parent.known)
        return known

    def note_flush(self, losses: Losses) -> None:
        before, self._reported = self._reported, self._reported.union(losses)
        loops, self._orphaned_loops = self._orphaned_loops, weakref.WeakSet()
        for loop in loops if self._reported != before else ():
            for task in asyncio.all_tasks(loop):
                self._unflushed.setdefault(task, _Unflushed(before))
        self._unflushed.pop(caller := _caller(), None)
        if parent := self._of_parent():
            parent.told_to_child, parent.child = losses, weakref.ref(caller)

    def note_close(self) -> None:
        """The last flush runs on another thread, on behalf of this caller."""
        self._reported = self.known()

    def _of_parent(self) -> _Unflushed | None:
        parent = (reference := _last_to_put.get(None)) and reference()
        return self._unflushed.get(parent) if parent else None

    def _note_end(self, task: "asyncio.Task[Any]") -> None:
        if self._unflushed.pop(task, None):
            self._orphaned_loops.add(task.get_loop())


_last_to_put: "contextvars.ContextVar[weakref.ref[Any]]" = contextvars.ContextVar("kvflash")


def _caller() -> object:
    try:
        return asyncio.current_task() or threading.current_thread()
    except RuntimeError:  # No event loop runs here.
        return threading.current_thread()
