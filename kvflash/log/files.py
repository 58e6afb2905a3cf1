"""A drive that is a directory: what may be in it, and making its one file."""

import contextlib
import dataclasses
import errno
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvflash.core.errors import CapacityError, Error, NotAStoreError, StoreInUseError
from kvflash.core.units import KIB, format_size
from kvflash.io.device import Device, Opener
from kvflash.log.layout import Geometry, Superblock
from kvflash.log.superblock import format_segments, write_copies

logger = logging.getLogger("kvflash")

LOG_NAME = "kvflash.log"
# A file gets its real name only once it is whole, so a crash while formatting leaves no store.
DRAFT_NAME = "kvflash.log.new"
_MAX_SHRINKAGE = 64
# The costliest block map is that of ext2 and ext3 with blocks of 1 KiB: one block maps 256, and
# those blocks are mapped in turn.
_MIN_BYTES_PER_MAP_BYTE = 255
# For the directory, and for a partly filled block at each level of the map.
_SLACK_BYTES = 16 * KIB
SOCKET_NAME = "kvflash.sock"
# Prefixes of the files that hold no data and may lie beside a log, or outlast it. Only earlier
# versions wrote the last kind.
LEFTOVERS = (DRAFT_NAME, SOCKET_NAME, "kvflash.adopted-")
_HARMLESS = (*LEFTOVERS, "lost+found")


def find_log(path: Path) -> Path | None:
    """The file or raw device that `path` stands for; None if a drive could be made there."""
    if path.is_block_device():
        return path
    if not path.exists():
        real = Path(os.path.realpath(path))
        is_device = real.is_relative_to("/dev") and not real.is_relative_to("/dev/shm")
        if is_device or not nearest_existing(path).exists():  # Or a link to what has gone.
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        if not (above := nearest_existing(path)).is_dir():
            raise NotAStoreError(f"cannot make {path}: {above} is not a directory")
        return None
    if not path.is_dir():
        raise NotAStoreError(f"{path} is not a directory or a block device")
    names = [name for name in os.listdir(path) if not name.startswith(_HARMLESS)]
    if LOG_NAME in names:
        if not (path / LOG_NAME).is_file():
            raise NotAStoreError(f"{path / LOG_NAME} is not a file")
        return path / LOG_NAME
    if names:
        raise NotAStoreError(
            f"{path} holds other files ({min(names)}) and no kvflash store; "
            "use a new or empty directory"
        )
    return None


@contextlib.contextmanager
def noting_failure(path: Path, failures: list[Error], fatal: bool = False) -> Iterator[None]:
    """An I/O error costs the store one drive. A lack of permission is the user's to fix."""
    try:
        yield
    except OSError as error:
        failures.append(Error(f"cannot open {path}: {error.strerror}"))
        if fatal or isinstance(error, PermissionError):
            raise failures[-1] from error


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def free_bytes(path: Path) -> int:
    """What a new file in the directory `path`, made if need be, could take."""
    status = os.statvfs(nearest_existing(path))
    if status.f_blocks == 0:  # ramfs and some FUSE file systems keep no count.
        return 1 << 62
    draft = path / DRAFT_NAME
    reused = draft.stat().st_blocks * 512 if draft.exists() else 0
    return status.f_bavail * status.f_frsize + reused


def no_space(paths: Sequence[Path], needed_bytes: int, free: int) -> CapacityError:
    need, have = ("needs", "its file system has") if len(paths) == 1 else ("need", "have")
    return CapacityError(
        f"{', '.join(map(str, paths))} {need} {format_size(needed_bytes)} but {have} "
        f"{format_size(free)} free; pass a smaller capacity"
    )


def make_folder(path: Path, undo: contextlib.ExitStack) -> None:
    """Makes a drive's directory and its parents. `undo` removes those that are then empty."""
    for directory in reversed([each for each in (path, *path.parents) if not each.exists()]):
        directory.mkdir(0o700 if directory == path else 0o777, exist_ok=True)
        undo.callback(_remove_if_empty, directory)


def open_draft(opener: Opener, path: Path, undo: contextlib.ExitStack) -> Device:
    """Locks the file of a new drive in the directory `path`.

    A failure leaves nothing behind, and nor does `undo`, even once the draft is published.
    """
    with contextlib.ExitStack() as own:
        make_folder(path, own)
        try:
            device = opener.open(path / DRAFT_NAME, create=True)
        except StoreInUseError:
            raise  # The draft is another's.
        except BaseException:
            _remove(path / DRAFT_NAME)
            raise
        own.callback(device.close)
        own.callback(lambda: _remove(device.path))
        if (path / LOG_NAME).exists():
            raise StoreInUseError(f"{path} is in use: another process has just made a store there")
        undo.push(own.pop_all())
    return device


def write_draft(device: Device, superblock: Superblock) -> Superblock:
    device.resize(0)
    geometry = reserve_within(device, superblock.geometry, superblock.capacity_bytes)
    superblock = dataclasses.replace(superblock, geometry=geometry)
    format_segments(device, superblock)
    return write_copies(device, superblock)


def publish_draft(device: Device) -> None:
    device.path = device.path.rename(device.path.with_name(LOG_NAME))
    _sync_name(device.path)


def reserve_within(device: Device, geometry: Geometry, capacity_bytes: int) -> Geometry:
    """As much of `geometry` as fits the capacity beside the file system's map of the file.

    A smaller file grows to that size: first to what fits on any file system, which shows what the
    map costs on this one. A failure leaves the file as it was.
    """
    before, room = device.size(), capacity_bytes - _SLACK_BYTES
    safe = geometry.within(room - room // _MIN_BYTES_PER_MAP_BYTE)
    if safe.file_bytes > before:
        reserve(device, safe.file_bytes)
    size = device.size()
    fitted = geometry.within(max(safe.file_bytes, room * size // max(size, _allocated(device))))
    if fitted.file_bytes > size:
        try:
            reserve(device, fitted.file_bytes)
        except CapacityError:
            _shrink(device, before)
            raise
    return fitted


def reserve(device: Device, size: int) -> None:
    """Grows the file to `size`, or leaves it as it is."""
    before = device.size()
    try:
        device.resize(size)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        _shrink(device, before)
        raise CapacityError(
            f"{device.path.parent} cannot take a file of {format_size(size)} "
            f"({error.strerror}); pass a smaller capacity"
        ) from error


def check_plausible(device: Device, superblock: Superblock) -> None:
    """Refuses a drive that has lost nearly all of its size, before memory is spent on it."""
    size, stated = device.size(), superblock.geometry.file_bytes
    if size < (stated if device.raw else stated // _MAX_SHRINKAGE):
        raise NotAStoreError(
            f"{device.path} has {format_size(size)} left of {format_size(stated)}; "
            f"{'format it again' if device.raw else 'remove it to start afresh'}"
        )


def tidy(device: Device, superblock: Superblock) -> None:
    """Undoes what an interrupted resize, a sparse copy or a truncation has left."""
    _remove(device.path.with_name(DRAFT_NAME))
    _sync_name(device.path)
    size, stated = device.size(), superblock.geometry.file_bytes
    if size < stated:
        logger.warning("kvflash: %s was cut short; the blocks in its end are lost", device.path)
    if size != stated:
        reserve(device, stated)
    if _allocated(device) < stated:
        # On ZFS a whole store looks sparse too, and reserving asks for all of its size again.
        try:
            reserve(device, stated)
        except CapacityError:
            logger.warning(
                "kvflash: the file system of %s is too full to reserve the store's space; "
                "if it fills up, writes will fail",
                device.path,
            )


def _shrink(device: Device, size: int) -> None:
    if device.size() > size:  # Resizing to the same size would ask for the space again.
        device.resize(size)


def _allocated(device: Device) -> int:
    return device.path.stat().st_blocks * 512


def _remove(file: Path) -> None:
    with contextlib.suppress(OSError):
        file.lstat()  # On a frozen file system, even the unlinking of nothing hangs.
        file.unlink()


def _remove_if_empty(directory: Path) -> None:
    with contextlib.suppress(OSError):
        directory.rmdir()


def _sync_name(file: Path) -> None:
    """Syncs the directories above `file`, which a killed process may have made and not synced."""
    system = file.parent.stat().st_dev  # On overlayfs, the file itself may report another.
    for directory in file.parents:
        with contextlib.suppress(PermissionError):  # Then it is not one that we made.
            if directory.stat().st_dev == system:
                sync_directory(directory)


def sync_directory(directory: Path) -> None:
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
