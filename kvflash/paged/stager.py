"""Moves blocks between a device and a store, in batches, through host memory of a fixed size."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile

import torch

from kvflash.client.interface import BlockStore, Candidates, Offer
from kvflash.core.keys import count_leading
from kvflash.core.labels import Labels
from kvflash.core.stats import PutStatus
from kvflash.core.units import KIB, MIB, whole_pages
from kvflash.paged.host_buffers import BufferRing, Read
from kvflash.paged.layout import Layout

BATCH_BYTES = 16 * MIB
_UNSTAGED_BYTES = 512 * KIB  # A store writes a put of this size without staging it.


def check_store(store: object) -> None:
    # Not `isinstance`: from Python 3.12 on, that refuses a proxy that uses `__getattr__`.
    if store is not None and not hasattr(store, "submit_get_into"):
        raise TypeError(
            "store must be a BlockStore, from kvflash.open_sync or a cluster's connect_sync, "
            f"not {type(store).__name__}"
        )


def drop(store: BlockStore, keys: list[bytes]) -> None:
    """Removes these blocks, pinned or not, so that they can be put again."""
    store.discard(keys)
    # `delete` is the last resort: a drive that is away during one is wiped when it returns.
    if pinned := _present(store, keys):
        store.delete(pinned)


def drop_non_finite(store: BlockStore, layout: Layout, chain: list[bytes]) -> set[bytes]:
    """Reads a chain's stored blocks, drops those with NaN or infinity, and gives their keys."""
    spoiled = []
    for key in reversed(_present(store, chain)):  # Tail first, so that the head is evicted last.
        [block] = store.get([key])
        if block is not None and len(block) == layout.block_bytes and not layout.is_finite(block):
            spoiled.append(key)
    drop(store, spoiled)
    return set(spoiled)


def _present(store: BlockStore, keys: list[bytes]) -> list[bytes]:
    return [key for key, size in zip(keys, store.sizes(Candidates(keys)), strict=True) if size]


class HostStager:
    """Host buffers for `depth` batches, each within `max_blocks`, `batch_bytes` and `BATCH_BYTES`.

    A block with NaN or infinity passes in neither direction. One such token turns the KV of all
    tokens in its forward pass to NaN, even of earlier ones, which other prompts share. Blocks are
    checked in the host buffers, so the check never waits for a device.

    For one thread at a time. Copies run on the caller's stream. Given `model_stream`, the CUDA
    stream that the model runs on, they wait for that and run on a side stream.
    """

    def __init__(
        self,
        store: BlockStore,
        layout: Layout,
        max_blocks: int,
        *,
        depth: int = 1,
        model_stream: torch.cuda.Stream | None = None,
        batch_bytes: int = BATCH_BYTES,
    ) -> None:
        self._store, self._layout = store, layout
        # The limit also applies to the size before the codec, to bound the device's temporaries.
        raw_bytes = layout.block_tokens * sum(plane.token_bytes for plane in layout.planes)
        batch_bytes = min(batch_bytes, BATCH_BYTES)
        self._batch = max(1, min(max_blocks, batch_bytes // max(raw_bytes, layout.block_bytes)))
        depth = min(depth, len(self.batches(range(max_blocks))))
        # Rows are whole pages, so that the drive reads straight into each.
        self._ring = BufferRing(layout.device, self._batch, whole_pages(layout.block_bytes), depth)
        self.read_non_finite = False
        """Whether the last `read` ended at a block that is not finite. See `drop_non_finite`."""
        self._model_stream = model_stream
        self._side = None if model_stream is None else _side_stream(layout.device)

    def batches(self, blocks: range) -> list[range]:
        return [blocks[n : n + self._batch] for n in range(0, len(blocks), self._batch)]

    def write(
        self,
        chain: list[bytes],
        batch: range,
        planes: Iterable[torch.Tensor],
        labels: Labels,
        *,
        wait: bool = True,
        whole: bool = False,
    ) -> list[PutStatus]:
        """Puts one batch of a chain's blocks, from `planes` as `Layout.encode` takes them.

        It stops before a block that is not finite, and then gives fewer statuses than blocks.
        Without `wait`, the store drops what does not fit its staging. `whole` is as in `Offer`.
        """
        self._ring.drain()
        host, device = self._ring.buffers[0][: len(batch)], self._layout.device
        with self._copy_stream():
            rows = host if device.type == "cpu" else torch.zeros_like(host, device=device)
            self._layout.encode(map(self._share_with_side_stream, planes), rows)
            host.copy_(rows, non_blocking=self._side is not None)
        if not (blocks := list(takewhile(self._layout.is_finite, self._buffers(host)))):
            return []
        start, stop = batch.start, batch.start + len(blocks)
        if not wait or stop == len(chain) or sum(map(len, blocks)) < _UNSTAGED_BYTES:
            # Not `submit_put`, which bypasses staging: small puts would no longer be merged.
            put = self._store.put if wait else self._store.put_nowait
            return put(Offer(chain[:stop], whole=whole), blocks, start, labels or None)
        # The store judges blocks by their whole chain, and only this call takes one with gaps.
        padded = [*blocks, *[None] * (len(chain) - stop)]
        future = self._store.submit_put(Offer(chain, whole=whole), padded, start, labels or None)
        try:
            return future.result()[: len(blocks)]
        finally:
            concurrent.futures.wait([future])  # After an interrupt, the buffer is still in use.

    def read(
        self,
        chain: list[bytes],
        positions: Sequence[int],
        decode: Callable[[torch.Tensor, range], None],
    ) -> int:
        """Reads the blocks at `positions` up to the first miss, and returns their number.

        `decode` gets each batch's rows, on the device, and their indices in `positions`. Meanwhile
        the store fills the other host buffers.
        """
        self.read_non_finite = False
        batches = self.batches(range(len(positions)))

        def submit(number: int, host: torch.Tensor) -> Read:
            # Given only this batch's keys, the store would rank the chain's head as older than its
            # tail, and evict it first.
            wanted = [positions[index] for index in batches[number]]
            buffers = dict(zip(wanted, self._buffers(host[: len(wanted)]), strict=True))
            return self._store.submit_get_into(chain, map(buffers.get, range(len(chain))))

        try:
            for number, batch in enumerate(batches):
                hits, host = self._ring.take(submit, number, len(batches))
                read = count_leading(hits[positions[index]] for index in batch)
                finite = count_leading(map(self._layout.is_finite, self._buffers(host[:read])))
                if finite:
                    with self._copy_stream():
                        decode(self._upload(host[:finite]), batch[:finite])
                if finite < len(batch):
                    self.read_non_finite = finite < read
                    return batch.start + finite
        finally:
            self._ring.drain()
        return len(positions)

    def _upload(self, host: torch.Tensor) -> torch.Tensor:
        self._wait_for_model()  # `decode` may write to recycled memory that queued kernels use.
        return host.to(self._layout.device, non_blocking=self._side is not None)

    def _wait_for_model(self) -> None:
        if self._side is not None and self._model_stream is not None:
            self._side.wait_stream(self._model_stream)

    @contextlib.contextmanager
    def _copy_stream(self) -> Iterator[None]:
        with on_stream(self._side):
            try:
                yield
            finally:
                # Also after an error: queued copies still use memory that the caller will free.
                if self._side is not None:
                    self._side.synchronize()

    def _share_with_side_stream(self, plane: torch.Tensor) -> torch.Tensor:
        if self._side is not None:
            # Each decode step replaces the plane. The kernel that fills it may still be queued,
            # and the next step may free it during the copy.
            self._wait_for_model()
            plane.record_stream(self._side)
        return plane

    def _buffers(self, host: torch.Tensor) -> list[memoryview]:
        return [row[: self._layout.block_bytes].data for row in host.numpy()]


def current_stream(device: torch.device) -> torch.cuda.Stream | None:
    """This thread's CUDA stream, or None for the CPU."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


@contextlib.contextmanager
def on_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Makes a CUDA stream current on this thread. None stands for the CPU."""
    if stream is None:
        yield
        return
    # A new thread's device is GPU 0, and leaving `torch.cuda.stream` would switch back to it
    # and create a CUDA context there. Leaving `torch.cuda.device` creates none.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # torch caches freed memory for each stream, so every new stream would reserve another batch.
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
