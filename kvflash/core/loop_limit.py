"""The time for which a plain call of the async `Store`, such as `sizes`, may hold its event loop.

The limit is in a context variable, so that it reaches each wait for another process, however many
layers lie between.
"""

import asyncio
import contextvars
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_LIMIT_S = 0.9  # With the call's own work, that is under a second.
_give_up = contextvars.ContextVar[float | None]("kvflash_give_up", default=None)


def call_limited(call: Callable[..., T], *arguments: Any) -> T:
    """On a thread without an event loop, as under `asyncio.to_thread`, there is no limit."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        is_on_loop = False
    else:
        is_on_loop = True
    context = contextvars.copy_context()
    context.run(_give_up.set, time.monotonic() + _LIMIT_S if is_on_loop else None)
    return context.run(call, *arguments)


def time_left_s(timeout_s: float | None = None) -> float | None:
    """How long the current call may still wait, up to `timeout_s`. None if there is no limit."""
    if (give_up := _give_up.get()) is None:
        return timeout_s
    left_s = max(0.0, give_up - time.monotonic())
    return left_s if timeout_s is None else min(left_s, timeout_s)
