"""What a store reports: the result of a put, and its counters."""

import enum
from dataclasses import dataclass


class PutStatus(enum.Enum):
    STORED = "stored"
    DUPLICATE = "duplicate"
    """The key was there already, and the first write wins."""
    DROPPED = "dropped"
    """There was no place for the block."""


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A snapshot. Counters run from the moment that the store was opened."""

    capacity_bytes: int
    blocks: int
    stored_bytes: int
    """Of the blocks on flash or on their way there, as they are stored."""
    compression_ratio: float = 1.0
    """The size of those blocks as they were put, over `stored_bytes`."""
    staged_bytes: int
    ram_bytes: int
    pinned_bytes: int

    ram_hits: int
    """Blocks that were read from the RAM tier."""
    flash_hits: int
    """Blocks that were read from flash, or from staging on their way there."""
    misses: int
    stored_blocks: int
    duplicate_blocks: int
    dropped_blocks: int
    evicted_blocks: int
    expired_blocks: int
    eviction_age_s: float | None
    """How long the blocks that were last evicted from flash had lain unused."""

    read_bytes: int
    """Of the hits that came from the drives."""
    written_bytes: int
    """Of new blocks that reached the drives."""
    moved_bytes: int
    """Written again by compaction."""
    write_amplification: float
    """All that was written to the drives, directories included, over `written_bytes`."""

    corrupt_blocks: int
    read_errors: int
    write_errors: int
    drives: int
    failed_drives: int
    ioengine: str
    direct_io: bool
