"""The argument parser of every command."""

import argparse
from typing import Any, NoReturn

from kvflash.cli.failures import BAD_USAGE, one_line


class Parser(argparse.ArgumentParser):
    """Reports bad usage in one line, without the usage text.

    It accepts no abbreviated flag, since a new flag could change what an abbreviation means.
    """

    bad_usage = BAD_USAGE

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(self.bad_usage, f"{self.prog}: {one_line(message)}; see {self.prog} --help\n")
