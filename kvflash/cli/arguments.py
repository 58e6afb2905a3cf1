"""Value types for the commands' options."""

import argparse
import math
from pathlib import Path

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
