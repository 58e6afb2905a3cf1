"""What the commands ask of a running server, beside the calls of a store."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvflash.core.errors import Error
from kvflash.io.waiting import BLOCKING, run_blocking
from kvflash.server.client import SharedStore
from kvflash.server.link import UnavailableError, body_of
from kvflash.server.protocol import Op, pack_int
from kvflash.store.api import SyncStore
from kvflash.store.options import Options


class LiveStore(SyncStore):
    """A client with an operator's calls. They raise `Error` if the server has gone."""

    def __init__(self, core: SharedStore) -> None:
        super().__init__(core)
        self._shared = core

    def status(self) -> dict[str, Any]:
        """See `Server.status`."""
        return dict(self._ask(Op.STATUS))

    def scrub(self, drive: int, segment: int) -> tuple[int, int, list[bytes]]:
        """Checks the blocks that start there. Gives their number, their bytes and those dropped."""
        blocks, nbytes, dropped = self._ask(Op.SCRUB, pack_int(drive), pack_int(segment))
        return blocks, nbytes, list(map(bytes.fromhex, dropped))

    def change(self, change: dict[str, Any]) -> None:
        self._shared.change(change)

    def _ask(self, op: Op, *fields: bytes) -> Any:
        connector = self._shared.connector
        try:
            _, (reply,) = run_blocking(connector.ask(op, body_of(*fields), BLOCKING, patient=True))
        except UnavailableError:
            raise Error(f"the server of {connector.paths[0]} has gone or does not answer") from None
        return json.loads(reply)


def join_server(paths: Sequence[Path]) -> LiveStore | None:
    """None if no server has the store open."""
    try:
        return LiveStore(SharedStore(Options.parse(list(paths), None, {"shared": True}), False))
    except UnavailableError:
        return None
