"""Value types for the commands' options."""

import argparse
import math
from pathlib import Path
from typing import Any

from kvflash.core.units import parse_duration, parse_size
from kvflash.volume.paths import parse_paths

MODEL_DTYPES = ("auto", "float32", "bfloat16", "float16")


def size(text: str) -> int:
    try:
        return parse_size(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def duration(text: str) -> float:
    try:
        return parse_duration(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"it must be a whole number above zero, not {text!r}")
    return int(text)


def float_or_nan(text: str) -> float:
    """NaN fails every check of a range, so one message serves for both mistakes."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def non_negative_float(text: str) -> float:
    if not 0 <= (value := float_or_nan(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"it must be a number, zero or above, not {text!r}")
    return value


def add_drive_paths(
    parser: argparse.ArgumentParser, meaning: str = "a store's directory or raw device"
) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help=meaning)


def drive_paths(args: argparse.Namespace) -> tuple[Path, ...]:
    return parse_paths(args.paths)


def add_label_option(parser: argparse.ArgumentParser, help: str) -> None:
    """`--label NAME=VALUE`, any number of times, into the dict `labels`."""
    parser.add_argument(
        "--label", dest="labels", action=_AddLabel, default={}, metavar="NAME=VALUE", help=help
    )


def add_selector_options(parser: argparse.ArgumentParser) -> None:
    add_label_option(parser, "select blocks that have this label; give it again to narrow them")
    parser.add_argument(
        "--without",
        dest="labels",
        action=_AddLabel,
        metavar="NAME",
        help="select blocks that have no label of this name",
    )


class _AddLabel(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, text: Any, flag: str | None = None) -> None:
        name, equals, value = text.partition("=")
        wants_value = "--label" in self.option_strings
        if not name or name != name.strip() or bool(equals) != wants_value:
            raise argparse.ArgumentError(self, f"it must be {self.metavar}, not {text!r}")
        value = value if wants_value else None
        if namespace.labels.get(name, value) != value:
            raise argparse.ArgumentError(self, f"a block has only one value for {name!r}")
        namespace.labels = {**namespace.labels, name: value}
