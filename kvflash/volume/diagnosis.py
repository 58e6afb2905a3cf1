"""Finds what would cost a store speed on this host, in this process, without opening the store."""

import errno
import fcntl
import os
import re
import resource
import struct
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from kvflash.core.units import format_size
from kvflash.io.device import (
    enable_direct_io,
    explain_ring_refusal,
    queue_setting,
    ring_refusal,
    rings_per_drive,
)
from kvflash.log.files import DRAFT_NAME, find_log, nearest_existing

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")
# What the kernel charges for a ring: a page for each of its two queues.
_RING_BYTES = 2 * resource.getpagesize()
_SHARED_MEMORY = Path("/dev/shm")
_PROCESSES = 17  # A server, and eight engines twice over during a restart.
_FS_IOC_GETFLAGS, _FS_NOCOW_FL = 0x80086601, 0x00800000

_LOCAL_DRIVE = "put the store on a local drive, on ext4 or XFS or as a raw device"
_SLOW_FILE_SYSTEMS = {
    r"nfs4?|cifs|smb3|ceph|lustre|gpfs|beegfs|wekafs|afs|9p|virtiofs": (
        "is a network file system, so each read waits for a round trip and shares the link"
    ),
    r"btrfs|zfs|bcachefs": (
        "is copy-on-write, so the store's file fragments as it is rewritten, its space is not "
        "truly reserved, and erased blocks may stay on the drive"
    ),
    r"fuse(blk)?(\..*)?": "runs in user space, so all I/O passes through another process",
    r"tmpfs|ramfs": "is memory, so the store takes its capacity in RAM and is lost at a reboot",
    r"overlay": "is most often a container's own layer, which lies on the system's disk and "
    "goes with the container",
}


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "unknown"]
    message: str
    cure: str | None = None
    path: str | None = None
    """None for a check of the host."""


def diagnose(paths: Sequence[Path]) -> list[Check]:
    """Raises as `open` would for a path that cannot hold a store."""
    checks = [_io_uring(), _memlock(len(paths)), _huge_pages(), _shared_memory()]
    for path in paths:
        try:
            log = find_log(path)
        except PermissionError:  # An engine's user may only pass through a served store's folder.
            log = None
        for check in (_file_system(path, log), _write_cache(path), _direct_io(path, log)):
            checks.append(replace(check, path=str(path)))
    return checks


def _io_uring() -> Check:
    if not (refusal := ring_refusal()):
        return Check("io_uring", "ok", "works")
    cause, cure = explain_ring_refusal(refusal)
    message = f"{cause}, so I/O runs on threads, which take more CPU and are slower on small blocks"
    return Check("io_uring", "warning", message, cure)


def _memlock(drives: int) -> Check:
    """kvflash locks no memory and registers no buffers, but some kernels charge for a ring."""
    limit, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return Check("memlock", "ok", "no limit")
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, hard))
    try:
        is_charged = ring_refusal() == errno.ENOMEM
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, hard))
    if not is_charged:
        return Check("memlock", "ok", f"{format_size(limit)}; nothing of kvflash counts against it")
    each = drives * rings_per_drive() * _RING_BYTES
    use = f"{format_size(limit)} for all of a user's processes; the rings of each take "
    if limit >= _PROCESSES * each:
        return Check("memlock", "ok", use + format_size(each))
    return Check(
        "memlock",
        "warning",
        f"{use}{format_size(each)}, so at most {limit // each} get io_uring on every drive",
        f"raise it to at least {format_size(_PROCESSES * each)}, with ulimit -l, LimitMEMLOCK= "
        "in a systemd unit or --ulimit memlock= for a container",
    )


def _huge_pages() -> Check:
    cost = "so large reads and writes may run at half the speed"
    setting = _HUGE_PAGES / "hugepages-2048kB" / "enabled"
    if _selected_mode(setting) in (None, "inherit"):
        setting = _HUGE_PAGES / "enabled"
    if (mode := _selected_mode(setting)) is None:
        message = f"{setting} cannot be read; this kernel may have no transparent huge pages"
        return Check("huge_pages", "unknown", message)
    if mode == "never":
        cure = f"as root on the host: echo madvise > {setting}"
        return Check("huge_pages", "warning", f"are off, {cost}", cure)
    if re.search(rb"^THP_enabled:\s*0", Path("/proc/self/status").read_bytes(), re.MULTILINE):
        cure = "start it from a parent that has not called prctl(PR_SET_THP_DISABLE)"
        return Check("huge_pages", "warning", f"are off for this process, {cost}", cure)
    return Check("huge_pages", "ok", f"are on ({mode})")


def _shared_memory() -> Check:
    """Never a warning: few hosts have them there, and the store's own memory is not shared."""
    options = _mount_of(_SHARED_MEMORY)[-1] if _SHARED_MEMORY.exists() else ""
    mode = _selected_mode(_HUGE_PAGES / "shmem_enabled")
    if mode == "force" or (mode != "deny" and re.search("huge=(always|within_size)", options)):
        return Check("shared_memory", "ok", f"{_SHARED_MEMORY} has huge pages")
    message = f"{_SHARED_MEMORY} has no huge pages, which can slow I/O on vLLM's buffer there"
    cure = f"as root: mount -o remount,huge=within_size {_SHARED_MEMORY}"
    if mode == "deny":
        cure += f", and on the host: echo never > {_HUGE_PAGES}/shmem_enabled"
    return Check("shared_memory", "ok", message, cure)


def _selected_mode(setting: Path) -> str | None:
    try:
        return setting.read_text().partition("[")[2].partition("]")[0] or None
    except OSError:
        return None


def _file_system(path: Path, log: Path | None) -> Check:
    if path.is_block_device():
        return Check("file_system", "ok", "none: a raw device")
    place = log or nearest_existing(path)
    if not (kind := _mount_of(place)[0]):
        return Check("file_system", "unknown", "its mount is not listed in /proc")
    if kind == "btrfs" and _is_nocow(place):
        return Check("file_system", "ok", "btrfs, without copy-on-write here")
    for kinds, cost in _SLOW_FILE_SYSTEMS.items():
        if re.fullmatch(kinds, kind):
            nocow = ", or in an empty folder that has had chattr +C" * (kind == "btrfs")
            return Check("file_system", "warning", f"{kind} {cost}", _LOCAL_DRIVE + nocow)
    return Check("file_system", "ok", kind)


def _mount_of(place: Path) -> list[str]:
    """Its type, source and options, or empty texts. By id, since mounts may cover each other."""
    fd = os.open(place, os.O_PATH)
    try:
        mount = re.search(rb"mnt_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{fd}").read_bytes())
    finally:
        os.close(fd)
    for line in Path("/proc/self/mountinfo").read_bytes().split(b"\n"):
        if mount and line.startswith(mount[1] + b" "):
            return os.fsdecode(line.partition(b" - ")[2]).split(" ")
    return ["", "", ""]


def _write_cache(path: Path) -> Check:
    """Never a warning, since the store suits its syncs to either kind."""
    status = nearest_existing(path).stat()
    kind, steps = queue_setting(status, "write_cache"), "the store syncs in steps if syncs are slow"
    if kind == "write through":
        return Check("write_cache", "ok", f"{kind}, so a sync has no cache to empty")
    if kind is None:
        return Check("write_cache", "ok", f"the kernel names no drive for it; {steps}")
    fua = "with" if queue_setting(status, "fua") == "1" else "without"
    return Check("write_cache", "ok", f"{kind}, {fua} FUA; {steps}")


def _is_nocow(place: Path) -> bool:
    try:
        fd = os.open(place, os.O_RDONLY)
        try:
            flags = fcntl.ioctl(fd, _FS_IOC_GETFLAGS, bytes(8))
        finally:
            os.close(fd)
    except OSError:
        return False
    return bool(struct.unpack_from("i", flags)[0] & _FS_NOCOW_FL)


def _direct_io(path: Path, log: Path | None) -> Check:
    try:
        # Where a file cannot be nameless, this name keeps it from failing another's `open`.
        with (
            open(log, "rb", buffering=0)
            if log
            else tempfile.TemporaryFile(prefix=DRAFT_NAME, dir=nearest_existing(path))
        ) as file:
            cause = enable_direct_io(file.fileno())
    except OSError as error:
        return Check(
            "direct_io",
            "unknown",
            f"cannot {'read it' if log else 'make a file there'} ({error.strerror})",
            "run this as the store's user, with the drive mounted for writing",
        )
    if cause is None:
        return Check("direct_io", "ok", "O_DIRECT works")
    message = f"O_DIRECT is refused ({cause}), so all I/O is copied through the page cache"
    return Check("direct_io", "warning", message, _LOCAL_DRIVE)
