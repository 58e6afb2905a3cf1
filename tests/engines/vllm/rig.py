"""vLLM's own scheduler, connector and tiering manager, with an array in place of a GPU.

The array's pages are made from their blocks' hashes, so every page that a request is given instead
of computing it can be checked.
"""

import hashlib
import itertools
import json
import re
import time
import types
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVEventsConfig,
    KVTransferConfig,
    LoRAConfig,
    ModelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import (
    MultiKVConnectorWorkerMetadata,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.interfaces import SupportsLoRA
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.executor import Executor, UniProcExecutor
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheLayerConfig,
    MambaSpec,
    MLAAttentionSpec,
)
from vllm.v1.kv_offload.base import make_offload_key
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from kvflash.adapters.vllm.defaults import transfer_config
from tests.support import KIB, PATIENCE_S, ROOT, block

BLOCK_TOKENS = 16
PAGE_BYTES = 16 * KIB
GPU_BLOCKS = 600
KV_HEADS = 4


def documented_config():
    """That of the tier alone, under vLLM's own connector."""
    page = (ROOT / "docs/vllm.md").read_text()
    return json.loads(re.search(r"--kv-transfer-config '(.*?)'", page, re.DOTALL)[1])


CHUNK_BLOCKS = 16
CHUNK_TOKENS = CHUNK_BLOCKS * BLOCK_TOKENS
CHUNK_BYTES = CHUNK_BLOCKS * PAGE_BYTES


def prompt(seed, chunks):
    """One token past whole chunks. A longer prompt of a seed goes on from a shorter one."""
    return np.random.default_rng(seed).integers(1, 1000, chunks * CHUNK_TOKENS + 1).tolist()


class Weightless:
    """What vLLM inspects to accept a model. Importing one of its own takes many seconds."""

    def __init__(self, vllm_config): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


def make_model(folder):
    folder.mkdir(exist_ok=True)
    config = {
        "architectures": ["WeightlessForCausalLM"],
        "model_type": "llama",
        "max_position_embeddings": 8192,
        "num_key_value_heads": KV_HEADS,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file({"weight": torch.zeros(4)}, folder / "model.safetensors")
    return str(folder)


_MODEL = type("WeightlessForCausalLM", (Weightless, torch.nn.Module, SupportsLoRA), {})
ModelRegistry.register_model("WeightlessForCausalLM", _MODEL)


class Attention:
    def __init__(self, backend):
        self.get_attn_backend = lambda: backend


class Worker:
    """What vLLM's executor calls. Its weights decide the pages that the array is given."""

    def __init__(self, config, backend):
        self.vllm_config, self.model = config, torch.nn.Module()
        config.compilation_config.static_forward_context["layer"] = Attention(backend)
        self.model.weight = torch.nn.Parameter(torch.zeros(4), requires_grad=False)
        self.reload_weights()

    def reload_weights(self, weights_path=None):
        folder = weights_path or self.vllm_config.model_config.model
        if (file := Path(folder, "model.safetensors")).exists():
            self.model.load_state_dict(load_file(file))

    def train(self, step=1.0):
        """As a trainer's worker extension would."""
        self.model.weight += step

    def add_lora(self, request):
        return Path(request.lora_path, "adapter_config.json").stat()

    def get_model(self):
        return self.model

    def get_draft_model(self): ...
    def get_kv_connector_handshake_metadata(self): ...
    def sleep(self, level): ...
    def wake_up(self, tags): ...


def make_transfer(tier, extra, bare):
    tier = tier if "cluster" in tier else {"shared": False} | tier  # A server is slow to start.
    if bare:
        transfer = documented_config()
        connector = transfer["kv_connector_extra_config"]
        (documented,) = connector["secondary_tiers"]
        own = {k: v for k, v in tier.items() if v is not None}
        connector["secondary_tiers"] = [{k: documented[k] for k in ("type", "module_path")} | own]
    elif "access_mode" in tier:  # Beside `path`, it would be that of vLLM's whole connector.
        transfer = make_transfer(tier, extra, bare=True)
        return transfer | {"kv_connector_module_path": "kvflash.adapters.vllm"}
    else:
        transfer = transfer_config(tier)
    merged = transfer["kv_connector_extra_config"] | extra
    transfer["kv_connector_extra_config"] = {k: v for k, v in merged.items() if v is not None}
    return transfer


def configure(model, transfer, lora, events, step_tokens, max_model_len, block_tokens, **options):
    return VllmConfig(
        model_config=ModelConfig(
            model, skip_tokenizer_init=True, max_model_len=max_model_len, **options
        ),
        device_config=DeviceConfig("cpu"),
        cache_config=CacheConfig(block_size=block_tokens, enable_prefix_caching=True),
        scheduler_config=SchedulerConfig(
            max_model_len=max_model_len,
            is_encoder_decoder=False,
            max_num_batched_tokens=step_tokens,
            max_num_seqs=16,
            async_scheduling=False,
        ),
        lora_config=LoRAConfig(max_loras=4) if lora else None,
        kv_transfer_config=KVTransferConfig(**transfer),
        kv_events_config=KVEventsConfig(enable_kv_cache_events=events, publisher="null"),
    )


def plan_cache(config, window, recurrent, tp, mla):
    """The array has whole pages, as the canonical layout does, and the plan is of one worker's."""
    if tp > 1:
        sizes = {"tensor_parallel_size": tp, "world_size": tp}
        vars(config.parallel_config).update(sizes, distributed_executor_backend="mp")
    block_tokens = config.cache_config.block_size
    common = {"block_size": block_tokens, "dtype": config.model_config.dtype}
    if mla:
        config.model_config.model_arch_config.is_deepseek_mla = True
        spec = MLAAttentionSpec(num_kv_heads=1, head_size=512, max_tp_shards=1, **common)
    else:
        spec = AttentionSpec(num_kv_heads=KV_HEADS // tp, head_size=64, **common)
    layers = {"full": KVCacheLayerConfig(FullAttentionManager.config(), spec)}
    if window:
        manager = SlidingWindowManager.config(sliding_window=window)
        layers["window"] = KVCacheLayerConfig(manager, spec)
    if recurrent:  # vLLM's start-up makes a state's page as large as one of attention.
        config.cache_config.mamba_block_size = block_tokens
        state = MambaSpec(
            block_size=block_tokens, shapes=((spec.page_size_bytes,),), dtypes=(torch.uint8,)
        )
        layers["state"] = MambaManager.layer_config(state, enable_prefix_caching=True)
    groups = planning.get_global_kv_cache_groups(config, [layers])
    room = GPU_BLOCKS * spec.page_size_bytes
    if hasattr(planning, "plan_kv_cache"):
        plan, _ = planning.plan_kv_cache(config, [layers] * tp, [room] * tp, groups)
    else:
        (plan,) = planning.get_kv_cache_configs(config, [layers], [room], groups)
    config.cache_config.num_gpu_blocks = plan.num_blocks
    return plan


class Engine:
    """`adjust` may change the configuration as start-up would. `options` are the model's.

    `chunk` and `extra` go into the connector's configuration, where `None` removes an entry. With
    `bare`, the connector is vLLM's own.
    """

    def __init__(
        self,
        model,
        tier,
        *,
        extra=(),
        buffer_chunks=64,
        dtype="bfloat16",
        events=False,
        step_tokens=8192,
        max_model_len=4096,
        block_tokens=BLOCK_TOKENS,
        chunk=(("blocks_per_chunk", CHUNK_BLOCKS),),
        window=None,
        recurrent=False,
        tp=1,
        mla=False,
        bare=False,
        lora=False,
        backend=Attention,
        adjust=lambda config: None,
        **options,
    ):
        options["dtype"] = dtype
        extra = {"cpu_bytes_to_use": buffer_chunks * CHUNK_BYTES} | dict(chunk) | dict(extra)
        transfer, sizes = (
            make_transfer(tier, extra, bare),
            (step_tokens, max_model_len, block_tokens),
        )
        self.config = config = configure(model, transfer, lora, events, *sizes, **options)
        self._block_tokens = block_tokens
        self._page_bytes = PAGE_BYTES // BLOCK_TOKENS * block_tokens
        config.cache_config.kv_cache_layout = "LBHNC"
        config.scheduler_config.disable_hybrid_kv_cache_manager = False  # As on a GPU.
        plan = plan_cache(config, window, recurrent, tp, mla)
        self._state_groups = {
            number
            for number, group in enumerate(plan.kv_cache_groups)
            if group.manager_cls is MambaManager
        }
        adjust(config)
        self.executor = UniProcExecutor.__new__(UniProcExecutor)
        with mock.patch.object(UniProcExecutor, "_init_executor"):
            self.executor.__init__(config)
        self.worker = self.executor.driver_worker = Worker(config, backend)
        with mock.patch.object(Executor, "get_class", return_value=UniProcExecutor):
            self.scheduler = Scheduler(
                config, plan, StructuredOutputManager(config), block_tokens, collect_stats=True
            )
        self.executor.get_kv_connector_handshake_metadata()  # As vLLM's engine core does next.
        config.instance_id += "0"  # Its start-up ends by making a new one.
        self.events, self.reports, self.cached_tokens = [], [], {}
        self.scheduler.kv_event_publisher = types.SimpleNamespace(
            publish=lambda batch: self.events.append(batch.events), shutdown=lambda: None
        )
        connector = self.scheduler.connector
        self._all_connectors = getattr(connector, "_connectors", None)  # Of a MultiConnector.
        self._connector = self._all_connectors[0] if self._all_connectors else connector
        self.manager = self._connector.scheduler.manager
        self.tier = self.manager.secondary_tiers[0]
        self.store = self.tier._backend.store
        self._gpu = np.zeros((GPU_BLOCKS, self._page_bytes), np.uint8)
        hash_function = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
        kv_cache_utils.init_none_hash(hash_function)
        self._hasher = kv_cache_utils.get_request_block_hasher(block_tokens, hash_function)
        self._ids = map(str, itertools.count())
        self._running = True

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self._running:
            self._running = False
            self.scheduler.shutdown()

    def request(self, tokens, params=None, **arguments):
        extra = params and {"kv_transfer_params": params}
        sampling = SamplingParams(max_tokens=1, extra_args=extra)
        return Request(
            next(self._ids), tokens, sampling, None, block_hasher=self._hasher, **arguments
        )

    def add(self, tokens, **arguments):
        self.scheduler.add_request(request := self.request(tokens, **arguments))
        return request

    def serve(self, tokens, **arguments):
        """Gives how many chunks of the prompt were not computed."""
        request = self.add(tokens, **arguments)
        self.settle()
        return self.cached_chunks(request)

    def cached_chunks(self, request):
        assert request.num_output_tokens == 1
        return self.cached_tokens[request.request_id] / CHUNK_TOKENS

    def run_until(self, condition):
        give_up = time.monotonic() + PATIENCE_S
        while not condition():
            assert time.monotonic() < give_up, "the engine is stuck"
            self.step()
            time.sleep(0.001)

    def settle(self):
        self.run_until(lambda: not self.scheduler.has_requests())
        self.tier.drain_jobs()

    def forget(self):
        """Empties the GPU and vLLM's buffer."""
        assert self.scheduler.reset_prefix_cache(reset_connector=True)

    def hashes(self, tokens):
        return self.request(tokens).block_hashes

    def keys(self, tokens):
        per_chunk = CHUNK_TOKENS // BLOCK_TOKENS
        last_hashes = self.hashes(tokens)[per_chunk - 1 :: per_chunk]
        return self.tier._scope.keys(make_offload_key(last, 0) for last in last_hashes)

    def page(self, block_hash, group=0):
        weights = self.worker.model.weight.numpy().tobytes()
        seed = hashlib.sha256(bytes([group]) + block_hash + weights).digest()
        return np.frombuffer(block(seed, self._page_bytes), np.uint8)

    def state(self, tokens):
        return self.page(hashlib.sha256(np.array(tokens)).digest())

    def step(self):
        scheduled = self.scheduler.schedule()
        counts, jobs = scheduled.num_scheduled_tokens, scheduled.kv_connector_metadata
        jobs = jobs.metadata[0] if self._all_connectors else jobs
        for new in scheduled.scheduled_new_reqs:
            self.cached_tokens[new.req_id] = new.num_computed_tokens
        urgent = jobs.store_jobs.keys() & (jobs.jobs_to_flush or ())  # The step reuses their pages.
        self._copy_out(jobs.store_jobs[number] for number in urgent)
        sampled = [self._compute(self.scheduler.requests[i], n) for i, n in counts.items()]
        self._copy_out(job for number, job in jobs.store_jobs.items() if number not in urgent)
        for job in jobs.load_jobs.values():
            for page, slot in self._pairs(job.dst_spec, job.src_spec):
                page[:] = slot
        workers = self.config.parallel_config.world_size
        done = dict.fromkeys([*jobs.store_jobs, *jobs.load_jobs], workers)
        report = OffloadingWorkerMetadata(done)
        if self._all_connectors:
            report = MultiKVConnectorWorkerMetadata(
                (report, *[None] * len(self._all_connectors[1:]))
            )
        output = ModelRunnerOutput(
            req_ids=list(counts),
            sampled_token_ids=sampled,
            kv_connector_output=KVConnectorOutput(
                finished_recving={job.req_id for job in jobs.load_jobs.values()},
                kv_connector_worker_meta=report,
            ),
        )
        for outputs in self.scheduler.update_from_output(scheduled, output).values():
            if outputs.scheduler_stats and outputs.scheduler_stats.kv_connector_stats:
                self.reports.append(outputs.scheduler_stats.kv_connector_stats)

    def _copy_out(self, jobs):
        for job in jobs:
            for page, slot in self._pairs(job.src_spec, job.dst_spec):
                slot[:] = page

    def _compute(self, request, count):
        end = request.num_computed_tokens
        tables = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        for group, table in enumerate(tables):
            if group in self._state_groups:
                self._advance_state(request, table, end - count, end)
                continue
            for number, block_id in enumerate(table[: end // self._block_tokens]):
                page = self.page(request.block_hashes[number], group)
                if number >= (end - count) // self._block_tokens:
                    self._gpu[block_id] = page
                elif block_id:  # Block 0 stands for those that a window has left behind.
                    assert np.array_equal(self._gpu[block_id], page), f"block {number} is wrong"
        return [7] if end >= request.num_tokens else []

    def _advance_state(self, request, table, start, end):
        """A step reads the state after `start` tokens, and leaves only the one after `end`."""

        def place_and_state(tokens):
            block_id = table[(tokens - 1) // self._block_tokens]
            return block_id, self.state(request.all_token_ids[:tokens])

        if start:
            block_id, state = place_and_state(start)
            assert np.array_equal(self._gpu[block_id], state), f"the state at {start} is wrong"
        block_id, state = place_and_state(end)
        self._gpu[block_id] = state

    def _pairs(self, gpu, cpu):
        buffer = np.asarray(self.manager.primary_tier.get_kv_memoryview()).view(np.uint8)
        per_chunk = self._connector.scheduler.config.blocks_per_chunk
        block_ids, chunk_ids = iter(gpu.block_ids), iter(cpu.chunk_ids)
        for size, first in zip(gpu.group_sizes, gpu.block_indices, strict=True):
            for number in range(first, first + size):
                if number == first or number % per_chunk == 0:
                    row = buffer[next(chunk_ids)].reshape(-1, self._page_bytes)
                yield self._gpu[next(block_ids)], row[number % per_chunk]
