"""Remove the blocks that have certain labels.

The exit status is 1 if a drive was not reached. It then applies the purge when it returns.
"""

import argparse
import json
import sys

from kvflash.cli.arguments import add_selector_options
from kvflash.cli.existing import add_store_arguments, open_existing
from kvflash.cli.failures import FAILED, CommandError
from kvflash.cli.labels import format_labels
from kvflash.core.labels import pack_selector


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    add_selector_options(parser)
    parser.add_argument(
        "--erase", action="store_true", help="also overwrite their bytes, and all older copies"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    if not args.labels:
        raise CommandError("say which blocks to purge, as in --label tenant=acme")
    pack_selector(args.labels)
    store, absent = open_existing(args)
    with store:
        result = store.purge(args.labels, args.erase)
        unreached = _unreached(result.unreached, list(map(str, absent)))
        quotas = [quota.labels for quota in store.quotas()] if args.erase else []
        erased = {pair for pair in args.labels.items() if pair[1] is not None}
        holding = [labels for labels in quotas if erased and erased <= labels.items()]
        if args.json:
            print(json.dumps({"blocks": result.blocks, "unreached": unreached}))
        else:
            done = "purged and erased" if args.erase else "purged"
            print(f"{done} {result.blocks} blocks with {format_labels(args.labels)}")
            for name in unreached:
                print(f"not reached: {name}")
        for labels in holding:
            print(
                f"kvflash: the quota for {format_labels(labels)} still has these labels in the "
                "store's files; to erase them, lift it with `kvflash quota --lift` and purge again",
                file=sys.stderr,
            )
    return FAILED if unreached else 0


def _unreached(named: list[str], absent: list[str]) -> list[str]:
    """The store knows a drive whose path it was not given only by its id."""
    ids = [name for name in named if name.startswith("drive ")]
    paths = [path for path in absent if path not in named]
    return [name for name in named if name not in ids] + paths + ids[len(paths) :]
