"""Whether a client's changes are durable, when the server that took them may have been killed."""

import itertools
import json
import logging
import threading

from kvflash import _native
from kvflash.client.shared.connector import Connector
from kvflash.client.shared.link import Link, UnavailableError
from kvflash.core.errors import DriveError
from kvflash.io.waiting import Waiter
from kvflash.server.protocol import Op
from kvflash.volume.losses import Losses, LossReports

logger = logging.getLogger("kvflash")


class Durability:
    """Any thread may call."""

    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        # The message for each cause that each server has given.
        self._causes: dict[tuple[str, str], str] = {}
        self._lost_blocks = self._unsent_changes = 0
        self._lock = threading.Lock()
        self._serials = itertools.count(1)
        # The id and pid of each server that has unflushed changes, and the number of the last.
        self._unflushed: dict[tuple[str, int], int] = {}
        self._note_causes(connector.link.server["id"], connector.link.server["causes"])
        self.reports = LossReports(self._losses)
        self.reports.note_flush(self._losses())

    def note_change(self, link: Link) -> None:
        """The server has taken a put or a deletion."""
        with _native.Locked(self._lock):
            self._unflushed[link.server["id"], link.server["pid"]] = next(self._serials)

    def note_lost_blocks(self, count: int) -> None:
        logger.warning("kvflash: blocks dropped: %d could not be written", count)
        with _native.Locked(self._lock):
            self._lost_blocks += count

    def note_unsent(self, what: str) -> None:
        logger.warning("kvflash: %s did not reach the server of %s", what, self._connector.paths[0])
        with _native.Locked(self._lock):
            self._unsent_changes += 1

    async def flush(self, call: _native.Call, known: Losses, waiter: Waiter) -> None:
        unflushed = self._unflushed.copy()
        closed = self._connector.closed_stores
        flushed_by, none_left = None, False
        if self._connector.live() or any(server not in closed for server, _ in unflushed):
            await self._connector.slots.take(call, waiter)
            try:
                link, (reply,) = await self._connector.ask(
                    Op.FLUSH, b"", waiter, quick=False, patient=bool(unflushed)
                )
            except UnavailableError:
                if any(server not in closed for server, _ in unflushed):
                    raise DriveError(
                        f"the server of {self._connector.paths[0]} has gone or does not answer, "
                        "so the latest puts and deletions may not be durable"
                    ) from None
            else:
                result = json.loads(reply)
                flushed_by, none_left = link.server["id"], result["none_left"]
                self._note_causes(flushed_by, result["causes"])
        for (server, pid), serial in unflushed.items():
            killed = (
                f"the server of {self._connector.paths[0]} (process {pid}) ended without a flush, "
                "so the latest puts and deletions may be lost"
            )
            self._note_causes(server, [] if server == flushed_by else closed.get(server, [killed]))
            with _native.Locked(self._lock):
                if self._unflushed.get((server, pid)) == serial:
                    del self._unflushed[server, pid]
        self.reports.note_flush(losses := self._losses())
        losses.raise_beyond(Losses() if none_left else known)

    def _note_causes(self, server: str, causes: list[str]) -> None:
        """A later server may give the same words for a new loss, which a flush has to report."""
        with _native.Locked(self._lock):
            for cause in causes:
                earlier = sum(known == cause for _, known in self._causes)
                message = f"{cause} ({earlier + 1} times now)" if earlier else cause
                self._causes.setdefault((server, cause), message)

    def _losses(self) -> Losses:
        return Losses(frozenset(self._causes.values()), self._lost_blocks, self._unsent_changes)
