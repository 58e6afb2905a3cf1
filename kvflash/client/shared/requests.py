"""A client's requests that need no drive, for callers who may have little time to wait."""

import time

from kvflash import _native
from kvflash.client.shared.connector import Connector
from kvflash.client.shared.link import Link, UnavailableError, body_of
from kvflash.core.loop_limit import time_left_s
from kvflash.io.waiting import Waiter
from kvflash.server.protocol import Op

_MAX_PATIENCE_S = 0.4


class Requests:
    """Any thread may call."""

    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        # A request that was sent after another had timed out, and when that one was sent.
        self._probe: tuple[_native.Reply, float] | None = None

    def is_away(self, patience_s: float = _MAX_PATIENCE_S) -> bool:
        """Whether the server is known to be gone, or has been silent for about that long."""
        probe = self._probe
        if probe and not probe[0].settled and time.monotonic() - probe[1] >= patience_s:
            return True
        return self._connector.is_away()

    async def ask(
        self, op: Op, body: bytes, waiter: Waiter, timeout_s: float | None = None
    ) -> tuple[Link, list[bytes]]:
        """Raises `UnavailableError`.

        With `timeout_s`, or in a call that holds an event loop, it does so at once if the server
        is known to be away.
        """
        if (timeout_s := time_left_s(timeout_s)) is None:
            return await self._connector.ask(op, body, waiter)
        if self.is_away(min(timeout_s, _MAX_PATIENCE_S)):
            raise UnavailableError
        began = time.monotonic()
        try:
            return await self._connector.ask(op, body, waiter, timeout_s=timeout_s)
        except UnavailableError:
            if self._probe is None or self._probe[0].settled:
                self._probe = self._connector.link.request(Op.MATCH, body_of(b"")), began
            raise
