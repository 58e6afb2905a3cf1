"""A client's pins, which the server holds for as long as the connection lasts."""

import contextlib
import itertools
import weakref

from kvflash import _native
from kvflash.server.connector import Connector
from kvflash.server.link import Link, body_of
from kvflash.server.protocol import Op, pack_int


class Hold:
    """One pin. It also ends, a little later, if it becomes garbage."""

    def __init__(self, pins: "Pins", number: bytes, body: bytes) -> None:
        self.number = number
        self.body = body
        self._pins = pins

    def release(self) -> None:
        self._pins.release(self.number)


class Pins:
    """Any thread may call. It has no lock, as the server ignores a message that is repeated."""

    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._numbers = itertools.count()
        self._held: dict[bytes, weakref.ref[Hold]] = {}

    def acquire(self, chain: _native.Chain) -> Hold:
        number = pack_int(next(self._numbers))
        hold = Hold(self, number, body_of(number, chain.pack()))
        self._held[number] = weakref.ref(hold)
        link = self._connector.link
        link.pins.add(number)
        link.channel.post(Op.PIN, hold.body)
        return hold

    def release(self, number: bytes) -> None:
        if self._held.pop(number, None):
            _unpin(self._connector.link, number)

    def restore(self, link: Link) -> None:
        """Brings the server's pins in line with those that are held."""
        told = link.pins.copy()
        for number, reference in self._held.copy().items():
            if (hold := reference()) is None:
                self._held.pop(number, None)
            elif number not in told:
                link.channel.post(Op.PIN, hold.body)
                link.pins.add(number)
        for number in told.difference(self._held):
            _unpin(link, number)


class PinContext(contextlib.ContextDecorator):
    """What `store.pin` gives. It may be entered again, and by several threads."""

    def __init__(self, pins: Pins, chain: _native.Chain) -> None:
        self._pins = pins
        self._chain = chain
        self._holds: list[Hold] = []

    def __enter__(self) -> None:
        self._holds.append(self._pins.acquire(self._chain))

    def __exit__(self, *exception: object) -> None:
        if self._holds:
            self._holds.pop().release()


def _unpin(link: Link, number: bytes) -> None:
    link.pins.discard(number)
    link.post(Op.UNPIN, number)
