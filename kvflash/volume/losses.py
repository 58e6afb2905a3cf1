"""Which callers have yet to be told that accepted blocks were lost."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple


class Losses(NamedTuple):
    """All that a store has lost since it was opened. Both parts only grow."""

    drives: frozenset[int] = frozenset()
    blocks: int = 0

    def common(self, other: "Losses") -> "Losses":
        return Losses(self.drives & other.drives, min(self.blocks, other.blocks))

    def union(self, other: "Losses") -> "Losses":
        return Losses(self.drives | other.drives, max(self.blocks, other.blocks))


class LossReports:
    """A flush raises for a loss that nobody had been told of when it began. It also raises for
    one that came after its own task or thread last put a block, whoever else has been told.

    Any thread may call.
    """

    def __init__(self, current: Callable[[], Losses]) -> None:
        self._current = current
        self._reported = Losses()
        self._before_put: weakref.WeakKeyDictionary[object, Losses] = weakref.WeakKeyDictionary()

    def note_put(self) -> None:
        if (caller := _caller()) not in self._before_put:
            self._before_put[caller] = self._current()

    def known(self) -> Losses:
        """The losses for which a flush that this caller begins now need not raise."""
        return self._reported.common(self._before_put.get(_caller(), self._reported))

    def note_flush(self, losses: Losses) -> None:
        self._reported = self._reported.union(losses)
        self._before_put.pop(_caller(), None)

    def note_close(self) -> None:
        """The last flush runs on another thread, on behalf of this caller."""
        self._reported = self.known()


def _caller() -> object:
    try:
        return asyncio.current_task() or threading.current_thread()
    except RuntimeError:  # No event loop runs here.
        return threading.current_thread()
