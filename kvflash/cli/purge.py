"""Remove the blocks that have certain labels.

The exit status is 1 if a drive was not reached. It then applies the purge when it returns.
"""

import argparse
import json

from kvflash.cli.arguments import add_drive_paths, add_selector_options, drive_paths
from kvflash.cli.existing import open_existing
from kvflash.cli.failures import FAILED, CommandError
from kvflash.cli.labels import format_labels
from kvflash.core.labels import pack_selector


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_drive_paths(parser)
    add_selector_options(parser)
    parser.add_argument(
        "--erase", action="store_true", help="also overwrite their bytes, and all older copies"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    if not args.labels:
        raise CommandError("say which blocks to purge, as in --label tenant=acme")
    pack_selector(args.labels)
    store, absent = open_existing(drive_paths(args))
    with store:
        result = store.purge(args.labels, args.erase)
        unreached = result.unreached + [str(path) for path in absent]
        if args.json:
            print(json.dumps({"blocks": result.blocks, "unreached": unreached}))
        else:
            done = "purged and erased" if args.erase else "purged"
            print(f"{done} {result.blocks} blocks with {format_labels(args.labels)}")
            for name in unreached:
                print(f"not reached: {name}")
    return FAILED if unreached else 0
