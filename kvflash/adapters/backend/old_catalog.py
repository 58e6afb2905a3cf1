"""The names of blocks that an earlier release stored, which carry none themselves.

That release listed them in ordinary blocks, called pages, which are only read here:

    key of page n = SHA-256("kvflash/catalog/1", the scope's root, n as u32), for n < 4096
    page          = name after name, each as u16 length + bytes

Integers are little-endian.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterator

from kvflash.adapters.backend.scope import Scope
from kvflash.store.interface import BlockStore, Candidates

_SLOTS = 4096


class OldCatalog:
    """Holds a name only while its block is present, and pins a page only while it has such a name.

    Eviction then takes the page: deleting it would have a drive that is away wiped on its return.
    One thread at a time may call.
    """

    def __init__(self, store: BlockStore) -> None:
        self.names: dict[bytes, bytes] = {}
        """By the block's key."""
        self._store = store
        self._pages: dict[bytes, bytes] = {}
        """The key of the page that lists each block."""
        self._counts: dict[bytes, int] = {}
        self._pins: dict[bytes, contextlib.ExitStack] = {}

    def read(
        self,
        scope: Scope,
        find: Callable[[list[bytes]], list[bytes]],
        convert: Callable[[bytes], bytes],
    ) -> None:
        """`find` gives the keys of names, and `convert` a name as a block would carry it."""
        prefix = b"kvflash/catalog/1" + scope.root
        slots = [hashlib.sha256(prefix + n.to_bytes(4, "little")).digest() for n in range(_SLOTS)]
        for page, size in zip(slots, self._store.sizes(Candidates(slots)), strict=True):
            if not size or (content := self._store.get([page])[0]) is None:
                continue
            keys = find(names := list(_unpack(bytes(content))))
            for key, name, present in zip(
                keys, names, self._store.sizes(Candidates(keys)), strict=True
            ):
                if present and key not in self.names:
                    self.names[key], self._pages[key] = convert(name), page
                    self._counts[page] = self._counts.get(page, 0) + 1
            if page in self._counts:
                self._pins[page] = contextlib.ExitStack()
                self._pins[page].enter_context(self._store.pin([page]))

    def forget(self, key: bytes) -> None:
        self.names.pop(key, None)
        if page := self._pages.pop(key, None):
            self._counts[page] -= 1
            if not self._counts[page]:
                del self._counts[page]
                self._pins.pop(page).close()
            if not self._pages:  # A dict does not shrink as its entries go.
                self.names, self._pages = dict(self.names), {}

    def touch(self) -> None:
        """Pins end with the process, and the pages must not be evicted before their blocks."""
        if self._pins:
            self._store.touch(self._pins)

    def close(self) -> None:
        self.touch()
        while self._pins:
            self._pins.popitem()[1].close()


def _unpack(page: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(page):
        start = end + 2
        end = start + int.from_bytes(page[end:start], "little")
        yield page[start:end]
