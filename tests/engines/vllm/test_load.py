"""The tier when the drive is behind: which hits it loads, and which chunks it drops."""

import pytest

from kvflash.adapters.backend.balance import Outlook
from kvflash.core.cost import Cost
from tests.engines.pacing import Fixed, Gate
from tests.engines.vllm.rig import BLOCK_TOKENS, CHUNK_BYTES, CHUNK_TOKENS, prompt
from tests.engines.vllm.test_tier import fill


def set_speeds(engine, load_s, compute_s):
    """Of a chunk. Each is so long that the time which the test takes does not count."""
    engine.tier._transfers.loads.cost = Fixed(3600 * load_s)
    engine.tier.gpu.cost = Fixed(3600 * compute_s / CHUNK_TOKENS)


@pytest.mark.parametrize(
    "queue_s, load_s, other_work_s, share",
    [(0, 9, 0, 1), (5, 5, 0, 1), (0, 20, 0, 0), (0, 20, 5, 0.25), (6, 8, 99, 1), (12, 8, 99, 0)],
)
def test_share_of_a_hit_to_load(queue_s, load_s, other_work_s, share):
    outlook = Outlook(
        queue_s, load_s, recompute_s=10, rest_s=2, other_work_s=other_work_s, drive_is_behind=True
    )
    assert outlook.share_to_load() == share


def test_queue_of_a_moment_costs_no_hit_while_the_gpu_has_other_work():
    assert Outlook(12, 8, 10, 2, other_work_s=99, drive_is_behind=False).share_to_load() == 1


def test_stalled_load_counts_as_a_long_queue(start, monkeypatch):
    fill(start, prompt(1, 2), prompt(2, 8))
    set_speeds(engine := start(), load_s=0.5, compute_s=1)
    with Gate(monkeypatch, engine.store, "submit_get_into") as gate:
        engine.add(prompt(1, 2))
        engine.run_until(gate.reached.is_set)
        loads = engine.tier._transfers.loads
        loads.cost.ended_at, loads._running = -1e6, dict.fromkeys(loads._running, (-1e6, 2))
        engine.run_until((second := engine.add(prompt(2, 8))).is_finished)
    assert engine.cached_chunks(second) == 0


def test_chunks_that_were_passed_over_and_then_evicted_are_stored_again(start):
    fill(start, tokens := prompt(1, 6))
    set_speeds(engine := start(step_tokens=CHUNK_TOKENS), load_s=2, compute_s=1)
    engine.add(tokens)
    engine.step()
    engine.store.delete(engine.keys(tokens)[3:])
    engine.settle()
    assert engine.store.match(engine.keys(tokens)) == 6


def test_requests_that_end_in_a_burst_are_all_forgotten(start, monkeypatch):
    monkeypatch.setattr("kvflash.adapters.vllm.gpu._MAX_REQUESTS_SEEN", 1)
    engine = start()
    for seed in range(40):
        engine.add([seed + 1] * 20)
    engine.settle()
    assert not engine.tier.gpu._prefilling


@pytest.mark.parametrize("load_s, loaded", [(0.9, 6), (1.1, 0)])
def test_lone_request_waits_for_the_drive_only_if_that_is_sooner(start, load_s, loaded):
    fill(start, prompt(1, 6))
    set_speeds(engine := start(), load_s, compute_s=1)
    assert engine.serve(prompt(1, 8)) == loaded
    stats = engine.store.stats()
    assert (stats.read_bytes, stats.written_bytes) == (loaded * CHUNK_BYTES, 2 * CHUNK_BYTES)


def test_slow_drive_loads_the_head_that_arrives_while_the_gpu_has_other_work(start):
    fill(start, prompt(1, 8))
    set_speeds(engine := start(), load_s=2, compute_s=1)
    hit, _ = engine.add(prompt(1, 8)), engine.add(prompt(2, 6))
    engine.settle()
    assert engine.cached_chunks(hit) == 3


def test_hit_is_computed_while_the_drive_is_busy_with_another(start, monkeypatch):
    fill(start, prompt(1, 8), prompt(2, 3))
    set_speeds(engine := start(), load_s=0.9, compute_s=1)
    with Gate(monkeypatch, engine.store, "submit_get_into"):
        first, second = engine.add(prompt(1, 8)), engine.add(prompt(2, 3))
        engine.run_until(second.is_finished)
    engine.settle()
    assert [engine.cached_chunks(first), engine.cached_chunks(second)] == [8, 0]


def test_window_is_loaded_with_its_whole_hit_or_not_at_all(start):
    fill(start, prompt(1, 8), window=CHUNK_TOKENS)
    set_speeds(engine := start(window=CHUNK_TOKENS), load_s=2, compute_s=1)
    hit, _ = engine.add(prompt(1, 8)), engine.add(prompt(2, 6))
    engine.settle()
    assert (engine.cached_chunks(hit), engine.store.stats().read_bytes) == (0, 0)


def test_both_speeds_are_learned_from_the_engines_own_work(start):
    fill(start, prompt(1, 2))
    engine = start(step_tokens=CHUNK_TOKENS)
    engine.tier.gpu.cost = Cost()
    assert engine.tier._transfers.loads.times_s() is None
    assert engine.serve(prompt(1, 6)) == 2
    assert engine.tier.gpu.cost.unit_s > 0 and engine.tier._transfers.loads.times_s()[0] > 0


def test_load_begins_while_the_batch_is_full(start, monkeypatch):
    def allow_early_loads(config):
        config.scheduler_config.max_num_inflight_kv_loads = 4

    fill(start, prompt(1, 4))
    engine = start(step_tokens=CHUNK_TOKENS, adjust=allow_early_loads)
    with Gate(monkeypatch, engine.store, "submit_get_into") as gate:
        _, hit = engine.add(prompt(2, 8)), engine.add(prompt(1, 4))
        engine.step()
        assert gate.reached.is_set()
    engine.settle()
    assert engine.cached_chunks(hit) == 4


def test_stores_leave_half_the_buffer_to_loads_and_drop_tails_first(start, monkeypatch, caplog):
    fill(start, prompt(9, 4))
    with start(buffer_chunks=16) as engine:
        with Gate(monkeypatch, engine.store, "submit_put"):
            for seed, chunks in [(1, 5), (2, 6), (3, 4), (4, 4)]:
                engine.run_until(engine.add(prompt(seed, chunks)).is_finished)
            engine.run_until((hit := engine.add(prompt(9, 4))).is_finished)
            assert engine.cached_chunks(hit) == 4
        engine.settle()
        assert [engine.store.match(engine.keys(prompt(seed, 6))) for seed in (1, 2, 3)] == [5, 3, 0]
        assert engine.store.stats().stored_blocks == 8
        assert engine.tier._metrics._sent.dropped_blocks == 3 + 4 + 4
    assert "more slowly than KV arrives" in caplog.text


def test_no_tail_is_written_after_its_head_was_dropped(start, monkeypatch):
    engine = start(buffer_chunks=16, step_tokens=CHUNK_TOKENS)
    with Gate(monkeypatch, engine.store, "submit_put"):
        engine.run_until(engine.add(prompt(1, 8)).is_finished)
        late = engine.add(prompt(2, 8))
        engine.run_until(lambda: late.num_computed_tokens >= 3 * CHUNK_TOKENS)
    engine.tier._transfers.drain()
    engine.settle()
    assert engine.store.stats().stored_blocks == 8
    engine.forget()
    engine.serve(prompt(2, 8))
    assert engine.store.match(engine.keys(prompt(2, 8))) == 8


def test_flash_is_bypassed_only_while_the_gpu_outruns_the_scheduler(start, caplog):
    fill(start, prompt(1, 4))
    engine = start(step_tokens=BLOCK_TOKENS)
    engine.serve(prompt(2, 4))  # It times 64 steps.
    engine.tier.gpu.lookup_cost = Fixed(3600)
    assert (engine.serve(prompt(1, 4)), engine.serve(prompt(3, 2))) == (0, 0)
    assert engine.store.stats().stored_blocks == 4 and "raise blocks_per_chunk" in caplog.text
    engine.tier.gpu.lookup_cost = Fixed(1e-12)
    engine.forget()
    assert (engine.serve(prompt(1, 4)), engine.serve(prompt(3, 2))) == (4, 0)
    assert engine.store.stats().stored_blocks == 6


def test_cost_of_a_lookup_is_learned_from_long_hits(start):
    fill(start, prompt(1, 1), prompt(2, 4))
    engine = start()
    assert (engine.serve(prompt(1, 1)), engine.tier.gpu.lookup_cost.unit_s) == (1, None)
    assert engine.serve(prompt(2, 4)) == 4 and engine.tier.gpu.lookup_cost.unit_s > 0
