"""LMCache's locks, which it counts for each key, on the store's leases, which cover a chain."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from kvflash.adapters.backend import result_of
from kvflash.adapters.lmcache.keys import Key
from kvflash.client.interface import BlockStore, Candidates, Lease
from kvflash.core.labels import Labels


@dataclass
class _Lookup:
    locks: int
    lease: Lease | None = None

    def release_if_unlocked(self) -> None:
        if self.lease and not self.locks:
            self.lease.release()


class Locks:
    """A lookup's lease lasts until all of its keys are unlocked. Any thread may call."""

    def __init__(self, store: BlockStore) -> None:
        self._store = store
        self._lookups: dict[Key, list[_Lookup]] = {}
        self._deletions: list[set[Key]] = []
        self._mutex = threading.Lock()

    async def lock(
        self,
        keys: Sequence[Key],
        chain: Sequence[bytes],
        positions: Sequence[int],
        labels: Labels | None,
    ) -> set[int]:
        """Locks those of the keys that are present, and gives their positions.

        `chain[n]` is a store key that the object of `keys[positions[n]]` may have.
        """
        lookup, found = _Lookup(len(keys)), set[int]()
        with self._mutex:  # Before the lease, or a deletion could remove an object that it found.
            for key in keys:
                self._lookups.setdefault(key, []).append(lookup)
            deleted = {i for each in self._deletions for i, key in enumerate(keys) if key in each}
        try:
            leased = self._store.submit_lease(Candidates(chain, positions, labels))
            lookup.lease = lease = await result_of(leased)
            found = {i for i, size in zip(positions, lease.sizes, strict=True) if size} - deleted
        finally:
            self.unlock(key for i, key in enumerate(keys) if i not in found)
            lookup.release_if_unlocked()  # Other unlocks may have come before the lease did.
        return found

    def unlock(self, keys: Iterable[Key]) -> None:
        """Takes one lock from each key that has any."""
        finished = []
        with self._mutex:
            for key in keys:
                if lookups := self._lookups.get(key):
                    # An unlock does not name its lookup. Taking the oldest ends every lease soon.
                    lookup = lookups.pop(0)
                    lookup.locks -= 1
                    if not lookups:
                        del self._lookups[key]
                    if not lookup.locks:
                        finished.append(lookup)
        for lookup in finished:
            lookup.release_if_unlocked()

    @contextlib.contextmanager
    def deleting(self, keys: Iterable[Key]) -> Iterator[list[Key]]:
        """Gives those of the keys that have no lock. Meanwhile, lookups miss them."""
        with self._mutex:
            unlocked = {key for key in keys if key not in self._lookups}
            self._deletions.append(unlocked)
        try:
            yield list(unlocked)
        finally:
            with self._mutex:
                self._deletions.remove(unlocked)
