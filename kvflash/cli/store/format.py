"""Prepare raw block devices for a store.

It refuses a device that is mounted or in use, and one that is not blank. It discards all that the
device holds. A directory needs no formatting.
"""

import argparse
import json

from kvflash.cli.arguments import add_drive_paths, drive_paths, size
from kvflash.core.units import format_size
from kvflash.volume.options import parse_capacity
from kvflash.volume.raw import format_devices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_drive_paths(parser, "a block device, such as /dev/nvme1n1")
    parser.add_argument(
        "--capacity", type=size, metavar="SIZE", help="how much of each device to use (all of it)"
    )
    parser.add_argument("--force", action="store_true", help="destroy what a device holds")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    capacity = None if args.capacity is None else parse_capacity(args.capacity)
    formatted = format_devices(drive_paths(args), capacity, args.force)
    if args.json:
        drives = [{"path": str(path), "capacity_bytes": n} for path, n in formatted.items()]
        print(json.dumps({"drives": drives}))
    else:
        for path, capacity_bytes in formatted.items():
            print(f"{path}: formatted, {format_size(capacity_bytes)}")
    return 0
