"""Reads the longest stored prefix of a prompt back into a cache."""

from typing import Any

import torch

from kvflash.adapters.transformers.layout import install
from kvflash.paged.layout import Layout
from kvflash.paged.stager import HostStager, count_leading
from kvflash.store.interface import BlockStore


def restore(
    store: BlockStore, keys: list[bytes], layout: Layout, cache: Any, min_tokens: int
) -> int:
    """Fills an empty cache with the blocks before the first miss, and returns their number.

    Reads nothing if the store holds fewer than `min_tokens` of the prompt.
    """
    found = count_leading(size == layout.block_bytes for size in store.sizes(keys))
    if not found or found * layout.block_tokens < min_tokens:
        return 0
    planes = layout.empty(found)

    def decode(rows: torch.Tensor, batch: range) -> None:
        layout.decode(rows, (layout.in_plane(plane, batch) for plane in planes))

    stager = HostStager(store, layout, found, depth=2, side_stream=True)
    if restored := stager.read(keys[:found], range(found), decode):
        install(cache, planes, restored * layout.block_tokens)
    return restored
