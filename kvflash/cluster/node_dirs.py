"""Picks the directory of a node's store, since several Ray nodes may share a machine.

A directory holds `node-0`, `node-1` and so on, each with a lock file that names its user. The
numbers have nothing to do with Ray's node ids, which change when a node returns.
"""

import contextlib
import fcntl
import itertools
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from kvflash.core.errors import Error, StoreInUseError
from kvflash.server.sockets import identity, try_lock_name
from kvflash.volume.folders import holds_store
from kvflash.volume.survey import check_usable

_TIMEOUT_S = 3.0


@contextlib.contextmanager
def claim(
    paths: Sequence[Path], user: str, live_users: Callable[[], Collection[str]]
) -> Iterator[tuple[Path, ...]]:
    """Gives the paths of a store that no other node has. Raw devices and stores stay as given."""
    folders = [path for path in paths if not _is_device_or_store(path)]
    if not folders:
        with contextlib.ExitStack() as locks:
            for path in paths:  # A shared store would let a second node in.
                if (held := try_lock_name(f"ray/{identity(path)}")) is None:
                    raise StoreInUseError(
                        f"{path} is in use by another Ray node or cluster of this machine; "
                        "stop that, or use another path"
                    )
                locks.enter_context(held)
            yield tuple(paths)
        return
    number, lock = _lock_number(_first_usable(folders), user, live_users)
    try:
        yield tuple(path / f"node-{number}" if path in folders else path for path in paths)
    finally:
        os.close(lock)


def _is_device_or_store(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return path.is_block_device() or holds_store(path)
    return False


def _first_usable(folders: Sequence[Path]) -> Path:
    """The folder for the lock files. A store can open without a lost drive, so skip those."""
    failures = []
    for folder in folders:
        try:
            check_usable(folder / "node-0")
            folder.mkdir(0o700, parents=True, exist_ok=True)
            os.close(_open_lock(folder, 0))
        except OSError as error:
            failures.append(f"cannot open {folder}: {error.strerror}")
        else:
            return folder
    raise Error(failures[0])


def _lock_number(
    folder: Path, user: str, live_users: Callable[[], Collection[str]]
) -> tuple[int, int]:
    """Gives a folder's number and its locked descriptor. It prefers the number that `user` had.

    It takes a new number only if live nodes hold all the old ones. Otherwise each restart could
    leave a store behind, and fill the disk.
    """
    give_up = time.monotonic() + _TIMEOUT_S
    while True:
        users = dict(enumerate(_users(folder)))
        numbers = sorted(users, key=lambda number: users[number] != user)
        others = set(live_users()) - {user}
        if all(each in others for each in users.values()):
            numbers.append(len(users))
        for number in numbers:
            lock = _open_lock(folder, number)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.ftruncate(lock, os.write(lock, user.encode()))
            except BlockingIOError:
                os.close(lock)
            else:
                return number, lock
        if time.monotonic() > give_up:
            raise StoreInUseError(
                f"{folder} is in use by another cluster, or by a node that Ray has given up; "
                "stop that, or use another path"
            )
        time.sleep(0.05)


def _users(folder: Path) -> Iterator[str]:
    for number in itertools.count():
        try:
            yield (folder / f"node-{number}.lock").read_text(errors="replace")
        except FileNotFoundError:
            return


def _open_lock(folder: Path, number: int) -> int:
    return os.open(folder / f"node-{number}.lock", os.O_RDWR | os.O_CREAT, 0o600)
