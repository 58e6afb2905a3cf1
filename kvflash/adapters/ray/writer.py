"""Puts, which stay on the client's node, and deletions, which go to every node."""

import itertools
import logging
import operator
import sys
import threading
from collections.abc import Iterable
from pickle import PickleBuffer

from kvflash.adapters.ray.client_stats import Tally
from kvflash.adapters.ray.cluster_view import Roster
from kvflash.adapters.ray.links import Wait, block
from kvflash.adapters.ray.payload import Parcel, batches, parcels_of
from kvflash.adapters.ray.send_queue import Outbox
from kvflash.core.buffers import Block
from kvflash.core.errors import DriveError
from kvflash.core.stats import PutStatus
from kvflash.io.waiting import run_blocking
from kvflash.store.puts import check_put, largest_block_bytes

logger = logging.getLogger("kvflash")

_LOST = "lost"


class Writer:
    """Any thread may call it."""

    def __init__(self, roster: Roster, tally: Tally, staging_bytes: int) -> None:
        self._roster = roster
        self._tally = tally
        self._lock = threading.Lock()
        self._puts = itertools.count()
        self._unflushed: dict[str, int] = {}
        """The marks of the store processes that took blocks, each with its latest put's number."""
        self.outbox = Outbox(staging_bytes, self._deliver)

    async def put(
        self, keys: list[bytes], blocks: Iterable[Block], start: int, wait: Wait
    ) -> list[PutStatus]:
        parcels, start = self._check(keys, blocks, start)
        return self._statuses(keys, start, parcels, await self._store(keys, parcels, wait))

    def put_nowait(self, keys: list[bytes], blocks: Iterable[Block], start: int) -> list[PutStatus]:
        parcels, start = self._check(keys, blocks, start)
        known = self.outbox.add(keys, parcels) if self._roster.usable_own() else {}
        self._tally.add("duplicate_blocks", operator.countOf(known.values(), PutStatus.DUPLICATE))
        self._tally.add("dropped_blocks", len(parcels) - len(known))
        return self._statuses(keys, start, parcels, known)

    async def delete(self, keys: list[bytes], wait: Wait) -> list[str]:
        if not keys:
            return []
        await self.outbox.drain(wait)
        await self._roster.refresh(wait)
        members, links = self._roster.members, self._roster.links
        asked = {
            node_id: link.send("delete", keys, patient=True)
            for node_id, link in links.items()
            if not link.stuck
        }
        for request in asked.values():  # So that the deadlines of stuck nodes run side by side.
            request.link.send("ping")
        done = {node_id for node_id, request in asked.items() if await request.answer(wait)}
        if missed := [member.node_id for member in members if member.node_id not in done]:
            nodes = ", ".join(node_id[:8] for node_id in missed)
            logger.warning("kvflash: a delete did not reach these nodes: %s", nodes)
        return missed

    async def flush(self, wait: Wait) -> bool:
        """False if blocks were taken by a store that cannot vouch for them now."""
        await self.outbox.drain(wait)
        with self._lock:
            owed = self._unflushed.copy()
        life = None
        if (own := self._roster.own) and not own.stuck:
            life = await own.send("flush", patient=True).answer(wait)
        if life is not None:
            with self._lock:
                self._unflushed = dict(self._unflushed.items() - owed.items())
        if isinstance(life, DriveError):
            raise life
        return owed.keys() <= {life}

    def _check(
        self, keys: list[bytes], blocks: Iterable[Block], start: int
    ) -> tuple[dict[int, Parcel], int]:
        """The blocks by position, each key's first only. Refuses what a store refuses."""
        parcels, start = parcels_of(blocks, writable=False), operator.index(start)
        limit_bytes = largest_block_bytes(self._roster.capacity_bytes or sys.maxsize)
        check_put(len(keys), [parcel.size for parcel in parcels], start, limit_bytes)
        firsts: dict[bytes, int] = {}
        for position in range(start, len(keys)):
            firsts.setdefault(keys[position], position)
        return {position: parcels[position - start] for position in firsts.values()}, start

    def _statuses(
        self, keys: list[bytes], start: int, parcels: dict[int, Parcel], known: dict[int, PutStatus]
    ) -> list[PutStatus]:
        """A key's repeats share the fate of its first block."""
        kept = {keys[i] for i, status in known.items() if status is not PutStatus.DROPPED}
        statuses = []
        for position in range(start, len(keys)):
            otherwise = PutStatus.DUPLICATE if keys[position] in kept else PutStatus.DROPPED
            statuses.append(known.get(position, otherwise))
            self._tally.add(f"{otherwise.value}_blocks", position not in parcels)
        return statuses

    def _deliver(self, keys: list[bytes], parcels: dict[int, Parcel]) -> None:
        if len(run_blocking(self._store(keys, parcels, block))) < len(parcels):
            self._owe(_LOST)  # The caller was told that they were stored.

    async def _store(
        self, keys: list[bytes], parcels: dict[int, Parcel], wait: Wait
    ) -> dict[int, PutStatus]:
        """Leaves out the positions whose fate the node did not tell."""
        known: dict[int, PutStatus] = {}
        # A second copy would cost the cluster another block's place.
        for request in [peer.send("sizes", keys, True) for peer in self._roster.usable_peers()]:
            if sizes := await request.answer(wait):
                known |= {i: PutStatus.DUPLICATE for i in parcels if sizes[i]}
        self._tally.add("duplicate_blocks", len(known))
        end = None
        for run in _runs({i: parcel for i, parcel in parcels.items() if i not in known}):
            if (own := self._roster.usable_own()) is None:
                break
            blocks = [[PickleBuffer(piece) for piece in parcels[i].pieces] for i in run]  # type: ignore[arg-type]
            end = run[-1] + 1
            request = own.send("put", keys[:end], blocks, run[0], patient=True)
            if (answer := await request.answer(wait)) is None:
                break
            self._owe(answer[0])
            known.update(zip(run, answer[1], strict=True))
        if end != len(keys) and (own := self._roster.usable_own()):
            await own.send("touch", keys).answer(wait)
        self._tally.add("dropped_blocks", len(parcels) - len(known))
        return known

    def _owe(self, life: str) -> None:
        with self._lock:
            self._unflushed[life] = next(self._puts)


def _runs(parcels: dict[int, Parcel]) -> Iterable[list[int]]:
    """Batches of neighbours, since a store takes the blocks of `keys[start:]` with no gap."""
    sizes = {position: parcel.size for position, parcel in parcels.items()}
    for _, run in itertools.groupby(enumerate(parcels), lambda pair: pair[1] - pair[0]):
        yield from batches((position for _, position in run), sizes)
