"""Keeps the blocks of an earlier release usable, whose keys cover a model's name but not its files.

The first model that opens the store under that name adopts them, and no other may use them. They
are read, but never written again. docs/format.md describes the record of the adopter.

Where engines of several parallel sizes share a scope, each also reads the *narrow* scope of its own
size, under which it used to write. Those keys cover the files, so they need no record.
"""

import contextlib
import hashlib
import itertools
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from kvflash.adapters.backend.jobs import result_of
from kvflash.adapters.backend.scope import Scope
from kvflash.core.errors import Error
from kvflash.core.stats import PutStatus
from kvflash.store.interface import BlockStore, Candidates, Lease
from kvflash.volume.folders import add_adoption_marker, adoption_markers, holds_store

logger = logging.getLogger("kvflash")

_DIGITS = 8


class Adoption:
    """Finds a block under its key in `scope`, or else in `narrow`, or else in `earlier`.

    The constructor does I/O. `paths` are the store's, and a cluster has none. Any thread may call.
    """

    def __init__(
        self,
        store: BlockStore,
        paths: Sequence[Path],
        scope: Scope,
        earlier: Scope,
        narrow: Scope | None = None,
        shared: bool = False,
    ) -> None:
        self.scope = scope
        """New blocks get its keys."""
        self.narrow = narrow
        self.adopted: Scope | None = None
        self._adopter = narrow or scope
        self._paths = paths
        self._shared = shared
        self._store = store
        self._record: list[bytes] = []
        self._pin = contextlib.ExitStack()
        try:
            if self._may_hold_earlier_blocks() and self._claim(earlier):
                self.adopted = earlier
        except (OSError, Error) as error:
            logger.warning(
                "kvflash: blocks of an earlier kvflash miss in this run, since it cannot be "
                "recorded which model they are of: %s",
                error,
            )

    def find(self, names: Iterable[bytes], keys: list[bytes] | None = None) -> list[bytes]:
        """Each block's own key, which `keys` may give, unless only an older block is present.

        On a shared store or a cluster it waits, so a job calls `resolve`.
        """
        names = list(names)
        candidates = self._candidates(names, keys)
        if len(candidates) == len(names):
            return candidates
        sizes = self._store.sizes(Candidates(candidates))
        return [candidates[i] for i in self._choose(sizes, len(names))]

    async def resolve(self, names: Iterable[bytes], keys: list[bytes] | None = None) -> list[bytes]:
        """`find` for a job. If there is only one scope, it does not ask the store."""
        if not (self.narrow or self.adopted):
            return self._candidates(names, keys)
        keys, lease = await self.lease(names, keys, counted=False)
        lease.release()
        return keys

    async def lease(
        self, names: Iterable[bytes], keys: list[bytes] | None = None, counted: bool = True
    ) -> tuple[list[bytes], Lease]:
        """For a job: the keys that `find` gives, and a lease with one size for each."""
        names = list(names)
        candidates = self._candidates(names, keys)
        blocks = [i % len(names) for i in range(len(candidates))] if counted else []
        lease = await result_of(self._store.submit_lease(Candidates(candidates, blocks)))
        if len(candidates) == len(names):
            return candidates, lease
        chosen = self._choose(lease.sizes, len(names))
        sizes = [lease.sizes[i] for i in chosen]
        return [candidates[i] for i in chosen], Lease(sizes, lease.release)

    def renounce(self) -> None:
        """Durably gives the adopted blocks up, so that no model that starts later reads them."""
        if (earlier := self.adopted) is None:
            return
        for folder in filter(holds_store, self._paths):
            add_adoption_marker(folder, f"{_stem(earlier)}{bytes(16).hex()}")
        if self._record:
            self._put_record(self._record)
        self.adopted = None

    def close(self) -> None:
        """Unpins a record that is kept as blocks, and makes it the most recently used."""
        with contextlib.suppress(Error), self._pin:
            if self._record:
                self._store.touch(self._record)

    def _candidates(self, names: Iterable[bytes], keys: list[bytes] | None) -> list[bytes]:
        """The own key of each name, and then the key of each in every other scope."""
        names = list(names)
        others = (scope.keys(names) for scope in (self.narrow, self.adopted) if scope)
        return list(itertools.chain(keys or self.scope.keys(names), *others))

    def _choose(self, sizes: list[int | None], count: int) -> list[int]:
        """Given the sizes of the `_candidates` of `count` blocks, each one's index among them."""
        chosen = list(range(count))
        for index in range(count, len(sizes)):
            if sizes[index] and not sizes[chosen[index % count]]:
                chosen[index % count] = index
        # A killed process leaves no pins, so the record must be as recently used as its blocks.
        if self._record and max(chosen, default=-1) >= count:
            self._store.touch(self._record)
        return chosen

    def _may_hold_earlier_blocks(self) -> bool:
        if self._shared:  # Other engines have usually filled it, and their blocks have labels.
            return any(row.blocks and not row.labels for row in self._store.usage())
        return bool(len(self._store))

    def _claim(self, earlier: Scope) -> bool:
        folders = [path for path in self._paths if holds_store(path)]
        stem = _stem(earlier)
        own = stem + self._adopter.root[:16].hex()
        markers = {marker for folder in folders for marker in adoption_markers(folder)}
        if any(marker.startswith(stem) for marker in markers - {own}):
            return False
        # A shared store's clients may claim at the same instant, and each by another drive's path.
        in_store = self._shared or not folders or any(p.is_block_device() for p in self._paths)
        if in_store and not self._claim_in_store(earlier):
            return False
        for folder in folders:
            add_adoption_marker(folder, own)
        return True

    def _claim_in_store(self, earlier: Scope) -> bool:
        """Records the adopter as blocks: one key for each hex digit of its id, with its position.

        One block that held the id would not do. Two nodes of a cluster can each store a block under
        the same key, and each then reads only its own, so neither would see the conflict.
        """
        digits = {
            hashlib.sha256(b"kvflash/adopted/1" + earlier.root + bytes([place, value])).digest(): (
                value == self._adopter.root[place] % 16
            )
            for place in range(_DIGITS)
            for value in range(16)
        }
        own = [key for key, is_own in digits.items() if is_own]
        others = [key for key, is_own in digits.items() if not is_own]
        self._record = list(digits)  # Another adopter's keys must stay too.
        self._pin.enter_context(self._store.pin(self._record))
        if any(self._store.sizes(Candidates(others))):
            return False
        self._put_record(own)
        # A server that has gone reports every key as absent, so the own ones are looked up too.
        return list(map(bool, self._store.sizes(Candidates(digits)))) == list(digits.values())

    def _put_record(self, keys: list[bytes]) -> None:
        if PutStatus.DROPPED in self._store.put(keys, [b"\0"] * len(keys)):
            raise Error("the store did not take the record")
        self._store.flush()


def _stem(earlier: Scope) -> str:
    return f"{earlier.root[:16].hex()}-by-"
