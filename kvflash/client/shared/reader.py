"""A client's lookups and reads.

The server holds nothing for a read. If a block has moved by the time that it is read, it fails its
checksum like a damaged one, and the client asks where it is now.
"""

import contextlib
import errno
import logging
from typing import Any

from kvflash import _native
from kvflash._native import Chain
from kvflash.client.shared.connector import Connector
from kvflash.client.shared.link import Link, UnavailableError, body_of
from kvflash.client.shared.outbox import Staged
from kvflash.client.shared.requests import Requests
from kvflash.client.shared.traffic import Traffic
from kvflash.io.waiting import Waiter
from kvflash.server.protocol import Op, pack_ints, unpack_int, unpack_ints

logger = logging.getLogger("kvflash")

_RETRIES = 2


class Reader:
    """Any thread may call."""

    def __init__(
        self,
        connector: Connector,
        requests: Requests,
        staged: Staged,
        copier: _native.Queue,
        traffic: Traffic,
    ) -> None:
        """A block leaves `staged` only once the server has it, so that is looked at first."""
        self._connector = connector
        self._requests = requests
        self._staged = staged
        self._copier = copier
        self._traffic = traffic

    async def match(self, chain: Chain, waiter: Waiter) -> int:
        if len(self._staged.index):
            return [*await self.sizes(chain, waiter), None].index(None)
        try:
            _, (count,) = await self._requests.ask(Op.MATCH, body_of(chain.pack()), waiter)
        except UnavailableError:
            return 0
        return unpack_int(count)

    async def sizes(self, chain: Chain, waiter: Waiter) -> list[int | None]:
        if self._staged.has_any(chain) and not await self._staged.refresh(waiter):
            return [None] * len(chain)
        staged = self._staged.index.sizes(chain, None)
        try:
            _, (sizes,) = await self._requests.ask(Op.SIZES, body_of(chain.pack()), waiter)
        except UnavailableError:
            return staged
        return [own or size or None for own, size in zip(staged, unpack_ints(sizes), strict=True)]

    async def read(
        self,
        call: _native.Call,
        chain: Chain,
        buffers: _native.Blocks | None,
        waiter: Waiter,
        only_prefix: bool = False,
    ) -> list[Any]:
        """For each key None, or else its block: a view, or True where there are `buffers`."""
        asked = len(chain) if buffers is None else len(chain) - buffers.sizes.count(0)
        results: list[Any] = [None] * len(chain)
        staged: list[int] = []
        with contextlib.suppress(UnavailableError):
            if self._staged.has_any(chain):
                if not await self._staged.refresh(waiter):
                    raise UnavailableError
                if only_prefix:
                    chain, only_prefix = chain.head(await self.match(chain, waiter)), False
                staged = await self._read_staged(call, chain, buffers, results, waiter)
            body = body_of(chain.pack(), b"1" * only_prefix)
            link, (places,) = await self._connector.ask(Op.LOCATE, body, waiter)
            for retries_left in range(_RETRIES, -1, -1):
                io = call.hold(link.channel.read(chain, buffers, places, staged))
                io.submit()
                await waiter.settle([io], borrowed=buffers is not None)
                failed, hit_bytes = io.collect(results, self._traffic.meter)
                self._traffic.add(read_bytes=hit_bytes)
                if not failed:
                    break
                if not retries_left:
                    logger.warning(
                        "kvflash: %d blocks missed but are intact; their buffers may have been "
                        "unmapped, or changed during the read",
                        len(failed),
                    )
                    break
                link, places = await self._recheck(link, chain, failed, waiter)
        hits = sum(result is not None for result in results)
        self._traffic.add(flash_hits=hits, misses=asked - hits)
        return results

    async def _read_staged(
        self,
        call: _native.Call,
        chain: Chain,
        buffers: _native.Blocks | None,
        results: list[Any],
        waiter: Waiter,
    ) -> list[int]:
        read = call.hold(_native.Read(self._staged.index, self._copier, chain, buffers))
        read.submit()
        await waiter.settle([read], borrowed=buffers is not None)
        read.finish()
        found = read.views() if buffers is None else [hit or None for hit in read.hits()]
        results[: len(found)] = found
        return [position for position, result in enumerate(found) if result is not None]

    async def _recheck(
        self, link: Link, chain: Chain, failed: list[int], waiter: Waiter
    ) -> tuple[Link, bytes]:
        """Only the server's own read can tell a damaged block from a bad buffer."""
        body = body_of(chain.pack(), pack_ints(failed))
        if any(device.queue.failure == errno.ETIMEDOUT for device in link.devices):
            link.channel.request(Op.RECHECK, body, False)  # So that the server finds the hang too.
            link.channel.check_drives()
            raise UnavailableError
        with _native.Scope(_native.Calls()) as turn:
            await self._connector.slots.take(turn, waiter)
            link, (places,) = await self._connector.ask(Op.RECHECK, body, waiter, quick=False)
        return link, places
