"""kvflash keeps an LLM's KV cache on flash. Only what docs/ names is public."""

from kvflash.client.api import Store, SyncStore
from kvflash.client.interface import BlockEvent, BlockStore, EventStream, Lease
from kvflash.core.buffers import allocate
from kvflash.core.errors import (
    CapacityError,
    DriveError,
    Error,
    NotAStoreError,
    StoreClosedError,
    StoreInUseError,
    UnsupportedFormatError,
)
from kvflash.core.keys import Namespace
from kvflash.core.labels import LabelUsage, PurgeResult, Quota
from kvflash.core.stats import PutStatus, Stats
from kvflash.opening import open, open_sync
from kvflash.policy import EvictionAction, EvictionDestination, EvictionPolicy

__all__ = [
    "BlockEvent",
    "BlockStore",
    "CapacityError",
    "DriveError",
    "Error",
    "EventStream",
    "EvictionAction",
    "EvictionDestination",
    "EvictionPolicy",
    "LabelUsage",
    "Lease",
    "Namespace",
    "NotAStoreError",
    "PurgeResult",
    "PutStatus",
    "Quota",
    "Stats",
    "Store",
    "StoreClosedError",
    "StoreInUseError",
    "SyncStore",
    "UnsupportedFormatError",
    "allocate",
    "open",
    "open_sync",
]
