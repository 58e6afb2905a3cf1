"""LMCache's locks, which are counted for each key, as the store's pins, which cover a chain."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from lmcache.v1.distributed.api import ObjectKey

from kvflash.store.api import SyncStore


@dataclass
class _Pin:
    context: contextlib.AbstractContextManager[None]
    locks: int


class Locks:
    """A lookup's pin lasts until the last of its locks has gone. Any thread may call."""

    def __init__(self, store: SyncStore) -> None:
        self._store = store
        self._pins: dict[ObjectKey, list[_Pin]] = {}
        self._lock = threading.Lock()

    def lock(self, keys: Sequence[ObjectKey], chain: Sequence[bytes]) -> None:
        """Locks each key once more. `chain` has the store's keys for them."""
        if not keys:
            return
        pin = _Pin(self._store.pin(chain), len(keys))
        pin.context.__enter__()
        with self._lock:
            for key in keys:
                self._pins.setdefault(key, []).append(pin)

    def unlock(self, keys: Iterable[ObjectKey]) -> None:
        """Takes one lock from each key that has any."""
        spent = []
        with self._lock:
            for key in keys:
                if pins := self._pins.get(key):
                    # An unlock does not say whose it is. With the oldest first, no pin lingers.
                    pin = pins.pop(0)
                    pin.locks -= 1
                    if not pins:
                        del self._pins[key]
                    if not pin.locks:
                        spent.append(pin)
        for pin in spent:
            pin.context.__exit__(None, None, None)

    def unlock_all(self) -> None:
        with self._lock:
            keys = [key for key, pins in self._pins.items() for _ in pins]
        self.unlock(keys)

    @contextlib.contextmanager
    def unlocked(self, keys: Iterable[ObjectKey]) -> Iterator[list[ObjectKey]]:
        """Those of the keys that have no lock. None gets one meanwhile."""
        with self._lock:
            yield [key for key in keys if key not in self._pins]
