"""Limit the space of the blocks that have certain labels, or list the limits."""

import argparse
import json
import warnings
from typing import Any

import kvflash
from kvflash.cli.arguments import add_selector_options, size
from kvflash.cli.failures import CommandError
from kvflash.cli.store.existing import add_store_arguments, open_existing
from kvflash.cli.store.labels import (
    check_without,
    describe_unknown,
    format_labels,
    label_names,
    similar_name,
)
from kvflash.core.labels import Selector, pack_selector
from kvflash.core.units import PAGE_BYTES, format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    add_selector_options(parser)
    change = parser.add_mutually_exclusive_group()
    change.add_argument("--limit", type=size, metavar="SIZE", help="set the quota, such as 200GiB")
    change.add_argument("--lift", action="store_true", help="remove the quota")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    is_change = args.lift or args.limit is not None
    if is_change and not args.labels:
        raise CommandError("say whose quota it is, as in --label tenant=acme")
    if args.limit and args.limit < PAGE_BYTES:
        raise CommandError(
            f"a limit of {args.limit} bytes holds no block, and would evict them all; "
            f"give a unit, as in --limit {args.limit}GiB"
        )
    if args.labels:
        pack_selector(args.labels)
    store, absent = open_existing(args)
    with store:
        if absent:
            raise CommandError(f"{absent[0]} holds no drive of the store; leave it out")
        if args.lift and args.labels not in [quota.labels for quota in store.quotas()]:
            raise CommandError(f"there is no quota for {format_labels(args.labels)}")
        if args.labels and not args.lift:
            _check_names(store, args.labels)
        if is_change:
            store.set_quota(args.labels, args.limit)
        quotas = [vars(quota) for quota in store.quotas()]
    if args.labels and not is_change:
        quotas = [quota for quota in quotas if quota["labels"].items() >= args.labels.items()]
    if args.json:
        print(json.dumps({"quotas": quotas}))
    else:
        print("\n".join(map(_line, quotas)) or "no quotas")
    return 0


def _check_names(store: kvflash.SyncStore, selector: Selector) -> None:
    """A quota may come before its first block, so only a name that looks mistyped is refused."""
    known = label_names(store.usage()) | {name for each in store.quotas() for name in each.labels}
    check_without(selector, known)
    for name in selector:
        if known and name not in known:
            if similar_name(name, known):
                raise CommandError(describe_unknown(name, known))
            warnings.warn(describe_unknown(name, known), stacklevel=1)


def _line(quota: dict[str, Any]) -> str:
    used, limit = format_size(quota["used_bytes"]), format_size(quota["limit_bytes"])
    line = f"{format_labels(quota['labels'])}: {used} of {limit}"
    if quota["used_bytes"] > quota["limit_bytes"]:
        line += " (kept and pinned blocks are not evicted; new ones are dropped meanwhile)"
    return line
