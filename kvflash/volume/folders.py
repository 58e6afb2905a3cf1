"""What an adapter may know of a store's folder without opening the store."""

from pathlib import Path

from kvflash.log.files import LOG_NAME
from kvflash.log.layout import MIN_CAPACITY_BYTES
from kvflash.volume.capacity_plan import DEFAULT_CAPACITY_BYTES

__all__ = ["DEFAULT_CAPACITY_BYTES", "LOG_NAME", "MIN_CAPACITY_BYTES", "holds_store"]


def holds_store(folder: Path) -> bool:
    return (folder / LOG_NAME).exists()
