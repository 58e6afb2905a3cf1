"""LMCache's L2 adapters, from its factory, with O_DIRECT and an L1 on transparent huge pages."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lmcache.cli.commands.bench.l2_adapter_bench import data
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.config import parse_args_to_l2_adapters_config

import kvflash
from benchmarks.tiers import harness
from benchmarks.tiers.harness import DEPTH, MEMORY_BYTES, OURS, PROMPT_BYTES, Job, require
from kvflash.core.units import PAGE_BYTES

_PEERS: dict[str, dict[str, Any]] = {
    "fs_native/4": {"type": "fs_native", "num_workers": 4},
    "fs_native/16": {"type": "fs_native", "num_workers": 16},
    "raw_block/io_uring": {"type": "raw_block", "io_engine": "io_uring", "num_store_workers": 4},
    "raw_block/posix": {"type": "raw_block", "io_engine": "posix", "num_store_workers": 4},
}


class Engine:
    peers = tuple(_PEERS)

    def __init__(self, chunk_bytes: int) -> None:
        self._chunk_bytes = chunk_bytes
        self._memory = torch.frombuffer(kvflash.allocate(MEMORY_BYTES), dtype=torch.uint8)
        self.slots = self._memory.numpy().view(np.uint64).reshape(2 * DEPTH, -1)
        self._objects = [
            data.make_memory_objects(self._memory, PROMPT_BYTES // chunk_bytes, chunk_bytes, start)
            for start in range(0, MEMORY_BYTES, PROMPT_BYTES)
        ]

    def open(self, name: str, folder: Path) -> "Tier":
        arguments = argparse.Namespace(l2_adapter=[json.dumps(self._spec(name, folder))])
        (config,) = parse_args_to_l2_adapters_config(arguments).adapters
        adapter = create_l2_adapter(config, data.create_l1_memory_desc(self._memory, PAGE_BYTES))
        return Tier(adapter, self._objects, name in OURS)

    def _spec(self, name: str, folder: Path) -> dict[str, Any]:
        if name in OURS:
            plugin = {"module_path": "kvflash.adapters.lmcache", "class_name": "KVFlashAdapter"}
            params = {**harness.our_options(name, folder), "namespace": "bench"}
            return {"type": "plugin", **plugin, "adapter_params": params}
        spec = {**_PEERS[name], "use_odirect": True}
        if spec["type"] == "fs_native":
            return {**spec, "base_path": str(folder)}
        with folder.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, harness.CAPACITY_BYTES)
        return {**spec, "device_path": str(folder), "slot_bytes": self._chunk_bytes + PAGE_BYTES}


class Tier(harness.Tier):
    """A prompt is one task."""

    def __init__(self, adapter: Any, objects: list[list[Any]], is_ours: bool) -> None:
        self._adapter, self._objects = adapter, objects
        self._layout = MemoryLayoutDesc([torch.Size([objects[0][0].get_size()])], [torch.uint8])
        self._stored: dict[int, Any] = {}
        self.kvflash = adapter._backend.store if is_ours else None

    def store(self, prompt: int, slot: int) -> Job:
        task = self._adapter.submit_store_task(self._keys(prompt), self._objects[slot])
        while task not in self._stored:
            yield
        require(self._stored.pop(task).is_successful(), "a store failed")

    def load(self, prompt: int, slot: int) -> Job:
        adapter, keys = self._adapter, self._keys(prompt)
        task = adapter.submit_lookup_and_lock_task(keys, {0: self._layout})
        while (found := adapter.query_lookup_and_lock_result(task)) is None:
            yield
        require(found.popcount() == len(keys), "an object missed")
        task = adapter.submit_load_task(keys, self._objects[slot])
        while (loaded := adapter.query_load_result(task)) is None:
            yield
        require(loaded.popcount() == len(keys), "a load failed")
        adapter.submit_unlock(keys)

    def poll(self) -> None:
        self._stored.update(self._adapter.pop_completed_store_tasks())

    def close(self) -> None:
        self._adapter.close()

    def _keys(self, prompt: int) -> list[ObjectKey]:
        hashes = harness.chunk_hashes(prompt, len(self._objects[0]))
        return [ObjectKey(each, "bench", 0) for each in hashes]
