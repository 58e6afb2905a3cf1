"""Puts, which stay on the client's node, and deletions, which go to every node."""

import asyncio
import itertools
import operator
import sys
import threading
from collections.abc import Iterable
from dataclasses import replace
from pickle import PickleBuffer

from kvflash.adapters.ray.client_stats import ClientStats
from kvflash.adapters.ray.cluster_view import ClusterView
from kvflash.adapters.ray.copier import Copier
from kvflash.adapters.ray.links import Link, Request
from kvflash.adapters.ray.payload import Payload, batches, payloads_of
from kvflash.adapters.ray.send_queue import SendQueue
from kvflash.core.errors import DriveError
from kvflash.core.labels import check_names
from kvflash.core.stats import PutStatus
from kvflash.io.waiting import BLOCKING, Waiter, run_blocking
from kvflash.store.options import largest_block_bytes
from kvflash.store.puts import PutArguments, check_put

_LOST_EPOCH = "lost"  # No store has this epoch, so the next flush fails.


class Writer:
    """Any thread may call it."""

    def __init__(
        self, cluster: ClusterView, client_stats: ClientStats, copier: Copier, staging_bytes: int
    ) -> None:
        self._cluster = cluster
        self._client_stats = client_stats
        self._copier = copier
        self._lock = threading.Lock()
        self._puts = itertools.count()
        self._unflushed: dict[str, int] = {}
        """The number of the latest unflushed put, by the epoch of the store that took it."""
        self.send_queue = SendQueue(staging_bytes, self._deliver)

    @property
    def largest_block_bytes(self) -> int:
        return largest_block_bytes(self._cluster.capacity_bytes or sys.maxsize)

    async def put(self, put: PutArguments, waiter: Waiter) -> list[PutStatus]:
        keys, payloads, start = self._check(put)
        await waiter.pause()
        given = {i: payload for i, payload in payloads.items() if payload.size}
        known = dict.fromkeys(payloads.keys() - given.keys(), PutStatus.DUPLICATE)
        known |= await self._store(keys, given, put.labels, waiter)
        return self._statuses(keys, start, payloads, known)

    def put_nowait(self, put: PutArguments) -> list[PutStatus]:
        keys, payloads, start = self._check(put)
        known = (
            self.send_queue.add(keys, payloads, put.labels) if self._cluster.usable_own() else {}
        )
        self._client_stats.add(
            "duplicate_blocks", operator.countOf(known.values(), PutStatus.DUPLICATE)
        )
        self._client_stats.add("dropped_blocks", len(payloads) - len(known))
        return self._statuses(keys, start, payloads, known)

    async def delete(self, keys: list[bytes], waiter: Waiter) -> list[str]:
        if not keys:
            return []
        await self.send_queue.drain(waiter)
        return (await self._cluster.change_all("a delete", "delete", (keys,), waiter))[1]

    async def flush(self, waiter: Waiter) -> bool:
        """False if the store that took this client's puts has since restarted or is silent."""
        await self.send_queue.drain(waiter)
        with self._lock:
            unflushed = self._unflushed.copy()
        epoch = None
        if (own := self._cluster.own) and not own.overdue:
            epoch = await own.send("flush", no_deadline=True).answer(waiter)
        if epoch is not None:
            with self._lock:
                self._unflushed = dict(self._unflushed.items() - unflushed.items())
        if isinstance(epoch, DriveError):
            raise epoch
        return unflushed.keys() <= {epoch}

    def _check(self, put: PutArguments) -> tuple[list[bytes], dict[int, Payload], int]:
        """The blocks by position, each key's first only. Refuses what a store refuses."""
        payloads = payloads_of(put.blocks, writable=False, gaps=put.direct)
        keys, start = put.chain.to_list(), operator.index(put.start)
        check_put(
            len(keys), [payload.size for payload in payloads], start, self.largest_block_bytes
        )
        if names := check_names(put.names, len(payloads)):
            payloads = [replace(p, name=name) for p, name in zip(payloads, names, strict=True)]
        firsts: dict[bytes, int] = {}
        for position in range(start, len(keys)):
            first = firsts.setdefault(keys[position], position)
            if payloads[position - start].size and not payloads[first - start].size:
                raise ValueError("a key is given twice, first with None and then with a block")
        return keys, {position: payloads[position - start] for position in firsts.values()}, start

    def _statuses(
        self,
        keys: list[bytes],
        start: int,
        payloads: dict[int, Payload],
        known: dict[int, PutStatus],
    ) -> list[PutStatus]:
        """A repeated key is dropped if its first block was, and otherwise a duplicate."""
        kept = {keys[i] for i, status in known.items() if status is not PutStatus.DROPPED}
        statuses = []
        for position in range(start, len(keys)):
            otherwise = PutStatus.DUPLICATE if keys[position] in kept else PutStatus.DROPPED
            statuses.append(known.get(position, otherwise))
            self._client_stats.add(f"{otherwise.value}_blocks", position not in payloads)
        return statuses

    def _deliver(self, keys: list[bytes], payloads: dict[int, Payload], labels: bytes) -> None:
        known = {}
        try:
            known = run_blocking(self._store(keys, payloads, labels, BLOCKING))
        finally:
            if len(known) < len(payloads):
                self._note_unflushed(_LOST_EPOCH)  # The caller was told that they were stored.

    async def _store(
        self, keys: list[bytes], payloads: dict[int, Payload], labels: bytes, waiter: Waiter
    ) -> dict[int, PutStatus]:
        """The status by position, except where the node did not answer."""
        known: dict[int, PutStatus] = {}
        # A block that a peer has is skipped, since a second copy would only evict another.
        for request in [peer.send("sizes", keys, True) for peer in self._cluster.usable_peers()]:
            if sizes := await request.answer(waiter):
                known |= {i: PutStatus.DUPLICATE for i in payloads if sizes[i]}
        self._client_stats.add("duplicate_blocks", len(known))
        end = None
        for run in _runs({i: payload for i, payload in payloads.items() if i not in known}):
            if (own := self._cluster.usable_own()) is None:
                break
            end = run[-1] + 1
            request = await self._send(own, keys[:end], [payloads[i] for i in run], labels, waiter)
            if (answer := await request.answer(waiter)) is None:
                break
            if isinstance(answer, ValueError):
                raise answer
            self._note_unflushed(answer[0])
            known.update(zip(run, answer[1], strict=True))
        if end != len(keys) and (own := self._cluster.usable_own()):
            await own.send("touch", keys).answer(waiter)
        self._client_stats.add("dropped_blocks", len(payloads) - len(known))
        return known

    async def _send(
        self, own: Link, keys: list[bytes], tail: list[Payload], labels: bytes, waiter: Waiter
    ) -> Request:
        """Puts the blocks of the last keys."""
        blocks = [[PickleBuffer(piece) for piece in each.pieces] for each in tail]  # type: ignore[arg-type]
        start, names = len(keys) - len(tail), [each.name for each in tail]
        sent: list[Request] = []

        def send() -> None:
            sent.append(own.send("put", keys, blocks, start, labels, names, no_deadline=True))

        try:
            await self._copier.run(send, sum(each.size for each in tail), waiter)
        except asyncio.CancelledError:
            for request in sent:  # Or cancelled puts would pile up in Ray's memory.
                own.track(request.future)
            raise
        return sent[0]

    def _note_unflushed(self, epoch: str) -> None:
        with self._lock:
            self._unflushed[epoch] = next(self._puts)


def _runs(payloads: dict[int, Payload]) -> Iterable[list[int]]:
    """Batches of consecutive positions, since `put` takes `keys[start:]` with no gap."""
    sizes = {position: payload.size for position, payload in payloads.items()}
    for _, run in itertools.groupby(enumerate(payloads), lambda pair: pair[1] - pair[0]):
        yield from batches((position for _, position in run), sizes)
