"""The chains of recent lookups. Stores and loads bring only a part of a chain, and no parent."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence

from lmcache.v1.distributed.api import ObjectKey

_GENERATION_KEYS = 1 << 16


def depths(keys: Sequence[ObjectKey]) -> list[int]:
    """Each key's chunk number. LMCache lists all chunks of one rank and group, then the next."""
    rows: defaultdict[tuple[int, int], Iterator[int]] = defaultdict(itertools.count)
    return [next(rows[key.kv_rank, key.object_group_id]) for key in keys]


class RecentChains:
    """Forgets the older half of its chains when it is full. Any thread may call."""

    def __init__(self) -> None:
        self._current: dict[bytes, list[bytes]] = {}
        self._previous: dict[bytes, list[bytes]] = {}
        self._current_keys = 0
        self._lock = threading.Lock()

    def remember(self, chain: list[bytes]) -> None:
        with self._lock:
            if self._current_keys >= _GENERATION_KEYS:
                self._previous, self._current, self._current_keys = self._current, {}, 0
            self._current.update(dict.fromkeys(chain, chain))
            self._current_keys += len(chain)

    def leading_to(self, keys: Sequence[bytes]) -> list[list[bytes]]:
        """The chains that have any of the keys, each cut after the last of them."""
        with self._lock:
            current, previous = self._current, self._previous
            found = {
                id(chain): chain for key in keys if (chain := current.get(key) or previous.get(key))
            }
        wanted = set(keys) if found else set()
        return [
            chain[: next(end for end in range(len(chain), 0, -1) if chain[end - 1] in wanted)]
            for chain in found.values()
        ]
