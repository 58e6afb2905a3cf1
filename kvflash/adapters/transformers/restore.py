"""Reads the longest stored prefix of a prompt back into a cache."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import takewhile
from typing import Any

import kvflash
from kvflash.adapters.transformers.layout import install
from kvflash.adapters.transformers.shuttle import batches, make_shuttle
from kvflash.paged.layout import Layout


def restore(
    store: kvflash.SyncStore, keys: list[bytes], layout: Layout, cache: Any, min_tokens: int
) -> int:
    """Fills an empty cache with the leading blocks that read back whole; returns their number.

    Reads nothing if the store holds fewer than `min_tokens` of the prompt.
    """
    found = _leading(size == layout.block_bytes for size in store.sizes(keys))
    if not found or found * layout.block_tokens < min_tokens:
        return 0
    planes = layout.empty(found)
    runs = list(batches(layout, range(found)))
    # The drive fills one shuttle while the other is unpacked.
    shuttles = [make_shuttle(layout, found) for _ in runs[:2]]
    restored = 0
    with ThreadPoolExecutor(2, "kvflash-restore") as readers:

        def read(number: int) -> Future[list[bool]]:
            run = runs[number]
            buffers = shuttles[number % 2].buffers(len(run))
            return readers.submit(store.get_into, keys[run.start : run.stop], buffers)

        reads = [read(number) for number in range(len(shuttles))]
        for number, run in enumerate(runs):
            if whole := run[: _leading(reads[number].result())]:
                shuttles[number % 2].scatter(planes, whole)
                restored = whole.stop
            if whole != run:
                break
            if number + 2 < len(runs):
                reads.append(read(number + 2))
    if restored:
        # Read batch by batch, the chain's head would look older than its tail.
        store.touch(keys[:restored])
        install(cache, planes, restored * layout.block_tokens)
    return restored


def _leading(flags: Iterable[bool]) -> int:
    return sum(takewhile(bool, flags))
