"""Keeps the blocks of an earlier release usable, whose keys cover a model's name but not its files.

The first model that opens the store under that name adopts them, and no other may use them. They
are read, but never written again. docs/format.md describes the record of the adopter.
"""

import contextlib
import hashlib
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from kvflash.adapters.backend.jobs import result_of
from kvflash.adapters.backend.scope import Scope
from kvflash.core.errors import Error
from kvflash.core.stats import PutStatus
from kvflash.store.interface import BlockStore, Lease
from kvflash.volume.folders import add_adoption_marker, adoption_markers, holds_store

logger = logging.getLogger("kvflash")

_DIGITS = 8


class Adoption:
    """Finds a block under its key in `scope`, or else in `earlier`. The constructor does I/O.

    `paths` are the store's, and a cluster has none. Any thread may call.
    """

    def __init__(
        self, store: BlockStore, paths: Sequence[Path], scope: Scope, earlier: Scope
    ) -> None:
        self.scope = scope
        """New blocks get its keys."""
        self.adopted: Scope | None = None
        self._store = store
        self._record: list[bytes] = []
        self._pin = contextlib.ExitStack()
        try:
            if len(store) and self._claim(paths, earlier):
                self.adopted = earlier
        except (OSError, Error) as error:
            logger.warning(
                "kvflash: blocks of an earlier kvflash miss in this run, since it cannot be "
                "recorded which model they are of: %s",
                error,
            )

    def find(self, names: Iterable[bytes], keys: list[bytes] | None = None) -> list[bytes]:
        """Each block's own key, which `keys` may give, unless only an adopted block is present.

        On a cluster it waits, so a job calls `resolve`.
        """
        both = self._candidates(names, keys)
        if self.adopted is None:
            return both
        return [both[i] for i in self._choose(self._store.sizes(both))]

    async def resolve(self, names: Iterable[bytes], keys: list[bytes] | None = None) -> list[bytes]:
        """`find` for a job. If nothing was adopted, it does not ask the store."""
        if self.adopted is None:
            return self._candidates(names, keys)
        keys, lease = await self.lease(names, keys)
        lease.release()
        return keys

    async def lease(
        self, names: Iterable[bytes], keys: list[bytes] | None = None
    ) -> tuple[list[bytes], Lease]:
        """For a job: the keys that `find` gives, and a lease with one size for each."""
        both = self._candidates(names, keys)
        lease = await result_of(self._store.submit_lease(both))
        if self.adopted is None:
            return both, lease
        chosen = self._choose(lease.sizes)
        return [both[i] for i in chosen], Lease([lease.sizes[i] for i in chosen], lease.release)

    def close(self) -> None:
        """Unpins a record that is kept as blocks, and makes it the most recently used."""
        with contextlib.suppress(Error), self._pin:
            if self._record:
                self._store.touch(self._record)

    def _candidates(self, names: Iterable[bytes], keys: list[bytes] | None) -> list[bytes]:
        """The own key of each name, and then, if there was an adoption, the adopted key of each."""
        names = list(names)
        keys = keys or self.scope.keys(names)
        return keys + self.adopted.keys(names) if self.adopted else keys

    def _choose(self, sizes: list[int | None]) -> list[int]:
        """Given the sizes of the `_candidates`, the index of each block among them."""
        count = len(sizes) // 2
        chosen = [count + i if sizes[count + i] and not sizes[i] else i for i in range(count)]
        # A killed process leaves no pins, so the record must be as recently used as its blocks.
        if self._record and max(chosen, default=-1) >= count:
            self._store.touch(self._record)
        return chosen

    def _claim(self, paths: Sequence[Path], earlier: Scope) -> bool:
        folders = [path for path in paths if holds_store(path)]
        stem = f"{earlier.root[:16].hex()}-by-"
        own = stem + self.scope.root[:16].hex()
        markers = {marker for folder in folders for marker in adoption_markers(folder)}
        if any(marker.startswith(stem) for marker in markers - {own}):
            return False
        in_store = not folders or any(path.is_block_device() for path in paths)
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
                value == self.scope.root[place] % 16
            )
            for place in range(_DIGITS)
            for value in range(16)
        }
        own = [key for key, is_own in digits.items() if is_own]
        others = [key for key, is_own in digits.items() if not is_own]
        self._record = list(digits)  # Another adopter's keys must stay too.
        self._pin.enter_context(self._store.pin(self._record))
        if any(self._store.sizes(others)):
            return False
        if PutStatus.DROPPED in self._store.put(own, [b"\0"] * len(own)):
            raise Error("the store did not take the record")
        self._store.flush()
        return not any(self._store.sizes(others))
