"""Which node has each block of a chain."""

from collections.abc import Sequence

from kvflash._native import Chain
from kvflash.cluster.links import Link, Request
from kvflash.io.waiting import Waiter


class Lookup:
    """The answer of the joined store, if any, to which those of the other nodes are added."""

    def __init__(self, chain: Chain, joined_sizes: list[int | None] | None = None) -> None:
        self.keys = chain.to_list()
        self.sizes = [size or 0 for size in joined_sizes or [0] * len(chain)]
        """0 for a block that is absent."""
        self.in_joined_store = list(map(bool, self.sizes))
        self.holders: dict[int, Link] = {}
        """By position, the node to read a block from if the joined store lacks it."""

    def sizes_or_none(self) -> list[int | None]:
        return [size or None for size in self.sizes]

    async def add_answers(
        self, requests: list[Request], positions: Sequence[int], waiter: Waiter
    ) -> None:
        """Each request gives the sizes at `positions`. It stops waiting once all are found."""
        for request in requests:
            for position, size in zip(positions, await request.answer(waiter) or (), strict=False):
                if size and not self.sizes[position]:
                    self.sizes[position], self.holders[position] = size, request.link
            if all(self.sizes[position] for position in positions):
                return
