"""One client, as its server sees it: its requests, and all that it holds."""

import asyncio
import collections
import contextlib
import functools
import json
import logging
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from kvflash import _native
from kvflash._native import Chain
from kvflash.client.puts import PutArguments
from kvflash.core.errors import Error
from kvflash.core.labels import MAX_SET_BYTES, is_label_set, is_selector, pack_selector
from kvflash.io.waiting import BLOCKING, Waiter, run_blocking
from kvflash.policy.tier import STEP_KEYS
from kvflash.server.connection import Transport
from kvflash.server.greeting import Hello
from kvflash.server.handover import PinHandover
from kvflash.server.loop import EagerCall
from kvflash.server.monitor import Monitor
from kvflash.server.placement import ClientFiles, Placement, RemovalCheck
from kvflash.server.protocol import (
    MAX_PINNED_KEYS,
    MAX_PINS,
    MAX_SLOW_REQUESTS,
    TRAFFIC_FIELDS,
    Op,
    ProtocolError,
    Status,
    pack,
    pack_error,
    pack_int,
    pack_ints,
    pack_json,
    unpack,
    unpack_int,
    unpack_ints,
)
from kvflash.server.served import ServedStore

logger = logging.getLogger("kvflash")

_MAX_STREAMS = 64
_MAX_UNTAKEN_EVENTS = 250_000
# A call that is cancelled frees its turn in the client at once, and runs on here for a while.
_MAX_TASKS = 16 * MAX_SLOW_REQUESTS
_MAX_TASK_BYTES = 256 << 20  # Of their requests.

Fields = tuple[bytes | bytearray, ...]


class Host(Protocol):
    """What a session needs of its server."""

    waiter: Waiter
    monitor: Monitor
    handover: PinHandover
    keys_in_flight: dict[bytes, asyncio.Future[None]]

    def status(self, asker: "Session") -> dict[str, Any]: ...
    def note_bye(self, session: "Session", request_id: int) -> None: ...
    def note_end(self, session: "Session") -> None: ...
    def change(self, session: "Session", request_id: int, change: dict[str, Any]) -> None: ...


class Session:
    """Only the event loop's thread may call."""

    def __init__(
        self,
        host: Host,
        store: ServedStore,
        peer: socket.socket,
        files: ClientFiles,
        hello: Hello,
    ) -> None:
        self.client, self.is_owner = hello.client, hello.is_owner
        self.since = time.time()
        self.traffic = collections.Counter(dict.fromkeys(TRAFFIC_FIELDS, 0))
        self.pinned_keys = 0
        self.tasks: set[asyncio.Task[Fields]] = set()
        self.transport = Transport(peer, store.responder, self._handle, self.end)
        self._host = host
        self._store = store
        self._files = files
        store.clients.add(self)
        self._pins: dict[bytes, tuple[_native.Pin, Chain]] = {}
        self._puts: dict[bytes, tuple[Placement, EagerCall]] = {}
        self._streams: dict[bytes, _native.Watcher] = {}
        self._silent_s = 0.0
        self._task_bytes = 0
        self._is_serving = True
        self._quick: dict[int, Callable[..., Fields]] = {
            Op.MATCH: self._match,
            Op.SIZES: self._sizes,
            Op.LOCATE: self._locate,
            Op.TOUCH: self._touch,
            Op.PIN: self._pin,
            Op.UNPIN: self._unpin,
            Op.REPINNED: self._repinned,
            Op.PREVIEW: self._preview,
            Op.ABORT: self._abort,
            Op.DELETE: self._delete,
            Op.DISCARD: self._discard,
            Op.REMOVALS: self._removals,
            Op.QUOTAS: self._quotas,
            Op.USAGE: self._usage,
            Op.STATS: self._stats,
            Op.TRAFFIC: self._add_traffic,
            Op.EVENTS: self._events,
            Op.UNWATCH: self._unwatch,
            Op.STATUS: lambda: (pack_json(host.status(self)),),
        }
        self._slow: dict[int, Callable[..., Coroutine[Any, Any, Fields]]] = {
            Op.RECHECK: self._recheck,
            Op.FLUSH: self._flush,
            Op.KEEP: self._keep,
            Op.PURGE: self._purge,
            Op.SET_QUOTA: self._set_quota,
            Op.SCRUB: self._scrub,
        }
        self._self_replying: dict[int, Callable[..., None]] = {
            Op.PUT: functools.partial(self._put, False),
            Op.PUT_COMPRESSED: functools.partial(self._put, True),
            Op.WRITTEN: self._written,
            Op.BYE: self._bye,
            Op.CHANGE: lambda number, change: host.change(self, number, json.loads(change)),
        }

    def tick(self, step_s: float, timeout_s: float) -> None:
        """Counts ticks rather than time, so that a server that was stopped blames no client."""
        self._silent_s = 0 if self.transport.has_moved else self._silent_s + step_s
        self.transport.has_moved = False
        for stream, watcher in list(self._streams.items()):
            if watcher.backlog > _MAX_UNTAKEN_EVENTS:
                self._unwatch(stream)
        holds_any = self._pins or self._puts or self.tasks or self.transport.holds_bytes
        if self._silent_s >= timeout_s and holds_any:
            self.end(f"it has not answered for {timeout_s:g} s")

    def pinned(self) -> list[bytes]:
        """The keys that the client pins or leases. A key is repeated for each of its pins."""
        return [key for _, chain in self._pins.values() for key in chain.to_list()]

    def stop_serving(self) -> None:
        """Releases all that the client holds. From now on only its heartbeats are answered."""
        self._is_serving = False
        self._files.close()
        self.transport.stop_answering_lookups()
        for _, call in list(self._puts.values()):
            call.cancel()
        for task in self.tasks:
            task.cancel()
        for pin in list(self._pins):
            self._unpin(pin)
        for stream in list(self._streams):
            self._unwatch(stream)

    def end(self, reason: str | None = None) -> None:
        if reason:
            logger.warning("kvflash: dropped the client %s: %s", json.dumps(self.client), reason)
        self.stop_serving()
        self.transport.close()
        self._store.clients.discard(self)
        self._host.note_end(self)

    def _handle(self, code: int, request_id: int, body: bytes) -> None:
        try:
            if code == Op.PING:
                self.transport.send(Status.OK, 0)
            elif not self._is_serving:
                pass  # The client asks again on its next connection.
            elif handler := self._quick.get(code):
                fields = handler(*unpack(body))
                if request_id:
                    self.transport.send(Status.OK, request_id, pack(*fields))
            elif slow := self._slow.get(code):
                self._start(request_id, functools.partial(slow, *unpack(body)), len(body))
            elif own := self._self_replying.get(code):
                own(request_id, *unpack(body))
            else:
                raise ProtocolError(f"an unknown code, {code}")
        except Exception as error:
            self._refuse(request_id, error)

    def _refuse(self, request_id: int, error: BaseException) -> None:
        if request_id and isinstance(error, Error | ValueError):
            self.transport.send(Status.ERROR, request_id, pack_error(error))
        else:
            self.end(f"{type(error).__name__}: {error}")

    def _start(
        self, request_id: int, call: Callable[[], Coroutine[Any, Any, Fields]], nbytes: int
    ) -> None:
        def done(task: asyncio.Task[Fields]) -> None:
            self.tasks.discard(task)
            self._task_bytes -= nbytes
            if not task.cancelled():
                self._reply(request_id, task.exception() or task.result())

        self._take_room(nbytes)
        self.tasks.add(task := asyncio.create_task(call()))
        task.add_done_callback(done)

    def _take_room(self, nbytes: int) -> None:
        if len(self.tasks) + len(self._puts) >= _MAX_TASKS:
            raise ProtocolError(f"more than {_MAX_TASKS} requests at once")
        if self._task_bytes + nbytes > _MAX_TASK_BYTES:
            raise ProtocolError(f"more than {_MAX_TASK_BYTES >> 20} MiB of requests at once")
        self._task_bytes += nbytes

    def _reply(self, request_id: int, result: Fields | BaseException) -> None:
        if not (self._is_serving and request_id):
            return
        if isinstance(result, asyncio.CancelledError):  # Or the client would wait for it for ever.
            self._refuse(request_id, Error("the call was cancelled"))
        elif isinstance(result, BaseException):
            self._refuse(request_id, result)
        else:
            self.transport.send(Status.OK, request_id, pack(*result))

    def _bye(self, request_id: int) -> None:
        self._store.clients.discard(self)
        self._host.note_bye(self, request_id)

    def _match(self, keys: bytes) -> Fields:
        chain = Chain.unpack(keys)
        return (pack_int(self._store.index_for(chain).match(chain, None)),)

    def _sizes(self, keys: bytes) -> Fields:
        chain = Chain.unpack(keys)
        return (pack_ints(self._store.index_for(chain).sizes(chain, None)),)

    def _locate(self, keys: bytes, only_prefix: bytes) -> Fields:
        return (self._store.locate(Chain.unpack(keys), bool(only_prefix)),)

    async def _recheck(self, keys: bytes, failed: bytes) -> Fields:
        chain, positions = Chain.unpack(keys), sorted(set(unpack_ints(failed)))
        all_keys = chain.to_list()
        await self._store.check_blocks([all_keys[i] for i in positions], self._host.waiter)
        return (_native.locate(self._store.index, chain, positions),)

    def _touch(self, keys: bytes) -> Fields:
        self._store.touch(Chain.unpack(keys))
        return ()

    def _pin(self, pin: bytes, keys: bytes) -> Fields:
        if (pin := pin[:8]) not in self._pins:
            chain = Chain.unpack(keys)
            if self.pinned_keys + len(chain) > MAX_PINNED_KEYS or len(self._pins) >= MAX_PINS:
                raise ProtocolError("too many pins")
            self._pins[pin] = self._store.pin(chain), chain
            self._pins[pin][0].acquire()
            self.pinned_keys += len(chain)
        return ()

    def _unpin(self, pin: bytes) -> Fields:
        if held := self._pins.pop(pin, None):
            held[0].release()
            self.pinned_keys -= len(held[1])
        return ()

    def _repinned(self, ticket: bytes) -> Fields:
        self._host.handover.release(ticket.decode())
        return ()

    def _preview(self, keys: bytes, start: bytes, sizes: bytes, labels: bytes) -> Fields:
        return (self._store.preview(_put_of(keys, start, labels, ()), unpack_ints(sizes)),)

    def _put(
        self,
        compress: bool,
        request_id: int,
        number: bytes,
        keys: bytes,
        start: bytes,
        sizes: bytes,
        labels: bytes,
        time_ns: bytes,
        *names: bytes,
    ) -> None:
        if number in self._puts or not request_id:
            raise ProtocolError("a put that is under way, or that wants no reply")
        put, host = _put_of(keys, start, labels, names)._replace(compress=compress), self._host
        known = unpack_ints(sizes)
        self._take_room(nbytes := len(number) + len(keys) + len(sizes) + sum(map(len, names)))
        log = self._store.removals
        check = RemovalCheck(log, unpack_int(time_ns), put, known) if time_ns else None
        placement = Placement(self._files, request_id, self._reply, check)

        def done(error: BaseException | None) -> None:
            del self._puts[number]
            self._task_bytes -= nbytes
            if error:
                self._reply(placement.request_id, error)

        run = placement.run(self._store, put, known, host.keys_in_flight, host.waiter)
        self._puts[number] = placement, (call := EagerCall(run, done))
        call.resume()

    def _written(self, request_id: int, number: bytes, results: bytes, sizes: bytes = b"") -> None:
        placement, call = self._puts[number]
        placement.note_written(request_id, results, unpack_ints(sizes))
        call.resume()

    def _abort(self, number: bytes) -> Fields:
        if put := self._puts.get(number):
            put[0].unlock()
            put[1].cancel()
        return ()

    def _delete(self, keys: bytes) -> Fields:
        run_blocking(self._store.delete(Chain.unpack(keys), BLOCKING))
        return ()

    def _removals(self, time_ns: bytes) -> Fields:
        return tuple(each.pack() for each in self._store.removals.after(unpack_int(time_ns)))

    def _discard(self, keys: bytes) -> Fields:
        self._store.discard(Chain.unpack(keys))
        return ()

    async def _flush(self) -> Fields:
        return (pack_json(await self._store.sync(self._host.waiter)),)

    async def _keep(self, keys: bytes, seconds: bytes) -> Fields:
        await self._store.keep(Chain.unpack(keys), float(seconds), self._host.waiter)
        return ()

    async def _purge(self, selector: bytes, erase: bytes) -> Fields:
        result = await self._store.purge(_checked(selector), bool(erase), self._host.waiter)
        return (pack_json(vars(result)),)

    async def _set_quota(self, selector: bytes, limit: bytes) -> Fields:
        limit_bytes = unpack_int(limit) if limit else None
        await self._store.set_quota(_checked(selector), limit_bytes, self._host.waiter)
        return ()

    def _quotas(self) -> Fields:
        quotas = self._store.quotas()
        amounts = pack_json([(quota.limit_bytes, quota.used_bytes) for quota in quotas])
        return amounts, *(pack_selector(quota.labels) for quota in quotas)

    def _usage(self, at: bytes) -> Fields:
        rows, following = self._store.index_for(None).usage(unpack_int(at))
        return pack_json([following, [row[1:] for row in rows]]), *(row[0] for row in rows)

    def _stats(self, keys: bytes) -> Fields:
        return pack_json(vars(self._store.stats())), *self._sizes(keys)

    def _add_traffic(self, counts: bytes, meter: bytes) -> Fields:
        given = json.loads(counts)
        added = {name: int(given[name]) for name in TRAFFIC_FIELDS}
        if not all(0 <= count < 2**63 for count in added.values()):
            raise ProtocolError("counts that are not possible")
        self._host.monitor.add_traffic(added, meter)
        self.traffic.update(added)
        return ()

    def _events(self, stream: bytes) -> Fields:
        if is_new := (stream := stream[:8]) not in self._streams:
            if len(self._streams) >= _MAX_STREAMS:
                raise ValueError(f"a client may have {_MAX_STREAMS} streams of events open")
            self._streams[stream] = _native.Watcher(self._store.index, None)
        return b"1" * is_new, _native.take_packed_events(self._streams[stream], STEP_KEYS)

    def _unwatch(self, stream: bytes) -> Fields:
        with contextlib.suppress(KeyError):
            self._streams.pop(stream).release()
        return ()

    async def _scrub(self, drive: bytes, segment: bytes) -> Fields:
        chain = self._store.drives[unpack_int(drive)].allocator.starting_in(unpack_int(segment))
        nbytes = sum(filter(None, map(self._store.index.size_of, chain.to_list())))
        dropped = await self._store.check_blocks(chain.to_list(), self._host.waiter)
        return (pack_json([len(chain), nbytes, [key.hex() for key in dropped]]),)


def _put_of(keys: bytes, start: bytes, labels: bytes, names: tuple[bytes, ...]) -> PutArguments:
    if len(labels) > 2 * MAX_SET_BYTES or not is_label_set(labels):
        raise ProtocolError("labels that are not valid")
    return PutArguments(Chain.unpack(keys), (), unpack_int(start), labels, names or None, True)


def _checked(selector: bytes) -> bytes:
    if len(selector) > 2 * MAX_SET_BYTES or not is_selector(selector):
        raise ProtocolError("labels that are not valid")
    return selector
