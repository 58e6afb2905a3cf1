"""A server's log of purges and deletions, and what it leaves of that for the next server."""

import contextlib
import os
import struct
from pathlib import Path

from kvflash.core.removals import Kind, RemovalLog, host_time_ns
from kvflash.server.sockets import is_own_file

_HANDOVER = struct.Struct("<QQ")


class ServerRemovalLog(RemovalLog):
    """A log that tells the store's next server from when on nothing was removed.

    For that it keeps two numbers in a file in memory: the store's epoch, which counts its opens,
    and the time of the latest removal. If the next server cannot read them, or the epoch shows
    that another process had the store in between, anything may have been removed until it began.
    """

    def __init__(self, store_id: bytes) -> None:
        super().__init__()
        self._path = Path(f"/dev/shm/kvflash-{os.geteuid()}-{store_id.hex()}")
        self._fd: int | None = None
        self._epoch = 0

    def open(self, epoch: int) -> None:
        saved = b""
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            undo.callback(os.close, fd)
            if is_own_file(fd):
                self._fd, saved = fd, os.pread(fd, _HANDOVER.size, 0)
                undo.pop_all()
        if not self._epoch:  # It is set if this server is reopening the store after a change.
            last_epoch, removed_ns = _HANDOVER.unpack(saved.ljust(_HANDOVER.size, b"\0"))
            is_next = saved and epoch == last_epoch + 1
            self._complete_after_ns = self.latest_ns = removed_ns if is_next else host_time_ns()
        self._epoch = epoch
        self._save()

    def add(self, kind: Kind, body: bytes) -> None:
        super().add(kind, body)
        self._save()

    def close(self, has_clients: bool) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
            if not has_clients:
                self._path.unlink(missing_ok=True)

    def _save(self) -> None:
        if self._fd is not None:
            try:
                os.pwrite(self._fd, _HANDOVER.pack(self._epoch, self.latest_ns), 0)
            except OSError:  # Remove the file, so that the next server trusts no older time.
                self.close(has_clients=False)
