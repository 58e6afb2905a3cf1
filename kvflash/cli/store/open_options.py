"""The options of `kvflash.open` as flags, for the commands that run a store."""

import argparse
from typing import Any

from kvflash.cli.arguments import duration, size, write_budget
from kvflash.policy.names import POLICIES
from kvflash.volume.raw import IOENGINES

_NAMES = (
    *("capacity", "resize", "policy", "retention", "write_budget", "compress", "deadline_s"),
    *("ioengine", "ram", "write_back"),
)
# A switch that is left out must be None, as the other flags are, so that `given_options` omits it.
_SWITCH: dict[str, Any] = {"action": "store_const", "const": True}


def add_store_flags(parser: argparse.ArgumentParser, has_ram: bool) -> None:
    """Without `has_ram`, the flags of a RAM tier are hidden, for the command to refuse."""
    add = parser.add_argument
    add("--capacity", type=size, metavar="SIZE", help="(the store's own; 10GiB for a new one)")
    add("--resize", **_SWITCH, help="let --capacity differ from the store's")
    add("--policy", choices=POLICIES, help="what a full store gives up (lru)")
    add("--retention", type=duration, metavar="TIME", help="drop blocks unused for this long")
    add("--write-budget", type=write_budget, metavar="SIZE", help="for a day, or a rating: 1dwpd")
    add_compress_flag(parser)
    ram_help = "a RAM tier above flash (none)" if has_ram else argparse.SUPPRESS
    back_help = "write to flash only what RAM evicts" if has_ram else argparse.SUPPRESS
    add("--ram", type=size, metavar="SIZE", help=ram_help)
    add("--write-back", **_SWITCH, help=back_help)


def add_compress_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--compress",
        action=argparse.BooleanOptionalAction,
        help="always or never compress new blocks, without loss (unless that slows the drive down)",
    )


def add_open_options(parser: argparse.ArgumentParser, is_client: bool) -> None:
    """For a shared store's server, which has no RAM tier, or one of its clients."""
    add_store_flags(parser, has_ram=is_client)
    parser.add_argument(
        "--deadline",
        "--deadline-s",
        dest="deadline_s",
        type=duration,
        metavar="TIME",
        help="how long a drive or a client may keep the server waiting (10s)",
    )
    parser.add_argument("--ioengine", choices=IOENGINES, help="how this process does I/O (auto)")


def given_options(args: argparse.Namespace, *more: str) -> dict[str, Any]:
    """Those that the command line sets, by their names in `kvflash.open`."""
    values = {name: getattr(args, name, None) for name in (*_NAMES, *more)}
    return {name: value for name, value in values.items() if value is not None}
