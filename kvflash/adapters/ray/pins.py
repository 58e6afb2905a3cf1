"""A client's pins. They expire unless renewed, so those of a dead client end by themselves."""

import contextlib
import secrets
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

    async def lease(self, keys: list[bytes], sizes: list[int | None], waiter: Waiter) -> Lease:
        """Pins and looks up in one round trip. `sizes` has those that are known already."""
        token = secrets.token_hex(16)
        self._held[token] = keys
        links = self._cluster.usable().values()
        for request in [link.send("lease", token, keys, LEASE_S) for link in links]:
            if found := await request.answer(waiter):
                sizes = [known or size for known, size in zip(sizes, found, strict=True)]
        return Lease(sizes, lambda: self._release(token, wait=False))

    def release_all(self) -> None:
        for token in list(self._held):
            self._release(token)

    def tick(self) -> None:
        """Renews the leases, and pins again on a node that is new or was restarted."""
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
