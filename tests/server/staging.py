"""Keeps the blocks of a client's `put_nowait`s in its staging."""

import contextlib

from kvflash import _native


@contextlib.contextmanager
def held_back(core):
    """Its staged puts are not sent meanwhile, as in a process that gets no CPU."""
    futures = core.transport.outbox._futures
    gate = _native.Completion()

    async def block():
        await futures.pause()
        gate.wait(60)

    futures.submit(block())
    try:
        yield
    finally:
        gate.resolve(True)
