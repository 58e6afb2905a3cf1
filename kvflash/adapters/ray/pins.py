"""A client's pins. They expire unless renewed, so those of a dead client end by themselves."""

import contextlib
import secrets
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

from kvflash.adapters.ray.cluster_view import ClusterView
from kvflash.adapters.ray.links import Link, Request
from kvflash.io.waiting import BLOCKING, Waiter, run_blocking
from kvflash.store.interface import Lease

LEASE_S = 10.0


class Pins:
    def __init__(self, cluster: ClusterView) -> None:
        self._cluster = cluster
        self._held: dict[str, list[bytes]] = {}
        self._dropped: deque[str] = deque()
        self._renewals: dict[Link, Request] = {}

    @contextlib.contextmanager
    def hold(self, keys: list[bytes]) -> Iterator[None]:
        token = secrets.token_hex(16)
        self._held[token] = keys
        try:
            self._broadcast("pin", {token: keys}, LEASE_S)
            yield
        finally:
            self._release(token)

    async def lease(self, keys: list[bytes], unsent: list[int | None], waiter: Waiter) -> Lease:
        """Pins and looks up at once: on this node, and then on all peers if it lacks a block.

        `unsent` has the sizes in the send queue. They do not end the search, since such a block is
        not stored here if a peer has it.
        """
        token = secrets.token_hex(16)
        lease = Lease([None] * len(keys), lambda: self._release(token, wait=False))
        # The collector may run inside Ray or under a lock, so this sends nothing. `tick` does.
        weakref.finalize(lease, self._dropped.append, token).atexit = False
        try:
            self._held[token] = keys
            own = self._cluster.usable_own()
            for links in ([own] if own else [], self._cluster.usable_peers()):
                if not all(lease.sizes):
                    await self._ask(links, token, keys, lease, waiter)
        except BaseException:
            lease.release()
            raise
        lease.sizes = _merge(unsent, lease.sizes)
        return lease

    def release_all(self) -> None:
        for token in list(self._held):
            self._release(token)

    def tick(self) -> None:
        """Renews the leases, and pins again on a node that is new or was restarted."""
        while self._dropped:
            self._release(self._dropped.popleft(), wait=False)
        held, earlier, self._renewals = self._held.copy(), self._renewals, {}
        for link in self._cluster.links.values() if held else ():
            if (last := earlier.get(link)) and not last.future.done():
                self._renewals[link] = last
            elif not link.overdue:
                missing = last.future.result() if last and not last.future.exception() else ()
                if pins := {token: held[token] for token in missing if token in held}:
                    link.send("pin", pins, LEASE_S)
                self._renewals[link] = link.send("renew", list(held), LEASE_S)

    async def _ask(
        self, links: list[Link], token: str, keys: list[bytes], lease: Lease, waiter: Waiter
    ) -> None:
        for request in [link.send("pin", {token: keys}, LEASE_S) for link in links]:
            if found := await request.answer(waiter):
                lease.sizes = _merge(lease.sizes, found[token])
            if all(lease.sizes):
                return

    def _release(self, token: str, wait: bool = True) -> None:
        if self._held.pop(token, None) is not None:
            self._broadcast("unpin", token, wait=wait)

    def _broadcast(self, method: str, *arguments: Any, wait: bool = True) -> None:
        for request in [link.send(method, *arguments) for link in self._cluster.usable().values()]:
            if wait:
                run_blocking(request.answer(BLOCKING))


def _merge(first: list[int | None], second: list[int | None]) -> list[int | None]:
    return [known or size for known, size in zip(first, second, strict=True)]
