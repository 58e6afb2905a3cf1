"""A client's direct connection to its own node's store."""

import contextlib
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import ray

from kvflash.client.shared.link import UnavailableError
from kvflash.client.shared.store import SharedStore
from kvflash.cluster.cluster_view import ClusterView
from kvflash.cluster.links import Request
from kvflash.cluster.node import StoreInfo
from kvflash.core.errors import DriveError, Error, StoreClosedError
from kvflash.io.waiting import BLOCKING, Waiter, run_blocking
from kvflash.volume.options import OpenOptions, Options
from kvflash.volume.survey import store_id

logger = logging.getLogger("kvflash")

T = TypeVar("T")

_RETRY_S = 5.0


class OwnStore:
    """A store is joined when this process is a client of its server, and so needs no Ray for it.

    A client keeps a server alive, so it stays joined only while the cluster lists the store.
    Making one blocks. Any thread may call it.
    """

    def __init__(self, cluster: ClusterView, deadline_s: float, staging_bytes: int) -> None:
        self._cluster = cluster
        self._options: OpenOptions = {"deadline_s": deadline_s, "staging": staging_bytes}
        self._changing = threading.Lock()
        self._joined: StoreInfo | None = None
        self._retry_at_s = 0.0
        self._closed = False
        self._first_link: object = None
        """The connection made at joining. Another one means that the server was lost since."""
        self._left: list[SharedStore] = []
        """Stores that this client has left, until a flush has found that they lost nothing."""
        self.core: SharedStore | None = None
        """None if the store is private to its actor, out of reach or stopped."""
        self._join_or_leave()

    def send_remotes(self, method: str, *arguments: Any) -> list[Request]:
        """Sends to the stores that only Ray reaches: this node's unless joined, then the peers'."""
        own = None if self.core else self._cluster.usable_own()
        links = [own, *self._cluster.usable_peers()]
        return [link.send(method, *arguments) for link in links if link]

    def call(self, call: Callable[[SharedStore], T]) -> T | None:
        """Gives `call(the joined store)`, or None if the store is not joined."""
        with contextlib.suppress(StoreClosedError):
            return call(core) if (core := self.core) else None
        return None

    async def ask(self, call: Callable[[SharedStore], Awaitable[T]]) -> T | None:
        """Like `call`, for the calls that are awaited."""
        with contextlib.suppress(StoreClosedError):
            return await call(core) if (core := self.core) else None
        return None

    def drain(self) -> bool:
        """Waits until the server has this client's staged puts. False if the time ran out."""
        return self.call(lambda core: core.drain()) is not False

    async def await_leaving(self, waiter: Waiter) -> None:
        """Leaving a store flushes it. This waits for that, and raises each failure once."""
        for core in self._left[::-1]:
            await core.lifetime.close(waiter)
            with contextlib.suppress(ValueError):  # Another flush has removed it.
                self._left.remove(core)

    def tick(self) -> None:
        """Joins or leaves on a new thread, so that a slow drive cannot delay renewing the pins."""
        is_due = self.core is not None or time.monotonic() >= self._retry_at_s
        if self._wanted() != self._joined and is_due and not self._changing.locked():
            threading.Thread(target=self._join_or_leave, name="kvflash-join", daemon=True).start()

    def close(self) -> None:
        """Flushes. Raises `DriveError` for a failed drive, and only logs a lost server."""
        self._closed = True
        server_stayed = (core := self.core) and core.connector.live() is self._first_link
        self._join_or_leave()
        try:
            run_blocking(self.await_leaving(BLOCKING))
        except DriveError as error:
            logger.warning("kvflash: %s", error)
            if server_stayed:
                raise

    def _wanted(self) -> StoreInfo | None:
        cluster = self._cluster
        if self._closed or cluster.stopped or cluster.own is None or not ray.is_initialized():
            return None
        return opened if (opened := cluster.opened) and opened.shared else None

    def _join_or_leave(self) -> None:
        with self._changing:
            if (wanted := self._wanted()) == self._joined:
                return
            if core := self.core:
                self._left.append(core)
                self.core = self._joined = None
                core.begin_close()
            if wanted:
                self._join(wanted)

    def _join(self, opened: StoreInfo) -> None:
        given: OpenOptions = {**self._options, "ioengine": opened.ioengine, "shared": True}
        try:
            options = Options.parse(opened.paths, None, given)
            if store_id(options.paths) != opened.store_id:  # As in another container.
                raise Error("the node's store is not at that path here")
            core = SharedStore(options, may_start=False)
        except (Error, OSError, ValueError, UnavailableError) as error:
            if not self._retry_at_s:
                logger.warning(
                    "kvflash: cannot join %s (%s), so its blocks go through Ray, which is slower",
                    *(opened.paths[0], str(error) or "no server answers there"),
                )
            self._retry_at_s = time.monotonic() + _RETRY_S
        else:
            self._joined, self._first_link, self.core = opened, core.connector.link, core
