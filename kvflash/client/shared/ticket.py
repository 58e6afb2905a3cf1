"""A client's puts. It writes to the places that the server gives, and stages for `put_nowait`."""

import contextlib
import functools
import itertools
import math
import operator
import time
from concurrent.futures import Future

from kvflash import _native
from kvflash._native import Chain
from kvflash.client.puts import STATUSES, PutArguments, check_put, settle_repeats
from kvflash.client.shared.connector import Connector
from kvflash.client.shared.durability import Durability
from kvflash.client.shared.link import UnavailableError, body_of
from kvflash.client.shared.outbox import Staged, StagedPut
from kvflash.client.shared.requests import Requests
from kvflash.client.shared.traffic import Traffic
from kvflash.core.buffers import borrow
from kvflash.core.labels import check_names
from kvflash.core.stats import PutStatus
from kvflash.io.futures import FutureWaiter
from kvflash.io.waiting import BLOCKING, Waiter, completion_of, run_blocking
from kvflash.server.protocol import Op, OvertakenError, pack_int, pack_ints, unpack_ints
from kvflash.volume.compression import EncodingMemory
from kvflash.volume.options import Options, largest_block_bytes
from kvflash.volume.volume import DROPPED, DUPLICATE, STORED

# `put_nowait` waits this long to hear which blocks are new, and then not again until it has.
_PREVIEW_TIMEOUT_S = 0.05


class Writer:
    """Any thread may call."""

    def __init__(
        self,
        connector: Connector,
        requests: Requests,
        staged: Staged,
        copier: _native.Queue,
        durability: Durability,
        traffic: Traffic,
        options: Options,
    ) -> None:
        self._staged = staged
        self.encoding_memory = EncodingMemory()
        self._connector = connector
        self._copier = copier
        self._durability = durability
        self._traffic = traffic
        self._staging_bytes = options.staging_bytes
        self._compress = options.compress
        self._no_tags = _native.Tags(staged.index, b"", [], False)
        self._numbers = itertools.count()
        self._futures = FutureWaiter()
        self._sending: set[Future[None]] = set()
        self._requests = requests

    @property
    def largest_block_bytes(self) -> int:
        return largest_block_bytes(self._connector.link.server["settings"]["capacity"])

    async def put(self, call: _native.Call, put: PutArguments, waiter: Waiter) -> list[PutStatus]:
        blocks, start = self._check(put)
        names = check_names(put.names, len(blocks.sizes))
        sizes = blocks.sizes
        if self._staged.has_any(put.chain) and await self._staged.refresh(waiter):
            staged = self._staged.index.sizes(put.chain, None)[start:]  # The first write wins.
            sizes = [0 if own else size for size, own in zip(sizes, staged, strict=True)]
        outcomes, _ = await self._send(
            call, put.chain, start, blocks, sizes, put.labels, names, waiter
        )
        return self._count(outcomes, blocks.sizes)

    def put_nowait(self, call: _native.Call, put: PutArguments) -> list[PutStatus]:
        (blocks, start), chain, index = self._check(put), put.chain, self._staged.index
        sizes, staged = blocks.sizes, StagedPut(put.labels)
        foreseen, has_answered = self._preview(chain, start, sizes, put.labels)
        absent, repeats = index.absent(chain, start, None)
        if len(absent) + len(repeats) < len(sizes):
            # Some are staged already, but may have been removed since. In doubt, they go again.
            refresh = self._staged.refresh
            is_sure = has_answered and run_blocking(refresh(BLOCKING, _PREVIEW_TIMEOUT_S))
            absent, repeats = (index if is_sure else _native.Index()).absent(chain, start, None)
        outcomes = bytearray([DUPLICATE]) * len(sizes)
        for position in absent:
            outcomes[position] = DUPLICATE if foreseen[position] == DUPLICATE else DROPPED
        wanted = [position for position in absent if foreseen[position] == STORED]
        room = call.hold(self._reserve([sizes[i] for i in wanted]))
        positions = wanted[: room.count]
        copying = _native.Copying(self._copier, chain, blocks, start, positions)
        copying.run()
        copies = copying.finish()
        staged.keys = {copy.key for copy in copies}
        staged.listed = staged.keys.copy()
        # Whatever interrupts this call or the sending, the copies leave staging with it.
        unstage = _native.Deferred(functools.partial(self._staged.remove, staged))
        unsent = call.hold(_native.Deferred(unstage.release))  # A traceback may keep `unstage`.
        views: list[memoryview | None] = [None] * len(sizes)
        with _native.Locked(self._staged.lock):
            self._staged.add(staged)
            for position, copy in zip(positions, copies, strict=True):
                is_new = index.hold(copy, 0, self._no_tags)
                outcomes[position], views[position] = STORED if is_new else DUPLICATE, copy.view()
                if not is_new:
                    staged.listed.remove(copy.key)
        room.release()
        if len(staged.listed) < len(copies):
            staged.room = self._reserve([sizes[i] for i in positions if outcomes[i] == DUPLICATE])
        settle_repeats(outcomes, repeats)
        if copies:
            sending = self._send_staged(PutArguments(chain, views, start, b""), staged, unstage)
            self._sending.add(sent := self._futures.submit(sending))
            sent.add_done_callback(self._sending.discard)
            unsent.dismiss()
        else:
            self._connector.link.post(Op.TOUCH, chain.pack())
        if DUPLICATE in foreseen:  # Whoever put it may not have flushed.
            self._durability.note_change(self._connector.link)
        return self._count(outcomes, sizes)

    async def drain(self, waiter: Waiter) -> None:
        """Waits until all that is staged now has been written or dropped."""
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

    def _check(self, put: PutArguments) -> tuple[_native.Blocks, int]:
        blocks = borrow(put.blocks, writable=False, gaps=put.direct)
        start = operator.index(put.start)
        check_put(len(put.chain), blocks.sizes, start, self.largest_block_bytes)
        self._durability.reports.note_put()
        return blocks, start

    def _reserve(self, sizes: list[int]) -> _native.Reservation:
        return _native.Reservation(self._staged.index, sizes, self._staging_bytes)

    def _preview(
        self, chain: Chain, start: int, sizes: list[int], labels: bytes
    ) -> tuple[bytes, bool]:
        """The outcomes, and whether they are the server's. If it is late, every block is new."""
        body = body_of(chain.pack(), pack_int(start), pack_ints(sizes), labels)
        with contextlib.suppress(UnavailableError):
            asking = self._requests.ask(Op.PREVIEW, body, BLOCKING, _PREVIEW_TIMEOUT_S)
            return run_blocking(asking)[1][0], True
        return bytes([STORED if self._connector.expects_link() else DROPPED]) * len(sizes), False

    async def _send_staged(
        self, put: PutArguments, staged: StagedPut, unstage: _native.Deferred
    ) -> None:
        with _native.Scope(_native.Calls()) as holding:
            holding.hold(unstage)
            await self._futures.pause()
            blocks = borrow(put.blocks, writable=False, gaps=True)
            while staged.keys:
                try:
                    with _native.Scope(_native.Calls()) as call:
                        await self._send_rest(call, put, blocks, staged)
                    break
                except OvertakenError:
                    await self._staged.refresh(self._futures, only=[staged])

    async def _send_rest(
        self, call: _native.Call, put: PutArguments, blocks: _native.Blocks, staged: StagedPut
    ) -> None:
        """Of a staged put, the blocks that are not known to have been removed."""
        checked = pack_int(staged.checked_ns)  # First, since `keys` may shrink meanwhile.
        given = zip(put.chain.to_list()[put.start :], blocks.sizes, strict=True)
        sizes = [size if key in staged.keys else 0 for key, size in given]
        try:
            outcomes, has_failed = await self._send(
                call, put.chain, put.start, blocks, sizes, staged.labels, [], self._futures, checked
            )
        except ValueError:  # The store has shrunk, or has reached its limit of labels.
            outcomes, has_failed = bytes([DROPPED]) * (len(sizes) - sizes.count(0)), True
        # Blocks for which there was no room after all count as evicted, as in a local store.
        if has_failed and DROPPED in outcomes:
            self._durability.note_lost_blocks(outcomes.count(DROPPED))

    async def _send(
        self,
        call: _native.Call,
        chain: Chain,
        start: int,
        blocks: _native.Blocks,
        sizes: list[int],
        labels: bytes,
        names: list[bytes],
        waiter: Waiter,
        checked: bytes = b"",
    ) -> tuple[bytes, bool]:
        """Gives the outcomes, and whether a drive or the server has failed the put."""
        number = pack_int(next(self._numbers))
        fields = chain.pack(), pack_int(start), pack_ints(sizes), labels, checked, *names
        body = body_of(number, *fields)
        op = Op.PUT_COMPRESSED if self._should_compress(blocks, sizes) else Op.PUT
        await self._connector.slots.take(call, waiter)
        if op == Op.PUT_COMPRESSED:
            await self.encoding_memory.reserve(call, sizes, waiter)
        give_up = time.monotonic() + self._connector.deadline_s
        with contextlib.suppress(UnavailableError):
            while time.monotonic() < give_up:
                link = await self._connector.wait_for_link(waiter, give_up)
                # Released after the call's I/O has ended, so the places may be used again.
                abort = functools.partial(link.channel.post_after_io, Op.ABORT, body_of(number))
                pending = call.hold(_native.Deferred(abort))
                with contextlib.suppress(UnavailableError):
                    places, outcomes, *step = await link.ask(op, body, waiter)
                    has_failed = False
                    while places or step:
                        write = call.hold(link.channel.write(chain, start, blocks, places))
                        write.submit()
                        if step:
                            to_encode = unpack_ints(step[0])
                            encoding = _native.Encoding(
                                self._copier, chain, blocks, start, to_encode
                            )
                            call.hold(encoding).submit()
                            await waiter.settle([write, encoding])
                            encoding.finish()
                            step = [pack_ints(blocks.stored_sizes(to_encode))]
                        else:
                            await waiter.settle([write])
                        has_failed |= bool(write.error)
                        link.channel.check_drives()
                        written = body_of(number, write.results(), *step)
                        places, outcomes, *step = await link.ask(Op.WRITTEN, written, waiter)
                    pending.dismiss()
                    self._durability.note_change(link)
                    return outcomes, has_failed
        return bytes(DROPPED if size else DUPLICATE for size in sizes), True

    def _should_compress(self, blocks: _native.Blocks, sizes: list[int]) -> bool:
        is_on = self._compress
        if is_on is None:
            is_on = self._connector.link.server["settings"]["compress"]
        return bool(is_on) and blocks.may_compress([i for i, size in enumerate(sizes) if size])

    def _count(self, outcomes: bytes | bytearray, sizes: list[int]) -> list[PutStatus]:
        self._traffic.add(
            stored_blocks=outcomes.count(STORED),
            duplicate_blocks=outcomes.count(DUPLICATE) - sizes.count(0),
            dropped_blocks=outcomes.count(DROPPED),
            put_bytes=sum(itertools.compress(sizes, map(STORED.__eq__, outcomes))),
        )
        return [STATUSES[outcome] for outcome in outcomes]
