"""The actor that keeps a node's store open, and serves the clients that have not joined it."""

import contextlib
import dataclasses
import logging
import operator
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pickle import PickleBuffer
from typing import Any

import ray

from kvflash.client.api import SyncStore
from kvflash.client.control import LiveStore
from kvflash.client.interface import BlockStore
from kvflash.client.shared.store import SharedStore
from kvflash.cluster import node_dirs
from kvflash.cluster.changes import Change, ChangeApplier, Outcome
from kvflash.cluster.membership import find_actor, live_nodes, own_node_id
from kvflash.cluster.payload import SentBlock, checksum, dropped, flat
from kvflash.core.errors import DriveError, Error, StoreClosedError
from kvflash.core.labels import LabelUsage, Quota, pack_selector, unpack_labels
from kvflash.core.stats import PutStatus, Stats, merge, with_totals
from kvflash.io.lifetime import Lifetime
from kvflash.io.waiting import BLOCKING, run_blocking, run_on_thread
from kvflash.opening import open_parsed
from kvflash.volume.options import Options
from kvflash.volume.survey import store_id

logger = logging.getLogger("kvflash")

# The calls that do no I/O have a thread of their own, so a busy drive does not delay them.
THREADS_BY_GROUP = {"reads": 8, "writes": 8, "changes": 2}
_SUPERVISOR_TIMEOUT_S = 60.0
_LEAVING_TIMEOUT_S = 3.0


@dataclass(frozen=True)
class StoreInfo:
    """What a client needs to join a node's store."""

    paths: tuple[str, ...]
    store_id: str | None
    capacity_bytes: int
    shared: bool
    ioengine: str


@dataclass
class _ExpiringPin:
    pin: contextlib.ExitStack
    ends_s: float


class NodeStore:
    """A call returns None only if it failed, since a client takes None for a missing answer."""

    def __init__(self, name: str, options: Options) -> None:
        self._name = name
        self._options = options
        self._epoch = secrets.token_hex(8)
        """It changes when unflushed blocks may have been lost: at a restart or a failed flush."""
        self._held = contextlib.ExitStack()
        self._opening = threading.Lock()
        self._open: tuple[BlockStore, StoreInfo] | None = None
        self._server: LiveStore | None = None
        self._flushing = threading.Lock()
        self._changes = ChangeApplier()
        self._pinning = threading.Lock()
        self._pins: dict[str, _ExpiringPin] = {}
        self._counts = Counter[str]()
        Lifetime(self._expire_pins, lambda: None, 0, "node").start()

    @ray.method(concurrency_group="writes")
    def open(self, catch_up: bool) -> StoreInfo | Exception:
        """The supervisor calls it periodically, so a restarted actor opens its store too."""
        with self._opening:
            try:
                store, opened = self._open = self._open or self._open_store()
            except (Error, OSError, ValueError, TypeError) as error:
                return error
        if catch_up:
            try:
                self._catch_up(store, opened)
            except Exception:  # The store still serves, and the supervisor asks again.
                logger.exception("kvflash: applying missed purges and quotas failed")
        return opened

    @ray.method(concurrency_group="writes")
    def close(self) -> str | DriveError:
        """Waits a little for the clients to leave, since the last to go closes a shared store."""
        give_up = time.monotonic() + _LEAVING_TIMEOUT_S
        while self._status().get("clients") and time.monotonic() < give_up:
            time.sleep(0.02)
        with self._opening:
            return self._make_durable(self._held.close)

    def ping(self) -> bool:
        return True

    def sizes(self, keys: list[bytes], touch: bool = False) -> list[int | None]:
        if touch:
            self._store.touch(keys)
        return self._store.sizes(keys)

    def touch(self, keys: list[bytes]) -> bool:
        self._store.touch(keys)
        return True

    def discard(self, keys: list[bytes]) -> bool:
        self._store.discard(keys)
        return True

    def stats(self, counts: dict[str, int]) -> Stats:
        """`counts` adds what a client counted without this store, such as misses."""
        self._counts.update(counts)
        stats = self._store.stats()
        if whole := self._status().get("stats"):
            stats = with_totals(stats, whole)
        # A client drops blocks itself only when it cannot reach this actor.
        own = {**self._counts, "drop_causes": {"failed": self._counts["dropped_blocks"]}}
        return merge(stats, own, own, operator.add)

    @ray.method(concurrency_group="reads")
    def read(self, keys: list[bytes]) -> list[SentBlock | None]:
        return [
            None if view is None else (PickleBuffer(view), checksum(key, view))
            for key, view in zip(keys, self._store.get(keys), strict=True)
        ]

    @ray.method(concurrency_group="writes")
    def put(
        self,
        keys: list[bytes],
        blocks: list[list[Any]],
        start: int,
        packed_labels: bytes,
        names: list[bytes] | None,
        nowait: bool,
        sent_ns: int,
    ) -> tuple[str, list[PutStatus]] | ValueError:
        """Gives the epoch and the statuses. Each block is a list of pieces, empty to skip it."""
        pieces = [[flat(piece) for piece in block] or None for block in blocks]
        labels = unpack_labels(packed_labels)
        epoch, store = self._epoch, self._store
        try:
            with self._changes.putting(keys[start:], packed_labels, sent_ns) as is_wanted:
                if not is_wanted:
                    return epoch, dropped(blocks)
                if names or not all(blocks):
                    return epoch, store.submit_put(keys, pieces, start, labels, names).result()
                put = store.put_nowait if nowait else store.put
                return epoch, put(keys, pieces, start, labels)
        except ValueError as error:  # Past a limit that only the store can check.
            return error

    @ray.method(concurrency_group="writes")
    def flush(self) -> str | DriveError:
        """Gives the store's epoch. Puts that were answered with another epoch may be lost."""
        return self._make_durable(self._store.flush)

    @ray.method(concurrency_group="writes")
    def delete(self, keys: list[bytes]) -> bool | None:
        """True once the blocks cannot come back, even if the node dies at once."""
        self._changes.delete(self._store, keys)
        return None if isinstance(self._make_durable(self._store.flush), DriveError) else True

    @ray.method(concurrency_group="changes")
    def apply(self, change: Change) -> Outcome:
        return self._changes.apply(self._store, change)

    @ray.method(concurrency_group="writes")
    def keep(self, keys: list[bytes], for_s: float) -> bool | ValueError:
        try:
            self._store.keep(keys, for_s)
        except ValueError as error:
            return error
        return True

    @ray.method(concurrency_group="reads")
    def usage(self) -> list[LabelUsage]:
        return self._store.usage()

    @ray.method(concurrency_group="reads")
    def quotas(self) -> list[Quota]:
        return self._store.quotas()

    @ray.method(concurrency_group="reads")
    def prefetch(self, keys: list[bytes]) -> int:
        return self._store.prefetch(keys)

    def pin(self, token: str, keys: list[bytes], lease_s: float) -> list[int | None]:
        """Pins the keys for `lease_s`, and gives their sizes."""
        self.renew([token], {token: keys}, lease_s)
        return self._store.sizes(keys)

    def renew(self, tokens: list[str], new: dict[str, list[bytes]], lease_s: float) -> list[str]:
        """Extends the pins of `tokens`, and makes those in `new`. Gives the unknown tokens."""
        with self._pinning:
            for token in self._pins.keys() & tokens:
                self._pins[token].ends_s = time.monotonic() + lease_s
            for token in [token for token in new if token not in self._pins]:
                held = contextlib.ExitStack()
                held.enter_context(self._store.pin(new[token]))
                self._pins[token] = _ExpiringPin(held, time.monotonic() + lease_s)
            return [token for token in tokens if token not in self._pins]

    def unpin(self, token: str) -> bool:
        with self._pinning:
            if expiring := self._pins.pop(token, None):
                expiring.pin.close()
        # Unpinning does not wait for the server. It answers in order, so this lookup does.
        self._store.match([])
        return True

    @property
    def _store(self) -> BlockStore:
        if self._open is None:
            raise StoreClosedError("its store is not open")
        return self._open[0]

    def _status(self) -> dict[str, Any]:
        """The status of the store's server. Empty if the store is private or the server is away."""
        with contextlib.suppress(Error):
            return self._server.status() if self._server else {}
        return {}

    def _make_durable(self, flush_or_close: Callable[[], None]) -> str | DriveError:
        """Gives the epoch, or the error."""
        with self._flushing:
            try:
                # The store reports a lost write to each thread that has put blocks. Flushing on
                # a thread that never puts gets each loss once.
                run_blocking(run_on_thread(flush_or_close, BLOCKING))
            except DriveError as error:
                # The store raises only once. A new epoch fails the other clients' flushes too.
                self._epoch = secrets.token_hex(8)
                return error
            return self._epoch

    def _open_store(self) -> tuple[BlockStore, StoreInfo]:
        def live_users() -> list[str]:
            return [f"{self._name}/{node['NodeID']}" for node in live_nodes()]

        with contextlib.ExitStack() as held:
            user = f"{self._name}/{own_node_id()}"
            paths = held.enter_context(node_dirs.claim(self._options.paths, user, live_users))
            options = dataclasses.replace(self._options, paths=paths)
            core = SharedStore(options) if options.shared else None
            store = held.enter_context(SyncStore(core) if core else open_parsed(options))
            opened = StoreInfo(
                tuple(map(str, paths)),
                store_id(paths),
                store.stats().capacity_bytes,
                options.shared,
                options.ioengine,
            )
            self._catch_up(store, opened)  # Before it serves blocks that were purged meanwhile.
            self._held, self._server = held.pop_all(), LiveStore(core) if core else None
            return store, opened

    def _catch_up(self, store: BlockStore, opened: StoreInfo) -> None:
        """Applies the changes that the store has missed."""
        supervisor, applied = find_actor(self._name), 0
        quotas = {pack_selector(quota.labels): quota.limit_bytes for quota in store.quotas()}
        while supervisor is not None:
            asked = supervisor.missed.remote(opened.store_id, applied, quotas)
            if not (changes := ray.get(asked, timeout=_SUPERVISOR_TIMEOUT_S)):
                return
            for change in changes:
                if isinstance(outcome := self._changes.apply(store, change), ValueError):
                    logger.warning("kvflash: this node lacks a quota: %s", outcome)
            applied, quotas = changes[-1].number, {}

    def _expire_pins(self) -> None:
        with self._pinning:
            now_s = time.monotonic()
            for token in [token for token, each in self._pins.items() if each.ends_s < now_s]:
                self._pins.pop(token).pin.close()
