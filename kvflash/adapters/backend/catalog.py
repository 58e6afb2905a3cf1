"""The engine's names of the blocks in a store, which a key, being a hash, does not give back.

The names are kept in the store too, in pinned blocks called pages:

    key of page n = SHA-256("kvflash/catalog/1", the scope's root, n as u32), for n < 4096
    page          = name after name, each as u16 length + bytes

Integers are little-endian. Pages are a hint: a name counts only while its block is present, and a
block whose name a crash lost still hits, and is listed again when it is next added.
"""

import contextlib
import hashlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from kvflash.adapters.backend.scope import Scope
from kvflash.core.errors import StoreClosedError
from kvflash.core.stats import PutStatus
from kvflash.core.units import KIB, MIB, whole_pages
from kvflash.store.interface import BlockStore, EventStream

logger = logging.getLogger("kvflash")

Listener: TypeAlias = Callable[[bool, list[bytes], list[int]], None]
"""Gets `stored` (false for blocks that have gone), names and sizes.

Calls come from any thread, one at a time and in the order of the changes, and for each name they
alternate. It must be quick, and may not call `add` or `tend`.
"""

_SLOTS = 4096
_SLACK_BYTES = 32 * KIB
_SAVE_INTERVAL_S = 1.0
_RETRY_INTERVAL_S = 60.0


class Catalog:
    """Any thread may call. `Backend.open_catalog` makes one, and tends it."""

    def __init__(
        self,
        store: BlockStore,
        events: EventStream,
        scope: Scope,
        listener: Listener,
        find: Callable[[list[bytes]], list[bytes]],
    ) -> None:
        """`find` gives the keys of names. Pages go by `discard`: a deletion would have a drive
        that is away wiped on its return."""
        self._store = store
        self._events = events
        self._discard = store.delete
        while events.take():  # A block's removal is told only after the block itself.
            pass
        self._listener = listener
        self._entries: dict[bytes, tuple[bytes, int]] = {}
        self._name_bytes = 0
        self._unsaved: dict[bytes, bytes] = {}
        self._lock = threading.RLock()
        self._saving = threading.Lock()
        self._save_due = 0.0
        self._page_bytes = min(4 * MIB, store.stats().capacity_bytes // 16)
        self._slots = _page_keys(scope)
        self._pin = store.pin(self._slots)
        self._pin.__enter__()  # For as long as the store is open.
        for names in saved_names(store, scope):
            self.add(find(names), names)
        self._unsaved.clear()

    def add(self, keys: Sequence[bytes], names: Sequence[bytes]) -> None:
        """Lists those of the blocks that are present and not listed yet."""
        with self._lock:
            entries, added, sizes = self._entries, [], []
            for key, name, size in zip(keys, names, self._store.sizes(keys), strict=True):
                if size and key not in entries:
                    entries[key], self._unsaved[key] = (name, size), name
                    added.append(name)
                    sizes.append(size)
            if added:
                self._name_bytes += _packed_bytes(added)
                self._listener(True, added, sizes)

    def entries(self) -> list[tuple[bytes, int]]:
        """The name and size of each listed block."""
        with self._lock:
            return list(self._entries.values())

    def replay(self, hear: Callable[[list[bytes], list[int]], None]) -> None:
        """Gives `hear` all names and sizes, between two calls of the listener."""
        with self._lock:
            entries = self._entries.values()
            hear([name for name, _ in entries], [size for _, size in entries])

    def sweep(self) -> None:
        """Tells the listener now of the blocks that have gone. It does no I/O."""
        with self._lock:
            names, sizes = [], []
            for _, key, _, _ in itertools.chain.from_iterable(iter(self._events.take, [])):
                if key in self._entries and key not in self._store:
                    entry = self._entries.pop(key)
                    self._unsaved.pop(key, None)
                    names.append(entry[0])
                    sizes.append(entry[1])
            if names:
                self._name_bytes -= _packed_bytes(names)
                self._listener(False, names, sizes)

    def tend(self, final: bool = False) -> bool:
        """Sweeps, and saves new names now and then. False once the store is closed."""
        try:
            self.sweep()
            if final or time.monotonic() >= self._save_due:
                self._save_due = time.monotonic() + _SAVE_INTERVAL_S
                with self._saving:
                    self._save()
        except StoreClosedError:
            return False
        except Exception:
            logger.exception("kvflash: cannot keep the list of stored blocks")
        return True

    def _pages(self) -> dict[bytes, int]:
        sizes = self._store.sizes(self._slots)
        return {key: size for key, size in zip(self._slots, sizes, strict=True) if size}

    def _save(self) -> None:
        pages = self._pages()
        self._store.touch(pages)  # Or they would be the first to go at the next opening.
        with self._lock:
            wasteful = sum(map(whole_pages, pages.values())) > 2 * self._name_bytes + _SLACK_BYTES
            rewrite = wasteful or len(pages) > _SLOTS // 2
            unsaved, self._unsaved = self._unsaved, {}
            entries = list(self._entries.values()) if rewrite else []
        names = (name for name, _ in entries) if rewrite else unsaved.values()
        if self._write(names, (key for key in self._slots if key not in pages)):
            if rewrite:
                self._discard(pages)
            return
        with self._lock:
            self._unsaved.update((k, name) for k, name in unsaved.items() if k in self._entries)
        if rewrite:  # Each try spends write budget that blocks need more.
            self._save_due = time.monotonic() + _RETRY_INTERVAL_S

    def _write(self, names: Iterable[bytes], free_slots: Iterator[bytes]) -> bool:
        """All of the names, or none."""
        written: list[bytes] = []
        for page in _pack(names, self._page_bytes):
            key = next(free_slots, None)
            if key is None or self._store.put([key], [page]) != [PutStatus.STORED]:
                self._discard(written)
                return False
            written.append(key)
        return True


def saved_names(store: BlockStore, scope: Scope) -> Iterator[list[bytes]]:
    """Those of each page."""
    keys = _page_keys(scope)
    for key, size in zip(keys, store.sizes(keys), strict=True):
        if size and (page := store.get([key])[0]) is not None:
            yield list(_unpack(bytes(page)))


def _page_keys(scope: Scope) -> list[bytes]:
    prefix = b"kvflash/catalog/1" + scope.root
    return [hashlib.sha256(prefix + n.to_bytes(4, "little")).digest() for n in range(_SLOTS)]


def _packed_bytes(names: list[bytes]) -> int:
    return sum(map(len, names)) + 2 * len(names)


def _pack(names: Iterable[bytes], most_bytes: int) -> Iterator[bytearray]:
    page = bytearray()
    for name in names:
        if page and len(page) + 2 + len(name) > most_bytes:
            yield page
            page = bytearray()
        with contextlib.suppress(OverflowError):  # Such a name is not worth a wider format.
            page += len(name).to_bytes(2, "little") + name
    if page:
        yield page


def _unpack(page: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(page):
        start = end + 2
        end = start + int.from_bytes(page[end:start], "little")
        yield page[start:end]
