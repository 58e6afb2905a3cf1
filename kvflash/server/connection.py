"""A server's end of one connection: messages in and out, in bounded memory."""

import asyncio
import socket
from collections.abc import Callable

from kvflash import _native
from kvflash.server.protocol import HEADER, MAX_BODY_BYTES, message

_READ_BYTES = 64 << 10


class Transport:
    """It reads nothing while a reply is unsent, so a client that never reads gets no further.

    Only the event loop's thread may call.
    """

    def __init__(
        self,
        peer: socket.socket,
        responder: _native.Responder,
        handle: Callable[[int, int, bytes], None],
        ended: Callable[[str | None], None],
    ) -> None:
        """`ended` is given the reason, or None if the client has closed the connection."""
        self.has_moved = True
        """Set whenever a byte has come or gone."""
        self._socket = peer
        self._responder: _native.Responder | None = responder
        self._handle = handle
        self._ended = ended
        self._input, self._output = bytearray(), bytearray()
        self._is_open = True
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(peer.fileno(), self._read)
        self._update_responder()

    @property
    def holds_bytes(self) -> bool:
        return bool(self._input or self._output)

    def send(self, code: int, request_id: int, body: bytes = b"") -> None:
        was_waiting = bool(self._output)
        self._output += message(code, request_id, body)
        if not was_waiting:
            self._send_some()
            if self._output:
                self._loop.remove_reader(self._socket.fileno())
                self._loop.add_writer(self._socket.fileno(), self._write)
                self._update_responder()

    def stop_answering_lookups(self) -> None:
        """Natively, that is. From now on `handle` gets every message."""
        if self._responder:
            self._responder.discard(self._socket.fileno())
        self._responder = None

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self.stop_answering_lookups()
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
            self._input.clear()
            self._output.clear()

    def _update_responder(self) -> None:
        if self._responder:
            update = self._responder.discard if self.holds_bytes else self._responder.add
            update(self._socket.fileno())

    def _send_some(self) -> None:
        try:
            del self._output[: self._socket.send(self._output)]
            self.has_moved = True
        except BlockingIOError:
            pass
        except OSError:  # The next read finds that the client has gone.
            self._output.clear()

    def _write(self) -> None:
        self._send_some()
        if not self._output:
            self._loop.remove_writer(self._socket.fileno())
            self._loop.add_reader(self._socket.fileno(), self._read)
            self._handle_input()

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._ended(None)
            return
        self.has_moved = True
        self._input += data
        self._handle_input()

    def _handle_input(self) -> None:
        while len(self._input) >= HEADER.size and not self._output:
            size, code, request_id = HEADER.unpack_from(self._input)
            if size > MAX_BODY_BYTES:
                self._ended(f"it sent a message of {size} bytes")
                return
            if len(self._input) < (end := HEADER.size + size):
                break
            body = bytes(self._input[HEADER.size : end])
            del self._input[:end]
            self._handle(code, request_id, body)
        self._update_responder()
