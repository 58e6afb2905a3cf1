"""Where a store's server listens, and how exactly one process becomes that server.

Each of the store's folders has a socket, which works between containers that share the folder. A
raw device has an abstract socket. Whoever binds a socket or replaces a dead one holds the lock of
its path meanwhile.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from kvflash.core.errors import Error
from kvflash.io.descriptors import reserve_standard_streams
from kvflash.log.files import SOCKET_NAME, find_log, make_folder, noting_failure

_BACKLOG = 1024
_LOCK_TIMEOUT_S = 60
_CREDENTIALS = struct.Struct("iII")
_SO_PEERGROUPS = 59
_ALL_IDS = 2**32 - 1
_RETRY_S = 0.02


def identity(path: Path) -> str | None:
    """The same for one folder or device under any name, in any container."""
    try:
        status = path.stat()
    except OSError:
        return None
    return f"{status.st_rdev}" if path.is_block_device() else f"{status.st_dev}:{status.st_ino}"


def credentials(peer: socket.socket) -> tuple[int, int, int]:
    """The peer's pid, uid and gid. The pid is 0 if it is in another container."""
    raw = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(raw)


def other_groups(peer: socket.socket) -> list[int]:
    # `socket.getsockopt` has room for only 256, and a user of a directory service may have more.
    groups = (ctypes.c_uint32 * os.sysconf("SC_NGROUPS_MAX"))()
    size = ctypes.c_uint32(ctypes.sizeof(groups))
    failed = ctypes.CDLL(None).getsockopt(
        peer.fileno(), socket.SOL_SOCKET, _SO_PEERGROUPS, groups, ctypes.byref(size)
    )
    return [] if failed else list(groups[: size.value // 4])


def is_ambiguous(kind: Literal["uid", "gid"], number: int) -> bool:
    """Whether this id may stand for anybody.

    A user namespace shows every user or group that it does not map as one overflow id.
    """
    try:
        overflow = int(Path(f"/proc/sys/kernel/overflow{kind}").read_text())
    except (FileNotFoundError, PermissionError):  # As under systemd's ProcSubset=pid.
        overflow = 65534
    if number != overflow:
        return False
    try:
        counts = Path(f"/proc/self/{kind}_map").read_text().split()[2::3]
    except FileNotFoundError:  # This kernel has no user namespaces.
        return False
    return sum(map(int, counts)) < _ALL_IDS


def is_owner(uid: int, paths: Sequence[Path]) -> bool:
    """Whether it is surely root, this process's user, or the owner of one of the paths."""
    owners = {0, os.geteuid()}
    for path in paths:
        with contextlib.suppress(OSError):
            owners.add(path.stat().st_uid)
    return uid in owners and not is_ambiguous("uid", uid)


def is_own_file(fd: int) -> bool:
    """Whether this process's user owns the open file or folder, also under the overflow uid."""
    if (uid := os.fstat(fd).st_uid) != os.geteuid():
        return False
    if is_ambiguous("uid", uid):
        try:  # The kernel lets only the owner set this flag, and compares the real ids for that.
            fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_NOATIME)
        except PermissionError:
            return False
    return True


def is_private(path: Path) -> bool:
    """Whether the mode of the socket in this folder keeps all other users from connecting."""
    try:
        return not (path / SOCKET_NAME).lstat().st_mode & 0o077
    except OSError:
        return False


def check_group(group: int, paths: Sequence[Path]) -> None:
    """Raises unless this process could let the members of `group` in."""
    if is_ambiguous("gid", group):
        raise Error(
            f"--group {group} stands for every group that this user namespace does not map; "
            "name another"
        )
    for folder in filter(os.path.isdir, paths) if os.geteuid() else ():
        if folder.stat().st_uid != os.geteuid() or group not in (os.getegid(), *os.getgroups()):
            raise Error(f"--group {group} needs root, or a member of it who owns {folder}")


def connect(paths: Sequence[Path]) -> socket.socket | None:
    """None if no server listens at any of the paths."""
    reserve_standard_streams()
    denied = None
    for path in paths:
        with contextlib.ExitStack() as undo:
            client = undo.enter_context(socket.socket(socket.AF_UNIX))
            client.setblocking(False)
            try:
                with _address(path) as address:
                    client.connect(address)
            except PermissionError:
                denied = denied or path
                continue
            except BlockingIOError:
                raise Error(f"the server of {path} takes no connections; is it stopped?") from None
            except OSError:
                continue
            # Anybody may take an abstract name, and would be sent this process's blocks.
            if path.is_block_device() and not is_owner(uid := credentials(client)[1], [path]):
                raise Error(f"the server of {path} belongs to another user ({uid})")
            undo.pop_all()
            return client
    if denied:
        raise Error(
            f"cannot open {denied}: permission denied; another user's store lets in the group "
            "that `kvflash serve --group` names"
        )
    return None


def has_server(path: Path) -> bool:
    with contextlib.ExitStack() as held:
        return bool((peer := connect([path])) and held.enter_context(peer))


def try_lock_name(name: str) -> socket.socket | None:
    """A lock that needs no file, and lasts until it is closed."""
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0kvflash/lock/{name}")
    except OSError:
        lock.close()
        return None
    return lock


class Listeners:
    """The sockets of one server."""

    def __init__(self, group: int | None) -> None:
        self.sockets: dict[Path, socket.socket] = {}
        self._group = group
        self._made_folders = contextlib.ExitStack()
        self._identities: dict[Path, str | None] = {}

    def claim(self, paths: Sequence[Path], take_over: Callable[[socket.socket], bool]) -> bool:
        """Listens at those paths where it does not yet. A path with an I/O error is left out.

        `take_over` gets a connection to any server that is in the way, and says if that has ended.
        If not, this gives False. It blocks.
        """
        usable: list[Path] = []
        failures: list[Error] = []
        with contextlib.ExitStack() as locks:
            for path in sorted(set(paths) - self.sockets.keys(), key=os.path.realpath):
                with noting_failure(path, failures):
                    if find_log(path) is None:
                        make_folder(path, self._made_folders)
                    _lock(path, locks)
                    usable.append(path)
            give_up = None
            while other := connect(usable):
                with other:
                    if not take_over(other):
                        return False
                give_up = give_up or time.monotonic() + _LOCK_TIMEOUT_S
                if time.monotonic() > give_up:
                    raise Error(f"the running server of {usable[0]} does not end; stop it first")
                time.sleep(_RETRY_S)
            for path in usable:
                with noting_failure(path, failures):
                    self.sockets[path] = self._listen(path)
                    self._identities[path] = identity(path)
        if not self.sockets:
            raise failures[0]
        return True

    def release(self, paths: Sequence[Path]) -> None:
        for path in paths:
            with self.sockets.pop(path), contextlib.suppress(OSError):
                # If the folder has been replaced, then the socket in it is another server's.
                if identity(path) == self._identities.pop(path):
                    (path / SOCKET_NAME).unlink()

    def close(self) -> None:
        """Also removes the folders that it has made, unless they now hold a store."""
        self.release(list(self.sockets))
        self._made_folders.close()

    def _listen(self, path: Path) -> socket.socket:
        with contextlib.ExitStack() as undo, _address(path) as address:
            listener = undo.enter_context(socket.socket(socket.AF_UNIX))
            if path.is_dir():
                (path / SOCKET_NAME).unlink(missing_ok=True)
                # The mode of the file that `bind` makes. The peer's credentials are checked too.
                os.fchmod(listener.fileno(), 0o600)
            listener.bind(address)
            owner = path.stat().st_uid
            if path.is_dir() and os.geteuid() == 0 and not is_ambiguous("uid", owner):
                with contextlib.suppress(PermissionError):  # So that the store's user can connect.
                    os.chown(path / SOCKET_NAME, owner, -1, follow_symlinks=False)
            if path.is_dir() and self._group is not None:
                for each, bits in ((path, 0o010), (path / SOCKET_NAME, 0o060)):
                    os.chown(each, -1, self._group)
                    each.chmod(each.stat().st_mode & 0o7777 | bits)
            listener.listen(_BACKLOG)
            listener.setblocking(False)
            undo.pop_all()
        return listener


@contextlib.contextmanager
def _address(path: Path) -> Iterator[str]:
    if path.is_block_device():
        yield f"\0kvflash/device/{identity(path)}"
        return
    folder = os.open(path, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{SOCKET_NAME}"  # An address holds only 108 bytes.
    finally:
        os.close(folder)


def _lock(path: Path, held: contextlib.ExitStack) -> None:
    give_up = time.monotonic() + _LOCK_TIMEOUT_S
    while not _try_lock(path, held):
        if time.monotonic() > give_up:
            raise Error(f"another process has long been starting a server for {path}")
        time.sleep(0.01)


def _try_lock(path: Path, held: contextlib.ExitStack) -> bool:
    if path.is_block_device():
        lock = try_lock_name(f"device/{identity(path)}")
        return lock is not None and bool(held.enter_context(lock))
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(folder)
        if error.errno != errno.EWOULDBLOCK:
            raise
        return False
    held.callback(os.close, folder)
    return True
