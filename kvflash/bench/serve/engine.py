"""vLLM's own scheduler, connector and tiering manager, with no GPU and no model behind them."""

import abc
import itertools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVTransferConfig,
    ModelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.interfaces import SupportsLoRA
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.executor import UniProcExecutor
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

HEAD_SIZE = 64
_ARCHITECTURE = "WeightlessForCausalLM"


class Weightless(torch.nn.Module, SupportsLoRA):
    """What vLLM inspects to accept a model. Importing one of its own takes many seconds."""

    def __init__(self, vllm_config: Any) -> None: ...
    def embed_input_ids(self, input_ids: Any) -> None: ...
    def forward(self, input_ids: Any, positions: Any) -> None: ...
    def compute_logits(self, hidden_states: Any) -> None: ...


ModelRegistry.register_model(_ARCHITECTURE, Weightless)


def make_model(folder: Path, kv_heads: int, max_tokens: int) -> str:
    folder.mkdir(exist_ok=True)
    config = {
        "architectures": [_ARCHITECTURE],
        "model_type": "llama",
        "max_position_embeddings": max_tokens,
        "num_key_value_heads": kv_heads,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file({"weight": torch.zeros(4)}, folder / "model.safetensors")
    return str(folder)


def configure(
    model: ModelConfig,
    transfer: Mapping[str, Any],
    block_tokens: int,
    step_tokens: int,
    max_requests: int,
    **parts: Any,
) -> VllmConfig:
    """`transfer` is the value of `--kv-transfer-config`, and `parts` are more of the result's."""
    config = VllmConfig(
        model_config=model,
        device_config=DeviceConfig("cpu"),
        cache_config=CacheConfig(block_size=block_tokens, enable_prefix_caching=True),
        scheduler_config=SchedulerConfig(
            max_model_len=model.max_model_len,
            is_encoder_decoder=False,
            max_num_batched_tokens=step_tokens,
            max_num_seqs=max_requests,
            async_scheduling=False,
        ),
        kv_transfer_config=KVTransferConfig(**transfer),
        **parts,
    )
    config.cache_config.kv_cache_layout = "LBHNC"
    config.scheduler_config.disable_hybrid_kv_cache_manager = False  # As on a GPU.
    return config


def plan_cache(config: VllmConfig, layers: Mapping[str, Any], gpu_bytes: int) -> Any:
    """The plan of one worker's cache."""
    groups = kv_cache_planning.get_global_kv_cache_groups(config, [layers])
    if hasattr(kv_cache_planning, "plan_kv_cache"):  # From vLLM 0.36.
        count = config.parallel_config.world_size
        plan, _ = kv_cache_planning.plan_kv_cache(
            config, [layers] * count, [gpu_bytes] * count, groups
        )
    else:
        (plan,) = kv_cache_planning.get_kv_cache_configs(config, [layers], [gpu_bytes], groups)
    config.cache_config.num_gpu_blocks = plan.num_blocks
    return plan


class Worker:
    """What vLLM's executor calls."""

    def __init__(self, config: VllmConfig) -> None:
        self.vllm_config, self.model = config, torch.nn.Module()
        self.model.weight = torch.nn.Parameter(torch.zeros(4), requires_grad=False)

    def get_model(self) -> torch.nn.Module:
        return self.model

    def get_draft_model(self) -> None: ...
    def get_kv_connector_handshake_metadata(self) -> None: ...


class _Executor(UniProcExecutor):
    def _init_executor(self) -> None:
        """It starts no worker, and is given one."""


class Engine(abc.ABC):
    """A subclass stands in for the GPU: it computes, and moves pages to and from the buffer."""

    def __init__(self, config: VllmConfig, plan: Any, worker: Worker) -> None:
        self.config, self.worker = config, worker
        self.executor = self._make_executor()
        self.executor.driver_worker = worker
        block_tokens = config.cache_config.block_size
        self.scheduler = Scheduler(
            config, plan, StructuredOutputManager(config), block_tokens, collect_stats=True
        )
        self.executor.get_kv_connector_handshake_metadata()  # As vLLM's engine core does next.
        self.cached_tokens: dict[str, int] = {}
        """By the id of each request that has been scheduled."""
        hash_function = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
        kv_cache_utils.init_none_hash(hash_function)
        self._hasher = kv_cache_utils.get_request_block_hasher(block_tokens, hash_function)
        self._ids = map(str, itertools.count())

    @property
    def connector(self) -> Any:
        return self.scheduler.connector

    def buffer(self) -> np.ndarray:
        """A row of bytes for each chunk. vLLM cannot shut down while this view exists."""
        rows = self.connector.scheduler.manager.primary_tier.get_kv_memoryview()
        return np.asarray(rows).view(np.uint8)

    def request(self, tokens: list[int], params: Any = None, **arguments: Any) -> Request:
        """A request for one token. `params` are its `kv_transfer_params`."""
        extra = params and {"kv_transfer_params": params}
        sampling = SamplingParams(max_tokens=1, extra_args=extra)
        return Request(
            next(self._ids), tokens, sampling, None, block_hasher=self._hasher, **arguments
        )

    def step(self) -> list[Any]:
        """Gives vLLM's outputs for its clients."""
        scheduled = self.scheduler.schedule()
        counts, jobs = scheduled.num_scheduled_tokens, self._jobs_of(scheduled)
        for new in scheduled.scheduled_new_reqs:
            self.cached_tokens.setdefault(new.req_id, new.num_computed_tokens)
        urgent = jobs.store_jobs.keys() & (jobs.jobs_to_flush or ())  # The step reuses their pages.
        self._copy_out(jobs.store_jobs[number] for number in urgent)
        requests = list(map(self.scheduler.requests.get, counts))
        self._compute(dict(zip(requests, counts.values(), strict=True)))
        self._copy_out(job for number, job in jobs.store_jobs.items() if number not in urgent)
        self._copy_in(jobs.load_jobs.values())
        workers = self.config.parallel_config.world_size
        done = dict.fromkeys([*jobs.store_jobs, *jobs.load_jobs], workers)
        output = ModelRunnerOutput(
            req_ids=list(counts),
            sampled_token_ids=[[7] * (r.num_computed_tokens >= r.num_tokens) for r in requests],
            kv_connector_output=KVConnectorOutput(
                finished_recving={job.req_id for job in jobs.load_jobs.values()},
                kv_connector_worker_meta=self._report_of(done),
            ),
        )
        return list(self.scheduler.update_from_output(scheduled, output).values())

    def _make_executor(self) -> UniProcExecutor:
        self.config.parallel_config.distributed_executor_backend = _Executor
        return _Executor(self.config)

    def _jobs_of(self, scheduled: Any) -> Any:
        return scheduled.kv_connector_metadata

    def _report_of(self, done: dict[int, int]) -> Any:
        return OffloadingWorkerMetadata(done)

    @abc.abstractmethod
    def _compute(self, new_tokens: dict[Request, int]) -> None:
        """Each request already counts its new tokens as computed."""

    @abc.abstractmethod
    def _copy_out(self, jobs: Iterable[Any]) -> None: ...
    @abc.abstractmethod
    def _copy_in(self, jobs: Iterable[Any]) -> None: ...
