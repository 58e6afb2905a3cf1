"""A client's puts. It writes to the places that the server gives, and stages for `put_nowait`."""

import contextlib
import functools
import itertools
import operator
import time
from concurrent.futures import Future

from kvflash import _native
from kvflash._native import Chain
from kvflash.core.buffers import borrow
from kvflash.core.labels import check_names
from kvflash.core.stats import PutStatus
from kvflash.io.futures import FutureWaiter
from kvflash.io.waiting import Waiter, completion_of
from kvflash.server.connector import Connector
from kvflash.server.durability import Durability
from kvflash.server.link import UnavailableError, body_of, fields_of
from kvflash.server.protocol import Op, pack_int, pack_ints, unpack_ints
from kvflash.server.traffic import Traffic
from kvflash.store.options import Options, largest_block_bytes
from kvflash.store.puts import STATUSES, PutArguments, check_put, settle_repeats
from kvflash.volume.compression import EncodingMemory
from kvflash.volume.volume import DROPPED, DUPLICATE, STORED

# `put_nowait` waits this long to hear which blocks are new, and then not again until it has.
_PREVIEW_TIMEOUT_S = 0.05


class Writer:
    """Any thread may call."""

    def __init__(
        self,
        connector: Connector,
        staged: _native.Index,
        copier: _native.Queue,
        durability: Durability,
        traffic: Traffic,
        options: Options,
    ) -> None:
        self.staged = staged
        self.encoding_memory = EncodingMemory()
        self._connector = connector
        self._copier = copier
        self._durability = durability
        self._traffic = traffic
        self._staging_bytes = options.staging_bytes
        self._compress = options.compress
        self._no_tags = _native.Tags(self.staged, b"", [], False)
        self._numbers = itertools.count()
        self._futures = FutureWaiter()
        self._sending: set[Future[None]] = set()
        self._late_preview: _native.Reply | None = None

    @property
    def largest_block_bytes(self) -> int:
        return largest_block_bytes(self._connector.link.server["settings"]["capacity"])

    async def put(self, call: _native.Call, put: PutArguments, waiter: Waiter) -> list[PutStatus]:
        blocks, start = self._check(put)
        names = check_names(put.names, len(blocks.sizes))
        sizes = blocks.sizes
        if len(self.staged):  # The first write wins.
            staged = self.staged.sizes(put.chain, None)[start:]
            sizes = [0 if own else size for size, own in zip(sizes, staged, strict=True)]
        outcomes, _ = await self._send(
            call, put.chain, start, blocks, sizes, put.labels, names, waiter
        )
        return self._count(outcomes, blocks.sizes)

    def put_nowait(self, call: _native.Call, put: PutArguments) -> list[PutStatus]:
        (blocks, start), chain = self._check(put), put.chain
        sizes, (absent, repeats) = blocks.sizes, self.staged.absent(chain, start, None)
        foreseen = self._preview(chain, start, sizes, put.labels)
        outcomes = bytearray([DUPLICATE]) * len(sizes)
        for position in absent:
            outcomes[position] = DUPLICATE if foreseen[position] == DUPLICATE else DROPPED
        wanted = [position for position in absent if foreseen[position] == STORED]
        room = call.hold(
            _native.Reservation(self.staged, [sizes[i] for i in wanted], self._staging_bytes)
        )
        positions = wanted[: room.count]
        copying = _native.Copying(self._copier, chain, blocks, start, positions)
        copying.run()
        copies = copying.finish()
        # Whatever interrupts this call or the sending, the copies leave staging with it.
        keys = Chain([copy.key for copy in copies])
        unstage = _native.Deferred(functools.partial(self.staged.remove, keys))
        unsent = call.hold(_native.Deferred(unstage.release))  # A traceback may keep `unstage`.
        views: list[memoryview | None] = [None] * len(sizes)
        for position, copy in zip(positions, copies, strict=True):
            is_new = self.staged.hold(copy, 0, self._no_tags)
            outcomes[position] = STORED if is_new else DUPLICATE
            views[position] = copy.view() if is_new else None
        room.release()
        settle_repeats(outcomes, repeats)
        if copies:
            staged = PutArguments(chain, views, start, put.labels)
            self._sending.add(sent := self._futures.submit(self._send_staged(staged, unstage)))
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

    def close(self) -> None:
        self._futures.close()

    def _check(self, put: PutArguments) -> tuple[_native.Blocks, int]:
        blocks = borrow(put.blocks, writable=False, gaps=put.direct)
        start = operator.index(put.start)
        check_put(len(put.chain), blocks.sizes, start, self.largest_block_bytes)
        self._durability.reports.note_put()
        return blocks, start

    def _preview(self, chain: Chain, start: int, sizes: list[int], labels: bytes) -> bytes:
        """If the server does not say at once, every block counts as new."""
        body = body_of(chain.pack(), pack_int(start), pack_ints(sizes), labels)
        if self._late_preview is None or self._late_preview.settled:
            reply = self._connector.link.channel.request(Op.PREVIEW, body, True)
            if reply.settled or reply.wait(_PREVIEW_TIMEOUT_S):
                with contextlib.suppress(UnavailableError):
                    return fields_of(reply)[0]
            self._late_preview = reply
        return bytes([STORED if self._connector.expects_link() else DROPPED]) * len(sizes)

    async def _send_staged(self, put: PutArguments, unstage: _native.Deferred) -> None:
        with _native.Scope(_native.Calls()) as call:
            call.hold(unstage)
            await self._futures.pause()
            blocks = borrow(put.blocks, writable=False, gaps=True)
            sizes = blocks.sizes
            try:
                outcomes, has_failed = await self._send(
                    call, put.chain, put.start, blocks, sizes, put.labels, [], self._futures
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
    ) -> tuple[bytes, bool]:
        """Gives the outcomes, and whether a drive or the server has failed the put."""
        number = pack_int(next(self._numbers))
        body = body_of(number, chain.pack(), pack_int(start), pack_ints(sizes), labels, *names)
        op = Op.PUT_COMPRESSED if self._should_compress(blocks, sizes) else Op.PUT
        await self._connector.turns.take(call, waiter)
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
