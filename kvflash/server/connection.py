"""A server's end of one connection on its event loop. `native/ipc/responder.h` does the work."""

import asyncio
import selectors
import socket
from collections.abc import Callable

from kvflash import _native


class AnsweringSelector(selectors.EpollSelector):
    """While the loop has nothing to do, its responder answers the clients natively."""

    responder: _native.Responder | None = None

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if not (self.responder and timeout):
            return super().select(timeout)
        waiting = map(self.get_key, self.responder.serve(self.fileno(), timeout))
        return list(
            (dict.fromkeys(waiting, selectors.EVENT_READ) | dict(super().select(0))).items()
        )


class Connection:
    """Only the event loop's thread may call."""

    def __init__(
        self,
        own_socket: socket.socket,
        peer: _native.Peer,
        handle: Callable[[int, int, bytes], None],
        ended: Callable[[str | None], None],
    ) -> None:
        """`handle` gets the messages that `peer` leaves. `ended` gets the reason for a drop."""
        self._socket = own_socket
        self._peer = peer
        self._handle = handle
        self._ended = ended
        self._is_open, self._is_writing = True, False
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(own_socket.fileno(), self._serve)

    def send(self, code: int, request_id: int, body: bytes = b"") -> None:
        self._peer.send(code, request_id, body)
        if self._peer.has_output:
            self._watch(is_writing=True)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._peer.close()
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()

    def _serve(self) -> None:
        self._peer.exchange()
        while message := self._peer.next_message():
            self._handle(*message)
        if self._peer.failure is None:
            self._watch(is_writing=self._peer.has_output)
        elif self._is_open:
            self._ended(self._peer.failure)

    def _watch(self, is_writing: bool) -> None:
        """While a reply is unsent, it waits for room for that, and reads nothing."""
        if is_writing != self._is_writing:
            loop, self._is_writing = self._loop, is_writing
            (loop.remove_reader if is_writing else loop.remove_writer)(self._socket.fileno())
            (loop.add_writer if is_writing else loop.add_reader)(self._socket.fileno(), self._serve)
