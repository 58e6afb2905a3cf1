"""The RAM tier: copies of hot blocks above flash. What it evicts sinks to flash.

A block is dirty if flash has yet to get it, which happens with `write_back`. Each transport has a
subclass that says how a block sinks.
"""

import abc
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from kvflash import _native
from kvflash._native import Chain
from kvflash.core.removals import host_time_ns
from kvflash.core.units import whole_pages
from kvflash.io.waiting import Waiter
from kvflash.policy.tier import STEP_KEYS, Tier
from kvflash.volume.placement import Put
from kvflash.volume.volume import DUPLICATE, STORED


@dataclass(eq=False)
class Origin:
    """The put that a block came from, for when the block is written after that has returned."""

    chain: Chain
    start: int
    labels: bytes
    names: list[bytes]
    time_ns: int = field(default_factory=host_time_ns)

    @classmethod
    def of(cls, put: Put) -> "Origin":
        return cls(put.chain, put.start, put.labels, put.names)


class RamTier(abc.ABC):
    """Any thread may call."""

    def __init__(
        self,
        tier: Tier,
        staging_bytes: int,
        below: _native.Index,
        drain: Callable[[Waiter], Awaitable[None]],
    ) -> None:
        """Blocks that sink are staged in `below`, and `drain` waits until they are written."""
        self.tier = tier
        self.index = tier.index
        self.staging_bytes = staging_bytes
        self.lock = threading.RLock()
        """Held while a block passes between the tiers, so that no deletion can miss it."""
        self._below = below
        self._drain = drain
        self._dirty = _native.Index()  # Only their keys, in order of use.
        self._origins: dict[bytes, Origin] = {}  # Of the dirty blocks.
        self._no_tags = _native.Tags(self.index, b"", [], False)
        self._flushes = _native.Calls()

    def touch(self, chain: Chain) -> None:
        self.tier.touch(chain)
        if not len(self._flushes):  # A flush writes the N coldest, and must not lose one of them.
            self._dirty.touch(chain, 0)

    def reserve(self, sizes: Sequence[int], spared_bytes: int = 0) -> _native.Reservation:
        """Makes room for as many of the leading blocks as it can.

        Blocks that could never fit beside `spared_bytes` evict nothing.
        """
        limit, needed, count = self.tier.capacity_bytes, 0, 0
        for size in map(whole_pages, sizes):
            if needed + size + spared_bytes > limit:
                break
            needed, count = needed + size, count + 1
        with _native.Locked(self.lock):
            while (excess := self.index.memory_bytes + needed - limit) > 0:
                if not self._evict(self.tier.victims(excess)):
                    break
            return _native.Reservation(self.index, sizes[:count], limit)

    def promote(
        self, copies: Sequence[_native.Copy], room: _native.Reservation, chain: Chain | None = None
    ) -> None:
        """Keeps copies of blocks that are on flash.

        With their `chain`, they take their places in its order of eviction, tail first.
        """
        with _native.Locked(self.lock):
            room.release()
            now_ns = self.tier.now_ns()
            if self._origins:  # A dirty block that has expired may still be listed as such.
                self.forget(Chain(copy.key for copy in copies))
            for copy in filter(self._may_cache, copies):
                self.index.hold(copy, now_ns, self._no_tags)
        if chain is not None:
            self.index.touch(chain, now_ns, quietly=True)
            self.tier.notify()

    def hold(
        self, copies: Sequence[_native.Copy], room: _native.Reservation, put: Put
    ) -> list[int]:
        """Keeps new blocks as dirty ones, and gives their outcomes."""
        tags = _native.Tags(self.index, put.labels, put.names, False)
        with _native.Locked(self.lock):
            room.release()
            now_ns = self.tier.now_ns()
            are_new = [
                not self._below.size_of(copy.key) and self.index.hold(copy, now_ns, tags)
                for copy in copies
            ]
            self._mark_dirty([c.key for c, new in zip(copies, are_new, strict=True) if new], put)
        return [STORED if is_new else DUPLICATE for is_new in are_new]

    def delete(self, chain: Chain) -> None:
        """From the index below too."""
        with _native.Locked(self.lock):
            self._below.remove(chain)
            self.index.remove(chain)
            self._mark_clean(chain)

    def forget(self, chain: Chain) -> None:
        """Takes blocks that have left RAM off the dirty list."""
        with _native.Locked(self.lock):
            keys, absent = chain.to_list(), self.index.absent(chain, 0, None)[0]
            self._mark_clean(Chain(keys[i] for i in absent))

    def forget_expired(self) -> None:
        """Removes expired blocks from the dirty list."""
        while True:
            with _native.Locked(self.lock):
                before = len(self._dirty)
                self.forget(Chain(self._dirty.coldest(STEP_KEYS)))
                if len(self._dirty) == before:
                    return

    async def write_back(self, waiter: Waiter) -> None:
        """Writes every dirty block, the coldest first."""
        with _native.Scope(self._flushes):
            left = len(self._dirty)
            while keys := self._dirty.coldest(min(left, STEP_KEYS)):
                with _native.Locked(self.lock):
                    left -= self._sink(keys)
                await self._drain(waiter)
                await waiter.pause()  # The drain does not wait if these blocks had expired.

    async def write(self, chain: Chain, waiter: Waiter) -> None:
        """Writes those of the pinned blocks that only RAM has."""
        keys = chain.to_list()
        while keys:
            with _native.Locked(self.lock):
                del keys[: self._sink(keys[:STEP_KEYS])]
            await self._drain(waiter)

    def clear(self) -> None:
        while keys := self.index.coldest(STEP_KEYS):
            self.index.remove(Chain(keys))
        self.forget_expired()

    @abc.abstractmethod
    def renew(self, put: Put, outcomes: bytes, write_back: bool) -> None:
        """Of the put's duplicates, those that only RAM still has become dirty again."""

    @abc.abstractmethod
    def _sink(self, keys: list[bytes]) -> int:
        """Stages those that flash lacks, until staging is full. Says how many keys it got past."""

    def _may_cache(self, copy: _native.Copy) -> bool:
        return True

    def _evictable(self, keys: list[bytes]) -> list[bytes]:
        return keys

    def _evict(self, keys: list[bytes]) -> bool:
        keys = self._evictable(keys)
        evicted = self.index.remove(Chain(keys[: self._sink(keys)]))
        self.tier.notify()
        return bool(evicted)

    def _reserve_staging(self, sizes: list[int]) -> _native.Reservation:
        """Room for the leading blocks. Empty staging takes any one block, so that a flush ends."""
        first_bytes = whole_pages(sizes[0]) if sizes else 0
        return _native.Reservation(self._below, sizes, max(self.staging_bytes, first_bytes))

    def _by_origin(self, copies: list[_native.Copy]) -> Iterator[tuple[Origin, list[_native.Copy]]]:
        """Groups the dirty blocks by their puts, with each chain cut after its last block here.

        That chain is recorded as used on flash when they sink. Otherwise a tail that is written
        late would look more recent than its head, and outlive it.
        """
        groups: dict[Origin, list[_native.Copy]] = {}
        for copy in copies:
            if origin := self._origins.get(copy.key):
                groups[origin] = group = groups.pop(origin, [])  # The most recent put comes last.
                group.append(copy)
        for origin, group in groups.items():
            keys, chain = {copy.key for copy in group}, origin.chain.to_list()
            while chain[-1] not in keys:
                chain.pop()
            yield replace(origin, chain=origin.chain.head(len(chain))), group

    def _is_dirty(self, key: bytes) -> bool:
        return self._dirty.size_of(key) is not None

    def _mark_dirty(self, keys: list[bytes], put: Put) -> None:
        self._origins.update(dict.fromkeys(keys, Origin.of(put)))
        self._dirty.track(Chain(keys), 0)

    def _mark_clean(self, chain: Chain) -> None:
        for key in self._dirty.remove(chain):
            self._origins.pop(key, None)
