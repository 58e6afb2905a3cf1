"""A local store with the calls that only a server makes."""

import asyncio
import fcntl
import functools
import itertools
import os
import secrets
from collections.abc import Callable, Sequence
from typing import Any, cast

from kvflash import _native
from kvflash.client.local import LocalStore
from kvflash.client.puts import PutArguments
from kvflash.core.labels import PurgeResult
from kvflash.core.removals import Kind
from kvflash.core.units import MIB, PAGE_BYTES
from kvflash.io.waiting import BLOCKING, Waiter, run_blocking
from kvflash.log.drive import Drive
from kvflash.policy.tier import to_ns
from kvflash.server.removals import ServerRemovalLog
from kvflash.volume.options import Options
from kvflash.volume.volume import WriteRemote

_CHECK_STEP_BYTES = 8 * MIB
_MIN_ROOM_TIMEOUT_S = 2.0
# A log lasts as long as the process, which closes and opens its store for each live change.
_removal_log_of = functools.cache(ServerRemovalLog)


class _RoomWaiter:
    """Gives up a wait for room. A client that is alive may hold its places for ever, as when its
    event loop is blocked.
    """

    def __init__(self, waiter: Waiter, timeout_s: float) -> None:
        self.wait, self.pause = waiter.wait, waiter.pause
        self._waiter = waiter
        self._timeout_s = timeout_s

    async def settle(self, batches: Sequence[_native.Pending], *, borrowed: bool = True) -> None:
        (room,) = cast(Sequence[_native.Completion], batches)
        timer = asyncio.get_running_loop().call_later(self._timeout_s, room.resolve, False)
        try:
            await self._waiter.settle(batches, borrowed=borrowed)
        finally:
            timer.cancel()


class ServedStore(LocalStore):
    """It has no RAM tier and stages nothing, so every block has a place on a drive."""

    def __init__(self, options: Options) -> None:
        self.id = secrets.token_hex(8)
        """Of this open."""
        self.causes_at_close = ["the server could not flush when it ended"]
        self.activity_fd = os.memfd_create("kvflash", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(self.activity_fd, PAGE_BYTES)
            fcntl.fcntl(self.activity_fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
            super().__init__(options)
        except BaseException:
            os.close(self.activity_fd)
            raise
        self.index = self._index
        # By then a client that was stopped has lost its places.
        self._room_timeout_s = max(2 * options.deadline_s, _MIN_ROOM_TIMEOUT_S)
        self.responder = _native.Responder(self._index, to_ns(options.retention_s or 0))
        self.drives: list[Drive] = self._volume.drives
        for number, drive in enumerate(self.drives):
            drive.device.queue.share_activity(self.activity_fd, number)
        self.clients: set[object] = set()
        """Those that have not left, and so may come to the next server with staged blocks."""
        self._early_keeps: dict[bytes, int] = {}
        """When each keep ends, in nanoseconds, of the keys that had no block to save it with."""
        latest = max((drive.superblock for drive in self.drives), key=lambda each: each.epoch)
        self.removals = _removal_log_of(latest.store_id)
        self.removals.open(latest.epoch)

    async def delete(self, chain: _native.Chain, waiter: Waiter) -> None:
        self.removals.add(Kind.DELETE, chain.pack())
        await super().delete(chain, waiter)

    async def purge(self, selector: bytes, erase: bool, waiter: Waiter) -> PurgeResult:
        self.removals.add(Kind.PURGE, selector)
        return await super().purge(selector, erase, waiter)

    async def keep(self, chain: _native.Chain, for_s: float, waiter: Waiter) -> None:
        if len(self._early_keeps) > 2 * self._index.keep_count:
            self._early_keeps = self.early_keeps()
        until_ns = to_ns(self._volume.tier.now() + for_s)
        for key in chain.to_list():
            if self._index.size_of(key):
                self._early_keeps.pop(key, None)
            else:
                self._early_keeps[key] = until_ns
        await super().keep(chain, for_s, waiter)

    def early_keeps(self) -> dict[bytes, int]:
        """The keeps in force whose blocks are still to be put. No drive has them."""
        return {
            key: until_ns
            for key, until_ns in self._early_keeps.items()
            if not (self._index.size_of(key) or self._index.count_unkept(_native.Chain([key])))
        }

    def restore_early_keeps(self, keeps: dict[bytes, int]) -> None:
        """Takes over those of the store that a change has closed."""
        self._early_keeps = keeps
        for key, until_ns in keeps.items():
            self._index.keep(_native.Chain([key]), until_ns)

    def index_for(self, chain: _native.Chain | None) -> _native.Index:
        """Up to date for these keys."""
        self._expiry.step(chain)
        return self._index

    def locate(self, chain: _native.Chain, only_prefix: bool) -> bytes:
        index = self.index_for(chain)
        if only_prefix:
            chain = chain.head(index.match(chain, None))
        self._record_use(chain)
        return _native.locate(index, chain)

    async def check_blocks(self, keys: list[bytes], waiter: Waiter) -> list[bytes]:
        """Reads them, drops those that fail, and gives the keys of those."""
        dropped: list[bytes] = []
        sizes = self._index.sizes(_native.Chain(keys), None)
        totals = zip(keys, itertools.accumulate(size or 0 for size in sizes), strict=True)
        for _, step in itertools.groupby(totals, lambda pair: pair[1] // _CHECK_STEP_BYTES):
            with self.lifetime.call() as call:
                read = await self._read_in_background(call, [key for key, _ in step], waiter)
                dropped += read.dropped
        return dropped

    def preview(self, put: PutArguments, sizes: list[int]) -> bytearray:
        with self.lifetime.call() as call:
            self._expiry.step(put.chain)
            return self._puts.preview(call, put, sizes)

    async def put_remote(
        self,
        put: PutArguments,
        sizes: list[int],
        write_remote: WriteRemote,
        answer: Callable[[bytearray], None],
        waiter: Waiter,
    ) -> None:
        with self.lifetime.call() as call:
            self._expiry.step(put.chain)
            waiter = _RoomWaiter(waiter, self._room_timeout_s)
            await self._puts.put_remote(call, put, sizes, write_remote, answer, waiter)

    async def sync(self, waiter: Waiter) -> dict[str, Any]:
        """A flush that leaves it to each client to tell its callers of the losses."""
        with self.lifetime.call():
            losses, none_left = await self._volume.sync(waiter)
        return {"causes": sorted(losses.causes), "none_left": none_left}

    def loss_causes(self) -> list[str]:
        return sorted(self._volume.losses().causes)

    def _release(self) -> None:
        try:
            self.removals.close(has_clients=bool(self.clients))  # While the store is still ours.
            self.causes_at_close = sorted(run_blocking(self._volume.sync(BLOCKING))[0].causes)
            super()._release()
        finally:
            os.close(self.activity_fd)
