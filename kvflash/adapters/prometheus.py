"""A store's stats as Prometheus metrics."""

import collections
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, Self

from kvflash.core.errors import naming_extra
from kvflash.core.labels import LabelUsage
from kvflash.core.stats import Stats

with naming_extra("prometheus", "prometheus_client"):
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge

__all__ = ["Exporter"]

logger = logging.getLogger("kvflash")

_INTERVAL_S = 1.0
_MOST_LABEL_VALUES = 100
_MOST_MULTIPROCESS_LABEL_VALUES = 1000
_USAGE_CPU_SHARE = 0.005  # Listing a million sets of labels takes seconds.


class Metric(NamedTuple):
    name: str
    field: str
    """Of `Stats`, of `LabelUsage`, or of a model's `totals`."""
    help: str

    @property
    def is_counter(self) -> bool:
        return self.name.endswith("_total")


METRICS = tuple(
    Metric(f"kvflash_{name}", field, text)
    for name, field, text in [
        ("capacity_bytes", "capacity_bytes", "The most bytes on disk"),
        ("blocks", "blocks", "Blocks present"),
        ("stored_bytes", "stored_bytes", "Bytes of the blocks on flash or staged"),
        ("compression_ratio", "compression_ratio", "Bytes of those blocks as put, over as stored"),
        ("staged_bytes", "staged_bytes", "Bytes that wait to be written"),
        ("ram_bytes", "ram_bytes", "Bytes in the RAM tier"),
        ("pinned_bytes", "pinned_bytes", "Bytes that are kept from eviction"),
        ("ram_hits_total", "ram_hits", "Blocks read from the RAM tier"),
        ("flash_hits_total", "flash_hits", "Blocks read from flash or staging"),
        ("misses_total", "misses", "Blocks that a read did not find"),
        ("stored_blocks_total", "stored_blocks", "New blocks that were stored"),
        ("duplicate_blocks_total", "duplicate_blocks", "Blocks that were put but there already"),
        ("dropped_blocks_total", "dropped_blocks", "Blocks that were put but found no place"),
        ("evicted_blocks_total", "evicted_blocks", "Blocks evicted from flash"),
        ("expired_blocks_total", "expired_blocks", "Blocks that outlived the retention"),
        ("eviction_age_seconds", "eviction_age_s", "How long the last evicted blocks lay unused"),
        ("read_bytes_total", "read_bytes", "Bytes of hits that came from the drives"),
        ("written_bytes_total", "written_bytes", "Bytes of new blocks that reached the drives"),
        ("moved_bytes_total", "moved_bytes", "Bytes written again by compaction"),
        ("write_amplification_ratio", "write_amplification", "All bytes written over new ones"),
        ("corrupt_blocks_total", "corrupt_blocks", "Blocks that failed their check"),
        ("read_errors_total", "read_errors", "Blocks lost to read errors"),
        ("write_errors_total", "write_errors", "Blocks lost to write errors"),
        ("drives", "drives", "Drives of the store"),
        ("failed_drives", "failed_drives", "Drives that are missing or out of service"),
    ]
)
TOKEN_METRICS = (
    Metric("kvflash_prompt_tokens_total", "prompt_tokens", "Prompt tokens that a model was given"),
    Metric("kvflash_cached_tokens_total", "cached_tokens", "Prompt tokens that it read back"),
)
USAGE_METRICS = (
    Metric("kvflash_label_blocks", "blocks", "Blocks that have this value of a label"),
    Metric("kvflash_label_stored_bytes", "stored_bytes", "Bytes of the blocks that have it"),
)


def changes(before: Stats | None, now: Stats) -> Iterator[tuple[Metric, float]]:
    """What to add to each counter, and what to set each gauge to."""
    for metric in METRICS:
        value = getattr(now, metric.field)
        if metric.is_counter and before and value >= (earlier := getattr(before, metric.field)):
            value -= earlier  # A counter that fell belongs to a store that was opened again.
        yield metric, math.nan if value is None else value


class _HasStats(Protocol):
    def stats(self) -> Stats: ...


class Exporter:
    """Copies a store's stats to a registry once a second, with the label `store=name`.

    It uses plain counters and gauges, so it works in `prometheus_client`'s multiprocess mode too.
    With a `CachedModel` as `model`, it also counts the prompt tokens asked for and found.
    """

    def __init__(
        self,
        store: _HasStats,
        name: str = "kvflash",
        registry: CollectorRegistry = REGISTRY,
        model: Any = None,
    ) -> None:
        if model is not None and not hasattr(model, "totals"):
            raise TypeError(f"model must be a CachedModel, not {type(model).__name__}")
        self._store = store
        self._model = model
        self._counted = {} if model is None else dict.fromkeys(TOKEN_METRICS, 0)
        families = _families(registry)
        self._series = {
            metric: families[metric].labels(name) for metric in (*METRICS, *self._counted)
        }
        usage = _UsageSeries([families[metric] for metric in USAGE_METRICS], name)
        with _registering:  # An earlier exporter's series would otherwise stay for good.
            self._usage = _usage_series.setdefault(registry, {}).setdefault(name, usage)
        self._usage_due = 0.0
        self._publish(None)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvflash-metrics", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Updates the metrics one last time. They keep those values."""
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(_INTERVAL_S)
            try:
                self._publish(self.stats)
                if time.monotonic() >= self._usage_due:
                    self._publish_usage()
            except Exception as error:  # A cluster's node is unreachable, or its client is closed.
                logger.debug("kvflash: no stats: %s", error)

    def _publish(self, before: Stats | None) -> None:
        totals = self._model.totals if self._counted else None
        for metric, counted in self._counted.items():
            self._counted[metric] = getattr(totals, metric.field)
            self._series[metric].inc(self._counted[metric] - counted)
        self.stats: Stats = self._store.stats()
        for metric, value in changes(before, self.stats):
            series = self._series[metric]
            (series.inc if metric.is_counter else series.set)(value)

    def _publish_usage(self) -> None:
        began_s = time.thread_time()
        self._usage.publish(getattr(self._store, "usage", list)())
        self._usage_due = time.monotonic() + (time.thread_time() - began_s) / _USAGE_CPU_SHARE


class _UsageSeries:
    """The blocks and bytes of the label values that take the most space."""

    def __init__(self, families: list[Any], store: str) -> None:
        self._families = families
        self._store = store
        self._published: set[tuple[str, str]] = set()
        self._can_remove = "PROMETHEUS_MULTIPROC_DIR" not in os.environ

    def publish(self, usage: list[LabelUsage]) -> None:
        blocks, nbytes = (collections.Counter[tuple[str, str]]() for _ in range(2))
        for row in usage:
            for pair in row.labels.items():
                blocks[pair] += row.blocks
                nbytes[pair] += row.stored_bytes
        largest = {
            (_utf8(name), _utf8(value)): (blocks[name, value], total)
            for (name, value), total in nbytes.most_common(_MOST_LABEL_VALUES)
        }
        for pair in self._published - largest.keys():
            self._set(pair, (0, 0))
            if self._can_remove:
                self._published.remove(pair)
                for family in self._families:
                    family.remove(self._store, *pair)
        for pair, values in largest.items():
            if pair in self._published or len(self._published) < _MOST_MULTIPROCESS_LABEL_VALUES:
                self._published.add(pair)
                self._set(pair, values)

    def _set(self, pair: tuple[str, str], values: tuple[int, int]) -> None:
        for family, value in zip(self._families, values, strict=True):
            family.labels(self._store, *pair).set(value)


def _utf8(text: str) -> str:
    """One lone surrogate would fail the whole scrape."""
    return text.encode("utf-8", "backslashreplace").decode()


_registered: weakref.WeakKeyDictionary[CollectorRegistry, dict[Metric, Any]]
_registered = weakref.WeakKeyDictionary()
_usage_series: weakref.WeakKeyDictionary[CollectorRegistry, dict[str, _UsageSeries]]
_usage_series = weakref.WeakKeyDictionary()
_registering = threading.Lock()


def _families(registry: CollectorRegistry) -> dict[Metric, Any]:
    """A registry accepts each name once, so all stores in it share the metric families."""

    def family(metric: Metric) -> Counter | Gauge:
        if metric.is_counter:
            return Counter(metric.name, metric.help, ["store"], registry=registry)
        mode: Any = "livemostrecent"
        labels = ["store", "label", "value"] if metric in USAGE_METRICS else ["store"]
        return Gauge(metric.name, metric.help, labels, registry=registry, multiprocess_mode=mode)

    with _registering:
        if registry not in _registered:
            _registered[registry] = {
                metric: family(metric) for metric in METRICS + TOKEN_METRICS + USAGE_METRICS
            }
        return _registered[registry]
