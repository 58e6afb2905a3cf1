"""The options of `open` that concern the drives."""

from collections.abc import Callable
from dataclasses import dataclass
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
