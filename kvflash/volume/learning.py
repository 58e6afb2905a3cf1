"""Keeps what a store has learned in hidden blocks, for its next open.

One has the adaptive policy's sums, and one the summary of the store's history.
"""

import contextlib
import logging
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator

from kvflash.core.labels import pack_selector
from kvflash.core.units import whole_pages
from kvflash.policy.tier import Tier
from kvflash.volume.history import History
from kvflash.volume.metadata import Metadata
from kvflash.volume.records import Kind, MetadataRecord
from kvflash.volume.volume import Volume

logger = logging.getLogger("kvflash")

SAVE_INTERVAL_S = 60.0
_VERSION = 1
_SELECTOR = pack_selector({"policy": "adaptive"})
HISTORY = pack_selector({"history": "summary"})
_MAX_BYTES = 16 << 20  # Inflated.
_MAX_SHARE = 0.01  # A state is not saved if it would take more than this of a drive.


class SavedLearning:
    """Making one loads the saved state. With another policy, it leaves that policy's alone."""

    def __init__(
        self,
        volume: Volume,
        metadata: Metadata,
        lock: threading.Lock,
        tiers: list[Tier],
        history: History,
    ) -> None:
        """Whoever uses `metadata` holds `lock`."""
        self._volume = volume
        self._metadata = metadata
        self._lock = lock
        self._history = history
        self._saved: dict[bytes, object] = {}
        """The revision of each state that was last saved."""
        self._due = time.monotonic() + SAVE_INTERVAL_S
        self._saver: threading.Thread | None = None
        self._closed = False
        if policies := [tier.adaptive for tier in tiers if tier.adaptive]:
            self._load(_SELECTOR, lambda state: all(each.load(state) for each in policies))
        self._load(HISTORY, history.load)

    def tick(self) -> None:
        """Does not block: a save may have to wait for a purge, or for room."""
        if time.monotonic() < self._due or (self._saver and self._saver.is_alive()):
            return
        self._due = time.monotonic() + SAVE_INTERVAL_S
        if self._volume.tier.adaptive or self._history.revision():
            self._saver = threading.Thread(target=self._run, name="kvflash-learning", daemon=True)
            self._saver.start()

    def close(self) -> None:
        """Saves for the last time. The caller holds the lock."""
        self._closed = True
        self.save()

    def _run(self) -> None:
        with self._lock:
            if not self._closed:
                self.save()

    def _records(self, selector: bytes) -> list[MetadataRecord]:
        return [each for each in self._metadata.of_kind(Kind.POLICY) if each.selector == selector]

    def _load(self, selector: bytes, load: Callable[[bytes], bool]) -> None:
        records = self._records(selector)
        if records and not any(map(load, states_in(records, self._metadata.payloads))):
            what = "policy's" if selector == _SELECTOR else "history's"
            logger.warning("kvflash: the %s saved state cannot be used, so it learns again", what)

    def save(self) -> None:
        """The caller holds the lock."""
        if policy := self._volume.tier.adaptive:
            self._replace(_SELECTOR, policy.fit_count, policy.save)
        self._replace(HISTORY, self._history.revision(), self._history.save)

    def _replace(self, selector: bytes, revision: object, state: Callable[[], bytes]) -> None:
        serving = self._volume.serving()
        if not serving or not revision or revision == self._saved.get(selector):
            return
        payload = zlib.compress(state(), 1)
        if len(payload) > _MAX_SHARE * min(writer.keep_bytes for writer in serving):
            return
        outdated = self._records(selector)
        if self._metadata.add([self._metadata.new(Kind.POLICY, _VERSION, selector)], payload):
            self._metadata.remove(outdated)
            self._saved[selector] = revision
            nbytes = whole_pages(len(payload))
            for writer in serving:
                writer.drive.overhead_bytes += nbytes


def states_in(
    records: Iterable[MetadataRecord], payloads: Callable[[MetadataRecord], Iterable[bytes]]
) -> Iterator[bytes]:
    """Each copy that has this version's layout, the newest first."""
    for record in sorted(records, reverse=True):
        for payload in payloads(record) if record.value == _VERSION else ():
            with contextlib.suppress(zlib.error):
                yield zlib.decompressobj().decompress(payload, _MAX_BYTES)
