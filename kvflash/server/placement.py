"""A client's puts, as the server sees them: it gives places, the client writes, and it publishes.

A place is locked from before the client hears of it until the client says that its write is over.
If the client never does, the place stays in quarantine for as long as the kernel keeps that lock.
"""

import asyncio
import itertools
import os
from collections.abc import Callable

from kvflash import _native
from kvflash.client.puts import PutArguments
from kvflash.core.removals import RemovalLog
from kvflash.io.locks import lock_ranges
from kvflash.io.waiting import Waiter
from kvflash.server.loop import suspend
from kvflash.server.protocol import WRITE_RESULT_BYTES, OvertakenError, ProtocolError, pack_ints
from kvflash.server.served import ServedStore

# For another's write of the same key. Past that it is written twice, and still stored once.
_TWIN_TIMEOUT_S = 1.0


class ClientFiles:
    """One client's own open file description of each drive that is in service."""

    def __init__(self, store: ServedStore) -> None:
        """It blocks."""
        self.fds: dict[int, int] = {}
        self._store = store
        self._locked: dict[_native.Write, None] = {}
        try:
            for number, drive in enumerate(store.drives):
                if not drive.failure:
                    self.fds[number] = drive.device.reopen()
        except OSError:
            self.close()
            raise

    def lock(self, write: _native.Write) -> None:
        self._locked[write] = None
        lock_ranges(self.fds[write.drive], write.ranges, locked=True)

    def unlock(self, write: _native.Write) -> None:
        lock_ranges(self.fds[write.drive], write.ranges, locked=False)
        del self._locked[write]

    def close(self) -> None:
        """Call it before the client's puts give up their places."""
        while self.fds:
            os.close(self.fds.popitem()[1])
        for number in {write.drive for write in self._locked}:
            self._store.drives[number].update_quarantine()
            self._store.drives[number].abandoned_writes += 1
        self._locked.clear()


class RemovalCheck:
    """Tells whether a purge or a deletion has overtaken a put that its client had staged."""

    def __init__(
        self, log: RemovalLog, checked_ns: int, put: PutArguments, sizes: list[int]
    ) -> None:
        self._log = log
        self._checked_ns = checked_ns
        self._put = put
        self._sizes = sizes

    def is_overtaken(self) -> bool:
        if self._checked_ns < self._log.latest_ns:
            put = self._put
            keys = list(itertools.compress(put.chain.to_list()[put.start :], self._sizes))
            if any(each.select(keys, put.labels) for each in self._log.after(self._checked_ns)):
                return True
            self._checked_ns = self._log.latest_ns
        return False


class Placement:
    """One put. Only the event loop's thread may call."""

    def __init__(
        self,
        files: ClientFiles,
        request_id: int,
        reply: Callable[[int, tuple[bytes, ...]], None],
        check: RemovalCheck | None,
    ) -> None:
        self.request_id = request_id
        """Of the request that waits for a reply, or 0 if none does."""
        self._files = files
        self._reply = reply
        self._check = check
        self._writes: list[_native.Write] = []
        self._encoding_count = 0
        self._stored_sizes: list[int] = []

    async def run(
        self,
        store: ServedStore,
        put: PutArguments,
        sizes: list[int],
        in_flight: dict[bytes, asyncio.Future[None]],
        waiter: Waiter,
    ) -> None:
        """`in_flight` has the keys that any client is writing."""
        loop, keys = asyncio.get_running_loop(), put.chain.to_list()[put.start :]
        give_up = loop.time() + _TWIN_TIMEOUT_S
        while True:
            absent = store.index.absent(put.chain, put.start, None)[0]
            new = {keys[i] for i in absent if i < len(sizes) and sizes[i]}
            twins = {in_flight[key] for key in new if key in in_flight}
            if not twins or loop.time() >= give_up:
                break
            await asyncio.wait(twins, timeout=give_up - loop.time())
        done = loop.create_future()
        in_flight.update(dict.fromkeys(new, done))
        try:
            await store.put_remote(put, sizes, self._write, self._answer, waiter)
        finally:
            done.set_result(None)
            for key in new:
                if in_flight.get(key) is done:
                    del in_flight[key]

    def note_written(self, request_id: int, results: bytes, stored_sizes: list[int]) -> None:
        """`run` may be resumed after this."""
        expected = WRITE_RESULT_BYTES * sum(map(len, self._writes))
        is_asked = self._writes or self._encoding_count
        if not is_asked or len(results) != expected or len(stored_sizes) != self._encoding_count:
            raise ProtocolError("results for a write that was not asked for")
        self._encoding_count, self._stored_sizes = 0, stored_sizes
        self.request_id, at = request_id, 0
        # A write that is not resolved is dropped when `run` ends, so nobody sees its blocks.
        for write in () if self._is_overtaken() else self._writes:
            write.resolve(results[at : (at := at + WRITE_RESULT_BYTES * len(write))])
        self.unlock()

    def unlock(self) -> None:
        while self._writes:
            self._files.unlock(self._writes.pop())

    async def _write(self, writes: list[_native.Write], to_encode: list[int]) -> list[int]:
        if self._is_overtaken():
            raise OvertakenError
        for write in writes:
            if len(write):
                self._files.lock(write)
                self._writes.append(write)
            else:
                write.resolve(b"")
        if self._writes or to_encode:
            self._encoding_count = len(to_encode)
            step = [pack_ints(to_encode)] if to_encode else []
            self._send(b"".join(write.places for write in self._writes), b"", *step)
            await suspend()
            if self._is_overtaken():
                raise OvertakenError
        return self._stored_sizes

    def _is_overtaken(self) -> bool:
        return self._check is not None and self._check.is_overtaken()

    def _answer(self, outcomes: bytearray) -> None:
        self._send(b"", bytes(outcomes))

    def _send(self, places: bytes, outcomes: bytes, *step: bytes) -> None:
        request_id, self.request_id = self.request_id, 0
        self._reply(request_id, (places, outcomes, *step))
