"""What LMCache may be told of the stored objects: their keys, and the bytes of each salt.

A key includes its salt, but the store has only a digest of that. So an object of an earlier run,
or of another process, has no key until some request has shown its salt.
"""

import collections
import threading
from collections.abc import Collection, Iterable

from lmcache.v1.distributed.api import ObjectKey

from kvflash.adapters.lmcache.names import Record, digest_of, key_of, layout_in, record_of

_RECENT_SALTS = 1 << 16


class Inventory:
    """Its memory grows with the salts, not with the objects. Any thread may call."""

    def __init__(self) -> None:
        self.total_bytes = 0
        self._bytes: dict[bytes, int] = {}
        """By a salt's digest, like the fields below."""
        self._salts: dict[bytes, str] = {digest_of(""): ""}
        """The known salts of the objects that are present."""
        self._recent: collections.OrderedDict[bytes, str] = collections.OrderedDict()
        """Those of recent requests, whose objects may be about to arrive."""
        self._revealed: set[bytes] = set()
        self._lock = threading.Lock()

    def note_salts(self, keys: Iterable[ObjectKey]) -> None:
        for salt in {key.cache_salt for key in keys} - {""}:
            digest = digest_of(salt)
            with self._lock:
                self._recent[digest] = salt
                self._recent.move_to_end(digest)
                if len(self._recent) > _RECENT_SALTS:
                    self._recent.popitem(last=False)
                if digest in self._bytes and digest not in self._salts:
                    self._salts[digest] = salt
                    self._revealed.add(digest)

    def take_revealed(self) -> set[bytes]:
        """The digests of salts that became known after some of their objects had arrived."""
        with self._lock:
            revealed, self._revealed = self._revealed, set()
        return revealed

    def convert(self, name: bytes) -> bytes:
        """The record for a name from an earlier release's catalog, which has the salt itself."""
        self.note_salts([key := key_of(name)])
        return record_of(key, layout_in(name))

    def count(
        self, stored: bool, records: list[Record], sizes: list[int]
    ) -> tuple[list[ObjectKey], list[int]]:
        """Counts a change, and gives the keys and sizes of its objects whose salt is known."""
        keys, known_sizes = [], []
        with self._lock:
            for record, size in zip(records, sizes, strict=True):
                digest, change = record.salt_digest, size if stored else -size
                if digest not in self._bytes and digest in self._recent:
                    self._salts[digest] = self._recent[digest]
                if (salt := self._salts.get(digest)) is not None:
                    keys.append(record.key(salt))
                    known_sizes.append(size)
                self.total_bytes += change
                self._bytes[digest] = self._bytes.get(digest, 0) + change
                if not self._bytes[digest]:
                    del self._bytes[digest]
                    if salt:
                        del self._salts[digest]
        return keys, known_sizes

    def identify(
        self, names: list[bytes], sizes: list[int], only: Collection[bytes] | None = None
    ) -> tuple[list[ObjectKey], list[int]]:
        """The keys and sizes of the objects whose salt is known, and its digest among `only`."""
        keys, known_sizes = [], []
        for record, size in zip(map(Record.parse, names), sizes, strict=True):
            salt = self._salts.get(record.salt_digest)
            if salt is not None and (only is None or record.salt_digest in only):
                keys.append(record.key(salt))
                known_sizes.append(size)
        return keys, known_sizes

    def bytes_by_salt(self) -> dict[str, int]:
        with self._lock:
            return {salt: self._bytes[d] for d, salt in self._salts.items() if d in self._bytes}
