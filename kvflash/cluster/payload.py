"""Blocks in requests: flat views of the caller's memory, their batches and their copying."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from pickle import PickleBuffer
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvflash import _native
from kvflash.core.buffers import Block, to_buffer
from kvflash.core.stats import PutStatus
from kvflash.core.units import MIB
from kvflash.io.waiting import BLOCKING, Waiter, start_thread

Piece: TypeAlias = NDArray[np.uint8]
SentBlock: TypeAlias = tuple[PickleBuffer, int]
"""A block and its `checksum`."""

BATCH_BYTES = 32 * MIB
_BATCH_BLOCKS = 1024
_LARGE_COPY_BYTES = MIB


def pieces_of(block: Block) -> list[Piece]:
    """Flat views of a block or buffer that `borrow` has accepted. None has no pieces."""
    if block is None:
        return []
    return [flat(piece) for piece in (block if isinstance(block, list | tuple) else [block])]


def fill(buffer: Block, source: Piece) -> None:
    at = 0
    for piece in pieces_of(buffer):
        np.copyto(piece, source[at : at + piece.size])
        at += piece.size


async def run_copy(copy: Callable[[], None], nbytes: int, waiter: Waiter) -> None:
    """Keeps a large copy off event loops, and off the thread that completes all futures.

    Even if cancelled, it ends only when `copy` no longer uses the caller's buffers.
    """
    if waiter is BLOCKING or nbytes < _LARGE_COPY_BYTES:
        return copy()
    try:
        copying = start_thread(copy, "copy")
    except RuntimeError:  # Python is exiting, and starts no more threads.
        return copy()
    try:
        await waiter.wait(copying, None)
    finally:
        if not copying.cancel():
            futures.wait([copying])
    return copying.result()


def flat(buffer: Any) -> Piece:
    try:
        return np.frombuffer(buffer, np.uint8)
    except TypeError:
        return np.frombuffer(to_buffer(buffer, "a block"), np.uint8)


def dropped(blocks: Iterable[object]) -> list[PutStatus]:
    """The statuses of a put that no store took. An empty block is one that was to be skipped."""
    return [PutStatus.DROPPED if block else PutStatus.DUPLICATE for block in blocks]


def checksum(key: bytes, block: Any) -> int:
    return _native.crc32c(key) ^ _native.crc32c(block)


def batches(positions: Iterable[int], sizes: Sequence[int]) -> Iterator[list[int]]:
    """Splits the positions into lists that each fit one request. A larger block goes alone."""
    batch: list[int] = []
    nbytes = 0
    for position in positions:
        if batch and (nbytes + sizes[position] > BATCH_BYTES or len(batch) == _BATCH_BLOCKS):
            yield batch
            batch, nbytes = [], 0
        batch.append(position)
        nbytes += sizes[position]
    if batch:
        yield batch
