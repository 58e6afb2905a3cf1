"""What the contract tests know of an implementation of `BlockStore`."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import kvflash
from tests.support import MIB

STORED, DUPLICATE, DROPPED = kvflash.PutStatus
CAPACITY = 64 * MIB
KEYS_ONLY = (
    *("match", "sizes", "submit_lease", "get", "get_prefix"),
    *("prefetch", "touch", "pin", "delete", "discard"),
)
KEYS_AND_BLOCKS = ("put", "put_nowait", "submit_put", "get_into", "submit_get_into")


@dataclass(frozen=True)
class Implementation:
    """Opens one store of `CAPACITY`, which is empty when a test begins. Both take `staging`."""

    open_sync: Callable
    open_async: Callable
    eviction_order: Callable
    """Of the keys on flash. Misses would not show it, as space is freed a segment at a time."""
    ram_bytes: int = 0
    has_events: bool = True
    lists_dirty_blocks: bool = True
    """Whether events tell of the blocks that only the RAM tier has."""


def coldest_first(local_store):
    index = local_store._core.transport.index
    return index.coldest(len(index))


def coldest_first_when_closed(path, shared_store):
    shared_store.close()
    with kvflash.open_sync(path) as store:
        return coldest_first(store)


def own_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("kvflash")}
