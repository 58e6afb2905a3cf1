"""The chains of recent lookups. A store or load task names only a part of its chain."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvflash.adapters.lmcache.keys import Key

_GENERATION_KEYS = 1 << 16


def depths(keys: Sequence[Key]) -> list[int]:
    """Each key's chunk number. LMCache lists all chunks of one rank and group, then the next."""
    rows: defaultdict[tuple[int, int], Iterator[int]] = defaultdict(itertools.count)
    return [next(rows[key.group, key.rank]) for key in keys]


@dataclass(eq=False)
class Chain:
    """What the adapter knows of one request."""

    places: dict[bytes, int]
    """The store's keys, head first, and the index of each."""
    lost_from: int
    """The index of the first key that was not written. The later ones could never hit."""
    passed_over: set[bytes] = field(default_factory=set)
    """Keys that are on flash, and that the engine computes because that is sooner."""


class RecentChains:
    """Forgets the older half of its chains when it is full. Any thread may call."""

    def __init__(self) -> None:
        self._current: dict[bytes, Chain] = {}
        self._previous: dict[bytes, Chain] = {}
        self._current_keys = 0
        self._lock = threading.Lock()

    def remember(self, keys: list[bytes]) -> None:
        chain = Chain({key: index for index, key in enumerate(keys)}, len(keys))
        with self._lock:
            if self._current_keys >= _GENERATION_KEYS:
                self._previous, self._current, self._current_keys = self._current, {}, 0
            self._current.update(dict.fromkeys(keys, chain))
            self._current_keys += len(keys)

    def of(self, keys: Sequence[bytes]) -> list[Chain | None]:
        """The chain of the last lookup that had each key."""
        with self._lock:
            return [self._current.get(key) or self._previous.get(key) for key in keys]

    def complete(self, keys: Sequence[bytes]) -> tuple[list[bytes], list[int]]:
        """One chain with the keys and all that is known to precede them, and each key's index.

        Given only the keys, the store would evict a prompt's head before its tail.
        """
        ends: dict[Chain, int] = {}
        for key, known in zip(keys, self.of(keys), strict=True):
            if known:
                ends[known] = max(ends.get(known, 0), known.places[key] + 1)
        merged = dict.fromkeys(
            itertools.chain(*(itertools.islice(c.places, n) for c, n in ends.items()))
        )
        chain, indices = list(merged), []
        unclaimed = {key: index for index, key in enumerate(chain)}
        for key in keys:
            indices.append(unclaimed.pop(key, len(chain)))
            if indices[-1] == len(chain):
                chain.append(key)
        return chain, indices
