"""The RAM tier: copies of hot blocks above flash. What it evicts sinks to flash."""

import threading
from collections.abc import Sequence

from kvflash import _native
from kvflash.core.units import whole_pages
from kvflash.io.waiting import Waiter
from kvflash.store.flash import DUPLICATE, STORED, Flash
from kvflash.store.tier import Tier
from kvflash.store.wear import WriteBudget


class Ram:
    """Any thread may call."""

    def __init__(self, tier: Tier, flash: Flash, budget: WriteBudget) -> None:
        self.tier = tier
        self.index = tier.index
        self.pins: dict[int, _native.Chain] = {}
        """The chains that callers have pinned, by their `id`."""
        self._flash = flash
        self._budget = budget
        self._unwritten: set[bytes] = set()
        # Held while a block passes between the tiers, so that no deletion can miss it.
        self._lock = threading.RLock()

    def reserve(self, sizes: Sequence[int], spared_bytes: int = 0) -> _native.Reservation:
        """Makes room for as many of the leading blocks as it can.

        Blocks that could never fit beside `spared_bytes` evict nothing.
        """
        limit, needed, count = self.tier.capacity_bytes, 0, 0
        for size in map(whole_pages, sizes):
            if needed + size + spared_bytes > limit:
                break
            needed, count = needed + size, count + 1
        with self._lock:
            while (excess := self.index.memory_bytes + needed - limit) > 0:
                if not self._evict(self.tier.victims(excess)):
                    break
            return _native.Reservation(self.index, sizes[:count], limit)

    def promote(self, copies: Sequence[_native.Copy], reservation: _native.Reservation) -> None:
        """Keeps copies of blocks that are on flash, unless they were deleted meanwhile."""
        with self._lock:
            reservation.release()
            now_ns = self.tier.now_ns()
            for copy in copies:
                if self._flash.index.has(copy):
                    self.index.hold(copy, now_ns)

    def hold(self, copies: Sequence[_native.Copy], reservation: _native.Reservation) -> list[int]:
        """Keeps new blocks, which go to flash only on eviction or flush."""
        with self._lock:
            reservation.release()
            now_ns, outcomes = self.tier.now_ns(), []
            for copy in copies:
                key = copy.key
                stored = not self._flash.tier.size(key) and self.index.hold(copy, now_ns)
                outcomes.append(STORED if stored else DUPLICATE)
                if stored:
                    self._unwritten.add(key)
            return outcomes

    def renew(self, keys: list[bytes], write_back: bool) -> None:
        """Of blocks that were put again, those that only RAM still has are owed to flash anew."""
        with self._lock:
            absent = self._flash.index.absent(_native.Chain(keys), 0, None)[0]
            sizes = {keys[i]: whole_pages(self.tier.size(keys[i])) for i in absent}
            owed = [
                key
                for key, size in sizes.items()
                if size and key not in self._unwritten and self._budget.spend(size)
            ]
            self._unwritten.update(owed)
            if owed and not write_back:
                self._sink(owed)

    def pinned_bytes(self) -> int:
        """Of the pinned blocks that only RAM has, for which flash must keep room."""
        alone: set[bytes] = set()
        for chain in self.pins.copy().values():
            held = self.index.present(chain)
            if positions := self._flash.index.absent(held, 0, None)[0]:
                alone.update(map(held.to_list().__getitem__, positions))
        return sum(whole_pages(self.tier.size(key)) for key in alone)

    def delete(self, chain: _native.Chain) -> None:
        """From both tiers."""
        with self._lock:
            self._flash.index.remove(chain)
            self._unwritten.difference_update(self.index.remove(chain))

    async def write_back(self, waiter: Waiter) -> None:
        """Stages every block that has not been written yet, the coldest first."""
        if not self._unwritten:
            return
        with self._lock:
            keys = [key for key in self.index.coldest(len(self.index)) if key in self._unwritten]
            self._unwritten = set(keys)  # Without those that have expired.
        while True:
            with self._lock:
                keys = [key for key in keys if key in self._unwritten]
                if self._sink(keys) == len(keys):
                    return
            await self._flash.drain(waiter)

    def _evict(self, keys: list[bytes]) -> bool:
        if self.pins:
            keys = self._without_stranded(keys)
        chain = _native.Chain(keys[: self._sink(keys)])
        evicted = self.index.remove(chain)
        self.tier.notify()
        return bool(evicted)

    def _without_stranded(self, keys: list[bytes]) -> list[bytes]:
        """Leaves out the pinned blocks that flash lacks and, being full of pins, cannot take."""
        flash = self._flash
        room, free = flash.tier.capacity_bytes - flash.index.pinned_bytes, []
        for key in keys:
            if flash.index.is_pinned(key) and not flash.tier.size(key):
                room -= whole_pages(self.tier.size(key))
                if room < 0:
                    continue
            free.append(key)
        return free

    def _sink(self, keys: list[bytes]) -> int:
        """Stages those that flash lacks, until staging is full. Says how many keys it got past."""
        flash = self._flash
        room = flash.staging_bytes - flash.index.memory_bytes
        sinking: list[bytes] = []
        passed = len(keys)
        for position in flash.index.absent(_native.Chain(keys), 0, None)[0]:
            key = keys[position]
            size = whole_pages(self.tier.size(key))
            # Flash has evicted the others once already, so they are worth less than a new write.
            owed = key in self._unwritten or flash.index.is_pinned(key)
            if not owed and size > flash.staging_bytes:
                continue
            if size > room and (sinking or flash.index.memory_bytes):
                passed = position
                break
            if owed or self._budget.spend(size):
                sinking.append(key)
                room -= size
        copies = self.index.copies(_native.Chain(sinking))
        flash.stage(copies, flash.tier.streams([copy.key for copy in copies], moved=False))
        flash.tier.notify()
        self._unwritten.difference_update(keys[:passed])
        return passed
