"""Blocks in requests: flat views of the caller's memory, grouped into batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvflash import _native
from kvflash.core.buffers import Block, borrow, to_buffer
from kvflash.core.units import MIB

Piece: TypeAlias = NDArray[np.uint8]

BATCH_BYTES = 16 * MIB
_BATCH_BLOCKS = 1024


@dataclass(frozen=True)
class Payload:
    """One block or buffer. That of a skipped key has no pieces."""

    pieces: list[Piece]
    size: int
    name: bytes = b""
    """The engine's own name for the block."""

    def fill(self, source: Piece) -> None:
        at = 0
        for piece in self.pieces:
            np.copyto(piece, source[at : at + piece.size])
            at += piece.size

    def joined(self) -> Piece:
        """A copy."""
        return np.concatenate(self.pieces)


def payloads_of(blocks: Iterable[Block], *, writable: bool, gaps: bool = False) -> list[Payload]:
    """Raises the same errors for bad blocks as a local store."""
    blocks = list(blocks) if isinstance(blocks, Iterator) else blocks
    sizes = borrow(blocks, writable=writable, gaps=gaps).sizes
    return [Payload(_pieces(block), size) for block, size in zip(blocks, sizes, strict=True)]


def flat(buffer: Any) -> Piece:
    try:
        return np.frombuffer(buffer, np.uint8)
    except TypeError:
        return np.frombuffer(to_buffer(buffer, "a block"), np.uint8)


def checksum(key: bytes, block: Any) -> int:
    return _native.crc32c(key) ^ _native.crc32c(block)


def batches(
    positions: Iterable[int], sizes: Sequence[int] | Mapping[int, int], between_nodes: bool = False
) -> Iterator[list[int]]:
    """Runs that fit one request. A larger block is sent alone."""
    # Within a node, small batches let the drive and the copies overlap. Between nodes, Ray's cost
    # for each object weighs more.
    limit_bytes = 2 * BATCH_BYTES if between_nodes else BATCH_BYTES
    batch: list[int] = []
    nbytes = 0
    for position in positions:
        if batch and (nbytes + sizes[position] > limit_bytes or len(batch) == _BATCH_BLOCKS):
            yield batch
            batch, nbytes = [], 0
        batch.append(position)
        nbytes += sizes[position]
    if batch:
        yield batch


def _pieces(block: Block) -> list[Piece]:
    if block is None:
        return []
    return [flat(piece) for piece in (block if isinstance(block, list | tuple) else [block])]
