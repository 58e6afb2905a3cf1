"""Keeps the clients' pins in force across a change, which closes the store and their sessions."""

import secrets
from dataclasses import dataclass

from kvflash import _native


@dataclass
class _Held:
    chain: _native.Chain
    pin: _native.Pin | None = None
    waited_s: float = 0.0


class PinHandover:
    """Each client's pins are held under a ticket, which it returns once it has pinned again."""

    def __init__(self) -> None:
        self._held: dict[str, _Held] = {}

    def __bool__(self) -> bool:
        """Whether any client is still expected back."""
        return bool(self._held)

    def hold(self, keys: list[bytes]) -> str:
        """Gives the ticket. The keys are pinned from the next `attach` on."""
        ticket = secrets.token_hex(8)
        self._held[ticket] = _Held(_native.Chain(keys))
        return ticket

    def pinned(self) -> list[bytes]:
        return [key for held in self._held.values() for key in held.chain.to_list()]

    def attach(self, index: _native.Index) -> None:
        """Pins the keys in a store that has just opened."""
        for held in self._held.values():
            held.pin = _native.Pin(index, held.chain)
            held.pin.acquire()

    def detach(self) -> None:
        """Forgets the store, once it has closed."""
        for held in self._held.values():
            held.pin = None

    def release(self, ticket: str) -> None:
        if (held := self._held.pop(ticket, None)) and held.pin is not None:
            held.pin.release()

    def tick(self, step_s: float, timeout_s: float) -> None:
        """Call it only while the store is open. A client that stays away loses its pins."""
        for ticket, held in list(self._held.items()):
            held.waited_s += step_s
            if held.waited_s >= timeout_s:
                self.release(ticket)
