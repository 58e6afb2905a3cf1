"""The options of `kvflash.open` as flags, for the commands that run a shared store."""

import argparse
from typing import Any

from kvflash.cli.arguments import duration, size
from kvflash.policy.names import POLICIES
from kvflash.volume.raw import IOENGINES

_NAMES = (
    *("capacity", "resize", "policy", "retention", "write_budget", "compress", "deadline_s"),
    *("ioengine", "ram", "write_back"),
)


def add_open_options(parser: argparse.ArgumentParser, is_client: bool) -> None:
    """A server has the flags of a client's RAM tier only to refuse them with the reason."""
    add = parser.add_argument
    switch: dict[str, Any] = {"action": "store_const", "const": True}
    add("--capacity", type=size, metavar="SIZE", help="(the store's own; 10GiB for a new one)")
    add("--resize", **switch, help="let --capacity differ from the store's")
    add("--policy", choices=POLICIES, help="what a full store gives up (lru)")
    add("--retention", type=duration, metavar="TIME", help="drop blocks unused for this long")
    add("--write-budget", type=size, metavar="SIZE", help="the most bytes to write in a day")
    add("--compress", **switch, help="have clients compress new blocks, without loss")
    add(
        "--deadline",
        "--deadline-s",
        dest="deadline_s",
        type=duration,
        metavar="TIME",
        help="how long a drive or a client may keep the server waiting (10s)",
    )
    add("--ioengine", choices=IOENGINES, help="how this process does its I/O (auto)")
    ram_help = "a RAM tier above flash (none)" if is_client else argparse.SUPPRESS
    back_help = "write to flash only what RAM evicts" if is_client else argparse.SUPPRESS
    add("--ram", type=size, metavar="SIZE", help=ram_help)
    add("--write-back", **switch, help=back_help)


def given_options(args: argparse.Namespace, *more: str) -> dict[str, Any]:
    """Those that the command line sets, by their names in `kvflash.open`."""
    values = {name: getattr(args, name) for name in (*_NAMES, *more)}
    return {name: value for name, value in values.items() if value is not None}
