"""Prepare raw block devices for a store.

It refuses a device that is mounted or in use, and one that is not blank. A directory needs no
formatting.
"""

import argparse
import contextlib
import json

from kvflash.cli.arguments import add_drive_paths, drive_paths, size
from kvflash.cli.failures import CommandError
from kvflash.core.units import format_size
from kvflash.io.device import Opener
from kvflash.log.raw import format_raw, plan_raw
from kvflash.store.options import parse_capacity


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_drive_paths(parser, "a block device, such as /dev/nvme1n1")
    parser.add_argument(
        "--capacity", type=size, metavar="SIZE", help="how much of each device to use (all of it)"
    )
    parser.add_argument("--force", action="store_true", help="destroy what a device holds")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    capacity = None if args.capacity is None else parse_capacity(args.capacity)
    opener, plans = Opener(), []
    with contextlib.ExitStack() as cleanup:
        for path in drive_paths(args):  # All are checked before any is written.
            if not path.is_block_device():
                cause = "is not a block device" if path.exists() else "does not exist"
                raise CommandError(f"{path} {cause}; a store in a directory needs no formatting")
            device = opener.open(path)
            cleanup.callback(device.close)
            plans.append((device, plan_raw(device, capacity, args.force)))
        for device, superblock in plans:
            format_raw(device, superblock)
    if args.json:
        drives = [{"path": str(d.path), "capacity_bytes": s.capacity_bytes} for d, s in plans]
        print(json.dumps({"drives": drives}))
    else:
        for device, superblock in plans:
            print(f"{device.path}: formatted, {format_size(superblock.capacity_bytes)}")
    return 0
