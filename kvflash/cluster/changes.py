"""Purges and quotas that every store must apply once, also a store that is away or is yet to join.

A client records a change in the supervisor's `ChangeLog`, and sends it to the nodes. Each node also
fetches from the log what its store has not applied, so a change may arrive twice or out of order.
"""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from kvflash._native import Chain
from kvflash.client.interface import BlockStore
from kvflash.core.labels import PurgeResult, unpack_labels
from kvflash.core.removals import Kind, RemovalLog

logger = logging.getLogger("kvflash")

_MAX_PURGES = 1024
_MAX_LIFTED_QUOTAS = 10_000
_MAX_OUTCOMES = 4096

Outcome: TypeAlias = PurgeResult | ValueError | Literal[True]


@dataclass(frozen=True)
class Change:
    kind: Literal["purge", "erase", "quota"]
    selector: bytes
    limit_bytes: int | None = None
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    number: int = 0
    """Its place in the log, or 0 if it is not there."""


class ChangeLog:
    """The latest change of each kind and selector. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._changes: dict[tuple[str, bytes], Change] = {}
        self._latest = 0
        self._applied: dict[str | None, int] = {}
        """For each store id, the number of the last change that the store has applied."""

    def record(self, change: Change) -> Change:
        with self._lock:
            # From the clock, so that the numbers go on rising after the supervisor restarts.
            self._latest = max(self._latest + 1, time.time_ns())
            change = replace(change, number=self._latest)
            self._changes.pop(key := (change.kind, change.selector), None)
            self._changes[key] = change
            return change

    def is_behind(self, store_id: str | None) -> bool:
        return self._applied.get(store_id, -1) < self._latest

    def missed(self, store_id: str | None, applied: int, quotas: dict[bytes, int]) -> list[Change]:
        """The changes after number `applied`.

        `quotas` are those that the store has saved. A restarted supervisor learns them this way.
        """
        with self._lock:
            if store_id not in self._applied:
                for selector, limit_bytes in quotas.items():
                    if ("quota", selector) not in self._changes:
                        self.record(Change("quota", selector, limit_bytes))
            applied = max(applied, self._applied.get(store_id, 0))
            missed = [change for change in self._changes.values() if change.number > applied]
            self._applied[store_id] = applied if missed else self._latest
            return missed

    def trim(self, store_ids: list[str | None]) -> None:
        """Forgets the purges that all these stores have applied. An unopened store's id is None."""
        with self._lock:
            applied = min((self._applied.get(i, 0) if i else 0 for i in store_ids), default=0)
            purges = [c for c in self._changes.values() if c.kind != "quota"]
            if lost := [c for c in purges[:-_MAX_PURGES] if c.number > applied]:
                logger.warning("kvflash: a node that is away will not get %d purges", len(lost))
            quotas = [c for c in self._changes.values() if c.kind == "quota"]
            lifted = [c for c in quotas if c.limit_bytes is None][:-_MAX_LIFTED_QUOTAS]
            for change in [*lost, *lifted, *(c for c in purges if c.number <= applied)]:
                del self._changes[change.kind, change.selector]


class ChangeApplier:
    """Applies each change once to a node's store, and orders removals and the actor's puts.

    A client may have timed out and returned from a put that the actor has yet to make. So a purge
    or a delete waits for the puts that have begun, and voids those that were sent but have not.
    Any thread may call it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._outcomes: dict[str, Outcome] = {}
        self._quota_numbers: dict[bytes, int] = {}
        self._ordering = threading.Lock()
        self._removals = RemovalLog()
        self._running_puts: set[futures.Future[None]] = set()

    @contextlib.contextmanager
    def putting(self, keys: list[bytes], labels: bytes, sent_ns: int) -> Iterator[bool]:
        """Encloses a put. Gives False if a removal since `sent_ns` selects one of its blocks."""
        ended = futures.Future[None]()
        with self._ordering:
            later = self._removals.after(sent_ns)
            self._running_puts.add(ended)
        try:
            yield not any(removal.select(keys, labels) for removal in later)
        finally:
            with self._ordering:
                self._running_puts.remove(ended)
            ended.set_result(None)

    def delete(self, store: BlockStore, keys: list[bytes]) -> None:
        self._begin_removal(Kind.DELETE, Chain(keys).pack())
        store.delete(keys)

    def apply(self, store: BlockStore, change: Change) -> Outcome:
        """A repeated change only gives its first outcome, so blocks put since are not purged."""
        with self._lock:
            if change.token not in self._outcomes:
                self._outcomes[change.token] = self._apply(store, change)
                if len(self._outcomes) > _MAX_OUTCOMES:
                    del self._outcomes[next(iter(self._outcomes))]
            return self._outcomes[change.token]

    def _apply(self, store: BlockStore, change: Change) -> Outcome:
        labels = unpack_labels(change.selector)
        if change.kind != "quota":
            self._begin_removal(Kind.PURGE, change.selector)
            return store.purge(labels, erase=change.kind == "erase")
        if change.number > self._quota_numbers.get(change.selector, 0):
            try:
                store.set_quota(labels, change.limit_bytes)
            except ValueError as error:
                return error.with_traceback(None)
            self._quota_numbers[change.selector] = change.number
        return True

    def _begin_removal(self, kind: Kind, body: bytes) -> None:
        with self._ordering:
            self._removals.add(kind, body)
            running = list(self._running_puts)
        futures.wait(running)
