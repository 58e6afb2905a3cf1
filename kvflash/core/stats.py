"""What a store reports: the result of a put, and its counters."""

import enum
from dataclasses import dataclass, field
from typing import TypedDict

from kvflash import _native

HISTOGRAM_BOUNDS_S: dict[str, list[float]] = {
    name: histogram["bounds_s"] for name, histogram in _native.Meter().histograms().items()
}


class PutStatus(enum.Enum):
    STORED = "stored"
    DUPLICATE = "duplicate"
    """The key was there already, and the first write wins."""
    DROPPED = "dropped"
    """There was no place for the block."""


class Histogram(TypedDict):
    bounds_s: list[float]
    counts: list[int]
    """For each bound, the values up to it and above the one before. Then those above all."""
    sum_s: float


class DriveStats(TypedDict):
    """Its counters are of all I/O on the drive, by every process of a shared store."""

    path: str
    failed: bool
    capacity_bytes: int
    used_bytes: int
    """Of the segments that are not free."""
    read_bytes: int
    written_bytes: int
    reads: int
    """Requests, of up to 1 MiB."""
    read_s: float
    """The time that those took, summed."""
    errors: int
    """Requests that failed."""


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
    looked_up_blocks: int = 0
    """Keys given to `match`, `sizes`, `in`, a lease or `get_prefix`."""
    found_blocks: int = 0
    """Those that were found. For `match` and `get_prefix`, that is the leading run."""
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
    write_budget_bytes: int | None = None
    """For a day."""
    write_budget_left_bytes: int | None = None

    corrupt_blocks: int
    read_errors: int
    write_errors: int
    drives: int
    failed_drives: int
    ioengine: str
    direct_io: bool

    histograms: dict[str, Histogram] = field(default_factory=dict, hash=False, repr=False)
    """The latency of each `lookup`, `read`, `write` and `flush`, and each block's `hit_age`."""
    drive_stats: list[DriveStats] = field(default_factory=list, hash=False, repr=False)
