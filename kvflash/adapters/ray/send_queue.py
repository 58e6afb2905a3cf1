"""Holds copies of the blocks of `put_nowait` until the node's store has them."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from kvflash.adapters.ray.payload import Payload, Piece
from kvflash.core.stats import PutStatus
from kvflash.core.units import whole_pages
from kvflash.io.waiting import Waiter

logger = logging.getLogger("kvflash")

_SENDERS = 2
_KEY_BYTES = 80  # As a Python object in a list.


class SendQueue:
    """Holds at most `limit_bytes`. Any thread may call it."""

    def __init__(
        self, limit_bytes: int, send: Callable[[list[bytes], dict[int, Payload], bytes], object]
    ) -> None:
        self._room_bytes = limit_bytes
        self._send = send
        self._lock = threading.RLock()
        self._blocks: dict[bytes, Piece] = {}
        self._jobs: set[Future[None]] = set()
        self._senders = ThreadPoolExecutor(_SENDERS, "kvflash-send")

    def find(self, keys: Sequence[bytes]) -> dict[int, Piece]:
        """By position. Call it before asking the node, or a block sent in between is missed."""
        if not self._blocks:
            return {}
        found = enumerate(map(self._blocks.get, keys))
        return {position: block for position, block in found if block is not None}

    def add(
        self, keys: list[bytes], payloads: dict[int, Payload], labels: bytes
    ) -> dict[int, PutStatus]:
        """Copies the leading blocks that fit. Those that it gives no status for are dropped."""
        statuses, taken, nbytes = {}, {}, len(keys) * _KEY_BYTES + len(labels)
        with self._lock:
            for position, payload in payloads.items():
                if keys[position] in self._blocks:
                    statuses[position] = PutStatus.DUPLICATE
                elif nbytes + whole_pages(payload.size) <= self._room_bytes:
                    nbytes += whole_pages(payload.size)
                    taken[position] = payload
                else:
                    break
            if nbytes > self._room_bytes:
                return statuses
            self._room_bytes -= nbytes
        try:
            copies = {i: replace(each, pieces=[each.joined()]) for i, each in taken.items()}
            with self._lock:
                job = self._senders.submit(self._deliver, keys, copies, labels, nbytes)
                self._blocks.update((keys[i], copy.pieces[0]) for i, copy in copies.items())
                self._jobs.add(job)
        except (MemoryError, RuntimeError):  # The latter if it is closed, or Python is exiting.
            self._release(keys, {}, nbytes)
            return statuses
        job.add_done_callback(self._forget)
        return statuses | dict.fromkeys(taken, PutStatus.STORED)

    async def drain(self, waiter: Waiter) -> None:
        """Waits for what was added so far. It needs no timeout, since each request has one."""
        with self._lock:
            jobs = list(self._jobs)
        for job in jobs:
            await waiter.wait(job, None)

    def close(self) -> None:
        self._senders.shutdown(wait=False)

    def _deliver(
        self, keys: list[bytes], copies: dict[int, Payload], labels: bytes, nbytes: int
    ) -> None:
        try:
            self._send(keys, copies, labels)
        except Exception:
            logger.exception("kvflash: sending blocks to the node's store failed")
        finally:
            self._release(keys, copies, nbytes)

    def _release(self, keys: list[bytes], copies: dict[int, Payload], nbytes: int) -> None:
        with self._lock:
            for position in copies:
                self._blocks.pop(keys[position], None)
            copies.clear()
            self._room_bytes += nbytes

    def _forget(self, job: Future[None]) -> None:
        with self._lock:
            self._jobs.discard(job)
