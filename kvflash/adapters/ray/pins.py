"""A client's pins. A node holds them on lease, so those of a dead client end by themselves."""

import contextlib
import secrets
from collections.abc import Iterator
from typing import Any

from kvflash.adapters.ray.cluster_view import ClusterView
from kvflash.adapters.ray.links import Link, Request, block
from kvflash.io.waiting import run_blocking

LEASE_S = 10.0


class Pins:
    def __init__(self, view: ClusterView) -> None:
        self._view = view
        self._held: dict[str, list[bytes]] = {}
        self._renewals: dict[Link, Request] = {}

    @contextlib.contextmanager
    def hold(self, keys: list[bytes]) -> Iterator[None]:
        token = secrets.token_hex(16)
        self._held[token] = keys
        try:
            self._tell_all("pin", {token: keys}, LEASE_S)
            yield
        finally:
            self._release(token)

    def release_all(self) -> None:
        for token in list(self._held):
            self._release(token)

    def tick(self) -> None:
        """Renews the leases, and pins again on a node that is new or was restarted."""
        held, earlier, self._renewals = self._held.copy(), self._renewals, {}
        for link in self._view.links.values() if held else ():
            if (last := earlier.get(link)) and not last.future.done():
                self._renewals[link] = last
            elif not link.stuck:
                lacking = last.future.result() if last and not last.future.exception() else ()
                if pins := {token: held[token] for token in lacking if token in held}:
                    link.send("pin", pins, LEASE_S)
                self._renewals[link] = link.send("renew", list(held), LEASE_S)

    def _release(self, token: str) -> None:
        if self._held.pop(token, None) is not None:
            self._tell_all("unpin", token)

    def _tell_all(self, method: str, *arguments: Any) -> None:
        for request in [link.send(method, *arguments) for link in self._view.usable().values()]:
            run_blocking(request.answer(block))
