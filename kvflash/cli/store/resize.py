"""Give a store another capacity, also while engines use it.

A store that shrinks keeps the most recently used blocks that fit. The size may also be the last
argument, as in `kvflash resize /mnt/kv 2TiB`.
"""

import argparse
import contextlib
import os

from kvflash.cli.arguments import add_drive_paths, size
from kvflash.cli.failures import CommandError
from kvflash.cli.store.changing import change_store
from kvflash.core.units import parse_size
from kvflash.volume.options import parse_capacity
from kvflash.volume.paths import parse_paths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_drive_paths(parser)
    parser.add_argument("--capacity", type=size, metavar="SIZE", help="in all, such as 2TiB")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    paths, capacity = args.paths, args.capacity
    if capacity is None:
        paths, capacity = _split_size(paths)
    change_store(parse_paths(paths), {"capacity": parse_capacity(capacity)}, args.json)
    return 0


def _split_size(words: list[str]) -> tuple[list[str], int]:
    for count in (1, 2):  # As in `2TiB` and `2 TiB`.
        if len(words) > count and not os.path.lexists(words[-count]):
            with contextlib.suppress(ValueError):
                return words[:-count], parse_size(" ".join(words[-count:]))
    raise CommandError("say what the whole capacity is to be, as in --capacity 2TiB")
