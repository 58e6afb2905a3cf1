"""Remove the blocks that have certain labels.

The exit status is 1 if a drive was not reached. It then applies the purge when it returns.
It is also 1 if no block has a label of a given name, which may be mistyped.
"""

import argparse
import json
import sys

import kvflash
from kvflash.cli.arguments import add_selector_options
from kvflash.cli.failures import FAILED, CommandError
from kvflash.cli.store.existing import add_store_arguments, open_existing
from kvflash.cli.store.labels import check_without, describe_unknown, format_labels, label_names
from kvflash.core.labels import Selector, pack_selector, selects


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    add_selector_options(parser)
    parser.add_argument(
        "--erase", action="store_true", help="also overwrite their bytes, and all older copies"
    )
    parser.add_argument("--dry-run", action="store_true", help="only count them; change nothing")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    if not args.labels:
        raise CommandError("say which blocks to purge, as in --label tenant=acme")
    pack_selector(args.labels)
    store, absent = open_existing(args)
    with store:
        if None in args.labels.values():
            check_without(args.labels, label_names(store.usage()))
        result = (
            _count(store, args.labels) if args.dry_run else store.purge(args.labels, args.erase)
        )
        unreached = _unreached(result.unreached, list(map(str, absent)))
        if args.json:  # Whatever the exit status, as for a drive that was not reached.
            print(json.dumps({"blocks": result.blocks, "unreached": unreached}))
        # Names are checked after the purge, not before: a label may be unknown because all of its
        # blocks were evicted or purged, and their old copies must still be erased.
        if not result.blocks and not unreached:
            _check_names(store.usage(), args.labels)
        if not args.json:
            _report(args, result.blocks, unreached)
        if args.erase and not unreached:
            _warn_of_quotas(store.quotas(), args.labels)
    return FAILED if unreached else 0


def _count(store: kvflash.SyncStore, selector: Selector) -> kvflash.PurgeResult:
    """What a purge would give now."""
    blocks = sum(row.blocks for row in store.usage() if selects(selector, row.labels))
    failed = [drive["path"] for drive in store.stats().drive_stats if drive["failed"]]
    return kvflash.PurgeResult(blocks, failed)


def _check_names(usage: list[kvflash.LabelUsage], selector: Selector) -> None:
    """Fails for a name that no block has: if it is mistyped, the intended blocks remain."""
    known = label_names(usage)
    for name, value in selector.items():
        if usage and value is not None and name not in known:
            raise CommandError(f"nothing was selected: {describe_unknown(name, known)}")


def _report(args: argparse.Namespace, blocks: int, unreached: list[str]) -> None:
    if args.dry_run:
        action = "would purge and erase" if args.erase else "would purge"
    else:
        action = "purged and erased" if args.erase else "purged"
    print(f"{action} {blocks} blocks with {format_labels(args.labels)}")
    for name in unreached:
        print(f"not reached: {name}")


def _warn_of_quotas(quotas: list[kvflash.Quota], selector: Selector) -> None:
    erased = {pair for pair in selector.items() if pair[1] is not None}
    for quota in quotas:
        if erased and erased <= quota.labels.items():
            print(
                f"kvflash: the quota for {format_labels(quota.labels)} still has these labels in "
                "the store's files; to erase them, lift it with `kvflash quota --lift` and purge "
                "again",
                file=sys.stderr,
            )


def _unreached(named: list[str], absent: list[str]) -> list[str]:
    """Replaces "drive ID", the store's name for a drive that it lacks, by an absent path."""
    ids = [name for name in named if name.startswith("drive ")]
    paths = [path for path in absent if path not in named]
    return [name for name in named if name not in ids] + paths + ids[len(paths) :]
