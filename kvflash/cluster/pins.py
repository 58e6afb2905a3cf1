"""A client's pins. They expire unless renewed, so those of a dead client end by themselves."""

import contextlib
import secrets
import weakref
from collections import deque
from typing import Any

from kvflash._native import Chain
from kvflash.client.interface import Lease
from kvflash.cluster.cluster_view import ClusterView
from kvflash.cluster.links import Link, Request
from kvflash.cluster.lookup import Lookup
from kvflash.cluster.own_store import OwnStore
from kvflash.io.waiting import BLOCKING, Waiter, run_blocking

LEASE_S = 10.0


class Pins:
    def __init__(self, cluster: ClusterView, own: OwnStore) -> None:
        self._own = own
        self._cluster = cluster
        self._held: dict[str, list[bytes]] = {}
        """The keys of each pin and lease, by the token under which the nodes know it."""
        self._garbage: deque[str] = deque()
        self._renewals: dict[Link, Request] = {}

    async def acquire(self, keys: list[bytes], waiter: Waiter) -> str:
        """Gives the pin's token."""
        self._held[token := secrets.token_hex(16)] = keys
        try:
            await _answers(self._broadcast("pin", token, keys, LEASE_S), waiter)
        except BaseException:
            self.release(token)
            raise
        return token

    async def lease(self, chain: Chain, waiter: Waiter) -> Lease:
        """Pins and looks up at once: in the joined store, then in all others if it lacks one."""
        joined = await self._own.ask(lambda core: core.lease(chain, waiter))
        if joined and all(joined.sizes):
            return joined
        found, token = Lookup(chain, joined.sizes if joined else None), secrets.token_hex(16)

        def release() -> None:
            if joined:
                joined.release()
            self.release(token)

        try:
            self._held[token] = found.keys
            asked = self._own.send_remotes("pin", token, found.keys, LEASE_S)
            await found.add_answers(asked, range(len(chain)), waiter)
            lease = Lease(found.sizes_or_none(), release)
            # Garbage collection may run inside Ray or under a lock, so leave the release to `tick`.
            weakref.finalize(lease, self._garbage.append, token).atexit = False
        except BaseException:
            release()
            raise
        return lease

    def release_all(self) -> None:
        for token in list(self._held):
            run_blocking(_answers(self.release(token), BLOCKING))

    def tick(self) -> None:
        """Renews the pins. A new or restarted node says which it lacks, and is sent their keys."""
        while self._garbage:
            self.release(self._garbage.popleft())
        held, earlier, self._renewals = self._held.copy(), self._renewals, {}
        for link in self._cluster.links.values() if held else ():
            if (last := earlier.get(link)) and not last.future.done():
                self._renewals[link] = last
            elif not link.overdue:
                missing = last.future.result() if last and not last.future.exception() else ()
                pins = {token: held[token] for token in missing if token in held}
                self._renewals[link] = link.send("renew", list(held), pins, LEASE_S)

    def release(self, token: str) -> list[Request]:
        """Gives the requests that tell the nodes, without waiting for them."""
        return [] if self._held.pop(token, None) is None else self._broadcast("unpin", token)

    def _broadcast(self, method: str, *arguments: Any) -> list[Request]:
        return [link.send(method, *arguments) for link in self._cluster.usable().values()]


class PinContext(contextlib.ContextDecorator):
    """What `client.pin` gives. It may be entered again, and by several threads."""

    def __init__(self, pins: Pins, keys: list[bytes]) -> None:
        self._pins = pins
        self._keys = keys
        self._tokens: list[str] = []

    def __enter__(self) -> None:
        run_blocking(self.begin(BLOCKING))

    def __exit__(self, *exception: object) -> None:
        run_blocking(self.end(BLOCKING))

    async def begin(self, waiter: Waiter) -> None:
        self._tokens.append(await self._pins.acquire(self._keys, waiter))

    async def end(self, waiter: Waiter) -> None:
        if self._tokens:
            await _answers(self._pins.release(self._tokens.pop()), waiter)


async def _answers(requests: list[Request], waiter: Waiter) -> None:
    for request in requests:
        await request.answer(waiter)
