"""Blocks in requests: flat views of the caller's memory, grouped into batches."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvflash import _native
from kvflash.core.buffers import Block, to_buffer
from kvflash.core.units import MIB

Piece: TypeAlias = NDArray[np.uint8]

BATCH_BYTES = 32 * MIB
_BATCH_BLOCKS = 1024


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


def flat(buffer: Any) -> Piece:
    try:
        return np.frombuffer(buffer, np.uint8)
    except TypeError:
        return np.frombuffer(to_buffer(buffer, "a block"), np.uint8)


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
