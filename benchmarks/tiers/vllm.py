"""vLLM's secondary tiers, from its factory, on shared memory of ordinary pages like its buffer."""

import ctypes
import importlib
import itertools
import mmap
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch  # noqa: F401  vLLM's C helper links to its libraries.
from vllm.v1.kv_offload import base, config
from vllm.v1.kv_offload.tiering.base import JobResult, ParentContext
from vllm.v1.kv_offload.tiering.factory import SecondaryTierFactory
from vllm.v1.kv_offload.tiering.manager import TieringTransferJob

from benchmarks.cuda_stubs import make_stubs
from benchmarks.tiers import harness
from benchmarks.tiers.harness import DEPTH, MEMORY_BYTES, OURS, PROMPT_BYTES, Job, require
from kvflash.adapters.vllm.opening import from_connector
from tests.engines.vllm import rig

_CHUNK_TOKENS = 16


def load_c_helper() -> None:
    """`fs` is slower without it."""
    try:
        importlib.import_module("vllm.fs_io_C")
    except ImportError:
        with tempfile.TemporaryDirectory() as folder:
            for library in make_stubs(Path(folder)):
                ctypes.CDLL(library)
    io = importlib.import_module("vllm.v1.kv_offload.tiering.fs.io")
    require(io._HAS_FSIO_C, "vLLM's C helper did not load")


class Engine:
    peers = ("fs",)

    def __init__(self, chunk_bytes: int) -> None:
        load_c_helper()
        self._chunk_bytes = chunk_bytes
        self._memory = mmap.mmap(-1, MEMORY_BYTES, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.slots = np.frombuffer(self._memory, np.uint64).reshape(2 * DEPTH, -1)
        self._folder = tempfile.TemporaryDirectory()
        model, transfer = rig.make_model(Path(self._folder.name)), rig.documented_config()
        self._config = rig.configure(model, transfer, False, False, 512, 512, _CHUNK_TOKENS)

    def open(self, name: str, folder: Path) -> "Tier":
        options: dict[str, Any] = {"type": "fs", "root_dir": str(folder)}
        if name in OURS:
            options = {"type": "KVFlashTier", "module_path": "kvflash.adapters.vllm"}
            options |= harness.our_options(name, folder)
        rows = memoryview(self.slots.view(np.uint8).reshape(-1, self._chunk_bytes))
        parent = ParentContext(threading.Lock(), rows)
        with from_connector(self._config):
            tier = SecondaryTierFactory.create_secondary_tier(options, parent, self._spec())
        if name in OURS:
            tier.identity.is_starting = False  # No scheduler runs here.
        require(name in OURS or tier._use_o_direct, "fs does not use O_DIRECT here")
        return Tier(tier, PROMPT_BYTES // self._chunk_bytes, name in OURS)

    def _spec(self) -> SimpleNamespace:
        offloading = config.OffloadingConfig(
            groups=(config.OffloadingGroupConfig(_CHUNK_TOKENS, ("layer",), 0),),
            worker_kv_bytes_per_block=self._chunk_bytes,
            enable_kv_cache_events=False,
            extra_config={},
            engine_id="bench",
            model=config.OffloadingModelConfig("bench", "bfloat16"),
            cache=config.OffloadingCacheConfig(_CHUNK_TOKENS, 1),
            parallel=config.OffloadingParallelConfig(0, 1, 1, 1, 1, 1, 1, 0, 1, None, False),
        )
        events = base.OffloadingKVEventsConfig(False, False)
        return SimpleNamespace(config=offloading, blocks_per_chunk=1, kv_events_config=events)


class Tier(harness.Tier):
    """A prompt is one request, and one job."""

    def __init__(self, tier: Any, chunks: int, is_ours: bool) -> None:
        self._tier, self._chunks = tier, chunks
        self._ids = itertools.count()
        self._results: dict[int, JobResult] = {}
        self.kvflash = tier._backend.store if is_ours else None

    def store(self, prompt: int, slot: int) -> Job:
        yield from self._transfer(self._request(prompt), slot, is_load=False)

    def load(self, prompt: int, slot: int) -> Job:
        request = self._request(prompt)
        keys = request._offload_key_positions
        while base.LookupResult.RETRY in (found := {self._tier.lookup(k, request) for k in keys}):
            self._tier.on_schedule_end(base.ScheduleEndContext((), (), ()))
            yield
        require(found == {base.LookupResult.HIT}, "a chunk missed")
        yield from self._transfer(request, slot, is_load=True)

    def poll(self) -> None:
        self._results.update((result.job_id, result) for result in self._tier.get_finished_jobs())

    def close(self) -> None:
        self._tier.shutdown()

    def _request(self, prompt: int) -> base.ReqContext:
        request = base.ReqContext(str(next(self._ids)))
        for count, each in enumerate(harness.chunk_hashes(prompt, self._chunks), 1):
            request._offload_key_positions[base.make_offload_key(each, 0)] = count * _CHUNK_TOKENS
        self._tier.on_new_request(request)
        return request

    def _transfer(self, request: base.ReqContext, slot: int, is_load: bool) -> Job:
        rows = np.arange(self._chunks) + slot * self._chunks
        keys = list(request._offload_key_positions)
        place = {"alloc_fn": lambda *_: (keys, rows)} if is_load else {"chunk_ids": rows}
        job = TieringTransferJob(next(self._ids), request, keys, is_load, **place)
        (self._tier.submit_load if is_load else self._tier.submit_store)(job)
        self._tier.on_schedule_end(base.ScheduleEndContext((), (), ()))
        while job.job_id not in self._results:
            yield
        require(self._results.pop(job.job_id).success, "a job failed")
        self._tier.on_request_finished(request)
