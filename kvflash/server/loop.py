"""Two shortcuts around the event loop, whose every turn costs more than a lookup does."""

import asyncio
import selectors
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from kvflash import _native


class AnsweringSelector(selectors.EpollSelector):
    """While the loop has nothing to do, its responder answers lookups natively."""

    responder: _native.Responder | None = None

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if self.responder and timeout:
            self.responder.answer_lookups(self.fileno(), timeout)
            timeout = 0
        return super().select(timeout)


class EagerCall:
    """Runs a coroutine as a task would, but `resume` runs it at once and not at the next turn.

    It may await futures, and `suspend()`. There is no current task inside it.
    """

    def __init__(
        self, call: Coroutine[Any, Any, None], done: Callable[[BaseException | None], None]
    ) -> None:
        self._call = call
        self._done = done
        self._has_ended = False

    def resume(self, _: object = None) -> None:
        self._step(self._call.send, None)

    def cancel(self) -> None:
        self._step(self._call.throw, asyncio.CancelledError())

    def _step(self, advance: Callable[[Any], Any], value: object) -> None:
        if self._has_ended:  # It was cancelled while it awaited a future.
            return
        try:
            awaited = advance(value)
        except StopIteration:
            failure = None
        except (Exception, asyncio.CancelledError) as error:
            failure = error
        else:
            if awaited:
                awaited.add_done_callback(self.resume)
            return
        self._has_ended = True
        self._done(failure)


@types.coroutine
def suspend() -> Generator[None, None, None]:
    """Until `EagerCall.resume`."""
    yield
