"""SGLang's own scheduler, radix tree and cache controller, with a clock for the GPU."""

import argparse
import json
import logging
import os
from array import array
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tests.engines.sglang.conftest  # noqa: F401  It lets SGLang import without CUDA.

# isort: split
import numpy as np
import torch
from safetensors.torch import save_file
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers import scheduler as scheduler_module
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.mem_cache.pool_host import common
from sglang.srt.mem_cache.storage.fast_file import fast_file_store
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, ServerArgs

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


class Weightless(torch.nn.Module):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__()

    def forward(self, input_ids: Any, positions: Any, forward_batch: Any) -> None: ...
    def load_weights(self, weights: Any) -> None: ...


class TimedScheduler(Scheduler):
    """On the GPU, a token's KV is only the token. In host memory, noise follows that."""

    def serve(self, clients: Clients) -> None:
        self._clients = clients
        self._running: dict[str, Any] = {}
        self.run_event_loop()

    def stand_in_for_gpu(self) -> None:
        host = self.tree_cache.cache_controller.storage_host_pool
        rows = host.kv_buffer.view(2 * host.size, -1).view(torch.uint16).numpy()
        fill_with_bfloat16(rows.reshape(256, -1))
        stamps = rows[: host.size, 0]
        self._gpu = gpu = np.zeros(self.max_total_num_tokens + BLOCK_TOKENS, np.uint16)

        def copy_out(pool: Any, on_host: Any, on_gpu: Any, *_: Any) -> None:
            stamps[on_host.numpy()] = gpu[on_gpu.numpy()]

        def copy_in(pool: Any, on_host: Any, on_gpu: Any, *_: Any, **__: Any) -> None:
            gpu[on_gpu.numpy()] = stamps[on_host.numpy()]

        host.backup_from_device_all_layer_physical = copy_out
        host.load_to_device_per_layer_physical = copy_in
        self.tp_worker.forward_batch_generation = self._compute

    def ingest_requests(self, stop_at_pause: bool = False) -> list[Any]:
        for name in [name for name, request in self._running.items() if request.finished()]:
            del self._running[name]
            self._clients.answer(name)
        self.gracefully_exit = self._clients.are_done()
        self.process_input_requests([_request(*each) for each in self._clients.send().items()])
        return super().ingest_requests(stop_at_pause)

    def _compute(self, batch: Any, **_: Any) -> GenerationBatchResult:
        tables = self.req_to_token_pool.req_to_token.numpy()
        parts = batch.reqs, batch.req_pool_indices.tolist(), batch.prefix_lens, batch.extend_lens
        for request, row, start, count in zip(*parts, strict=True):
            tokens, slots = np.asarray(request.origin_input_ids), tables[row]
            check_kv(self._gpu[slots[:start]], tokens[:start])
            self._gpu[slots[start : start + count]] = tokens[start : start + count]
            self._running[request.rid] = request
        self._clients.compute(batch.extend_num_tokens)
        return GenerationBatchResult(
            logits_output=LogitsProcessorOutput(None),
            next_token_ids=torch.full([len(batch.reqs)], 7),
        )


def serve(scenario: Scenario, tier: str, directory: Path, tick: Tick) -> Served:
    """A `tier` such as `fast_file/best_effort` also names SGLang's policy for prefetches."""
    scheduler = start(scenario, tier, directory)
    try:
        scheduler.serve(clients := Clients(scenario, tick))
        return clients.result()
    finally:
        scheduler.tree_cache.shutdown()


def start(scenario: Scenario, tier: str, directory: Path) -> TimedScheduler:
    logging.getLogger("sglang").setLevel(logging.ERROR)
    ModelRegistry.models["Weightless"] = Weightless
    common._cuda_host_register = lambda *_: None
    scheduler_module.create_load_snapshot_writer = lambda *_, **__: None  # It leaves a file behind.
    # Through the page cache, `fast_file` would use all of the machine's memory, and not the drive.
    direct = {"open": lambda path, flags, *mode: os.open(path, flags | os.O_DIRECT, *mode)}
    fast_file_store.os = SimpleNamespace(**vars(os) | direct)
    flags = f"""
        --device cpu --attention-backend torch_native --grammar-backend none --skip-tokenizer-init
        --disable-overlap-schedule --page-size {BLOCK_TOKENS} --chunked-prefill-size {STEP_TOKENS}
        --max-total-tokens {GPU_BLOCKS * BLOCK_TOKENS} --max-running-requests {scenario.clients}
        --enable-hierarchical-cache --hicache-ratio {scenario.buffer_blocks / GPU_BLOCKS}
    """.split()
    flags += ["--model-path", _make_model(directory / "model", kv_heads(scenario))]
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    parsed = parser.parse_args(flags + _storage_flags(scenario, tier, directory / "kv"))
    (arguments := ServerArgs.from_cli_args(parsed)).resolve_once()
    ports = PortArgs.init_new(arguments)
    publish(arguments, role="scheduler", ranks=SpawnRanks(0, None, gpu_id=0))
    scheduler = TimedScheduler(arguments, ports)
    scheduler.stand_in_for_gpu()
    return scheduler


def _storage_flags(scenario: Scenario, tier: str, path: Path) -> list[str]:
    name, _, policy = tier.partition("/")
    if name == NO_TIER:
        return []
    options: dict[str, Any] = {"prefetch_threshold": BLOCK_TOKENS}
    if name == OURS:
        options |= {
            "backend_name": "kvflash",
            "module_path": "kvflash.adapters.sglang",
            "class_name": "KVFlashStorage",
            "interface_v1": 1,
            "hicache_storage_pass_prefix_keys": True,
            "path": str(path),
            "capacity": scenario.store_bytes,
        }
    else:
        options |= {"file_storage_path": str(path), "read_workers": 16}
        options |= {"enable_metadata_cache": True, "metadata_ttl": -1}
    return [
        f"--hicache-storage-backend={'dynamic' if name == OURS else name}",
        f"--hicache-storage-backend-extra-config={json.dumps(options)}",
        f"--hicache-storage-prefetch-policy={policy or 'timeout'}",
    ]


def _make_model(folder: Path, heads: int) -> str:
    folder.mkdir(exist_ok=True)
    config = {
        "architectures": ["Weightless"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": HEAD_SIZE,
        "vocab_size": 1 << 16,
        "max_position_embeddings": MAX_TOKENS,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file({"weight": torch.zeros(4)}, folder / "model.safetensors")
    return str(folder)


def _request(name: str, tokens: list[int]) -> TokenizedGenerateReqInput:
    (sampling := SamplingParams(max_new_tokens=1, temperature=0)).normalize(None)
    return TokenizedGenerateReqInput(
        rid=name,
        input_ids=array("q", tokens),
        sampling_params=sampling,
        **dict.fromkeys(["input_text", "input_embeds", "mm_inputs", "token_type_ids"]),
        return_logprob=False,
        logprob_start_len=-1,
        top_logprobs_num=0,
        token_ids_logprob=None,
        stream=False,
    )
