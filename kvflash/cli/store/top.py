"""Watch a served store at a terminal: hits, latency, drives, clients and labels.

Rates and latencies are those since the last refresh. Press q to end. For scripts, there is
`kvflash stat --json`.
"""

import argparse
import contextlib
import heapq
import logging
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import kvflash
from kvflash.cli.arguments import add_drive_paths, checked, drive_paths, duration
from kvflash.cli.failures import CommandError
from kvflash.cli.store.existing import find_server

_MAX_LABEL_SETS = 100
# Listing a million sets of labels takes the server seconds, so `usage` is called only so often
# that it takes this share of the time.
_USAGE_SHARE = 0.02

_interval = checked(duration, lambda seconds: 0.1 <= seconds <= 3600, "from 0.1s to 3600s")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_drive_paths(parser)
    parser.add_argument(
        "--interval", type=_interval, default=1.0, metavar="TIME", help="between refreshes (1s)"
    )


def run(args: argparse.Namespace) -> int:
    sampler = _Sampler(paths := drive_paths(args))
    with _without_log():
        if (status := sampler.sample()) is None:
            raise CommandError(
                f"{paths[0]} has no server to watch; start `kvflash serve`, or open the store with "
                "shared=True. `kvflash stat` describes any store"
            )
        if not sys.stdout.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
            raise CommandError("top needs a terminal that can redraw; use `kvflash stat --json`")
        _watch(sampler, status, args.interval)
    return 0


class _Sampler:
    """Joins anew for each sample: a client that stayed would keep an engine's server running."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._usage: dict[str, Any] = {}
        self._usage_due = 0.0

    def sample(self) -> dict[str, Any] | None:
        """The server's status with `usage` and `label_sets`, or None if there is no server."""
        if (store := find_server(self._paths)) is None:
            return None
        with store:
            if (began := time.monotonic()) >= self._usage_due:
                usage = [row for row in store.usage() if row.labels]
                largest = heapq.nlargest(_MAX_LABEL_SETS, usage, lambda row: row.stored_bytes)
                self._usage = {"usage": largest, "label_sets": len(usage)}
                self._usage_due = began + (time.monotonic() - began) / _USAGE_SHARE
            return store.status() | self._usage


def _watch(sampler: _Sampler, status: dict[str, Any] | None, interval_s: float) -> None:
    from rich.console import Console
    from rich.live import Live

    from kvflash.cli.store.top_view import render, render_absence

    console = Console(markup=False, emoji=False, highlight=False)
    before, cause = None, ""
    with (
        _keyboard() as quits_within,
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            view = render(status, before, *console.size) if status else render_absence(cause)
            live.update(view, refresh=True)
            if quits_within(interval_s):
                return
            before, cause = status, "it has stopped"
            try:
                status = sampler.sample()
            except (kvflash.Error, OSError) as error:
                status, cause = None, str(error)


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[float], bool]]:
    """Gives `quits_within(seconds)`, which waits that long, or returns True once q is pressed."""
    keyboards = [0] if os.isatty(0) else []

    def quits_within(seconds: float) -> bool:
        until = time.monotonic() + seconds
        while select.select(keyboards, [], [], max(0, until - time.monotonic()))[0]:
            if os.read(0, 1) in (b"q", b""):
                return True
        return False

    with contextlib.ExitStack() as undo:
        for fd in keyboards:
            undo.callback(termios.tcsetattr, fd, termios.TCSADRAIN, termios.tcgetattr(fd))
            tty.setcbreak(fd)
        yield quits_within


@contextlib.contextmanager
def _without_log() -> Iterator[None]:
    """Each join would repeat the server's warnings across the screen."""
    logging.disable()
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
