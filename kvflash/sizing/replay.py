"""Runs a trace against the store's own policies, in memory or through a real store.

A request's hits are the longest prefix of its blocks that is present. Then it puts its whole chain.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kvflash import SyncStore, open_sync
from kvflash.core.errors import DriveError
from kvflash.core.units import KIB
from kvflash.policy import EvictionDestination, EvictionPolicy
from kvflash.policy.names import POLICIES
from kvflash.sizing.optimal import OptimalPolicy
from kvflash.sizing.traces.trace import Request
from kvflash.volume.admission import SimulatedAdmission
from kvflash.volume.folders import MIN_CAPACITY_BYTES, holds_store
from kvflash.volume.paths import parse_path

OPTIMAL = "optimal"
BLOCK_BYTES = 64 * KIB
MIN_STORE_BLOCKS = MIN_CAPACITY_BYTES // BLOCK_BYTES
# A replay keeps staging full, and staged blocks hit too. A large one would inflate the hit ratio.
_STAGING_DIVISOR = 50


@dataclass(frozen=True)
class Outcome:
    hit_blocks: int
    total_blocks: int
    written_blocks: int
    write_amplification: float | None = None
    """Only a real store has one."""

    @property
    def hit_ratio(self) -> float:
        return self.hit_blocks / max(1, self.total_blocks)


def policy_names() -> list[str]:
    return [*POLICIES, OPTIMAL]


def simulate(
    requests: Sequence[Request],
    policy_name: str,
    capacity_blocks: int,
    progress: Callable[[], object] = lambda: None,
    write_budget_bytes: int | None = None,
) -> Outcome:
    """A cache that holds exactly `capacity_blocks`. `progress` is called after each request."""
    tier = SimulatedTier(_make_policy(policy_name, requests), capacity_blocks, write_budget_bytes)
    hits = 0
    for request in requests:
        hits += tier.serve(request)
        progress()
    return Outcome(hits, _total_blocks(requests), tier.written_blocks)


class SimulatedTier:
    """Makes the calls that a store makes on its policy, and is the `TierView` that it gets."""

    def __init__(
        self, policy: EvictionPolicy, capacity_blocks: int, write_budget_bytes: int | None = None
    ) -> None:
        if capacity_blocks < 0:
            raise ValueError(f"capacity_blocks cannot be negative, as {capacity_blocks} is")
        self.capacity_bytes = capacity_blocks * BLOCK_BYTES
        self.present: set[bytes] = set()
        self.written_blocks = 0
        self._capacity_blocks = capacity_blocks
        self._policy = policy
        self._now_s = 0.0
        self._admission = None
        if write_budget_bytes is not None:
            self._admission = SimulatedAdmission(write_budget_bytes, BLOCK_BYTES)
        policy.attach(self)
        policy.register_eviction_destination(EvictionDestination.DISCARD)

    def now(self) -> float:
        return self._now_s

    def size(self, key: bytes) -> int:
        return BLOCK_BYTES if key in self.present else 0

    def serve(self, request: Request) -> int:
        """Gets the request's prefix, puts its chain, evicts, and gives the number of hits."""
        chain, policy, present = request.keys, self._policy, self.present
        self._now_s = request.time_s
        if not chain:
            return 0
        if hit := list(itertools.takewhile(present.__contains__, chain)):
            policy.on_keys_touched(hit)
        admitted = chain[len(hit) : policy.admit(chain)]
        new = [key for key in dict.fromkeys(admitted) if key not in present]
        if self._admission:
            new = self._admission.admit(chain, new, len(present), request.time_s)
        if new:
            present.update(new)
            self.written_blocks += len(new)
            policy.on_keys_created(new)
        if tracked := [key for key in chain if key in present]:
            policy.on_keys_touched(tracked)
        self._evict()
        return len(hit)

    def _evict(self) -> None:
        while (excess := len(self.present) - self._capacity_blocks) > 0:
            actions = self._policy.get_eviction_actions(excess / len(self.present))
            offered = dict.fromkeys(key for action in actions for key in action.keys)
            victims = [key for key in offered if key in self.present][:excess]
            if not victims:
                raise RuntimeError(f"{type(self._policy).__name__} offers no block to evict")
            self.present.difference_update(victims)
            self._policy.on_keys_removed(victims)


def replay_through_store(
    requests: Sequence[Request],
    policy_name: str,
    capacity_blocks: int,
    directory: str | os.PathLike[str],
    progress: Callable[[], object] = lambda: None,
    kv: bytes | None = None,
    write_budget_bytes: int | None = None,
) -> Outcome:
    """A new store whose `capacity` is that many blocks. Every hit is read back and compared.

    The store lies in a folder of its own under `directory`, and is removed afterwards. With
    `kv`, blocks are cut from those bytes, and the store compresses them.
    """
    block_of = _block if kv is None else functools.partial(_block_from, memoryview(kv))
    policy = _make_policy(policy_name, requests)
    now_s, hits = 0.0, 0
    with scratch_store(
        directory,
        capacity_blocks * BLOCK_BYTES,
        policy=policy_name if policy_name in POLICIES else policy,
        clock=lambda: now_s,
        compress=kv is not None,
        write_budget=write_budget_bytes,
    ) as store:
        for request in requests:
            now_s, chain = request.time_s, request.keys
            if chain:
                found = store.get_prefix(chain)
                _verify(chain, found, block_of)
                hits += len(found)
                store.put(chain, list(map(block_of, chain[len(found) :])), start=len(found))
            progress()
        store.flush()
        stats = store.stats()
    return Outcome(hits, _total_blocks(requests), stats.stored_blocks, stats.write_amplification)


def _make_policy(name: str, requests: Sequence[Request]) -> EvictionPolicy:
    if name not in policy_names():
        raise ValueError(f"policy must be one of {', '.join(policy_names())}, not {name!r}")
    return OptimalPolicy(requests) if name == OPTIMAL else POLICIES[name]()


def _total_blocks(requests: Sequence[Request]) -> int:
    return sum(len(request.keys) for request in requests)


def _block(key: bytes) -> bytes:
    return key * (BLOCK_BYTES // len(key))


def _block_from(kv: memoryview, key: bytes) -> bytes:
    # Any multiple of 4 bytes, so that blocks differ and numbers stay whole.
    start = int.from_bytes(hashlib.sha256(key).digest()) % ((len(kv) - BLOCK_BYTES) // 4 + 1) * 4
    return bytes(kv[start : start + BLOCK_BYTES])


def _verify(
    chain: Sequence[bytes], found: Sequence[memoryview], block_of: Callable[[bytes], bytes]
) -> None:
    for key, view in zip(chain, found, strict=False):
        # `startswith` is a memcmp, where `==` on a memoryview would go byte by byte.
        if len(view) != BLOCK_BYTES or not block_of(key).startswith(view):
            raise DriveError(f"the store gave wrong bytes for the block {key.hex()}")


@contextlib.contextmanager
def scratch_store(
    parent: str | os.PathLike[str], capacity_bytes: int, **options: Any
) -> Iterator[SyncStore]:
    """A new store under `parent`. Afterwards it is removed, with any folders made for it."""
    directory, staging = parse_path(parent), capacity_bytes // _STAGING_DIVISOR
    if holds_store(directory):
        raise ValueError(f"{directory} holds a store; a replay makes its own, so pass another one")
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"{directory} is not a directory")
    missing = [each for each in (directory, *directory.parents) if not each.exists()]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix="kvflash-replay-", dir=directory) as path,
            open_sync(path, capacity_bytes, staging=staging, **options) as store,
        ):
            yield store
    finally:
        for each in missing:
            with contextlib.suppress(OSError):  # Someone else has put something there meanwhile.
                each.rmdir()
