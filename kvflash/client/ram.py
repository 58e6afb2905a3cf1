"""The RAM tier: copies of hot blocks above flash. What it evicts sinks to flash."""

import threading
from collections.abc import Sequence

from kvflash import _native
from kvflash.client.staging import Staging
from kvflash.core.units import whole_pages
from kvflash.io.waiting import Waiter
from kvflash.policy.tier import STEP_KEYS, Tier
from kvflash.volume.expiry import Expiry
from kvflash.volume.volume import DROPPED, DUPLICATE, STORED, Volume


class RamTier:
    """Any thread may call."""

    def __init__(self, tier: Tier, volume: Volume, staging: Staging, expiry: Expiry) -> None:
        self.tier = tier
        self.index = tier.index
        self.index.stack_on(volume.index)
        self._volume = volume
        self._budget = volume.budget
        self._staging = staging
        self._expiry = expiry
        self._dirty = _native.Index()  # The keys that flash has yet to get, in order of use.
        self._flushes = _native.Calls()
        # Held while a block passes between the tiers, so that no deletion can miss it.
        self._lock = threading.RLock()

    def touch(self, chain: _native.Chain) -> None:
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
        with _native.Locked(self._lock):
            while (excess := self.index.memory_bytes + needed - limit) > 0:
                if not self._evict(self.tier.victims(excess)):
                    break
            return _native.Reservation(self.index, sizes[:count], limit)

    def promote(
        self,
        copies: Sequence[_native.Copy],
        reservation: _native.Reservation,
        chain: _native.Chain | None = None,
    ) -> None:
        """Keeps copies of blocks that are on flash, unless they were deleted meanwhile.

        With their `chain`, they take their places in its order of eviction, tail first.
        """
        with _native.Locked(self._lock):
            reservation.release()
            now_ns = self.tier.now_ns()
            for copy in copies:
                if self._volume.index.has(copy):
                    self.index.hold(copy, now_ns, None)
        if chain is not None:
            self.index.touch(chain, now_ns, quietly=True)
            self.tier.notify()

    def hold(
        self, copies: Sequence[_native.Copy], reservation: _native.Reservation, tags: _native.Tags
    ) -> list[int]:
        """Keeps new blocks, which go to flash only on eviction or flush."""
        with _native.Locked(self._lock):
            reservation.release()
            now_ns, outcomes = self.tier.now_ns(), []
            for copy in copies:
                key = copy.key
                stored = not self._volume.tier.size(key) and self.index.hold(copy, now_ns, tags)
                outcomes.append(STORED if stored else DUPLICATE)
                if stored:
                    self._dirty.track(_native.Chain([key]), 0)
            return outcomes

    def renew(self, keys: list[bytes], write_back: bool) -> None:
        """Of blocks that were put again, those that flash has evicted become dirty again."""
        with _native.Locked(self._lock):
            absent = self._volume.index.absent(_native.Chain(keys), 0, None)[0]
            sizes = {keys[i]: whole_pages(self.tier.size(keys[i])) for i in absent}
            owed = [
                key
                for key, size in sizes.items()
                if size and not self._is_dirty(key) and self._budget.spend(size)
            ]
            self._dirty.track(_native.Chain(reversed(owed)), 0)
            if owed and not write_back:
                self._stage_for_flash(owed)

    def delete(self, chain: _native.Chain) -> None:
        """From both tiers."""
        with _native.Locked(self._lock):
            self._volume.index.remove(chain)
            self.index.remove(chain)
            self._dirty.remove(chain)

    def forget(self, chain: _native.Chain) -> None:
        """Takes blocks that have left RAM off the dirty list."""
        with _native.Locked(self._lock):
            keys, absent = chain.to_list(), self.index.absent(chain, 0, None)[0]
            self._dirty.remove(_native.Chain(keys[i] for i in absent))

    def forget_expired(self) -> None:
        """Removes expired blocks from the dirty list."""
        while True:
            with _native.Locked(self._lock):
                before = len(self._dirty)
                self.forget(_native.Chain(self._dirty.coldest(STEP_KEYS)))
                if len(self._dirty) == before:
                    return

    async def write_back(self, waiter: Waiter) -> None:
        """Stages every block that has not been written yet, the coldest first."""
        with _native.Scope(self._flushes):
            left = len(self._dirty)
            while keys := self._dirty.coldest(min(left, STEP_KEYS)):
                with _native.Locked(self._lock):
                    left -= self._stage_for_flash(keys)
                await self._volume.drain(waiter)
                await waiter.pause()  # The drain does not wait if these blocks had expired.

    async def write(self, chain: _native.Chain, waiter: Waiter) -> None:
        """Stages those of the pinned blocks that only RAM has."""
        keys = chain.to_list()
        while keys:
            with _native.Locked(self._lock):
                del keys[: self._stage_for_flash(keys[:STEP_KEYS])]
            await self._volume.drain(waiter)

    def _is_dirty(self, key: bytes) -> bool:
        return self._dirty.size_of(key) is not None

    def _evict(self, keys: list[bytes]) -> bool:
        keys = self._without_ram_only_pins(keys)
        chain = _native.Chain(keys[: self._stage_for_flash(keys)])
        evicted = self.index.remove(chain)
        self.tier.notify()
        return bool(evicted)

    def _without_ram_only_pins(self, keys: list[bytes]) -> list[bytes]:
        """Leaves out the pinned blocks that flash lacks and, being full of pins, cannot take."""
        volume = self._volume
        room, free = volume.tier.capacity_bytes - volume.index.pinned_bytes, []
        for key in keys:
            if volume.index.is_pinned(key) and not volume.tier.size(key):
                room -= whole_pages(self.tier.size(key))
                if room < 0:
                    continue
            free.append(key)
        return free

    def _stage_for_flash(self, keys: list[bytes]) -> int:
        """Stages those that flash lacks, until staging is full. Says how many keys it got past."""
        volume, chain = self._volume, _native.Chain(keys)
        self._expiry.step(chain)  # Or an expired block would be written, and start a new life.
        sizes: dict[int, int] = {}
        for position in volume.index.absent(chain, 0, None)[0]:
            size = self.tier.size(keys[position])
            if size and (
                self._must_reach_flash(keys[position]) or size <= self._staging.limit_bytes
            ):
                sizes[position] = size
        with _native.Scope(_native.Calls()) as call:
            room = call.hold(self._staging.reserve(list(sizes.values()), at_least_one=True))
            positions = list(sizes)
            staged = [
                keys[i]
                for i in positions[: room.count]
                if self._must_reach_flash(keys[i]) or self._budget.spend(whole_pages(sizes[i]))
            ]
            copies = self.index.copies(_native.Chain(staged))
            streams = volume.tier.streams([copy.key for copy in copies], moved=False)
            for copy, outcome in zip(copies, self._staging.add(copies, streams, room), strict=True):
                volume.lost_blocks += outcome == DROPPED and self._is_dirty(copy.key)
        volume.tier.notify()
        passed = positions[room.count] if room.count < len(positions) else len(keys)
        self._dirty.remove(chain.head(passed))
        return passed

    def _must_reach_flash(self, key: bytes) -> bool:
        """Flash has evicted the others once already, so they are worth less than a new write."""
        return self._is_dirty(key) or self._volume.index.is_pinned(key)
