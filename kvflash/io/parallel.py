"""Blocking work on all of a store's drives at once."""

import errno
import functools
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Protocol, TypeVar

from kvflash.io.device import Device
from kvflash.io.waiting import start_thread


class _OnDevice(Protocol):
    @property
    def device(self) -> Device: ...


Item = TypeVar("Item", bound=_OnDevice)
T = TypeVar("T")


def on_each_drive(work: Callable[[Item], T], drives: Sequence[Item]) -> list[futures.Future[T]]:
    """Runs `work` on a thread for each drive, and gives the outcomes once all have ended.

    Ctrl-C takes the drives out of service, so that the threads end before anything is closed.
    """
    outcomes = [futures.Future[T]() for _ in drives]
    try:
        for drive, outcome in zip(drives, outcomes, strict=True):
            start_thread(functools.partial(work, drive), "drive", outcome)
        futures.wait(outcomes)
    except BaseException:
        for drive in drives:
            drive.device.queue.take_down(errno.ECANCELED)
        futures.wait([outcome for outcome in outcomes if not outcome.cancel()])
        raise
    return outcomes


def results_on_each_drive(work: Callable[[Item], T], drives: Sequence[Item]) -> list[T]:
    """The same, but raises the exception of the first drive that has one."""
    return [outcome.result() for outcome in on_each_drive(work, drives)]
