"""The blocks of a client's `put_nowait`s, from the call until the server has them."""

import threading
from collections.abc import Callable, Collection

from kvflash import _native
from kvflash._native import Chain
from kvflash.client.shared.link import UnavailableError, body_of
from kvflash.client.shared.requests import Requests
from kvflash.core.removals import Kind, Removal, host_time_ns
from kvflash.io.waiting import Waiter
from kvflash.server.protocol import Op, pack_int


class StagedPut:
    def __init__(self, labels: bytes) -> None:
        self.labels = labels
        self.checked_ns = host_time_ns()
        """Purges and deletions up to this time are older than the put, or have been applied."""
        self.keys: set[bytes] = set()
        """Of the blocks that are still to be written."""
        self.listed: set[bytes] = set()
        """Those of them for which the index has this put's copy, and not an earlier one's."""
        self.room: _native.Reservation | None = None
        """Counts the memory of the others."""


class Staged:
    """Any thread may call."""

    def __init__(self, requests: Requests, note_lost: Callable[[int], None]) -> None:
        self.index = _native.Index()
        """It may list blocks that another process has removed, so call `refresh` first."""
        self._requests = requests
        self._note_lost = note_lost
        self._puts: set[StagedPut] = set()
        self.lock = threading.Lock()
        """Hold it from `add` until the put's copies are in the index."""

    def add(self, put: StagedPut) -> None:
        self._puts.add(put)

    def remove(self, put: StagedPut) -> None:
        """It takes no lock, since the garbage collector may call it."""
        listed, put.listed = put.listed, set()
        self.index.remove(Chain(list(listed)))
        self._puts.discard(put)
        if put.room:
            put.room.release()

    def has_any(self, chain: Chain) -> bool:
        return bool(len(self.index)) and any(self.index.sizes(chain, None))

    async def refresh(
        self,
        waiter: Waiter,
        timeout_s: float | None = None,
        only: Collection[StagedPut] = (),
    ) -> bool:
        """Drops the blocks that were purged or deleted. False if the server does not say which."""
        if not (puts := only or self._puts.copy()):
            return True
        body = body_of(pack_int(min(put.checked_ns for put in puts)))
        try:
            _, packed = await self._requests.ask(Op.REMOVALS, body, waiter, timeout_s)
        except UnavailableError:
            return False
        with _native.Locked(self.lock):
            for removal in map(Removal.unpack, packed):
                count = sum(self._apply(removal, put) for put in puts)
                if count and removal.kind == Kind.UNKNOWN:  # They may not have been removed.
                    self._note_lost(count)
        return True

    def _apply(self, removal: Removal, put: StagedPut) -> int:
        if removal.time_ns <= put.checked_ns:
            return 0
        if void := removal.select(put.keys, put.labels):
            self.index.remove(Chain(list(void & put.listed)))
            put.listed.difference_update(void)
            put.keys = put.keys - void
        put.checked_ns = removal.time_ns
        return len(void)
