"""The class that vLLM loads."""

from collections.abc import Mapping
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import (
    OffloadingConnectorStats,
)
from vllm.v1.kv_offload.base import (
    Locality,
    LookupResult,
    Medium,
    OffloadingEvent,
    OffloadingMetricMetadata,
    OffloadingSpec,
    ReqContext,
    ScheduleEndContext,
)
from vllm.v1.kv_offload.tiering.backpressure import BackpressureDetector
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager, TransferJob

from kvflash.adapters.backend import Writer
from kvflash.adapters.versions import warn_if_untested
from kvflash.adapters.vllm import identity, opening
from kvflash.adapters.vllm.events import KvEventPublisher
from kvflash.adapters.vllm.lookup import Lookup
from kvflash.adapters.vllm.metrics import Metrics, define_metrics
from kvflash.adapters.vllm.request import Request
from kvflash.adapters.vllm.transfers import Transfers


class KVFlashTier(SecondaryTierManager):
    """A secondary tier of `TieringOffloadingSpec`. docs/vllm.md has its options.

    vLLM makes it in the scheduler's process, and never calls it from two threads at once. After
    start-up only `drain_jobs` and `shutdown` wait, and errors become misses and failed jobs.
    """

    medium = Medium.STORAGE

    def __init__(
        self,
        offloading_spec: OffloadingSpec,
        primary_kv_view: memoryview,
        tier_type: str,
        backpressure_detector: BackpressureDetector | None = None,
        **options: Any,
    ) -> None:
        warn_if_untested("vllm")
        config, access_mode = offloading_spec.config, options.get("access_mode")
        super().__init__(
            offloading_spec, primary_kv_view, tier_type, backpressure_detector, access_mode
        )
        engine = identity.find_engine_config()
        settings, smaller_bytes = opening.parse_settings(options, config, engine)
        min_tokens = opening.parse_count(options, "min_tokens", 0)
        opening.warn_if_states_are_skipped(config, engine)
        store_options = settings.options
        self.locality = _parse_locality(options, "LOCAL" if store_options else "REMOTE")
        chunk_bytes, model = self.block_size_bytes, identity.describe_model(config, engine)
        self._scope, earlier, narrow = opening.make_scopes(
            config, chunk_bytes, settings.namespace, model
        )
        self._backend = backend = opening.open_backend(settings, smaller_bytes, chunk_bytes)
        adoption = backend.adopt(self._scope, earlier, narrow)
        self._lookup = Lookup(backend.jobs, adoption, config, len(primary_kv_view), min_tokens)
        self._publisher = KvEventPublisher(
            backend, adoption, offloading_spec.kv_events_config, self.locality
        )
        deadline_s = store_options.deadline_s if store_options else None
        self._transfers = Transfers(
            backend,
            adoption,
            Writer(backend.store, "vllm", settings.labels),
            identity.name_model(config, engine),
            self._publisher,
            primary_kv_view,
            deadline_s,
        )
        self._metrics = Metrics(
            backend, str(store_options.paths[0] if store_options else settings.cluster)
        )
        self._requests: dict[str, Request] = {}

    def lookup(self, key: bytes, req_context: ReqContext) -> LookupResult:
        return self._lookup.find(key, self._request(req_context))

    def submit_load(self, job_metadata: TransferJob) -> None:
        self._transfers.submit_load(job_metadata, self._request(job_metadata.req_context))

    def submit_store(self, job_metadata: TransferJob) -> None:
        self._transfers.submit_store(job_metadata, self._request(job_metadata.req_context))

    def get_finished_jobs(self) -> list[JobResult]:
        return self._transfers.take_results()

    def on_schedule_end(self, context: ScheduleEndContext) -> None:
        self._lookup.end_step()
        for req_id in context.preempted_req_ids:  # It has to load its prefix again.
            self._requests.pop(req_id, None)

    def on_request_finished(self, req_context: ReqContext) -> None:
        request = self._request(req_context)
        del self._requests[req_context.req_id]
        if not request.has_jobs:  # Or flash would evict the prefixes that the GPU serves first.
            self._transfers.submit_touch(request)

    def has_pending_work(self) -> bool:
        return self._publisher.has_events() or self._lookup.has_leases()

    def take_events(self) -> list[OffloadingEvent]:
        return self._publisher.take()

    def drain_jobs(self) -> None:
        self._transfers.drain()
        self._requests.clear()  # vLLM is about to empty its buffer, so each starts over.

    def shutdown(self) -> None:
        self._lookup.end_step()
        self._backend.close()
        self._transfers.close()

    @classmethod
    def build_metric_definitions(
        cls, extra_config: dict[str, Any]
    ) -> dict[str, OffloadingMetricMetadata]:
        return define_metrics()

    def get_stats(self) -> OffloadingConnectorStats | None:
        return self._metrics.take()

    def _request(self, context: ReqContext) -> Request:
        request = self._requests.get(context.req_id)
        if request is None or request.context is not context:
            request = self._requests[context.req_id] = Request(context, self._scope)
        return request


def _parse_locality(options: Mapping[str, Any], default: str) -> Locality:
    given = options.get("locality", default)
    if given not in ("LOCAL", "REMOTE"):
        raise ValueError(f'kvflash: locality must be "LOCAL" or "REMOTE", not {given!r}')
    return Locality(given)
