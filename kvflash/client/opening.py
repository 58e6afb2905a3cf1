"""Opening a store of any kind without blocking an event loop."""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Protocol, TypeVar

from kvflash.client.api import StoreCore
from kvflash.io.waiting import start_thread


class _Closable(Protocol):
    async def close(self) -> None: ...


Core = TypeVar("Core", bound=StoreCore)
Opened = TypeVar("Opened", bound=_Closable)


class Opening(Coroutine[Any, Any, Opened]):
    """A coroutine, so that `asyncio.run` and `create_task` take it, and a context manager."""

    def __init__(self, coroutine: Coroutine[Any, Any, Opened]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, Any, Opened]:
        return self._coroutine.__await__()

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> Opened:
        self._store = await self._coroutine
        return self._store

    async def __aexit__(self, *exception: object) -> None:
        await self._store.close()


async def open_on_thread(make: Callable[[], Core], api: Callable[[Core], Opened]) -> Opened:
    opened = start_thread(make, "open", daemon=False)
    try:
        return api(await asyncio.wrap_future(opened))
    except asyncio.CancelledError:
        if not opened.cancel():
            opened.add_done_callback(lambda _: opened.exception() or opened.result().begin_close())
        raise
