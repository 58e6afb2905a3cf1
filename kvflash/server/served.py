"""The store that a server has open: its allocator, and what only clients make necessary."""

import asyncio
import contextlib
import dataclasses
import fcntl
import functools
import itertools
import os
import secrets
from collections.abc import Sequence
from typing import Any, cast

from kvflash import _native
from kvflash.core.labels import MAX_BLOCK_NAME_BYTES, PurgeResult
from kvflash.core.removals import Kind
from kvflash.core.stats import Stats
from kvflash.core.units import MIB, PAGE_BYTES
from kvflash.io.lifetime import Lifetime
from kvflash.io.waiting import BLOCKING, Waiter, run_blocking
from kvflash.policy.tier import to_ns
from kvflash.server.protocol import MAX_BODY_BYTES, MAX_PINNED_KEYS, MAX_PINS
from kvflash.server.removals import ServerRemovalLog
from kvflash.volume.allocator import Allocator
from kvflash.volume.history import History
from kvflash.volume.losses import Losses
from kvflash.volume.options import Options
from kvflash.volume.placement import MAX_LABEL_SETS, Placement, Put, check_put

_CHECK_STEP_BYTES = 8 * MIB
# Half of it takes small puts. It is small, since a read of a staged block waits for its write.
_STAGING_BYTES = 32 * MIB
_MIN_ROOM_TIMEOUT_S = 2.0
# A log lasts as long as the process, which closes and opens its store for each live change.
_removal_log_of = functools.cache(ServerRemovalLog)


class RoomWaiter:
    """Gives up a wait for room. A client that is alive may hold its extents for ever, as when its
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


class ServedStore:
    """Making one blocks. Then only the event loop's thread may call, but for `stats`."""

    def __init__(self, options: Options, history: History) -> None:
        self.id = secrets.token_hex(8)
        """Of this open."""
        self.causes_at_close = ["the server could not flush when it ended"]
        # By then a client that was stopped has lost its extents.
        self.room_timeout_s = max(2 * options.deadline_s, _MIN_ROOM_TIMEOUT_S)
        self.clients: set[object] = set()
        """Those that have not left, and so may come to the next server with staged blocks."""
        self._early_keeps: dict[bytes, int] = {}
        """When each keep ends, in nanoseconds, of the keys that had no block to save it with."""
        self.lifetime = Lifetime(self._tick, self._release, options.deadline_s, "store")
        with contextlib.ExitStack() as undo:
            self.activity_fd = os.memfd_create("kvflash", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            undo.callback(os.close, self.activity_fd)
            os.ftruncate(self.activity_fd, PAGE_BYTES)
            fcntl.fcntl(self.activity_fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
            options = dataclasses.replace(options, staging_bytes=_STAGING_BYTES)
            self.allocator = Allocator(options, self.lifetime, undo, history)
            self._volume = volume = self.allocator.volume
            self.index, self.drives = volume.index, volume.drives
            for number, drive in enumerate(self.drives):
                drive.device.queue.share_activity(self.activity_fd, number)
                volume.writers[number].appender.room_timeout_s = self.room_timeout_s
            latest = max((drive.superblock for drive in self.drives), key=lambda each: each.epoch)
            self.removals = _removal_log_of(latest.store_id)
            self.removals.open(latest.epoch)
            self.responder = self._make_responder(options)
            self.lifetime.start()
            undo.pop_all()

    def stats(self) -> Stats:
        self.allocator.expiry.step()
        return self.allocator.collector.stats()

    def ticket(self, call: _native.Call, put: Put) -> Placement:
        check_put(len(put.chain), put.blocks.sizes, put.start, self.allocator.largest_block_bytes)
        return self.allocator.ticket(call, put)

    async def delete(self, chain: _native.Chain, waiter: Waiter) -> None:
        self._log_removal(Kind.DELETE, chain.pack())
        await self.allocator.delete(chain, waiter)

    async def purge(self, selector: bytes, erase: bool, waiter: Waiter) -> PurgeResult:
        self._log_removal(Kind.PURGE, selector)
        return await self.allocator.purge(selector, erase, waiter)

    async def keep(self, chain: _native.Chain, for_s: float, waiter: Waiter) -> None:
        if len(self._early_keeps) > 2 * self.index.keep_count:
            self._early_keeps = self.early_keeps()
        until_ns = to_ns(self._volume.tier.now() + for_s)
        for key in chain.to_list():
            if self.index.size_of(key):
                self._early_keeps.pop(key, None)
            else:
                self._early_keeps[key] = until_ns
        await self.allocator.keep(chain, for_s, waiter)

    def early_keeps(self) -> dict[bytes, int]:
        """The keeps in force whose blocks are still to be put. No drive has them."""
        return {
            key: until_ns
            for key, until_ns in self._early_keeps.items()
            if not (self.index.size_of(key) or self.index.count_unkept(_native.Chain([key])))
        }

    def restore_early_keeps(self, keeps: dict[bytes, int]) -> None:
        """Takes over those of the store that a change has closed."""
        self._early_keeps = keeps
        for key, until_ns in keeps.items():
            self.index.keep(_native.Chain([key]), until_ns)

    async def recheck(self, chain: _native.Chain, positions: list[int], waiter: Waiter) -> bytes:
        """The extents of those that are intact. It waits for any that are still staged."""
        keys = list(map(chain.to_list().__getitem__, positions))
        await self.check_blocks(keys, waiter)
        if self.index.copies(_native.Chain(keys)):
            await self._volume.drain(waiter)
        return _native.locate(self.index, chain, positions)

    async def check_blocks(self, keys: list[bytes], waiter: Waiter) -> list[bytes]:
        """Reads them, drops those that fail, and gives the keys of those."""
        dropped: list[bytes] = []
        sizes = self.index.sizes(_native.Chain(keys), None)
        totals = zip(keys, itertools.accumulate(size or 0 for size in sizes), strict=True)
        for _, step in itertools.groupby(totals, lambda pair: pair[1] // _CHECK_STEP_BYTES):
            with self.lifetime.call() as call:
                dropped += await self.allocator.check_blocks(call, [key for key, _ in step], waiter)
        return dropped

    async def sync(self, waiter: Waiter) -> dict[str, Any]:
        """A flush that leaves it to each client to tell its callers of the losses."""
        with self.lifetime.call():
            losses, none_left = await self._volume.sync(waiter)
        return {"causes": _causes_of(losses), "none_left": none_left}

    def loss_causes(self) -> list[str]:
        return _causes_of(self._volume.losses())

    def begin_close(self) -> None:
        self._volume.loss_reports.note_close()
        self.lifetime.begin_close()

    def close(self) -> None:
        """Blocks."""
        self.begin_close()
        run_blocking(self.lifetime.close(BLOCKING))

    def _make_responder(self, options: Options) -> _native.Responder:
        responder = _native.Responder(
            self._volume.allocator,
            ttl_ns=to_ns(options.retention_s or 0),
            body_bytes=MAX_BODY_BYTES,
            pins=MAX_PINS,
            pinned_keys=MAX_PINNED_KEYS,
            block_bytes=self.allocator.largest_block_bytes,
            name_bytes=MAX_BLOCK_NAME_BYTES,
            label_sets=MAX_LABEL_SETS,
        )
        responder.may_reserve = not (self._volume.tier.judges_puts or self._volume.budget.limited)
        responder.latest_removal_ns = self.removals.latest_ns
        return responder

    def _log_removal(self, kind: Kind, body: bytes) -> None:
        self.removals.add(kind, body)
        self.responder.latest_removal_ns = self.removals.latest_ns

    def _tick(self) -> None:
        self.allocator.tick()

    def _release(self) -> None:
        try:
            self.removals.close(has_clients=bool(self.clients))  # While the store is still ours.
            self.causes_at_close = _causes_of(run_blocking(self._volume.sync(BLOCKING))[0])
            self.allocator.close()
        finally:
            os.close(self.activity_fd)


def _causes_of(losses: Losses) -> list[str]:
    """The server does not know whose small puts it has lost, so it tells every client."""
    lost = [f"the server has lost {losses.blocks} blocks to write errors"] if losses.blocks else []
    return sorted(losses.causes) + lost
