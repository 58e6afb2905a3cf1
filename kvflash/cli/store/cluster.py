"""Run a store on each node of a Ray cluster.

It uses the Ray cluster that RAY_ADDRESS names, or the one that has a node on this machine. If there
is none, `start` makes one that listens on loopback only, and that ends after `stop`.
"""

import argparse
import dataclasses
import json
from typing import Any

from kvflash.cli.arguments import add_actions, add_drive_paths, size
from kvflash.cli.store.open_options import add_store_flags, given_options
from kvflash.core.errors import naming_extra
from kvflash.core.units import format_size

_ACTIONS = {
    "start": "Start a store on each node, and on those that join later.",
    "stop": "Flush and stop the stores. Their blocks stay on the drives.",
    "status": "Describe each node's store.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, action in add_actions(parser, _ACTIONS):
        add = action.add_argument
        if name == "start":
            action.epilog = "Sizes are for each node. With --ram, a node's store is not shared."
            add_drive_paths(action, "a directory or raw device, the same on every node")
            add_store_flags(action, has_ram=True)
            add("--staging", type=size, metavar="SIZE", help="for unwritten blocks (256MiB)")
        add("--name", default="kvflash", help="the cluster's name (kvflash)")
        add("--json", action="store_true", help="print one JSON object")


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
        given: Any = given_options(args, "staging")
        control.start(args.paths, name=args.name, **given)
    nodes = [_describe(*each) for each in control.survey(args.name)]
    if args.json:
        print(json.dumps({"name": args.name, "nodes": nodes}))
    else:
        print(*map(_line, nodes), sep="\n")
    return 0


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
