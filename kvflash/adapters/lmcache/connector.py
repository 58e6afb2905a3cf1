"""The connector that vLLM loads: LMCache's own, with the identity of the KV in its keys."""

import functools
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from lmcache.integration.vllm import lmcache_mp_connector as upstream
from lmcache.integration.vllm.lmcache_mp_metadata import LMCacheMPRequestTracker
from lmcache.integration.vllm.utils import mla_only
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from kvflash.adapters.backend import Harmless, Identity
from kvflash.adapters.backend.attributes import missing_attributes
from kvflash.adapters.backend.settings import engine_errors, parse_namespace
from kvflash.adapters.digests import digests_of
from kvflash.adapters.lmcache import salts
from kvflash.adapters.lmcache.pace import GPU_HINT
from kvflash.adapters.lmcache.request import REQUEST_HINT
from kvflash.adapters.vllm.gpu import Gpu
from kvflash.adapters.vllm.identity import EngineIdentity
from kvflash.adapters.vllm.lora import LoraVersion
from kvflash.adapters.wishes import Wishes
from kvflash.core.versions import require
from kvflash.volume.options import refuse_unknown

# These say where LMCache's server is and when KV goes to it. All others go into the keys.
_SETTINGS = Harmless(
    """
    lmcache.mp.host lmcache.mp.port lmcache.mp.server_urls lmcache.mp.*timeout
    lmcache.mp.heartbeat_interval lmcache.mp.autostart* lmcache.mp.nonblocking_lookup_status
    lmcache.mp.eager_prefetch lmcache.mp.lazy_offload* lmcache.mp.save_decode_cache
    lmcache.mp.isolated_ipc
    """
)
_VARIABLES = Harmless(
    """
    LMCACHE_LOG_* LMCACHE_*USAGE* LMCACHE_DISABLE_BANNER LMCACHE_REQUEST_TELEMETRY_*
    LMCACHE_*_HOST LMCACHE_*API_KEY* LMCACHE_COORDINATOR_*
    """
)
_DIGESTS_INTERVAL_S = 60.0
# Without any of these, LMCache would ignore the identity.
_NEEDED: dict[type, str] = {
    LMCacheMPRequestTracker: "cache_salt max_offload_tokens request_configs lookup_started_at",
    upstream.LMCacheMPConnector: (
        "on_new_request _get_or_create_request_tracker _cleanup_request_tracker"
    ),
}


@dataclass
class _Origin:
    """What a request's KV depends on, beside its tokens and the engine."""

    client_salt: str
    adapter: LoraVersion | None
    has_embeddings: bool
    """LMCache takes a prompt's embeddings for tokens that are all 0."""
    tracker: LMCacheMPRequestTracker | None = None
    """The last tracker that got the salt. LMCache makes a new one after a preemption."""


class LMCacheMPConnector(upstream.LMCacheMPConnector):
    """vLLM makes one for the scheduler and one in each worker. A worker's acts as LMCache's own.

    It must keep its parent's name: under any other, vLLM takes it for a connector between prefill
    and decode servers, and lets clients pass token ids in place of the chat template.

    A request keeps its salt from its lookup on, since LMCache finds its locks by that. If the
    weights or its LoRA adapter change meanwhile, it loads and stores no more.
    """

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        require("lmcache", missing_attributes(_NEEDED))
        extra = vllm_config.kv_transfer_config.kv_connector_extra_config
        namespace = _parse_namespace(extra)
        super().__init__(vllm_config, role, kv_cache_config)
        if role is not KVConnectorRole.SCHEDULER:
            return
        self._is_multi_server = self.scheduler_adapter.parallel_strategy.n_servers > 1
        self._layout = _describe_layout(
            vllm_config, kv_cache_config, namespace, self._is_multi_server
        )
        self._origins: dict[str, _Origin] = {}
        self._gpu = Gpu(vllm_config)
        self._digests_due: float
        self._identity = EngineIdentity.of(vllm_config, namespace)
        self._identity.listeners.append(self._on_identity_change)
        self._on_identity_change()

    def on_new_request(self, request: Request) -> None:
        client_salt = request.cache_salt or ""  # Read first, since `admit` may replace it.
        adapter = self._identity.adapters.admit(request)
        has_embeddings = request.prompt_embeds is not None
        self._origins[request.request_id] = _Origin(client_salt, adapter, has_embeddings)
        self._gpu.note_request(request)
        if self._identity.facts is not None:  # Else the lookup starts after the weights' check.
            super().on_new_request(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        if tokens and not self._is_current(request.request_id, LoraVersion.is_current):
            return 0, False  # LMCache unlocks what it found, once it sees that none is loaded.
        return tokens, is_async

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        self._gpu.note_step(scheduler_output.total_num_scheduled_tokens)
        check_once = functools.cache(LoraVersion.is_current)  # It looks at the adapter's files.
        for request_id in scheduler_output.num_scheduled_tokens:
            if not self._is_current(request_id, check_once):
                self.request_trackers[request_id].max_offload_tokens = 0
        step = super().build_connector_meta(scheduler_output)
        for each in step.requests:
            # With lazy offloading, a store may have waited while other weights refilled its blocks.
            # LMCache expects it to end, so it goes ahead under a salt that nothing asks for.
            if each.direction == "STORE" and not self._matches_weights(each.cache_salt):
                unused = salts.engine_part(uuid.uuid4().hex)
                each.cache_salt = unused + each.cache_salt[len(unused) :]
        return step

    def reset_cache(self) -> Any:
        if self.role is KVConnectorRole.SCHEDULER:
            self._identity.recheck_weights()
        return super().reset_cache()

    def _get_or_create_request_tracker(self, request: Request) -> LMCacheMPRequestTracker:
        tracker = super()._get_or_create_request_tracker(request)
        if (origin := self._origins[request.request_id]).tracker is not tracker:
            version = origin.adapter.salt if origin.adapter else None
            tracker.cache_salt = salts.make(self._engine_part, version, origin.client_salt)
            origin.tracker = tracker
            hint = self._describe_gpu(request.request_id)
            wishes, digests = Wishes.of(request.kv_transfer_params), None
            if not wishes.store:  # LMCache writes whatever reaches its L1 on to flash.
                tracker.max_offload_tokens = 0
            chunk_tokens = self.scheduler_adapter.lmcache_tokens_per_chunk
            # A shorter prompt has no lookup, which is what carries them.
            if request.num_prompt_tokens > chunk_tokens and time.monotonic() >= self._digests_due:
                digests, self._digests_due = self._digests, time.monotonic() + _DIGESTS_INTERVAL_S
            hints = {GPU_HINT: hint, REQUEST_HINT: [chunk_tokens, wishes.keep_s, digests]}
            tracker.request_configs = (tracker.request_configs or {}) | hints
        return tracker

    def _describe_gpu(self, request_id: str) -> list[float] | None:
        if not (token_s := self._gpu.cost.unit_s):
            return None
        loading = {name for name, each in self.request_trackers.items() if each.lookup_started_at}
        waiting_tokens = self._gpu.waiting_tokens(but_for={request_id, *loading})
        return [self.scheduler_adapter.lmcache_tokens_per_chunk * token_s, waiting_tokens * token_s]

    def _cleanup_request_tracker(self, request_id: str) -> None:
        super()._cleanup_request_tracker(request_id)
        self._origins.pop(request_id, None)
        self._gpu.forget(request_id)

    def _on_identity_change(self) -> None:
        facts = [self._identity.facts, self._layout]
        self._engine_part = salts.engine_part(facts, self._is_multi_server)
        self._digests_due = 0.0
        self._digests = digests_of({"vllm": self._identity.facts, "lmcache": self._layout})

    def _matches_weights(self, salt: str) -> bool:
        return self._identity.facts is not None and salt.startswith(self._engine_part)

    def _is_current(self, request_id: str, check: Callable[[LoraVersion], bool]) -> bool:
        """Whether the request's salt describes the KV that the engine computes for it now."""
        origin = self._origins[request_id]
        return (
            self._matches_weights(self.request_trackers[request_id].cache_salt)
            and not origin.has_embeddings
            and (origin.adapter is None or check(origin.adapter))
        )


@engine_errors()
def _parse_namespace(extra: dict[str, Any]) -> str:
    try:
        refuse_unknown((name for name in extra if not name.startswith("lmcache.")), ["namespace"])
    except TypeError as error:
        raise TypeError(f"{error}. A store's options go in adapter_params") from None
    return parse_namespace(extra)


def _describe_layout(
    config: VllmConfig, cache: KVCacheConfig, namespace: str, is_multi_server: bool
) -> dict[str, object]:
    """What decides the bytes of an object, and is in neither LMCache's key nor the identity."""
    identity, parallel = Identity(namespace), config.parallel_config
    extra = config.kv_transfer_config.kv_connector_extra_config
    return {
        "release": metadata.version("lmcache").split(".")[:3],
        "settings": identity.settings(extra, _SETTINGS),  # They include `namespace`.
        "variables": identity.variables(("LMCACHE_",), _VARIABLES),
        # LMCache's key has only their product. MLA's KV is the same on all tensor-parallel ranks.
        "parallel": [
            None if mla_only(config.model_config) else parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            parallel.prefill_context_parallel_size,
            parallel.decode_context_parallel_size,
        ],
        # Their order decides which ranks each one holds.
        "servers": extra["lmcache.mp.server_urls"] if is_multi_server else None,
        "groups": [group.layer_names for group in cache.kv_cache_groups],
        "run": identity.seal(),
    }
