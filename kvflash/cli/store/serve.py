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

from kvflash.cli.arguments import add_drive_paths, drive_paths
from kvflash.cli.store.open_options import add_open_options, given_options
from kvflash.client.control import resize_running
from kvflash.server.monitor import Monitor
from kvflash.server.server import serve
from kvflash.volume.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_drive_paths(parser)
    add_open_options(parser, is_client=False)
    add = parser.add_argument
    add("--group", type=_group, help="also let in the members of this group")
    add(
        "--metrics",
        type=_address,
        metavar="HOST:PORT",
        help="serve /metrics, /healthz and /readyz there, over HTTP",
    )


def run(args: argparse.Namespace) -> int:
    given: Any = given_options(args) | {"shared": True}
    if given.get("ram") or given.get("write_back"):
        raise ValueError(
            "a server has no RAM tier, so it takes neither ram nor write_back; each client may "
            "have its own"
        )
    options = Options.parse(drive_paths(args), given.pop("capacity", None), given)
    logging.getLogger("kvflash").setLevel(logging.INFO)
    monitor = Monitor()
    if args.metrics:  # First, so that a busy port leaves a running server alone.
        # The library reads this at import, and would add the server's figures to an engine's.
        os.environ.pop("PROMETHEUS_MULTIPROC_DIR", None)
        from kvflash.cli.store.endpoint import start_endpoint

        host, port = args.metrics
        start_endpoint(host, port, monitor, str(options.paths[0]))
    serve(options, args.group, monitor=monitor, resize_running=resize_running)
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
