"""Finding a store for a command, which must never make one."""

import argparse
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import kvflash
from kvflash.cli.arguments import drive_paths
from kvflash.cli.failures import CommandError
from kvflash.client.control import LiveStore, join_server
from kvflash.volume.folders import LOG_NAME, holds_store


def folders_of(paths: Sequence[Path]) -> list[Path]:
    """A store's file stands for its folder."""
    return [path.parent if path.name == LOG_NAME and path.is_file() else path for path in paths]


def has_drive(path: Path) -> bool:
    try:
        return path.is_block_device() or holds_store(path)
    except PermissionError:
        raise
    except OSError:  # A dead drive.
        return False


def find_server(paths: Sequence[Path]) -> LiveStore | None:
    """None if the store has no server. Raises if none of the paths is of a store."""
    folders = folders_of(paths)
    present = list(filter(has_drive, folders))
    # A folder whose file was removed still has the server's socket.
    if (store := join_server(present or folders[:1])) is not None or present:
        return store
    for path in folders:
        logs = sorted(
            log for name in ("rank", "replica") for log in path.glob(f"{name}-*/{LOG_NAME}")
        )
        if logs:
            raise kvflash.NotAStoreError(
                f"{path} holds a store for each of an engine's ranks or replicas; run the command "
                f"on each: {', '.join(str(log.parent) for log in logs)}"
            )
    cause = "holds no kvflash store" if folders[0].exists() else "does not exist"
    raise kvflash.NotAStoreError(f"{folders[0]} {cause}")


@contextlib.contextmanager
def explaining_in_use() -> Iterator[None]:
    try:
        yield
    except kvflash.StoreInUseError as error:
        if "shared=True" not in str(error):
            raise
        raise CommandError(f"{error}. Restart that process with it, or stop it first") from error


def add_store_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="a store's directory or raw device"
    )
    parser.add_argument("--cluster", metavar="NAME", help="in place of PATH: a store on Ray")


def open_existing(args: argparse.Namespace) -> tuple[kvflash.SyncStore, list[Path]]:
    """Opens the store, through its server if it has one. Also gives the paths without a drive.

    Those are not passed to `open`, which would make new drives there in place of lost ones.
    """
    if bool(args.paths) == bool(args.cluster):
        raise CommandError("give either the store's paths or --cluster NAME")
    if args.cluster:
        from kvflash.adapters.ray import connect_sync

        return connect_sync(args.cluster), []
    folders = folders_of(drive_paths(args))
    present = list(filter(has_drive, folders))
    store: kvflash.SyncStore | None = find_server(folders)
    with explaining_in_use():
        store = kvflash.open_sync(present) if store is None else store
    return store, [path for path in folders if path not in present]
