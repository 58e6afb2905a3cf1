"""Puts, which stay on the client's node."""

import asyncio
import itertools
import operator
import sys
import threading
from collections.abc import Iterator
from pickle import PickleBuffer

from kvflash.client.interface import Offer
from kvflash.client.puts import PutArguments, check_put
from kvflash.cluster.client_stats import ClientStats
from kvflash.cluster.cluster_view import ClusterView
from kvflash.cluster.links import Request
from kvflash.cluster.lookup import Lookup
from kvflash.cluster.own_store import OwnStore
from kvflash.cluster.payload import dropped, pieces_of, run_copy
from kvflash.core.buffers import borrow
from kvflash.core.errors import DriveError
from kvflash.core.labels import check_names
from kvflash.core.removals import host_time_ns
from kvflash.core.stats import PutStatus
from kvflash.io.waiting import BLOCKING, Waiter, run_blocking
from kvflash.volume.options import largest_block_bytes


class Writer:
    """Writes to the joined store, and otherwise calls the node's actor. Any thread may call it."""

    def __init__(self, cluster: ClusterView, own: OwnStore, client_stats: ClientStats) -> None:
        self._cluster = cluster
        self._own = own
        self._client_stats = client_stats
        self._lock = threading.Lock()
        self._puts = itertools.count()
        self._unflushed: dict[str, int] = {}
        """For each epoch of the actor, the number of the last unflushed put that it took.

        The number lets a flush tell whether another put came while it ran.
        """

    @property
    def largest_block_bytes(self) -> int:
        opened = self._cluster.opened
        listed = largest_block_bytes(opened.capacity_bytes if opened else sys.maxsize)
        return self._own.call(lambda core: core.largest_block_bytes) or listed

    async def put(self, put: PutArguments, waiter: Waiter) -> list[PutStatus]:
        put, sizes = self._check(put)
        await waiter.pause()  # Calls to Ray take CPU time, which a `submit_` call must not spend.
        if any(held := await self._held_by_peers(put, waiter)):
            # A second copy would only evict another block.
            blocks = [None if skip else block for block, skip in zip(put.blocks, held, strict=True)]
            put = put._replace(blocks=blocks, direct=True)
            self._client_stats.add("duplicate_blocks", sum(map(all, zip(held, sizes, strict=True))))
            sizes = [0 if skip else size for size, skip in zip(sizes, held, strict=True)]
        statuses = await self._own.ask(lambda core: core.put(put, waiter))
        return await self._call_actor(put, sizes, waiter) if statuses is None else statuses

    def put_nowait(self, put: PutArguments) -> list[PutStatus]:
        put, sizes = self._check(put)
        for peer in self._cluster.usable_peers() if put.start else ():
            peer.send("touch", put.chain.to_list()[: put.start])
        if (statuses := self._own.call(lambda core: core.put_nowait(put))) is not None:
            return statuses
        return run_blocking(self._call_actor(put, sizes, BLOCKING, nowait=True))

    async def flush(self, waiter: Waiter) -> bool:
        """Flushes the puts that went to the actor. False if it restarted since, or is silent."""
        with self._lock:
            unflushed = self._unflushed.copy()
        if self._own.core and not unflushed:
            return True
        epoch = None
        if (link := self._cluster.own) and not link.overdue:
            epoch = await link.send("flush", no_deadline=True).answer(waiter)
        if epoch is not None:
            with self._lock:
                self._unflushed = dict(self._unflushed.items() - unflushed.items())
        if isinstance(epoch, DriveError):
            raise epoch
        return unflushed.keys() <= {epoch}

    def _check(self, put: PutArguments) -> tuple[PutArguments, list[int]]:
        """Refuses what a store refuses, before any wait. Also gives the sizes of the blocks."""
        blocks = list(put.blocks) if isinstance(put.blocks, Iterator) else put.blocks
        sizes = borrow(blocks, writable=False, gaps=put.direct).sizes
        start = operator.index(put.start)
        check_put(len(put.chain), sizes, start, self.largest_block_bytes)
        names = check_names(put.names, len(sizes)) or None
        return put._replace(blocks=list(blocks), start=start, names=names), sizes

    async def _held_by_peers(self, put: PutArguments, waiter: Waiter) -> list[bool]:
        """Whether a peer has each block. Asking also marks the chain as used on the peers."""
        found, peers = Lookup(put.chain), self._cluster.usable_peers()
        count = len(put.chain)
        if peers and await self._own.ask(lambda core: core.match(put.chain, waiter)) != count:
            asked = [peer.send("sizes", found.keys, True) for peer in peers]
            await found.add_answers(asked, range(count), waiter)
        return list(map(bool, found.sizes[put.start :]))

    async def _call_actor(
        self, put: PutArguments, sizes: list[int], waiter: Waiter, nowait: bool = False
    ) -> list[PutStatus]:
        answer, sent = None, list[Request]()
        if link := self._cluster.usable_own():
            blocks = [list(map(PickleBuffer, pieces_of(block))) for block in put.blocks]  # type: ignore[arg-type]
            keys = Offer(put.chain.to_list(), put.terms.backlog, put.terms.whole)
            arguments = keys, blocks, put.start, put.labels, put.names, nowait

            def send() -> None:
                sent.append(link.send("put", *arguments, host_time_ns(), no_deadline=not nowait))

            try:
                await run_copy(send, sum(sizes), waiter)
            except asyncio.CancelledError:
                for request in sent:  # Without a deadline, cancelled puts could pile up in Ray.
                    link.start_deadline(request.future)
                raise
            answer = await sent[0].answer(waiter)
        if isinstance(answer, ValueError):
            raise answer
        if answer is None:
            self._client_stats.add("dropped_blocks", len(sizes) - sizes.count(0))
            return dropped(sizes)
        with self._lock:
            self._unflushed[answer[0]] = next(self._puts)
        return list(answer[1])
