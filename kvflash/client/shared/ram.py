"""The RAM tier of a shared store's client, which has to follow what other processes remove.

A clean copy is served only while the server lists that block with the same checksum, so it ends
with the block however that goes. A dirty block is checked against the server's log of removals, as
one in the outbox is.
"""

from collections.abc import Iterable, Sequence

from kvflash import _native
from kvflash._native import Chain
from kvflash.client.ram import Origin, RamTier
from kvflash.client.shared.outbox import Outbox
from kvflash.client.transport import Located
from kvflash.core.labels import LabelUsage, pack_labels, unpack_labels
from kvflash.core.removals import Kind, Removal, host_time_ns
from kvflash.policy.tier import Tier
from kvflash.volume.expiry import Expiry
from kvflash.volume.placement import Put


class SharedRam(RamTier):
    """Any thread may call. It is the outbox's `DirtyBlocks`."""

    def __init__(self, tier: Tier, outbox: Outbox, retention_s: float | None) -> None:
        super().__init__(tier, outbox.limit_bytes, outbox.index, outbox.drain)
        self.lock = outbox.lock
        self.checked_ns = host_time_ns()
        self.pins = _native.Index()
        """It lists no block, and only holds this client's pins."""
        self.expiry = Expiry(retention_s, [tier], self.pins)
        self._outbox = outbox

    @property
    def dirty_count(self) -> int:
        return len(self._dirty)

    def dirty_copies(self, chain: Chain) -> list[_native.Copy]:
        if not len(self._dirty):
            return []
        self.expiry.step(chain)
        return [copy for copy in self.index.copies(chain) if self._is_dirty(copy.key)]

    def with_dirty(self, usage: list[LabelUsage]) -> list[LabelUsage]:
        """Adds the dirty blocks to the server's figures."""
        totals = {pack_labels(row.labels): (row.blocks, row.stored_bytes) for row in usage}
        for key, origin in self._origins.copy().items():
            if size := self.tier.size(key):
                blocks, nbytes = totals.get(origin.labels, (0, 0))
                totals[origin.labels] = blocks + 1, nbytes + size
        return [LabelUsage(unpack_labels(labels), *counts) for labels, counts in totals.items()]

    def apply(self, removal: Removal) -> int:
        """Drops the dirty blocks that were put before the removal, and that it selects."""
        puts: dict[Origin, list[bytes]] = {}
        named = Chain.unpack(removal.body).to_list() if removal.kind == Kind.DELETE else None
        for key in self._origins if named is None else named:
            if (origin := self._origins.get(key)) and origin.time_ns < removal.time_ns:
                puts.setdefault(origin, []).append(key)
        void = Chain(key for put, keys in puts.items() for key in removal.select(keys, put.labels))
        count = len(self.index.remove(void))
        self._mark_clean(void)
        return count

    def hold(
        self, copies: Sequence[_native.Copy], room: _native.Reservation, put: Put
    ) -> list[int]:
        with _native.Locked(self.lock):
            # The server lacks these blocks, so any clean copy of them is out of date.
            self.drop_clean(copy.key for copy in copies)
            if not len(self._dirty):
                self.checked_ns = host_time_ns()
            return super().hold(copies, room, put)

    def drop_clean(self, keys: Iterable[bytes]) -> None:
        with _native.Locked(self.lock):
            self.index.remove(Chain(key for key in keys if not self._is_dirty(key)))

    def drop_unlisted(self, located: Located) -> None:
        """Drops the clean copies of blocks that the store no longer has."""
        positions = {key: position for position, key in enumerate(located.chain.to_list())}
        extents = located.extents
        self.drop_clean(
            copy.key
            for copy in self.index.copies(located.chain)
            if not (located.local.has(copy) or (extents and extents.has(positions[copy.key], copy)))
        )

    def discard(self, chain: Chain) -> None:
        unpinned = Chain(key for key in chain.to_list() if not self.pins.is_pinned(key))
        with _native.Locked(self.lock):
            self.index.remove(unpinned)
            self._mark_clean(unpinned)

    def renew(self, put: Put, outcomes: bytes, write_back: bool) -> None:
        """A block that flash has evicted is no duplicate here, so there is nothing to do."""

    def _sink(self, keys: list[bytes]) -> int:
        copies = self.dirty_copies(Chain(keys))
        with _native.Scope(_native.Calls()) as call:
            room = call.hold(self._reserve_staging([copy.size for copy in copies]))
            for origin, group in self._by_origin(copies[: room.count]):
                origin.time_ns = max(origin.time_ns, self.checked_ns)
                self._outbox.add(call, origin, group, room)
        passed = keys.index(copies[room.count].key) if room.count < len(copies) else len(keys)
        self._mark_clean(Chain(keys[:passed]))
        return passed
