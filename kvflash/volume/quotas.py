"""Quotas: blocks with certain labels make room for each other once they pass a limit."""

import functools
import time
from collections.abc import Callable

from kvflash import _native
from kvflash.core.errors import DriveError
from kvflash.core.labels import Quota, unpack_labels
from kvflash.core.units import PAGE_BYTES
from kvflash.policy.tier import STEP_KEYS
from kvflash.volume.metadata import Metadata
from kvflash.volume.promises import max_quotas
from kvflash.volume.records import LIFTED, Kind, MetadataRecord, latest_quotas
from kvflash.volume.volume import Volume


class Quotas:
    """`resume` and `change` block, and only one thread at a time may call them."""

    def __init__(
        self,
        volume: Volume,
        metadata: Metadata,
        indexes: list[_native.Index],
        removed: Callable[[_native.Chain], None],
    ) -> None:
        """`removed` is told of the keys that each step has taken out of the `indexes`."""
        self._volume = volume
        self._index = volume.index
        self._metadata = metadata
        self._indexes = indexes
        self._removed = removed
        self._facts = latest_quotas(metadata.of_kind(Kind.QUOTA))

    def resume(self) -> None:
        """Before the store serves."""
        if latest := list(self._facts.values()):
            self._metadata.add(latest)
            self._drop_outdated(latest, set(self._metadata.of_kind(Kind.QUOTA)).difference(latest))
            self._apply(latest, scan=True)

    def change(self, selector: bytes, limit_bytes: int | None) -> None:
        before = self._facts.get(selector)
        is_new = before is None or before.value == LIFTED
        if is_new and limit_bytes is None and not self._volume.away():
            return
        most = max_quotas(min(writer.keep_bytes for writer in self._volume.writers))
        if before is None and len(self._facts) >= most:
            raise ValueError(f"this store may have {most} quotas; lift one first")
        value = LIFTED if limit_bytes is None else min(limit_bytes, 2**62)
        record = self._metadata.new(Kind.QUOTA, value, selector)
        if not self._metadata.add([record]):
            raise DriveError(
                "cannot save the quota: each drive is out of service, or full of pinned blocks"
            )
        self._facts[selector] = record
        self._drop_outdated([record], {before} if before else set())
        self._apply([record], scan=is_new or limit_bytes is None)

    def current(self) -> list[Quota]:
        return [
            Quota(unpack_labels(selector), record.value, self._index.quota_usage(selector))
            for selector, record in self._facts.copy().items()
            if record.value != LIFTED
        ]

    def make_room(self, tags: _native.Tags, nbytes: int) -> None:
        """Evicts until `nbytes` more fit the quotas of these labels. Any thread may call."""
        self._evict(lambda: self._index.enforce_quotas(tags, nbytes, STEP_KEYS))

    def _drop_outdated(self, records: list[MetadataRecord], outdated: set[MetadataRecord]) -> None:
        self._metadata.remove(outdated)
        if not self._volume.away():  # Or a drive that returns would bring the quota back.
            lifted = [
                self._facts.pop(record.selector) for record in records if record.value == LIFTED
            ]
            self._metadata.remove(lifted)

    def _apply(self, records: list[MetadataRecord], scan: bool) -> None:
        for record in records:
            self._index.set_quota(record.selector, record.value // PAGE_BYTES)
        steps = [self._index.refresh_quotas, *(index.fill_quotas for index in self._indexes)]
        for step in steps if scan else ():
            at = step(0)
            while at is not None:
                time.sleep(0)
                at = step(at)
        self._index.start_quotas()
        for record in records:
            self._evict(functools.partial(self._index.enforce_quota, record.selector, STEP_KEYS))

    def _evict(self, step: Callable[[], tuple[_native.Chain, bool]]) -> None:
        while True:
            evicted, more = step()
            self._removed(evicted)
            if not more:
                return
            time.sleep(0)
