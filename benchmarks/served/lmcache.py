"""LMCache's server, and its connector under vLLM's scheduler, with a clock for the GPU."""

import json
import multiprocessing
import os
import socket
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from lmcache.v1.distributed.storage_controllers import eviction_controller
from lmcache.v1.multiprocess import server as lmcache_server
from lmcache.v1.multiprocess.transfer_context import worker_transfer
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from benchmarks.served.clients import HEAD_SIZE, MAX_TOKENS, Clients, check_kv, kv_heads
from kvflash.bench.isolation import Tick
from kvflash.bench.noise import fill_with_bfloat16
from kvflash.bench.serve.scenario import (
    BLOCK_TOKENS,
    GPU_BLOCKS,
    NO_TIER,
    OURS,
    STEP_TOKENS,
    Scenario,
    Served,
)
from kvflash.core.cost import Cost
from tests.engines.lmcache_vllm import rig

_EVICTIONS_PER_S = 20
_CHUNK_BLOCKS = 4
"""With chunks of one block, the Python of LMCache's server is the limit for every tier."""


class TimedEngine(rig.Engine):
    """On the GPU, a block's KV is only its tokens. In L1, noise follows those."""

    def serve_all(self, clients: Clients) -> None:
        self._clients, running = clients, []
        self._stamps = np.zeros((GPU_BLOCKS, BLOCK_TOKENS), np.uint16)
        worker_transfer.gather_paged_kv_to_cpu = self._copy_out
        worker_transfer.scatter_cpu_to_paged_kv = self._copy_in
        while not clients.are_done():
            for name, tokens in clients.send().items():
                sampling = SamplingParams(max_tokens=1)
                running.append(Request(name, tokens, sampling, None, block_hasher=self._hasher))
                self.scheduler.add_request(running[-1])
            self._step_tokens = 0
            self.step()
            clients.compute(self._step_tokens)
            for request in [each for each in running if each.is_finished()]:
                running.remove(request)
                clients.answer(request.request_id)

    def _gpu_cost(self) -> Cost:
        return Cost()

    def _pages(self, request: Request, start: int, end: int) -> tuple[list[int], np.ndarray]:
        (table,) = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        first, last = start // BLOCK_TOKENS, end // BLOCK_TOKENS
        tokens = request.prompt_token_ids[first * BLOCK_TOKENS : last * BLOCK_TOKENS]
        return table[first:last], np.array(tokens, np.uint16).reshape(-1, BLOCK_TOKENS)

    def _check(self, request: Request, tokens: int) -> None:
        """`_compute` does it, since a request may share what another computes in that step."""

    def _compute(self, request: Request, count: int) -> list[int]:
        end = request.num_computed_tokens
        blocks, stamps = self._pages(request, 0, end - count)
        check_kv(self._stamps[blocks], stamps)
        blocks, stamps = self._pages(request, end - count, end)
        self._stamps[blocks] = stamps
        self._step_tokens += count
        return [7] if end >= request.num_tokens else []

    def _copy_out(self, caches: Any, blocks: list[int], *_: Any, **given: Any) -> list[Any]:
        # LMCache gives no memory for the chunks that L1 has no room for.
        for index, chunk in zip(given["chunk_indices"] or (), given["out"] or (), strict=True):
            _stamps_of(chunk)[:] = self._stamps[blocks[index * _CHUNK_BLOCKS :][:_CHUNK_BLOCKS]]
        return given["out"]

    def _copy_in(
        self, caches: Any, blocks: list[int], chunks: list[Any], *_: Any, **given: Any
    ) -> None:
        skipped = given["skip_first_n_tokens"] // BLOCK_TOKENS
        self._stamps[blocks[skipped:]] = np.concatenate(list(map(_stamps_of, chunks)))[skipped:]


def serve(scenario: Scenario, tier: str, directory: Path, tick: Tick) -> Served:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ours, theirs = multiprocessing.Pipe()
    flags = _server_flags(scenario, tier, directory / "kv", port)
    server = multiprocessing.get_context("fork").Process(target=_run, args=(flags, theirs, ours))
    server.start()
    theirs.close()
    try:
        ours.recv()
        transfer = rig.documented_transfer()
        if tier != OURS:
            transfer["kv_connector_module_path"] = "lmcache.integration.vllm.lmcache_mp_connector"
        address = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
        transfer["kv_connector_extra_config"] = address
        rig.write_model(directory / "model", 0.0)
        shape = rig.Shape(kv_heads(scenario), HEAD_SIZE, GPU_BLOCKS, MAX_TOKENS)
        engine = TimedEngine(directory / "model", transfer, STEP_TOKENS, shape=shape)
        engine.serve_all(clients := Clients(scenario, tick))
        result = clients.result()
        engine.close()
        return result
    finally:
        ours.close()
        server.join()


def _server_flags(scenario: Scenario, tier: str, path: Path, port: int) -> list[str]:
    flags = f"""
        --host 127.0.0.1 --port {port} --chunk-size {_CHUNK_BLOCKS * BLOCK_TOKENS}
        --l1-size-gb {scenario.buffer_blocks * scenario.block_bytes / 2**30} --no-l1-use-lazy
        --shm-name lmcache_l1_pool_{os.getpid()} --supported-transfer-mode auto
        --eviction-policy LRU --disable-observability
    """.split()
    if tier == NO_TIER:
        return flags
    adapter = {"type": tier, "base_path": str(path), "num_workers": 16, "use_odirect": True}
    if tier == OURS:
        adapter = {
            "type": "plugin",
            "module_path": "kvflash.adapters.lmcache",
            "class_name": "KVFlashAdapter",
            "adapter_params": {"path": str(path), "capacity": scenario.store_bytes},
        }
    return [*flags, "--l2-adapter", json.dumps(adapter)]


def _run(flags: list[str], parent: Connection, parents_end: Connection) -> None:
    """LMCache's server, until its parent closes the pipe or dies."""
    parents_end.close()
    # It frees a fifth of L1 once a second, and the GPU fills all of this small L1 in less.
    sooner = {"sleep": lambda seconds: time.sleep(seconds / _EVICTIONS_PER_S)}
    eviction_controller.time = SimpleNamespace(**vars(time) | sooner)
    sys.argv = ["lmcache", *flags]
    given = lmcache_server.parse_args()
    listener, core = lmcache_server.run_cache_server(
        lmcache_server.parse_args_to_mp_server_config(given),
        lmcache_server.parse_args_to_config(given),
        lmcache_server.parse_args_to_observability_config(given),
        return_engine=True,
        start_prometheus_http_server=False,
    )
    try:
        fill_with_bfloat16(np.memmap(Path("/dev/shm", given.shm_name)).reshape(256, -1))
        parent.send(None)
        parent.poll(None)
    finally:
        listener.close()
        core.close()


def _stamps_of(chunk: torch.Tensor) -> np.ndarray:
    return chunk.view(torch.uint16).numpy().reshape(_CHUNK_BLOCKS, -1)[:, :BLOCK_TOKENS]
