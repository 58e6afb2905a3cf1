"""A store's stats as Prometheus metrics."""

import collections
import logging
import math
import operator
import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol, Self

from kvflash.core.errors import naming_extra
from kvflash.core.stats import CURVE_MULTIPLES, HISTOGRAM_BOUNDS_S, Stats, increase, merge
from kvflash.core.stats import Histogram as Buckets

with naming_extra("prometheus", "prometheus_client"):
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram

__all__ = ["Exporter"]

logger = logging.getLogger("kvflash")

_INTERVAL_S = 1.0
_MAX_LABEL_VALUES = 100
_MAX_MULTIPROCESS_LABEL_VALUES = 1000
# Listing a million sets of labels takes seconds, so `usage` gets only this share of a core.
_USAGE_CPU_SHARE = 0.005


class Metric(NamedTuple):
    name: str
    field: str
    """A field of `Stats`, `DriveStats`, `LabelUsage` or `model.totals`, or a histogram's key."""
    help: str
    labels: tuple[str, ...] = ("store",)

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
        ("looked_up_blocks_total", "looked_up_blocks", "Blocks that were looked up"),
        ("found_blocks_total", "found_blocks", "Blocks that a lookup found"),
        ("loaded_tokens_total", "loaded_tokens", "Tokens whose KV an engine has read back"),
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
        ("write_budget_bytes", "write_budget_bytes", "The most bytes to write in a day"),
        ("write_budget_left_bytes", "write_budget_left_bytes", "Bytes that may be written now"),
        ("corrupt_blocks_total", "corrupt_blocks", "Blocks that failed their check"),
        ("read_errors_total", "read_errors", "Blocks lost to read errors"),
        ("write_errors_total", "write_errors", "Blocks lost to write errors"),
        ("drives", "drives", "Drives of the store"),
        ("failed_drives", "failed_drives", "Drives that are missing or out of service"),
    ]
)
DRIVE_METRICS = tuple(
    Metric(f"kvflash_drive_{name}", field, text, ("store", "drive"))
    for name, field, text in [
        ("failed", "failed", "1 if the drive is missing or out of service"),
        ("capacity_bytes", "capacity_bytes", "The drive's share of the capacity"),
        ("used_bytes", "used_bytes", "Bytes of its segments that are not free"),
        ("read_bytes_total", "read_bytes", "All bytes read from it"),
        ("written_bytes_total", "written_bytes", "All bytes written to it"),
        ("reads_total", "reads", "Read requests that it has served"),
        ("read_seconds_total", "read_s", "The time that those took"),
        ("errors_total", "errors", "Requests that it has failed"),
    ]
)
CAUSE_METRICS = tuple(
    Metric(f"kvflash_{field}_total", field, text, ("store", "cause"))
    for field, text in [
        ("miss_causes", "Blocks that a lookup did not find, by cause"),
        ("drop_causes", "Blocks that were not stored, by cause"),
    ]
)
CURVE_METRIC = Metric(
    "kvflash_hit_curve_ratio",
    "hit_curve",
    "The hit ratio with this multiple of the capacity",
    ("store", "multiple"),
)
STATS_METRICS = (*METRICS, *DRIVE_METRICS, *CAUSE_METRICS, CURVE_METRIC)
"""All that `readings` gives."""
HISTOGRAM_METRICS = (
    Metric("kvflash_lookup_duration_seconds", "lookup", "How long each lookup took"),
    Metric("kvflash_read_duration_seconds", "read", "How long each get took"),
    Metric("kvflash_write_duration_seconds", "write", "How long each put took"),
    Metric("kvflash_flush_duration_seconds", "flush", "How long each flush took"),
    Metric("kvflash_hit_age_seconds", "hit_age", "How long each block lay unused before its hit"),
)
TOKEN_METRICS = (
    Metric("kvflash_prompt_tokens_total", "prompt_tokens", "Prompt tokens that a model was given"),
    Metric("kvflash_cached_tokens_total", "cached_tokens", "Prompt tokens that it read back"),
)
USAGE_METRICS = tuple(
    Metric(f"kvflash_label_{field}", field, text, ("store", "label", "value"))
    for field, text in [
        ("blocks", "Blocks that have this value of a label"),
        ("stored_bytes", "Bytes of the blocks that have it"),
    ]
)
LOOKUP_METRICS = tuple(
    Metric(f"kvflash_label_{field}", field, text, ("store", "label", "value"))
    for field, text in [
        ("found_blocks", "Blocks that lookups found under this value of a label"),
        ("looked_up_blocks", "Blocks that were looked up under it"),
    ]
)


def readings(stats: Stats | None) -> dict[tuple[Metric, tuple[str, ...]], float]:
    """The value of each counter and gauge, by its metric and its labels after `store`."""
    if stats is None:
        return {}
    rows: list[tuple[tuple[Metric, ...], tuple[str, ...], Any]] = [(METRICS, (), vars(stats))]
    rows += [(DRIVE_METRICS, (utf8(drive["path"]),), drive) for drive in stats.drive_stats]
    for metric in CAUSE_METRICS:
        counts = getattr(stats, metric.field)
        rows += [((metric,), (cause,), {metric.field: n}) for cause, n in counts.items()]
    for multiple, point in zip(CURVE_MULTIPLES, stats.hit_curve, strict=False):
        rows.append(((CURVE_METRIC,), (str(multiple),), {"hit_curve": point["hit_ratio"]}))
    return {
        (metric, labels): math.nan if row[metric.field] is None else float(row[metric.field])
        for metrics, labels, row in rows
        for metric in metrics
    }


def changes(before: Stats | None, now: Stats) -> Iterator[tuple[Metric, tuple[str, ...], float]]:
    """What to add to each counter, and what to set each gauge to."""
    counters = [metric.field for metric in METRICS + CAUSE_METRICS if metric.is_counter]
    rise = merge(now, vars(before) if before else {}, [*counters, "drive_stats"], increase)
    return ((*series, value) for series, value in readings(rise).items())


def observations(before: Stats | None, now: Stats) -> Iterator[tuple[Metric, Buckets]]:
    """What to add to each histogram."""
    for metric in HISTOGRAM_METRICS:
        if (added := now.histograms.get(metric.field)) is None:
            continue
        if before and (earlier := before.histograms.get(metric.field)):
            counts = list(map(operator.sub, added["counts"], earlier["counts"]))
            if min(counts) >= 0:
                sum_s = max(0, added["sum_s"] - earlier["sum_s"])
                added = Buckets(bounds_s=added["bounds_s"], counts=counts, sum_s=sum_s)
        yield metric, added


class _HasStats(Protocol):
    def stats(self) -> Stats: ...


class Exporter:
    """Copies a store's stats to a registry once a second, with the label `store=name`.

    It uses no custom collector, so it works in `prometheus_client`'s multiprocess mode too.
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
        self._name = utf8(name)
        self._families, (self._usage, self._lookups) = _register(registry, self._name)
        self._drives: set[tuple[str]] = set()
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
            self._families[metric].labels(self._name).inc(self._counted[metric] - counted)
        self.stats: Stats = self._store.stats()
        self._lookups.publish(self.stats.lookups_by_labels)
        for metric, labels, value in changes(before, self.stats):
            series = self._families[metric].labels(self._name, *labels)
            (series.inc if metric.is_counter else series.set)(value)
        drives = {(utf8(drive["path"]),) for drive in self.stats.drive_stats}
        for labels in self._drives - drives:
            self._forget_drive(*labels)
        self._drives = drives
        for metric, added in observations(before, self.stats):
            series = self._families[metric].labels(self._name)
            series._sum.inc(added["sum_s"])
            for bucket, count in zip(series._buckets, added["counts"], strict=True):
                if count:
                    bucket.inc(count)

    def _forget_drive(self, path: str) -> None:
        """Clears a drive that has left the store, so that an alert on its failure stops firing."""
        for metric in DRIVE_METRICS:
            if not metric.is_counter:
                self._families[metric].labels(self._name, path).set(0)
            if _can_remove_series():
                self._families[metric].remove(self._name, path)

    def _publish_usage(self) -> None:
        began_s = time.thread_time()
        self._usage.publish(map(vars, getattr(self._store, "usage", list)()))
        self._usage_due = time.monotonic() + (time.thread_time() - began_s) / _USAGE_CPU_SHARE


class _LabelSeries:
    """Two figures for each value of a label. Only the values with the largest second one show."""

    def __init__(self, families: dict[str, Any], store: str) -> None:
        """`families` are by the field of a row that each takes."""
        self._families = families
        self._store = store
        self._published: set[tuple[str, str]] = set()

    def publish(self, rows: Iterable[dict[str, Any]]) -> None:
        first, second = sums = [collections.Counter[tuple[str, str]]() for _ in range(2)]
        for row in rows:
            for counter, field in zip(sums, self._families, strict=True):
                for pair in row["labels"].items():
                    counter[pair] += row[field]
        largest = {
            (utf8(name), utf8(value)): (first[name, value], total)
            for (name, value), total in second.most_common(_MAX_LABEL_VALUES)
        }
        for pair in self._published - largest.keys():
            self._set(pair, (0, 0))
            if _can_remove_series():
                self._published.remove(pair)
                for family in self._families.values():
                    family.remove(self._store, *pair)
        for pair, values in largest.items():
            if pair in self._published or len(self._published) < _MAX_MULTIPROCESS_LABEL_VALUES:
                self._published.add(pair)
                self._set(pair, values)

    def _set(self, pair: tuple[str, str], values: tuple[int, int]) -> None:
        for family, value in zip(self._families.values(), values, strict=True):
            family.labels(self._store, *pair).set(value)


def _can_remove_series() -> bool:
    """In multiprocess mode, `prometheus_client` cannot, so a series is only set to 0."""
    return "PROMETHEUS_MULTIPROC_DIR" not in os.environ


def utf8(text: str) -> str:
    """Escapes what UTF-8 cannot encode, since one lone surrogate would fail the whole scrape."""
    return text.encode("utf-8", "backslashreplace").decode()


# For each registry: its metric families, and the usage series of each store's name.
_registered: weakref.WeakKeyDictionary[
    CollectorRegistry, tuple[dict[Metric, Any], dict[str, list[_LabelSeries]]]
] = weakref.WeakKeyDictionary()
_registering = threading.Lock()


def _register(
    registry: CollectorRegistry, store: str
) -> tuple[dict[Metric, Any], list[_LabelSeries]]:
    """A registry accepts each name once, so all stores in it share the metric families.

    An exporter takes over the usage series of an earlier one, or nothing would remove them.
    """

    def family(metric: Metric) -> Counter | Gauge | Histogram:
        name, _, text, labels = metric
        if metric in HISTOGRAM_METRICS:
            bounds = HISTOGRAM_BOUNDS_S[metric.field]
            return Histogram(name, text, labels, registry=registry, buckets=bounds)
        if metric.is_counter:
            return Counter(name, text, labels, registry=registry)
        return Gauge(name, text, labels, registry=registry, multiprocess_mode="livemostrecent")

    with _registering:
        if registry not in _registered:
            metrics = STATS_METRICS + HISTOGRAM_METRICS + TOKEN_METRICS
            metrics += USAGE_METRICS + LOOKUP_METRICS
            _registered[registry] = {metric: family(metric) for metric in metrics}, {}
        families, usage = _registered[registry]
        new = [
            _LabelSeries({metric.field: families[metric] for metric in pair}, store)
            for pair in (USAGE_METRICS, LOOKUP_METRICS)
        ]
        return families, usage.setdefault(store, new)
