"""Serve a store to the processes of this host, until SIGTERM.

Processes that open the store with shared=True join it. It takes over from a server that one of them
has started, and they come back to it by themselves.
"""

import argparse
import grp
import logging
import os
import re
from typing import Any

from kvflash.cli.arguments import add_drive_paths, drive_paths, duration, size
from kvflash.policy.names import POLICIES
from kvflash.server.monitor import Monitor
from kvflash.server.server import serve
from kvflash.store.options import Options
from kvflash.volume.raw import IOENGINES

_OPTIONS = ("resize", "policy", "retention", "write_budget", "compress", "deadline_s", "ioengine")
_RAM_OPTIONS = ("ram", "write_back")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_drive_paths(parser)
    add = parser.add_argument
    add("--capacity", type=size, metavar="SIZE", help="(the store's own; 10GiB for a new one)")
    add("--resize", action="store_true", help="let --capacity differ from the store's")
    add("--policy", choices=POLICIES, help="what a full store gives up (lru)")
    add("--retention", type=duration, metavar="TIME", help="drop blocks unused for this long")
    add("--write-budget", type=size, metavar="SIZE", help="the most bytes to write in a day")
    add("--compress", action="store_true", help="have clients compress new blocks, without loss")
    add(
        "--deadline",
        "--deadline-s",
        dest="deadline_s",
        type=duration,
        metavar="TIME",
        help="how long a drive or a client may keep the server waiting (10s)",
    )
    add("--ioengine", choices=IOENGINES, help="for the server's own I/O (auto)")
    add("--group", type=_group, help="also let in the members of this group")
    add(
        "--metrics",
        type=_address,
        metavar="HOST:PORT",
        help="serve /metrics, /healthz and /readyz there, over HTTP",
    )
    # So that these get the reason why a shared store has none.
    add("--ram", type=size, help=argparse.SUPPRESS)
    add("--write-back", action="store_true", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    given: Any = {name: getattr(args, name) for name in _OPTIONS + _RAM_OPTIONS}
    given = {name: value for name, value in given.items() if value is not None}
    options = Options.parse(drive_paths(args), args.capacity, given | {"shared": True})
    logging.getLogger("kvflash").setLevel(logging.INFO)
    monitor = Monitor()
    if args.metrics:  # First, so that a busy port leaves a running server alone.
        # The library reads this at import, and would add the server's figures to an engine's.
        os.environ.pop("PROMETHEUS_MULTIPROC_DIR", None)
        from kvflash.cli.endpoint import start_endpoint

        host, port = args.metrics
        start_endpoint(host, port, monitor, str(options.paths[0]))
    serve(options, args.group, monitor=monitor)
    return 0


def _address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", text)
    if not match or int(match[3]) > 65535:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not HOST:PORT, such as 127.0.0.1:9477, 0.0.0.0:9477 or [::1]:9477"
        )
    return match[1] or match[2], int(match[3])


def _group(text: str) -> int:
    try:
        return int(text) if text.isdecimal() else grp.getgrnam(text).gr_gid
    except KeyError:
        raise argparse.ArgumentTypeError(f"there is no group {text!r}") from None
