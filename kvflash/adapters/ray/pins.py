"""A client's pins. They expire unless renewed, so those of a dead client end by themselves."""

import contextlib
import secrets
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

from kvflash._native import Chain
from kvflash.adapters.ray.cluster_view import ClusterView
from kvflash.adapters.ray.links import Link, Request
from kvflash.adapters.ray.own_store import OwnStore
from kvflash.io.waiting import BLOCKING, Waiter, run_blocking
from kvflash.store.interface import Lease

LEASE_S = 10.0


class Pins:
    def __init__(self, cluster: ClusterView, own: OwnStore) -> None:
        self._own = own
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

    async def lease(self, chain: Chain, waiter: Waiter) -> Lease:
        """Pins and looks up at once: in the joined store, then in all others if it lacks one."""
        joined = await self._own.ask(lambda core: core.lease(chain, waiter))
        if joined and all(joined.sizes):
            return joined
        keys, token = chain.to_list(), secrets.token_hex(16)

        def release() -> None:
            if joined:
                joined.release()
            self._release(token, wait=False)

        lease = Lease(joined.sizes if joined else [None] * len(keys), release)
        # The collector may run inside Ray or under a lock, so this sends nothing. `tick` does.
        weakref.finalize(lease, self._dropped.append, token).atexit = False
        try:
            self._held[token] = keys
            for request in [to.send("pin", {token: keys}, LEASE_S) for to in self._own.remotes()]:
                if found := await request.answer(waiter):
                    pairs = zip(lease.sizes, found[token], strict=True)
                    lease.sizes = [known or size for known, size in pairs]
                if all(lease.sizes):
                    break
        except BaseException:
            lease.release()
            raise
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

    def _release(self, token: str, wait: bool = True) -> None:
        if self._held.pop(token, None) is not None:
            self._broadcast("unpin", token, wait=wait)

    def _broadcast(self, method: str, *arguments: Any, wait: bool = True) -> None:
        for request in [link.send(method, *arguments) for link in self._cluster.usable().values()]:
            if wait:
                run_blocking(request.answer(BLOCKING))
