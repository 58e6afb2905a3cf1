"""The public faces of a cluster: `Client` for asyncio, `SyncClient` for threads.

They have the calls of `Store` and `SyncStore`. docs/cluster.md says where they differ.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Self

from kvflash.adapters.ray.control import check_name
from kvflash.adapters.ray.links import block, suspend
from kvflash.adapters.ray.session import Keys, Session
from kvflash.core.buffers import Block
from kvflash.core.stats import PutStatus, Stats
from kvflash.core.units import parse_size
from kvflash.io.waiting import run_blocking
from kvflash.store.opening import Opening
from kvflash.store.options import parse_deadline


def connect(
    name: str = "kvflash", *, deadline_s: float = 2, staging: int | str = "256MiB"
) -> "Opening[Client]":
    """A client of the stores that `start` made. Await the result, or use it in `async with`."""
    return Opening(_connect_on_thread(_session_maker(name, deadline_s, staging)))


def connect_sync(
    name: str = "kvflash", *, deadline_s: float = 2, staging: int | str = "256MiB"
) -> "SyncClient":
    """The same as `connect`, for code without an event loop."""
    return SyncClient(_session_maker(name, deadline_s, staging)())


class _Front:
    """The calls that are not awaited. Any thread may make them."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def __len__(self) -> int:
        return self._session.count()

    def __bool__(self) -> bool:
        return True  # Or `if store:` would skip an empty one.

    def __contains__(self, key: bytes) -> bool:
        return self._session.contains(key)

    def put_nowait(self, keys: Keys, blocks: Iterable[Block], start: int = 0) -> list[PutStatus]:
        """Copies on this thread and sends from another; what does not fit staging is dropped."""
        return self._session.put_nowait(keys, blocks, start)

    def sizes(self, keys: Keys) -> list[int | None]:
        """The bytes of each block, or None if no node that answers has it."""
        return self._session.sizes(keys)

    def touch(self, keys: Keys) -> None:
        """Marks the blocks as used, wherever they are. It does not wait."""
        self._session.touch(keys)

    def pin(self, keys: Keys) -> AbstractContextManager[None]:
        """Keeps the blocks from eviction on every node, for as long as this client lives."""
        return self._session.pin(keys)

    def stats(self) -> Stats:
        """Of this node's store. Works on a closed client too."""
        return self._session.stats()


class Client(_Front):
    """A client for asyncio. `connect` makes one."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def put(self, keys: Keys, blocks: Iterable[Block], start: int = 0) -> list[PutStatus]:
        """Stores on this node those blocks of `keys[start:]` that no node has."""
        return await self._session.put(keys, blocks, start, suspend)

    async def match(self, keys: Keys) -> int:
        """How many leading keys are present, on any nodes."""
        return await self._session.match(keys, suspend)

    async def locate(self, keys: Keys) -> dict[str, int]:
        """How many blocks of the longest stored prefix each Ray node holds, the most first."""
        return await self._session.locate(keys, suspend)

    async def get(self, keys: Keys) -> list[memoryview | None]:
        """Each block, in memory that the caller now owns, or None."""
        return await self._session.get(keys, suspend)

    async def get_prefix(self, keys: Keys) -> list[memoryview]:
        """The blocks of the longest leading run that reads back whole."""
        return await self._session.get_prefix(keys, suspend)

    async def get_into(self, keys: Keys, buffers: Iterable[Block]) -> list[bool]:
        """Reads into buffers of the blocks' sizes."""
        return await self._session.get_into(keys, buffers, suspend)

    async def delete(self, keys: Keys) -> list[str]:
        """Removes the blocks durably, and gives the ids of the nodes that may still have them."""
        return await self._session.delete(keys, suspend)

    async def flush(self) -> None:
        """Makes this client's earlier puts durable, or raises `DriveError`."""
        await self._session.flush(suspend)

    async def close(self) -> None:
        """Flushes, and leaves the stores running. Closing again does nothing."""
        await asyncio.shield(asyncio.to_thread(self._session.close))


class SyncClient(_Front):
    """The calls of `Client`, blocking. `connect_sync` makes one. Any thread may call it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def put(self, keys: Keys, blocks: Iterable[Block], start: int = 0) -> list[PutStatus]:
        return run_blocking(self._session.put(keys, blocks, start, block))

    def match(self, keys: Keys) -> int:
        return run_blocking(self._session.match(keys, block))

    def locate(self, keys: Keys) -> dict[str, int]:
        return run_blocking(self._session.locate(keys, block))

    def get(self, keys: Keys) -> list[memoryview | None]:
        return run_blocking(self._session.get(keys, block))

    def get_prefix(self, keys: Keys) -> list[memoryview]:
        return run_blocking(self._session.get_prefix(keys, block))

    def get_into(self, keys: Keys, buffers: Iterable[Block]) -> list[bool]:
        return run_blocking(self._session.get_into(keys, buffers, block))

    def delete(self, keys: Keys) -> list[str]:
        return run_blocking(self._session.delete(keys, block))

    def flush(self) -> None:
        run_blocking(self._session.flush(block))

    def close(self) -> None:
        self._session.close()


async def _connect_on_thread(make_session: Callable[[], Session]) -> Client:
    loop = asyncio.get_running_loop()
    made = loop.run_in_executor(None, make_session)
    try:
        return Client(await asyncio.shield(made))
    except asyncio.CancelledError:
        made.add_done_callback(
            lambda _: made.exception() or loop.run_in_executor(None, made.result().close)
        )
        raise


def _session_maker(name: str, deadline_s: float, staging: int | str) -> Callable[[], Session]:
    check_name(name)
    deadline_s = parse_deadline(deadline_s)
    return partial(Session, name, deadline_s, parse_size(staging, "staging"))
