"""Run a store on each node of a Ray cluster.

It uses the Ray cluster that RAY_ADDRESS names, or the one that has a node on this machine. If there
is none, `start` makes one that listens on loopback only, and that ends after `stop`.
"""

import argparse
import dataclasses
import json
from typing import Any

from kvflash.cli.arguments import add_drive_paths, size
from kvflash.core.errors import naming_extra
from kvflash.core.units import format_size
from kvflash.policy.names import POLICIES

_STORE_OPTIONS = (
    "ram",
    "staging",
    "policy",
    "retention",
    "write_budget",
    "write_back",
    "resize",
    "compress",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    for name, text in (
        ("start", "Start a store on each node, and on those that join later."),
        ("stop", "Flush and stop the stores. Their blocks stay on the drives."),
        ("status", "Describe each node's store."),
    ):
        action = actions.add_parser(name, help=text, description=text)
        action.set_defaults(action=name)
        if name == "start":
            _add_store_arguments(action)
        action.add_argument("--name", default="kvflash", help="the cluster's name (kvflash)")
        action.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    with naming_extra("ray", "ray"):
        from kvflash.cluster import control

    if args.action == "stop":
        control.find_supervisor(args.name)  # So that a mistyped name fails.
        control.stop(args.name)
        stopped = {"name": args.name, "nodes": []}
        print(json.dumps(stopped) if args.json else f"{args.name}: stopped")
        return 0
    if args.action == "start":
        given = {name: value for name in _STORE_OPTIONS if (value := vars(args)[name]) is not None}
        control.start(args.paths, args.capacity, name=args.name, **given)
    nodes = [_describe(*each) for each in control.survey(args.name)]
    if args.json:
        print(json.dumps({"name": args.name, "nodes": nodes}))
    else:
        print(*map(_line, nodes), sep="\n")
    return 0


def _add_store_arguments(parser: argparse.ArgumentParser) -> None:
    add_drive_paths(parser, "a directory or raw device, the same on every node")
    for flag, meaning in (
        ("--capacity", "of each node's store (its own; 10GiB for a new one)"),
        ("--ram", "each node's RAM tier, which keeps its store from being shared (none)"),
        ("--staging", "each node's memory for blocks that wait to be written (256MiB)"),
        ("--write-budget", "the most that each node writes in a day (no limit)"),
    ):
        parser.add_argument(flag, type=size, metavar="SIZE", help=meaning)
    parser.add_argument("--policy", choices=POLICIES, help="what a full store gives up (lru)")
    parser.add_argument("--retention", metavar="TIME", help="expire unused blocks, such as 3d")
    parser.add_argument("--write-back", action="store_true", help="write only what RAM evicts")
    parser.add_argument("--compress", action="store_true", help="compress blocks, without loss")
    parser.add_argument("--resize", action="store_true", help="let --capacity change the stores")


def _describe(member: Any, stats: Any) -> dict[str, Any]:
    return {
        "node_id": member.node_id,
        "host": member.host,
        "state": "away" if member.state == "serving" and not stats else member.state,
        "paths": list(member.opened.paths) if member.opened else [],
        "error": str(member.error) if member.error else None,
        "stats": dataclasses.asdict(stats) if stats else None,
    }


def _line(node: dict[str, Any]) -> str:
    detail = node["error"] or ", ".join(node["paths"])
    if stats := node["stats"]:
        stored, capacity = format_size(stats["stored_bytes"]), format_size(stats["capacity_bytes"])
        detail += f": {stats['blocks']} blocks, {stored} of {capacity}"
    return f"{node['node_id'][:8]}  {node['host']}  {node['state']:<7}  {detail}".rstrip()
