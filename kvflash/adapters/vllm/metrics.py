"""The store's metrics, sent through vLLM to the process that serves them."""

import math

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import (
    OffloadingConnectorStats,
)
from vllm.v1.kv_offload.base import (
    OffloadingCounterMetadata,
    OffloadingGaugeMetadata,
    OffloadingMetricMetadata,
)

from kvflash.adapters.backend import Backend
from kvflash.adapters.prometheus import METRICS, changes
from kvflash.core.stats import Stats

# vLLM clears only names with this prefix from the registry before it registers them anew.
_PREFIX = "vllm:"


def define_metrics() -> dict[str, OffloadingMetricMetadata]:
    kinds = {True: OffloadingCounterMetadata, False: OffloadingGaugeMetadata}
    return {
        _PREFIX + metric.name: kinds[metric.is_counter](metric.help, labelnames=("store",))
        for metric in METRICS
    }


class Metrics:
    """Only vLLM's threads may call, one at a time."""

    def __init__(self, backend: Backend, store_name: str) -> None:
        self._backend = backend
        self._labels = (store_name,)
        self._sent: Stats | None = None

    def take(self) -> OffloadingConnectorStats | None:
        """What has changed. vLLM asks after each step, and logs all that it gets."""
        before, now = self._sent, self._backend.recent_stats()
        self._sent = now
        if now == before:
            return None
        report = OffloadingConnectorStats()
        for metric, value in changes(before, now):
            same = before and getattr(before, metric.field) == getattr(now, metric.field)
            if not same and not math.isnan(value):
                record = report.increase_counter if metric.is_counter else report.set_gauge
                record(_PREFIX + metric.name, value, self._labels)
        return report
