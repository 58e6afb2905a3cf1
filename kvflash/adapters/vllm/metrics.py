"""The store's metrics, sent through vLLM to the process that serves them."""

import math
import operator

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import (
    OffloadingConnectorStats,
)
from vllm.v1.kv_offload.base import (
    OffloadingCounterMetadata,
    OffloadingGaugeMetadata,
    OffloadingHistogramMetadata,
    OffloadingMetricMetadata,
)

from kvflash.adapters.backend import Backend
from kvflash.adapters.prometheus import (
    HISTOGRAM_METRICS,
    STATS_METRICS,
    changes,
    observations,
    readings,
)
from kvflash.core.stats import HISTOGRAM_BOUNDS_S, Histogram, Stats

# vLLM clears only names with this prefix from the registry before it registers them anew.
_PREFIX = "vllm:"


def define_metrics() -> dict[str, OffloadingMetricMetadata]:
    kinds = {True: OffloadingCounterMetadata, False: OffloadingGaugeMetadata}
    return {
        _PREFIX + metric.name: kinds[metric.is_counter](metric.help, labelnames=metric.labels)
        for metric in STATS_METRICS
    } | {
        _PREFIX + metric.name: OffloadingHistogramMetadata(
            metric.help, labelnames=metric.labels, buckets=tuple(HISTOGRAM_BOUNDS_S[metric.field])
        )
        for metric in HISTOGRAM_METRICS
    }


class Metrics:
    """Only vLLM's threads may call, one at a time."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._labels = (backend.settings.store_name,)
        self._sent: Stats | None = None

    def take(self) -> OffloadingConnectorStats | None:
        """What has changed. vLLM asks after each step, and logs all that it gets."""
        before, now = self._sent, self._backend.recent_stats()
        self._sent = now
        if now == before:
            return None
        report = OffloadingConnectorStats()
        earlier = readings(before)
        for metric, labels, value in changes(before, now):
            was = earlier.get((metric, labels))
            same = was is not None and value == (0 if metric.is_counter else was)
            if not same and not math.isnan(value):
                record = report.increase_counter if metric.is_counter else report.set_gauge
                record(_PREFIX + metric.name, value, self._labels + labels)
        for metric, added in observations(before, now):
            for value in _values_like(added):
                report.observe_histogram(_PREFIX + metric.name, value, self._labels)
        return report


def _values_like(histogram: Histogram) -> list[float]:
    """vLLM takes only single values. These have the same buckets and the same sum."""
    counts, bounds, sum_s = histogram["counts"], histogram["bounds_s"], histogram["sum_s"]
    if not any(counts):
        return []
    lows, highs = [0, *bounds], [*bounds, bounds[-1] + sum_s]
    min_sum, max_sum = (sum(map(operator.mul, counts, ends)) for ends in (lows, highs))
    share = max(1e-9, (sum_s - min_sum) / (max_sum - min_sum))
    return [
        min(high, low + share * (high - low))
        for low, high, count in zip(lows, highs, counts, strict=True)
        for _ in range(count)
    ]
