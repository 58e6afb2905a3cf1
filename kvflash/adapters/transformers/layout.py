"""Gets the planes of a layout out of a transformers cache, and into one."""

from collections.abc import Iterator
from typing import Any

import torch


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
