"""LMCache's objects in the store: what its tasks do, as calls that block."""

from collections.abc import Mapping, Sequence

from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.memory_management import MemoryObj

from kvflash.adapters.backend import Backend, Catalog, Scope
from kvflash.adapters.lmcache.chains import RecentChains, depths
from kvflash.adapters.lmcache.locks import Locks
from kvflash.adapters.lmcache.memory import bytes_of
from kvflash.adapters.lmcache.names import Layouts, is_flat, layout_of, name_of
from kvflash.core.stats import PutStatus


class Objects:
    """Any thread may call. Positions count in the keys of the call."""

    def __init__(
        self, backend: Backend, scope: Scope, layouts: Layouts, catalog: Catalog | None
    ) -> None:
        self.locks = Locks(backend.store)
        self._backend = backend
        self._store = backend.store
        self._scope = scope
        self._layouts = layouts
        self._catalog = catalog
        self._chains = RecentChains()

    def look_up(self, keys: Sequence[ObjectKey], hints: Mapping[int, MemoryLayoutDesc]) -> set[int]:
        """Locks the objects that are present, and gives their positions."""
        positions, chain = self._candidate_chain(keys, hints)
        self._chains.remember(chain)
        found: set[int] = set()
        self.locks.lock(keys, chain)  # First, or an object could go between the two steps.
        try:
            sizes = self._store.sizes(chain)
            self._store.touch(chain)  # What L1 has too is never loaded, but is in use.
            found = {i for i, size in zip(positions, sizes, strict=True) if size}
        finally:
            self.locks.unlock(key for i, key in enumerate(keys) if i not in found)
        return found

    def touch(self, keys: Sequence[ObjectKey]) -> None:
        """Marks the objects as used, in any layout."""
        self._store.touch(self._candidate_chain(keys, {})[1])

    def save(self, keys: Sequence[ObjectKey], memory: Sequence[MemoryObj]) -> int | None:
        """Gives the bytes written, or None if an object found no place."""
        names, store_keys = self._names_and_keys(keys, memory)
        blocks = [bytes_of(each) for each in memory]
        if not self._catalog:
            self._layouts.learn(keys, names)
        chains = self._chains.leading_to(store_keys)
        if len(chains) == 1 and chains[0][-len(store_keys) :] == store_keys:
            statuses = self._backend.write(chains[0], blocks, len(chains[0]) - len(store_keys))
        else:
            statuses = self._backend.write(store_keys, blocks)
            for chain in chains:  # Or the new tail would outlive the head that it needs.
                self._store.touch(chain)
        if self._catalog:
            self._catalog.add(store_keys, names)
        if PutStatus.DROPPED in statuses:
            return None
        pairs = zip(memory, statuses, strict=True)
        return sum(each.get_size() for each, status in pairs if status is PutStatus.STORED)

    def load(self, keys: Sequence[ObjectKey], memory: Sequence[MemoryObj]) -> list[int]:
        """Gives the positions of the objects that were read whole."""
        names, store_keys = self._names_and_keys(keys, memory)
        if any(map(is_flat, names)):  # A serde may have used only a part of its buffer.
            for each, size in zip(memory, self._store.sizes(store_keys), strict=True):
                if size and size < each.get_size():
                    each.set_used_size(size)
        hits = self._store.get_into(store_keys, [bytes_of(each) for each in memory])
        for chain in self._chains.leading_to(store_keys):
            if chain != store_keys:
                self._store.touch(chain)
        if self._catalog:
            self._catalog.add(store_keys, names)  # A crash may have lost their names.
            if not all(hits):
                self._catalog.sweep()
        return [i for i, hit in enumerate(hits) if hit]

    def delete(self, keys: Sequence[ObjectKey]) -> None:
        """Removes the objects that are not locked, in any layout."""
        with self.locks.unlocked(keys) as free:
            self._store.delete(self._scope.keys(self._layouts.candidates(free, {})[1]))
        if self._catalog:
            self._catalog.sweep()

    def _candidate_chain(
        self, keys: Sequence[ObjectKey], hints: Mapping[int, MemoryLayoutDesc]
    ) -> tuple[list[int], list[bytes]]:
        """The store's keys that the objects may have, head first, and the position of each."""
        positions, names = self._layouts.candidates(keys, hints)
        depth = depths(keys)
        order = sorted(range(len(names)), key=lambda i: depth[positions[i]])
        return [positions[i] for i in order], self._scope.keys(names[i] for i in order)

    def _names_and_keys(
        self, keys: Sequence[ObjectKey], memory: Sequence[MemoryObj]
    ) -> tuple[list[bytes], list[bytes]]:
        names = [name_of(key, layout_of(each)) for key, each in zip(keys, memory, strict=True)]
        return names, self._scope.keys(names)
