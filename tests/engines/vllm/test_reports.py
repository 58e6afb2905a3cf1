"""What routers and Prometheus are told."""

import functools
import time
from itertools import accumulate

import msgspec
import prometheus_client
import pytest
from prometheus_client import Counter, Gauge, Histogram
from vllm.distributed.kv_events import BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from kvflash.adapters.prometheus import HISTOGRAM_METRICS, METRICS
from tests.engines.vllm.rig import CHUNK_BYTES, CHUNK_TOKENS, prompt
from tests.engines.vllm.test_tier import SMALL, damage, fill, flood

DESCRIBED = {"events": True, "extra": {"self_describing_kv_events": True}}


def flash_events(engine):
    return [e for step in engine.events for e in step if getattr(e, "medium", "") == "STORAGE"]


def routed(engine):
    """The hashes that a router believes to be on flash."""
    known = set()
    for event in flash_events(engine):
        hashes = set(event.block_hashes)
        if isinstance(event, BlockStored):
            assert known.isdisjoint(hashes)
            known |= hashes
        else:
            assert known & hashes
            known -= hashes
    return known


def hashes(engine, tokens):
    return [maybe_convert_block_hash(block_hash) for block_hash in engine.hashes(tokens)]


def test_stored_events_carry_the_prompts_tokens_in_order(start):
    engine = start(**DESCRIBED)
    engine.serve(tokens := prompt(1, 3))
    events = flash_events(engine)
    assert [token for event in events for token in event.token_ids] == tokens[:-1]
    assert [event.parent_block_hash for event in events] == [
        None,
        *(event.block_hashes[-1] for event in events[:-1]),
    ]
    assert {event.locality for event in events} == {"LOCAL"}


def test_router_knows_exactly_what_eviction_has_left(start):
    engine = start(SMALL, buffer_chunks=4, **DESCRIBED)
    flood(engine, range(40))
    chunks = {}
    for tokens in (prompt(1000 + seed, 2) for seed in range(40)):
        blocks = hashes(engine, tokens)
        half = len(blocks) // 2
        chunks.update(zip(engine.keys(tokens), (blocks[:half], blocks[half:]), strict=True))

    def on_flash():
        return {block for key in chunks if key in engine.store for block in chunks[key]}

    engine.run_until(lambda: routed(engine) == on_flash())
    assert 16 < sum(key in engine.store for key in chunks) <= 32


def test_restart_announces_hashes_and_a_load_adds_the_tokens(start):
    fill(start, prompt(1, 3), prompt(2, 2), **DESCRIBED)
    engine = start(**DESCRIBED)
    engine.settle()
    loaded, other = hashes(engine, prompt(1, 3)), hashes(engine, prompt(2, 2))
    step = len(loaded) // 3
    assert routed(engine) == {*loaded[step - 1 :: step], *other[step - 1 :: step]}
    assert engine.serve(prompt(1, 3)) == 3
    assert routed(engine) == {*loaded, *other[step - 1 :: step]}
    assert sum(len(getattr(e, "token_ids", ())) for e in flash_events(engine)) == 3 * CHUNK_TOKENS


def test_large_store_is_announced_over_several_steps(start, monkeypatch):
    fill(start, prompt(1, 10), events=True)
    monkeypatch.setattr("kvflash.adapters.vllm.events._MAX_NAMES_PER_STEP", 4)
    engine = start(events=True)
    engine.settle()
    assert list(map(len, engine.events)) == [4, 4, 2]


def test_damaged_chunk_is_announced_as_removed(start, path):
    with start(events=True) as engine:
        engine.serve(tokens := prompt(1, 1))
    damage(engine, path, tokens, 0)
    engine = start(events=True)
    assert engine.serve(tokens) == 0
    kinds = [type(event).__name__ for event in flash_events(engine)]
    assert kinds == ["BlockStored", "BlockRemoved", "BlockStored"]


def test_expired_chunks_are_announced_as_removed(start):
    engine = start({"retention": 1}, events=True)
    engine.serve(prompt(1, 2))
    assert isinstance(flash_events(engine)[0], BlockStored)
    engine.run_until(lambda: time.sleep(0.05) or not routed(engine))


def test_chunks_that_were_refused_are_not_announced_or_counted_as_written(start):
    engine = start({"write_budget": 4096}, events=True)
    engine.serve(prompt(1, 3))
    value = scrape(engine)
    assert not flash_events(engine)
    assert value("vllm:kv_offload_tiering_cascade_job_failures_total", tier="1:KVFlashTier") == 1
    assert not value("vllm:kv_offload_tiering_write_bytes_total", tier="1:KVFlashTier")


def scrape(engine):
    """Feeds the engine's reports to vLLM's own Prometheus front end."""
    registry = prometheus_client.CollectorRegistry()
    kinds = {
        kind: functools.partial(kind, registry=registry) for kind in (Counter, Gauge, Histogram)
    }
    front = engine.scheduler.connector.build_prom_metrics(
        engine.config, kinds, ["engine"], {0: ["0"]}
    )
    for report in engine.reports:
        front.observe(msgspec.msgpack.decode(msgspec.msgpack.encode(report)))
    return lambda name, **labels: registry.get_sample_value(name, {"engine": "0", **labels})


def test_metrics_reach_vllms_prometheus_front_end(start, path):
    fill(start, prompt(1, 3))
    engine = start()
    engine.serve(prompt(1, 4))
    engine.serve(prompt(2, 2))
    value, stats = scrape(engine), engine.store.stats()
    assert (stats.flash_hits, stats.stored_blocks) == (3, 3)
    for metric in METRICS:
        if metric.field != "write_amplification":  # It moves when a directory is written.
            assert value(f"vllm:{metric.name}", store=str(path)) == getattr(stats, metric.field)
    for metric in HISTOGRAM_METRICS[:3]:
        histogram, name = stats.histograms[metric.field], f"vllm:{metric.name}"
        assert value(f"{name}_sum", store=str(path)) == pytest.approx(histogram["sum_s"])
        for bound, count in zip(
            histogram["bounds_s"], accumulate(histogram["counts"]), strict=False
        ):
            assert value(f"{name}_bucket", store=str(path), le=str(bound)) == count
    assert value("vllm:kvflash_hit_age_seconds_count", store=str(path)) == 3
    assert value("vllm:kvflash_drive_failed", store=str(path), drive=str(path)) == 0
    for direction in ("read", "write"):
        name = f"vllm:kv_offload_tiering_{direction}_bytes_total"
        assert value(name, tier="1:KVFlashTier") == 3 * CHUNK_BYTES
