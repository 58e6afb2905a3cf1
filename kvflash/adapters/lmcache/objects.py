"""LMCache's objects in the store: the job behind each of its tasks."""

from collections.abc import Mapping, Sequence

from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.memory_management import MemoryObj

from kvflash.adapters.backend import Catalog, Scope, result_of
from kvflash.adapters.lmcache.chains import RecentChains, depths
from kvflash.adapters.lmcache.locks import Locks
from kvflash.adapters.lmcache.memory import bytes_of
from kvflash.adapters.lmcache.names import Layouts, is_flat, layout_of, name_of
from kvflash.core.buffers import Block
from kvflash.core.stats import PutStatus
from kvflash.store.interface import BlockStore


class Objects:
    """Any thread may call. A position is an index into the call's `keys`."""

    def __init__(
        self, store: BlockStore, scope: Scope, layouts: Layouts, catalog: Catalog | None
    ) -> None:
        self.locks = Locks(store)
        self._store = store
        self._scope = scope
        self._layouts = layouts
        self._catalog = catalog
        self._chains = RecentChains()

    async def look_up(
        self, keys: Sequence[ObjectKey], hints: Mapping[int, MemoryLayoutDesc]
    ) -> set[int]:
        """Locks the objects that are present, and gives their positions."""
        positions, chain = self._candidate_chain(keys, hints)
        self._chains.remember(chain)
        self._store.touch(chain)  # An object that L1 has too is in use, but will not be loaded.
        return await self.locks.lock(keys, chain, positions)

    def touch(self, keys: Sequence[ObjectKey]) -> None:
        """Marks the objects as used, in any layout."""
        self._store.touch(self._candidate_chain(keys, {})[1])

    async def save(self, keys: Sequence[ObjectKey], memory: Sequence[MemoryObj]) -> int | None:
        """Gives the bytes written, or None if an object was dropped."""
        names, store_keys = self._names_and_keys(keys, memory)
        self._layouts.learn(keys, names)
        chain, blocks, indices = self._chain_with_gaps(store_keys, memory)
        results = await result_of(self._store.submit_put(chain, blocks))
        statuses = [results[index] for index in indices]
        if self._catalog:
            self._catalog.add(store_keys, names)
        if PutStatus.DROPPED in statuses:
            return None
        pairs = zip(memory, statuses, strict=True)
        return sum(each.get_size() for each, status in pairs if status is PutStatus.STORED)

    async def load(self, keys: Sequence[ObjectKey], memory: Sequence[MemoryObj]) -> list[int]:
        """Gives the positions of the objects that were read whole."""
        names, store_keys = self._names_and_keys(keys, memory)
        if any(map(is_flat, names)):  # A serde may have used only a part of its buffer.
            with await result_of(self._store.submit_lease(store_keys)) as lease:
                for each, size in zip(memory, lease.sizes, strict=True):
                    if size and size < each.get_size():
                        each.set_used_size(size)
        chain, buffers, indices = self._chain_with_gaps(store_keys, memory)
        hits = await result_of(self._store.submit_get_into(chain, buffers))
        loaded = [position for position, index in enumerate(indices) if hits[index]]
        if self._catalog:
            self._catalog.add(store_keys, names)  # A crash may have lost their names.
            if len(loaded) < len(keys):
                self._catalog.sweep()
        return loaded

    def delete(self, keys: Sequence[ObjectKey]) -> None:
        """Removes the objects that are not locked, in any layout."""
        with self.locks.deleting(keys) as unlocked:
            self._store.delete(self._scope.keys(self._layouts.candidates(unlocked, {})[1]))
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

    def _chain_with_gaps(
        self, store_keys: list[bytes], memory: Sequence[MemoryObj]
    ) -> tuple[list[bytes], list[Block | None], list[int]]:
        """The whole chain, its blocks with None for other objects, and each object's index."""
        chain, indices = self._chains.complete(store_keys)
        blocks = dict(zip(indices, map(bytes_of, memory), strict=True))
        return chain, [blocks.get(index) for index in range(len(chain))], indices

    def _names_and_keys(
        self, keys: Sequence[ObjectKey], memory: Sequence[MemoryObj]
    ) -> tuple[list[bytes], list[bytes]]:
        names = [name_of(key, layout_of(each)) for key, each in zip(keys, memory, strict=True)]
        return names, self._scope.keys(names)
