"""The chains of recent lookups. A store or load task names only a part of its chain."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence

from kvflash.adapters.lmcache.keys import Key

_GENERATION_KEYS = 1 << 16


def depths(keys: Sequence[Key]) -> list[int]:
    """Each key's chunk number. LMCache lists all chunks of one rank and group, then the next."""
    rows: defaultdict[tuple[int, int], Iterator[int]] = defaultdict(itertools.count)
    return [next(rows[key.group, key.rank]) for key in keys]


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

    def complete(self, keys: Sequence[bytes]) -> tuple[list[bytes], list[int]]:
        """One chain with the keys and all that is known to precede them, and each key's index.

        Given only the keys, the store would evict a prompt's head before its tail.
        """
        with self._lock:
            known = [self._current.get(key) or self._previous.get(key) for key in keys]
        wanted, merged = set(keys), dict[bytes, None]()
        for each in {id(each): each for each in known if each}.values():  # Each chain once.
            end = next(end for end in range(len(each), 0, -1) if each[end - 1] in wanted)
            merged.update(dict.fromkeys(each[:end]))
        chain, indices = list(merged), []
        unclaimed = {key: index for index, key in enumerate(chain)}
        for key in keys:
            indices.append(unclaimed.pop(key, len(chain)))
            if indices[-1] == len(chain):
                chain.append(key)
        return chain, indices
