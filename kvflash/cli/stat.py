"""Describe a store.

It reads only the directories, and writes nothing. On a store that is in use, the counts are
approximate.
"""

import argparse
import json
from typing import Any

from kvflash.cli.arguments import add_drive_paths, drive_paths
from kvflash.core.units import format_size
from kvflash.io.device import Opener
from kvflash.log.layout import FORMAT_VERSION
from kvflash.volume import members
from kvflash.volume.survey import Survey, survey


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_drive_paths(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    with survey(drive_paths(args), Opener(writable=False, locking=False)) as found:
        store = _describe(found)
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
    return 0


def _describe(found: Survey) -> dict[str, Any]:
    superblocks = [drive.superblock for drive in found.drives]
    latest = members.latest(superblocks)
    return {
        "store_id": latest.store_id.hex(),
        "format_version": FORMAT_VERSION,
        "capacity_bytes": latest.store_capacity_bytes,
        "blocks": len(found.index),
        "stored_bytes": found.index.stored_bytes,
        "missing_drives": sum(m.capacity_bytes > 0 for m in members.absent_members(superblocks)),
        "drives": [
            {
                "path": drive.name,
                "capacity_bytes": drive.superblock.capacity_bytes,
                "segments": drive.geometry.segment_count,
                "segment_bytes": drive.geometry.segment_bytes,
                "clean": drive.superblock.clean,
            }
            for drive in found.drives
        ],
    }
