"""What an adapter may know of a store's folder without opening the store."""

from pathlib import Path

from kvflash.log.files import ADOPTION_PREFIX, LOG_NAME, sync_directory
from kvflash.log.layout import LEAST_CAPACITY_BYTES
from kvflash.volume.capacity_plan import DEFAULT_CAPACITY_BYTES

__all__ = [
    "DEFAULT_CAPACITY_BYTES",
    "LEAST_CAPACITY_BYTES",
    "LOG_NAME",
    "add_adoption_marker",
    "adoption_markers",
    "holds_store",
]


def holds_store(folder: Path) -> bool:
    return (folder / LOG_NAME).exists()


def adoption_markers(folder: Path) -> list[str]:
    """The names that `add_adoption_marker` has recorded here."""
    return [file.name.removeprefix(ADOPTION_PREFIX) for file in folder.glob(f"{ADOPTION_PREFIX}*")]


def add_adoption_marker(folder: Path, name: str) -> None:
    """Durably. A marker is an empty file, so it takes no space and is never evicted."""
    (folder / (ADOPTION_PREFIX + name)).touch()
    sync_directory(folder)
