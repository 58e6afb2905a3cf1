"""Add a drive to a store or take one out, also while engines use it."""

import argparse
import sys

from kvflash.cli.arguments import add_actions, add_drive_paths, size
from kvflash.cli.store.changing import change_store
from kvflash.cli.store.existing import folders_of, has_drive
from kvflash.volume.folders import LOG_NAME
from kvflash.volume.options import parse_capacity
from kvflash.volume.paths import parse_path, parse_paths, same_path_in
from kvflash.volume.survey import removed_paths

_ACTIONS = {
    "add": "Add a drive, or bring back one that has failed, was away or was replaced.",
    "remove": "Take a working or dead drive out for good, and delete its file.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, action in add_actions(parser, _ACTIONS):
        add_drive_paths(action, f"any of the store's paths, and last the drive to {name}")
        add = action.add_argument
        add(
            "--drive",
            action="append",
            metavar="PATH",
            help=f"the drive to {name}, in place of the last PATH; may be repeated",
        )
        add("--capacity", type=size, metavar="SIZE", help="of the whole store (as it is)")
        add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    others = args.paths if args.drive else args.paths[:-1] or args.paths
    paths = folders_of(parse_paths(others))
    named = folders_of(list(map(parse_path, args.drive or args.paths[-1:])))
    request = {
        args.action: list(dict.fromkeys(str(same_path_in(paths, path)) for path in named)),
        "capacity": None if args.capacity is None else parse_capacity(args.capacity),
    }
    dead = [path for path in named if not has_drive(path)]
    # An earlier command has already dealt with the files of these.
    done = removed_paths(paths, dead) if dead and args.action == "remove" else []
    change_store(paths, request, args.json)
    for path in named if args.action == "remove" else ():
        if (path in dead and path not in done) or (has_drive(path) and not path.is_block_device()):
            print(
                f"kvflash: {path} could not be cleared; if its {LOG_NAME} turns up, delete it",
                file=sys.stderr,
            )
    return 0
