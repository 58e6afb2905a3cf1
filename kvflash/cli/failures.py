"""Turns a command's failures and warnings into one line each on stderr."""

import argparse
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable
from typing import NoReturn

import kvflash

FAILED = 1
BAD_USAGE = 2


class CommandError(Exception):
    """A failure whose message names the thing, the cause and the way out."""


class Parser(argparse.ArgumentParser):
    """Reports bad usage in one line, without the usage text."""

    bad_usage = BAD_USAGE

    def error(self, message: str) -> NoReturn:
        self.exit(self.bad_usage, f"{self.prog}: {one_line(message)}; see {self.prog} --help\n")


def one_line(message: object) -> str:
    return " ".join(str(message).split())


def run_guarded(program: str, command: Callable[[], int], failed: int = FAILED) -> int:
    """The command's exit status. `KVFLASH_TRACEBACK=1` lets its exceptions through."""

    def say(message: object) -> None:
        print(f"{program}: {one_line(message)}", file=sys.stderr)

    handler = logging.StreamHandler()  # The library's messages already start with its name.
    logger = logging.getLogger("kvflash")
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            status = command()
        sys.stdout.flush()
    except KeyboardInterrupt:
        say("interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes stdout again at exit, and would report the same failure there.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if os.environ.get("KVFLASH_TRACEBACK"):
            raise
        say(_describe(error))
        return failed
    finally:
        logger.removeHandler(handler)
    return status


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, CommandError | kvflash.Error | ValueError | OSError | ImportError):
        return str(error)
    return f"{type(error).__name__}: {error}; set KVFLASH_TRACEBACK=1 to see where"
