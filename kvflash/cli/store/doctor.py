"""Say what will cost speed on this host, and the cure.

Run it as the engine's user and in its container, since the answers are those of this process. The
store need not exist yet and may be in use; nothing is changed. The exit status is 0 if every check
is ok, and otherwise 1.
"""

import argparse
import json

from kvflash.cli.arguments import add_drive_paths, drive_paths
from kvflash.cli.failures import FAILED
from kvflash.cli.store.existing import folders_of
from kvflash.cli.store.labels import quoted
from kvflash.volume.diagnosis import diagnose


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_drive_paths(parser, "a directory or raw device that holds a store, or is to")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    checks = diagnose(folders_of(drive_paths(args)))
    if args.json:
        print(json.dumps({"checks": list(map(vars, checks))}))
    else:
        for check in checks:
            where = f"{quoted(check.path)}: " if check.path else ""
            message = check.message if check.message.isprintable() else quoted(check.message)
            print(f"{check.status:<8} {check.name:<13} {where}{message}")
            if check.cure:
                print(f"{'':<8} {'cure':<13} {check.cure}")
    return 0 if all(check.status == "ok" for check in checks) else FAILED
