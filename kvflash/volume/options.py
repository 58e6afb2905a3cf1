"""The options of `open` that concern the drives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class VolumeOptions:
    paths: tuple[Path, ...]
    capacity_bytes: int | None
    resize: bool
    ioengine: str
    deadline_s: float
    staging_bytes: int
    write_budget_bytes: int | None
    compress: bool | None
    """None if it was not given, so that a shared store follows its server."""
    clock: Callable[[], float]
    add: tuple[Path, ...] = field(default=(), kw_only=True)
    """The ones of `paths` that may join the store, or replace a drive, in this open."""
    pinned: tuple[bytes, ...] = field(default=(), kw_only=True)
    """The keys that must survive this open's resize, or `move_blocks`."""
