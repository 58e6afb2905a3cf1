"""The blocks that a client has accepted without waiting for its server, until the server has them.

They come from `put_nowait`, or sink from the RAM tier. Each is sent as an ordinary put, so small
ones merge in the server's staging. `core/removals.py` tells how a purge or a deletion reaches them.
"""

import functools
import math
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Protocol

from kvflash import _native
from kvflash._native import Chain
from kvflash.client.ram import Origin
from kvflash.client.shared.link import UnavailableError, body_of
from kvflash.client.shared.requests import Requests
from kvflash.core.buffers import borrow
from kvflash.core.removals import Kind, Removal
from kvflash.io.futures import FutureWaiter
from kvflash.io.waiting import Waiter, completion_of
from kvflash.server.protocol import Op, OvertakenError, pack_int
from kvflash.volume.placement import Put
from kvflash.volume.volume import DUPLICATE, STORED

Send = Callable[[Put, int, Waiter], Awaitable[None]]
"""Sends a put to which the removals up to that time have been applied."""


class Removable(Protocol):
    """Blocks that the server does not know of."""

    checked_ns: int
    """Removals up to this time are older than the blocks, or have been applied."""

    def apply(self, removal: Removal) -> int:
        """Drops the blocks that it selects, and counts them. The caller holds the outbox's lock."""


class DirtyBlocks(Removable, Protocol):
    @property
    def dirty_count(self) -> int: ...
    def dirty_copies(self, chain: Chain) -> list[_native.Copy]: ...


class _UnsentPut:
    def __init__(self, origin: Origin, copies: list[_native.Copy], index: _native.Index) -> None:
        self.origin = origin
        self.checked_ns = origin.time_ns
        self.copies = {copy.key: copy for copy in copies}
        """Of the blocks that are still to be written."""
        self.listed = set(self.copies)
        """The keys for which the index has this put's copy, and not an earlier put's."""
        self.room: _native.Reservation | None = None
        """Counts the memory of the other copies."""
        self._index = index

    def apply(self, removal: Removal) -> int:
        if void := removal.select(self.copies, self.origin.labels):
            self._index.remove(Chain(list(void & self.listed)))
            self.listed.difference_update(void)
            self.copies = {key: copy for key, copy in self.copies.items() if key not in void}
        return len(void)

    def rest(self) -> Put:
        origin = self.origin
        views: list[memoryview | None] = [None] * (len(origin.chain) - origin.start)
        for copy in self.copies.values():
            views[copy.position] = copy.view()
        blocks = borrow(views, writable=False, gaps=True)
        return Put(origin.chain, blocks, origin.start, origin.labels, origin.names[: len(views)])


class Outbox:
    """Any thread may call."""

    def __init__(
        self, requests: Requests, limit_bytes: int, send: Send, note_lost: Callable[[int], None]
    ) -> None:
        self.index = _native.Index()
        """It may list blocks that another process has removed, so call `refresh` first."""
        self.limit_bytes = limit_bytes
        self.lock = threading.RLock()
        self.ram: DirtyBlocks | None = None
        self.nothing = _native.Index()
        """What `snapshot` gives for no blocks."""
        self._requests = requests
        self._send = send
        self._note_lost = note_lost
        self._no_tags = _native.Tags(self.index, b"", [], False)
        self._puts: set[_UnsentPut] = set()
        self._futures = FutureWaiter()
        self._sending: set[Future[None]] = set()

    def reserve(self, sizes: list[int]) -> _native.Reservation:
        return _native.Reservation(self.index, sizes, self.limit_bytes)

    def add(
        self,
        call: _native.Call,
        origin: Origin,
        copies: list[_native.Copy],
        room: _native.Reservation,
    ) -> list[int]:
        """Starts to send the copies, and gives their outcomes. They can be read from now on."""
        put = _UnsentPut(origin, copies, self.index)
        # Whatever interrupts this call or the sending, the copies leave the outbox with it.
        remove = _native.Deferred(functools.partial(self._remove, put))
        unsent = call.hold(_native.Deferred(remove.release))  # A traceback may keep `remove`.
        with _native.Locked(self.lock):
            self._puts.add(put)
            for copy in copies:
                if not self.index.hold(copy, 0, self._no_tags):
                    put.listed.remove(copy.key)
            outcomes = [STORED if copy.key in put.listed else DUPLICATE for copy in copies]
            room.release()
            if DUPLICATE in outcomes:
                put.room = self.reserve([c.size for c in copies if c.key not in put.listed])
        self._sending.add(sent := self._futures.submit(self._send_in_background(put, remove)))
        sent.add_done_callback(self._sending.discard)
        unsent.dismiss()
        return outcomes

    def copies(self, chain: Chain) -> list[_native.Copy]:
        """A block passes from RAM to the outbox and on to the server, so look in that order."""
        dirty = self.ram.dirty_copies(chain) if self.ram else []
        return dirty + self.index.copies(chain) if len(self.index) else dirty

    async def snapshot(
        self, chain: Chain, waiter: Waiter, timeout_s: float | None = None
    ) -> _native.Index:
        """The chain's blocks that the server may lack. It keeps them after they have been sent.

        Raises `UnavailableError` if the server does not say whether they have been removed.
        """
        if not self.copies(chain):
            return self.nothing
        if not await self.refresh(waiter, timeout_s):
            raise UnavailableError
        snapshot = _native.Index()
        no_tags = _native.Tags(snapshot, b"", [], False)
        for copy in self.copies(chain):
            snapshot.hold(copy, 0, no_tags)
        return snapshot

    async def refresh(self, waiter: Waiter, timeout_s: float | None = None) -> bool:
        """Drops the blocks that were purged or deleted. False if the server does not say which."""
        if (since_ns := min((each.checked_ns for each in self._all()), default=None)) is None:
            return True
        try:
            body = body_of(pack_int(since_ns))
            _, packed = await self._requests.ask(Op.REMOVALS, body, waiter, timeout_s)
        except UnavailableError:
            return False
        with _native.Locked(self.lock):
            for removal in map(Removal.unpack, packed):
                count = 0
                for blocks in self._all():
                    # The reply may lack removals that concern what was added since the request.
                    if since_ns <= blocks.checked_ns < removal.time_ns:
                        count += blocks.apply(removal)
                        blocks.checked_ns = removal.time_ns
                if count and removal.kind == Kind.UNKNOWN:  # They may not have been removed.
                    self._note_lost(count)
        return True

    async def drain(self, waiter: Waiter) -> None:
        """Waits until the server has, or has refused, all that is in the outbox now."""
        if self._sending:
            await waiter.settle(list(map(completion_of, self._sending.copy())), borrowed=False)

    def drain_within(self, timeout_s: float | None) -> bool:
        """`drain`, blocking. False if the time did not suffice."""
        give_up = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        for done in map(completion_of, self._sending.copy()):
            while not done.wait(0.01):
                if time.monotonic() > give_up:
                    return False
        return True

    def close(self) -> None:
        self._futures.close()

    def _all(self) -> list[Removable]:
        dirty: list[Removable] = [self.ram] if self.ram and self.ram.dirty_count else []
        return [*dirty, *self._puts.copy()]

    def _remove(self, put: _UnsentPut) -> None:
        """It takes no lock, since the garbage collector may call it."""
        listed, put.listed = put.listed, set()
        self.index.remove(Chain(list(listed)))
        self._puts.discard(put)
        if put.room:
            put.room.release()

    async def _send_in_background(self, put: _UnsentPut, remove: _native.Deferred) -> None:
        with _native.Scope(_native.Calls()) as holding:
            holding.hold(remove)
            await self._futures.pause()
            while put.copies:
                checked_ns = put.checked_ns  # First, since the copies may become fewer meanwhile.
                try:
                    await self._send(put.rest(), checked_ns, self._futures)
                    return
                except OvertakenError:
                    await self.refresh(self._futures)
