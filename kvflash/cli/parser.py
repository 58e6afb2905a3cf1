"""The argument parser of every command."""

import argparse
from typing import Any, NoReturn

from kvflash.cli.failures import BAD_USAGE, one_line

# argparse takes any prefix that fits one flag alone, so a new flag can break a script. These are
# the flags that a later one starts like, each with the shortest prefix that a release took for it.
_RELEASED_PREFIXES = {
    "kvflash cluster start": {"--capacity": "--c"},
    "kvflash generate": {"--codec": "--co", "--store": "--s"},
    "kvflash plan": {
        "--capacity": "--c",
        "--drive-price": "--dr",
        "--help": "--h",
        "--trace": "--t",
        "--write-bandwidth": "--w",
    },
    "kvflash replay": {"--blocks": "--b"},
    "kvflash-bench": {"--compare": "--c"},
    "kvflash-fsck": {"--repair": "--r"},
}


class Parser(argparse.ArgumentParser):
    """Reports bad usage in one line, without the usage text."""

    bad_usage = BAD_USAGE

    def error(self, message: str) -> NoReturn:
        self.exit(self.bad_usage, f"{self.prog}: {one_line(message)}; see {self.prog} --help\n")

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """The flags that a prefix may mean. The second item of each match is the flag's name."""
        matches = super()._get_option_tuples(option_string)
        prefixes = _RELEASED_PREFIXES.get(self.prog, {})
        released = {flag for flag, prefix in prefixes.items() if option_string.startswith(prefix)}
        return [match for match in matches if match[1] in released] or matches
