"""Keeps what the adaptive policy has learned in a hidden block, for the next open."""

import logging
import threading
import time
import zlib

from kvflash import _native
from kvflash.core.labels import pack_selector
from kvflash.core.units import whole_pages
from kvflash.policy.tier import Tier
from kvflash.volume.metadata import Metadata
from kvflash.volume.records import Kind
from kvflash.volume.volume import Volume

logger = logging.getLogger("kvflash")

SAVE_INTERVAL_S = 60.0
_VERSION = 1
_SELECTOR = pack_selector({"policy": "adaptive"})
_MAX_SHARE = 0.01  # The state is not saved if it would take more than this of a drive.


class SavedLearning:
    """Making one loads the saved state. With another policy, it leaves that state alone."""

    def __init__(
        self, volume: Volume, metadata: Metadata, lock: threading.Lock, tiers: list[Tier]
    ) -> None:
        """Whoever uses `metadata` holds `lock`."""
        self._volume = volume
        self._metadata = metadata
        self._lock = lock
        self._saved_fit_count = 0
        self._due = time.monotonic() + SAVE_INTERVAL_S
        self._saver: threading.Thread | None = None
        self._closed = False
        if policies := [tier.adaptive for tier in tiers if tier.adaptive]:
            self._load(policies)

    def tick(self) -> None:
        """Does not block: a save may have to wait for a purge, or for room."""
        if time.monotonic() < self._due or (self._saver and self._saver.is_alive()):
            return
        self._due = time.monotonic() + SAVE_INTERVAL_S
        if self._volume.tier.adaptive:
            self._saver = threading.Thread(target=self._run, name="kvflash-learning", daemon=True)
            self._saver.start()

    def close(self) -> None:
        """Saves for the last time. The caller holds the lock."""
        self._closed = True
        self._save()

    def _run(self) -> None:
        with self._lock:
            if not self._closed:
                self._save()

    def _load(self, policies: list[_native.Adaptive]) -> None:
        records = self._metadata.of_kind(Kind.POLICY)
        for record in reversed(records):
            if (record.selector, record.value) == (_SELECTOR, _VERSION):
                for state in map(_inflate, self._metadata.payloads(record)):
                    if all(policy.load(state) for policy in policies):
                        return
        if records:
            logger.warning("kvflash: the policy's saved state cannot be used, so it learns again")

    def _save(self) -> None:
        policy, serving = self._volume.tier.adaptive, self._volume.serving()
        if not policy or not serving or policy.fit_count == self._saved_fit_count:
            return
        fit_count, payload = policy.fit_count, zlib.compress(policy.save(), 1)
        if len(payload) > _MAX_SHARE * min(writer.keep_bytes for writer in serving):
            return
        outdated = self._metadata.of_kind(Kind.POLICY)
        if self._metadata.add([self._metadata.new(Kind.POLICY, _VERSION, _SELECTOR)], payload):
            self._metadata.remove(outdated)
            self._saved_fit_count = fit_count
            nbytes = whole_pages(len(payload))
            for writer in serving:
                writer.drive.overhead_bytes += nbytes


def _inflate(payload: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(payload, _native.Adaptive.SAVED_BYTES + 1)
    except zlib.error:
        return b""
