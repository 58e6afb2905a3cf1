"""A store that a server shares among the processes of a host, as one of them sees it."""

import functools

from kvflash.client.client import Client
from kvflash.client.shared.transport import SocketTransport
from kvflash.volume.options import Options


class SharedStore(Client[SocketTransport]):
    def __init__(self, options: Options, may_start: bool = True) -> None:
        """Raises `UnavailableError` if there is no server, and it may not start one."""
        super().__init__(options, functools.partial(SocketTransport, may_start=may_start))
        self.connector = self.transport.connector

    def drain(self) -> bool:
        """Waits for the outbox. False if a call that holds an event loop has no time for it."""
        return self._open().drain()
