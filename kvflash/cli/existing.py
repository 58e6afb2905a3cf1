"""Opening a store for a command that changes it, and must never make one."""

from collections.abc import Sequence
from pathlib import Path

import kvflash
from kvflash.server.control import join_server
from kvflash.volume.folders import LOG_NAME, holds_store


def open_existing(paths: Sequence[Path]) -> tuple[kvflash.SyncStore, list[Path]]:
    """Through its server, if it has one.

    Also gives the paths that have no drive, where `open` would replace a lost one.
    """
    folders = [path.parent if path.name == LOG_NAME and path.is_file() else path for path in paths]
    absent = [path for path in folders if not (path.is_block_device() or holds_store(path))]
    if absent == folders:
        cause = "holds no kvflash store" if absent[0].exists() else "does not exist"
        raise kvflash.NotAStoreError(f"{absent[0]} {cause}")
    present = [path for path in folders if path not in absent]
    return join_server(present) or kvflash.open_sync(present), absent
