"""Reference counts, the free list and eviction for a pool's pages. It touches no KV itself.

A page is in one of three states:

    held    some sequence refers to it; it may also be part of a findable block
    idle    no sequence does, but it is part of a findable block
    free    neither, and so on the free stack

A block is *findable* while the pool has it under its key. Only a page with one reference, and in no
findable block, may be written.
"""

import logging
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from kvflash.core.errors import Error
from kvflash.core.labels import Labels
from kvflash.core.units import format_size
from kvflash.policy import EvictionDestination, EvictionPolicy

IntArray: TypeAlias = npt.NDArray[np.int64]


class PoolFullError(Error):
    """Open sequences hold so much of the pool that a call has no room. It changed no sequence."""


@dataclass
class Block:
    """The exact KV of `chain[number]`, in one page for each layer and head."""

    chain: list[bytes]
    number: int
    pages: IntArray
    labels: Labels
    offered: bool = False
    """Whether it was passed to `offload` before. The store may have dropped it all the same."""
    created_ns: int = field(default_factory=time.monotonic_ns)

    @property
    def key(self) -> bytes:
        return self.chain[self.number]


class Allocator:
    """Hands out pages, and evicts blocks for them. It is also the `TierView` of its policy.

    `offload` gets each block before it is evicted. It also gets the next victims early, up to
    `ahead_pages` of them, so that their eviction finds them stored.
    """

    now = staticmethod(time.time)

    def __init__(
        self,
        pages: int,
        page_bytes: int,
        policy: EvictionPolicy,
        offload: Callable[[list[Block]], None] | None,
        ahead_pages: int,
    ) -> None:
        self.capacity_bytes = pages * page_bytes
        self.blocks: dict[bytes, Block] = {}
        self.unchecked: dict[bytes, Block] = {}
        """Those of `blocks` that the pool has yet to check for NaN and infinity."""
        self.references = np.zeros(pages, np.int32)
        self.findable = np.zeros(pages, np.bool_)
        self.free_pages = self.unheld_pages = pages
        self.evicted_blocks = 0
        self._free = np.arange(pages)[::-1].copy()
        self._page_bytes = page_bytes
        self._policy = policy
        self._offload = offload
        self._ahead_pages = ahead_pages if offload else 0
        if hasattr(policy, "attach"):
            # A cycle would keep a dropped pool's device memory until the next collection.
            policy.attach(weakref.proxy(self))
        below = EvictionDestination.FLASH if offload else EvictionDestination.DISCARD
        policy.register_eviction_destination(below)

    def size(self, key: bytes) -> int:
        return self.blocks[key].pages.size * self._page_bytes if key in self.blocks else 0

    def is_shared(self, pages: IntArray) -> npt.NDArray[np.bool_]:
        shared: npt.NDArray[np.bool_] = (self.references[pages] > 1) | self.findable[pages]
        return shared

    def hold(self, pages: IntArray) -> None:
        """Adds a reference to each of these pages, which are held or idle."""
        self.unheld_pages -= len(self._unheld(pages))
        np.add.at(self.references, pages, np.int32(1))

    def release(self, pages: IntArray) -> None:
        np.subtract.at(self.references, pages, np.int32(1))
        unheld = self._unheld(pages)
        self.unheld_pages += len(unheld)
        self._push(unheld[~self.findable[unheld]])

    def exchange(self, old: IntArray, count: int) -> IntArray:
        """Releases `old` and gives `count` held pages, or raises and does neither.

        The new pages may be among the old, whose KV is still there for the caller to read.
        """
        free_pages = self.free_pages
        self.release(old)
        try:
            victims = self._choose_victims(count)
        except BaseException:
            self.free_pages = free_pages
            self.hold(old)
            raise
        evicted = []
        for block in victims:
            if self.free_pages >= count:
                break
            self._remove(block)
            evicted.append(block.key)
        self.free_pages -= count
        pages = self._free[self.free_pages : self.free_pages + count][::-1].copy()
        self.hold(pages)
        if evicted:
            self.evicted_blocks += len(evicted)
            _notify(self._policy.on_keys_removed, evicted)
        return pages

    def publish(self, chain: list[bytes], new: Sequence[Block]) -> None:
        """Makes the `new` blocks findable. The whole chain counts as used."""
        for block in new:
            self.blocks[block.key] = block
            self.findable[block.pages] = True
        if new:
            _notify(self._policy.on_keys_created, [block.key for block in new])
        if used := [key for key in chain if key in self.blocks]:
            _notify(self._policy.on_keys_touched, used)

    def discard(self, blocks: Sequence[Block]) -> None:
        """Removes these blocks without offloading. Sequences keep the pages that they hold."""
        for block in blocks:
            self._remove(block)
        if blocks:
            _notify(self._policy.on_keys_removed, [block.key for block in blocks])

    def _remove(self, block: Block) -> None:
        del self.blocks[block.key]
        self.unchecked.pop(block.key, None)
        self.findable[block.pages] = False
        self._push(self._unheld(block.pages))

    def _choose_victims(self, count: int) -> list[Block]:
        """Chooses and offloads enough victims to free `count` pages and `ahead_pages` more."""
        if count > self.unheld_pages:
            needed, left, capacity = (
                format_size(pages * self._page_bytes)
                for pages in (count, self.unheld_pages, len(self._free))
            )
            raise PoolFullError(
                f"{needed} of pages are needed, but open sequences leave {left} of the pool's "
                f"{capacity}; close or compress a sequence, or make the pool larger"
            )
        wanted = min(count + self._ahead_pages, self.unheld_pages) - self.free_pages
        if not count or wanted <= 0:
            return []
        victims: dict[bytes, Block] = {}
        to_offload, only_ahead = [], wanted - (count - self.free_pages)
        for key in self._candidates(wanted / len(self._free)):
            block = self.blocks.get(key)
            if block and key not in victims and (gain := (self.references[block.pages] == 0).sum()):
                victims[key] = block
                # A block that was offered before is retried only if this call evicts it.
                if wanted > only_ahead or not block.offered:
                    to_offload.append(block)
                block.offered = True
                if (wanted := wanted - gain) <= 0:
                    break
        if self._offload:
            self._offload(to_offload)
        return list(victims.values())

    def _candidates(self, ratio: float) -> Iterator[bytes]:
        """The policy's victims. It names held blocks too, so it is asked for more and more."""
        while ratio < 2:
            for action in self._policy.get_eviction_actions(min(ratio, 1.0)):
                yield from action.keys
            ratio *= 2
        yield from self.blocks  # A policy that names too few must not stall the pool.

    def _unheld(self, pages: IntArray) -> IntArray:
        return np.unique(pages[self.references[pages] == 0])

    def _push(self, pages: IntArray) -> None:
        self._free[self.free_pages : self.free_pages + len(pages)] = pages[::-1]
        self.free_pages += len(pages)


def _notify(callback: Callable[[list[bytes]], None], keys: list[bytes]) -> None:
    """Only logs a policy's error: the pages have changed owner, so the call has to finish."""
    try:
        callback(keys)
    except Exception:
        logging.getLogger("kvflash").exception("kvflash: the pool's eviction policy failed")
