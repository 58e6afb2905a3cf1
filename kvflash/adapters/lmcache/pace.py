"""How much to load and to store while the drive is behind.

The adapter, in LMCache's server, cannot see the GPU. The connector tells it what it needs in one
more entry of each request's settings, which LMCache hands on with the request's keys.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from kvflash.adapters.backend.balance import Loads, Outlook, fullness_of, room_to_store
from kvflash.adapters.lmcache.chains import RecentChains
from kvflash.adapters.lmcache.keys import Key

GPU_HINT = "lmcache.hint.kvflash_gpu"
"""The seconds that the GPU takes for a chunk, and for the other prompts that wait for no load."""


class Pace:
    """Any thread may call. A position is an index into the call's keys."""

    def __init__(self, chains: RecentChains, l1_bytes: int | None) -> None:
        self.loads = Loads()
        """In bytes."""
        self._chains = chains
        self._l1_bytes = l1_bytes
        self._pinned_bytes = 0
        self._lock = threading.Lock()

    def to_load(
        self, keys: Sequence[Key], store_keys: Sequence[bytes], nbytes: int, hint: object
    ) -> list[int]:
        """The positions of the hit's head that is worth loading, for all ranks."""
        (chain,) = self._chains.of(store_keys[-1:]) or [None]
        match hint, self.loads.times_s():
            case [float(chunk_s), float(other_work_s)], (byte_s, queue_s) if chain:
                chunks = list(dict.fromkeys(key.digest for key in keys))
                later_keys = len(chain.places) - 1 - chain.places[store_keys[-1]]
                share = Outlook(
                    queue_s=queue_s,
                    load_s=nbytes * byte_s,
                    recompute_s=len(chunks) * chunk_s,
                    rest_s=later_keys / len(keys) * len(chunks) * chunk_s,
                    other_work_s=other_work_s,
                    drive_is_behind=self.loads.are_behind(),
                ).share_to_load()
                # Another group is a window or a state, without which a head cannot hit.
                if share < 1 and any(key.group for key in keys):
                    share = 0
                head = set(chunks[: round(len(chunks) * share)])
                pairs = zip(keys, store_keys, strict=True)
                chain.passed_over.update(own for key, own in pairs if key.digest not in head)
                return [i for i, key in enumerate(keys) if key.digest in head]
        return list(range(len(keys)))

    @contextlib.contextmanager
    def storing(
        self, keys: Sequence[Key], store_keys: Sequence[bytes], sizes: Sequence[int]
    ) -> Iterator[tuple[list[int], float]]:
        """Gives the positions to write, and `fullness_of` the other tasks.

        LMCache pins the whole task until it ends.
        """
        kept, chains = [], self._chains.of(store_keys)
        heads_hit = not any(key.group for key in keys)
        with self._lock:
            room = nbytes = sum(sizes)
            if self._l1_bytes:
                room = room_to_store(nbytes, self._pinned_bytes, self._l1_bytes, heads_hit)
            for i, (key, chain) in enumerate(zip(store_keys, chains, strict=True)):
                if chain and key in chain.passed_over:  # It most likely takes no write.
                    kept.append(i)
                elif sizes[i] <= room and not (chain and chain.places[key] > chain.lost_from):
                    kept.append(i)
                    room -= sizes[i]
                elif chain:
                    chain.lost_from = min(chain.lost_from, chain.places[key])
            fullness = fullness_of(self._pinned_bytes, self._l1_bytes) if self._l1_bytes else 0
            self._pinned_bytes += nbytes
        try:
            yield kept, fullness
        finally:
            with self._lock:
                self._pinned_bytes -= nbytes
