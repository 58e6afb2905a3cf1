"""Describe a store.

It reads only the directories, and writes nothing. On a store that is in use, the counts are
approximate.
"""

import argparse
import json

from kvflash.cli.arguments import add_drive_paths, drive_paths
from kvflash.cli.labels import format_labels
from kvflash.core.units import format_size
from kvflash.volume.survey import describe_store

_MOST_USAGE_LINES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_drive_paths(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    store = describe_store(drive_paths(args))
    if args.json:
        print(json.dumps(store))
        return 0
    share = store["stored_bytes"] / max(1, store["capacity_bytes"])
    print(f"store     {store['store_id']}, format version {store['format_version']}")
    print(f"capacity  {format_size(store['capacity_bytes'])}")
    print(f"blocks    {store['blocks']}, {format_size(store['stored_bytes'])}, {share:.0%} full")
    for drive in store["drives"]:
        print(
            f"drive     {drive['path']}: {format_size(drive['capacity_bytes'])} in "
            f"{drive['segments']} segments of {format_size(drive['segment_bytes'])}, "
            f"{'closed' if drive['clean'] else 'in use, or not closed'}"
        )
    if store["missing_drives"]:
        print(f"missing   {store['missing_drives']} more of its drives")
    usage = store["usage"] if any(row["labels"] for row in store["usage"]) else []
    for row in usage[:_MOST_USAGE_LINES]:
        amount = f"{row['blocks']} blocks, {format_size(row['stored_bytes'])}"
        print(f"usage     {amount}: {format_labels(row['labels'])}")
    if (more := len(usage) - _MOST_USAGE_LINES) > 0:
        print(f"          and {more} more sets of labels; --json lists all")
    return 0
