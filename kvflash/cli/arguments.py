"""Value types for the commands' options."""

import argparse
import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from kvflash.core.units import parse_duration, parse_size
from kvflash.volume.options import parse_write_budget
from kvflash.volume.paths import parse_paths

T = TypeVar("T")


def _option_type(parse: Callable[[str, str], T]) -> Callable[[str], T]:
    """argparse would replace the message of a `ValueError` with one of its own."""

    def convert(text: str) -> T:
        try:
            return parse(text, "it")
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def checked(
    convert: Callable[[str], T], is_valid: Callable[[T], bool], expectation: str
) -> Callable[[str], T]:
    """A type that says "it must be `expectation`" of any text that gives no valid value."""

    def check(text: str) -> T:
        with contextlib.suppress(ValueError):
            if is_valid(value := convert(text)):
                return value
        raise argparse.ArgumentTypeError(f"it must be {expectation}, not {text!r}")

    return check


def digits(text: str) -> int:
    """Unlike `int`, it takes no sign, space or underscore."""
    if not text.isdecimal():
        raise ValueError(text)
    return int(text)


size = _option_type(parse_size)
write_budget = _option_type(parse_write_budget)
duration = _option_type(parse_duration)
positive_int = checked(digits, lambda n: n > 0, "a whole number above zero")
non_negative_float = checked(float, lambda n: 0 <= n < math.inf, "a number, zero or above")


def add_actions(
    parser: argparse.ArgumentParser, descriptions: dict[str, str]
) -> Iterator[tuple[str, argparse.ArgumentParser]]:
    """Yields the name and the parser of each of a command's actions. `args.action` is the name."""
    actions = parser.add_subparsers(title="actions", dest="action", metavar="ACTION", required=True)
    for name, text in descriptions.items():
        yield name, actions.add_parser(name, help=text, description=text)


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
