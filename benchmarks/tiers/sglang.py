"""SGLang's storage back ends, under its own cache controller and on its own host pool."""

import functools
import os
import queue
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tests.engines.sglang.conftest  # noqa: F401  It lets SGLang import without CUDA.

# isort: split
import numpy as np
import torch
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle

from benchmarks.tiers import harness
from benchmarks.tiers.harness import DEPTH, MEMORY_BYTES, OURS, PROMPT_BYTES, Job, require
from tests.engines.sglang import pools
from tests.engines.sglang.scheduler import Scheduler

_HEAD_BYTES = 64 << 10
"""Of a page: K and V of 64 tokens in two layers, with 128 values of two bytes each."""
_PEERS: dict[str, dict[str, Any]] = {
    "file": {},
    "fast_file/4": {"read_workers": 4},
    "fast_file/16": {"read_workers": 16},
}


class Engine:
    peers = tuple(_PEERS)

    def __init__(self, chunk_bytes: int) -> None:
        self._pages = PROMPT_BYTES // chunk_bytes
        shape = {"head_num": chunk_bytes // _HEAD_BYTES, "head_dim": 128}
        self._model = functools.cache(lambda: pools.mha(MEMORY_BYTES // chunk_bytes, **shape))
        # A pool can be made only while a server's arguments are published.
        with tempfile.TemporaryDirectory() as folder:
            options = {"file_storage_path": folder}
            scheduler = Scheduler(["--hicache-storage-backend", "file"], options, self._model)
            scheduler.stop()
        halves = scheduler.hosts["kv"].kv_buffer.view(2, -1).view(torch.uint8).numpy()
        words = halves[:, : MEMORY_BYTES // 2].view(np.uint64)
        self.slots = words.reshape(2, 2 * DEPTH, -1).swapaxes(0, 1)

    def open(self, name: str, folder: Path) -> "Tier":
        if name in OURS:
            flags, options = [], harness.our_options(name, folder)
        else:
            flags = ["--hicache-storage-backend", name.partition("/")[0]]
            options = {"file_storage_path": str(folder), "enable_metadata_cache": True}
            options |= {"metadata_ttl": -1, **_PEERS[name]}
        scheduler = Scheduler(flags, {**options, "prefetch_threshold": 1}, self._model)
        return Tier(scheduler, self._pages, None if name in OURS else folder)


class Tier(harness.Tier):
    """The controller has one thread for stores and one for loads, so each kind runs in turn."""

    def __init__(self, scheduler: Scheduler, pages: int, files: Path | None) -> None:
        self._scheduler, self._controller = scheduler, scheduler.controller
        self._pages, self._files = pages, files
        self._tokens = pages * scheduler.page
        self._backups: dict[int, Any] = {}
        self._lookups: dict[str, Any] = {}
        self._loaded_tokens: dict[str, int] = {}
        self._loads: set[str] = set()
        self._paths: dict[str, Path] = {}
        self._uncaching = ThreadPoolExecutor(1)
        self.kvflash = None if files else scheduler.storage._backend.store

    def store(self, prompt: int, slot: int) -> Job:
        tokens = self._scheduler.prompt(self._pages, prompt)
        hashes = self._scheduler.hashes(tokens)
        backup = self._controller.write_storage(self._indices(slot), tokens.token_ids, hashes, [])
        while backup not in self._backups:
            yield
        require(self._backups.pop(backup).completed_tokens == self._tokens, "a store failed")

    def load(self, prompt: int, slot: int) -> Job:
        request, tokens = str(prompt), self._scheduler.prompt(self._pages, prompt)
        self._controller.prefetch(CacheRequestHandle(request, 0), tokens, None, [], None)
        while request not in self._lookups:
            yield
        operation = self._lookups.pop(request)
        require(len(operation.hash_value) == self._pages, "a page missed")
        operation.host_indices = self._indices(slot)
        self._controller.prefetch_buffer.put(operation)
        while request not in self._loads:
            yield
        self._loads.remove(request)
        require(self._loaded_tokens.pop(request) == self._tokens, "a load failed")

    def poll(self) -> None:
        controller = self._controller
        self._backups.update((each.id, each) for each in _take(controller.ack_backup_queue))
        self._lookups.update((e.request_id, e) for e in _take(controller.prefetch_hit_queue))
        for ack in _take(controller.ack_prefetch_queue):
            if ack.completed_tokens is not None:
                self._loaded_tokens[ack.rid] = ack.completed_tokens
            if ack.completed_req:
                self._loads.add(ack.rid)

    def uncache(self, prompt: int) -> Job:
        if self._files is None:
            return
        self._paths = self._paths or {path.name[:64]: path for path in self._files.rglob("*.bin")}
        hashes = self._scheduler.hashes(self._scheduler.prompt(self._pages, prompt))
        dropping = self._uncaching.submit(_drop_cached, [self._paths[each] for each in hashes])
        while not dropping.done():
            yield
        dropping.result()

    def close(self) -> None:
        self._uncaching.shutdown()
        self._scheduler.stop()

    def _indices(self, slot: int) -> torch.Tensor:
        return torch.arange(slot * self._tokens, (slot + 1) * self._tokens)


def _take(source: queue.Queue[Any]) -> Iterator[Any]:
    while not source.empty():
        yield source.get()


def _drop_cached(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
