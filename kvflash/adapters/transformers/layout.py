"""How a model's KV is cut into blocks.

A block is its *planes* end to end, with no header:

    | layer 0 keys | layer 0 values | layer 1 keys | ...      plane: [head][token][channel]
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch


@dataclass(frozen=True)
class Plane:
    """The keys, or the values, of one layer."""

    heads: int
    channels: int
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return self.heads * self.channels * self.dtype.itemsize


@dataclass(frozen=True)
class Layout:
    planes: tuple[Plane, ...]
    block_tokens: int
    device: torch.device

    @cached_property
    def block_bytes(self) -> int:
        return self.block_tokens * sum(plane.token_bytes for plane in self.planes)

    def describe(self) -> str:
        return "layer,kv,head,token,channel:" + ",".join(
            f"{plane.heads}x{plane.channels}x{plane.dtype}" for plane in self.planes
        )

    def empty(self, blocks: int) -> list[torch.Tensor]:
        """Uninitialised planes of `blocks` blocks, shaped as a cache holds them."""
        tokens = blocks * self.block_tokens
        return [
            torch.empty(
                1, plane.heads, tokens, plane.channels, dtype=plane.dtype, device=self.device
            )
            for plane in self.planes
        ]

    def in_rows(self, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        """Each plane's part of `rows`, a block to a row, as a view `[block, head, byte]`."""
        offset = 0
        for plane in self.planes:
            end = offset + self.block_tokens * plane.token_bytes
            yield rows[:, offset:end].view(len(rows), plane.heads, -1)
            offset = end

    def in_plane(self, plane: torch.Tensor, blocks: range) -> torch.Tensor:
        """Those blocks of a cache's plane as `[block, head, byte]`; a view if it is contiguous."""
        tokens = plane[0, :, blocks.start * self.block_tokens : blocks.stop * self.block_tokens]
        return tokens.reshape(len(tokens), len(blocks), -1).view(torch.uint8).transpose(0, 1)


def planes_of(cache: Any) -> Iterator[torch.Tensor]:
    """A cache's planes, each looked up only when it is reached."""
    for layer in cache.layers:
        yield layer.keys
        yield layer.values


def install(cache: Any, planes: list[torch.Tensor], tokens: int) -> None:
    """Gives an empty cache the first `tokens` of `planes`, without the copy that `update` makes."""
    for layer, keys, values in zip(cache.layers, planes[::2], planes[1::2], strict=True):
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys[:, :, :tokens], values[:, :, :tokens]
