"""A client's pins, which the server holds for as long as the connection lasts."""

import contextlib
import functools
import itertools
import weakref

from kvflash import _native
from kvflash.client.shared.connector import Connector
from kvflash.client.shared.link import Link, body_of
from kvflash.server.protocol import MAX_PINNED_KEYS, MAX_PINS, Op, pack_int


class Hold:
    """One pin. It also ends, a little later, if it becomes garbage."""

    def __init__(self, pins: "Pins", number: bytes, body: bytes, key_count: int) -> None:
        self.number = number
        self.key_count = key_count
        self.body = body
        self.local: _native.Pin | None = None
        self._pins = pins

    def release(self) -> None:
        if self.local is not None:
            self.local.release()
        self._pins.release(self.number)


class Pins:
    """Any thread may call. It has no lock, as the server ignores a message that is repeated."""

    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._numbers = itertools.count()
        self._held: dict[bytes, weakref.ref[Hold]] = {}
        self._max_keys = 0  # Of the keys pinned. It is too high after releases, until a recount.
        self.local: _native.Index | None = None
        """Gets each pin too, for the blocks that only the RAM tier has."""

    def acquire(self, chain: _native.Chain, will_ask: bool = False) -> Hold:
        """With `will_ask`, the caller sends the hold's body itself, to get the sizes back."""
        number = pack_int(next(self._numbers))
        hold = Hold(self, number, body_of(number, chain.pack()), len(chain))
        self._check_room(len(chain))
        self._held[number] = weakref.ref(hold)
        link = self._connector.link
        link.pins.add(number)
        if not will_ask:
            link.channel.post(Op.PIN, hold.body)
        if self.local is not None:
            hold.local = _native.Pin(self.local, chain)
            hold.local.acquire()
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

    def _check_room(self, key_count: int) -> None:
        """The server would drop this client, and again each time that it restored its pins."""
        if self._max_keys + key_count > MAX_PINNED_KEYS:
            holds = (reference() for reference in self._held.copy().values())
            self._max_keys = sum(hold.key_count for hold in holds if hold)
        if self._max_keys + key_count > MAX_PINNED_KEYS or len(self._held) >= MAX_PINS:
            raise ValueError(
                f"a client of a shared store may pin {MAX_PINNED_KEYS} keys at once, "
                f"in {MAX_PINS} pins and leases"
            )
        self._max_keys += key_count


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
    # After Ctrl-C between the two, nothing would know that the server still has the pin.
    with _native.Deferred(functools.partial(link.channel.post, Op.UNPIN, body_of(number))):
        link.pins.discard(number)
