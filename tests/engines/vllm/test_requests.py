"""What a request may ask for, and what the store learns of it."""

import pytest

from kvflash.sizing.findings import findings_of
from tests.engines.vllm.rig import CHUNK_BYTES, CHUNK_TOKENS, prompt
from tests.engines.vllm.test_tier import fill


@pytest.mark.parametrize("refusal", [False, "false", 0])
def test_request_that_must_leave_nothing_still_hits(start, refusal):
    fill(start, prompt(1, 2))
    engine = start()
    assert engine.serve(prompt(1, 5), params={"store": refusal, "keep": "1h"}) == 2
    stats = engine.store.stats()
    assert (stats.blocks, stats.pinned_bytes, stats.dropped_blocks) == (2, 0, 0)


def test_kept_prompt_outlasts_a_full_store_within_the_operators_limits(start):
    engine = start({"capacity": "8MiB", "compress": False, "max_keep": "2h"})
    for seed, keep in [(1, "1h"), (2, "soon"), (3, "1000w")]:
        engine.serve(prompt(seed, 4), params={"keep": keep})
    for seed in range(10, 18):
        engine.serve(prompt(seed, 8))
    assert [engine.store.match(engine.keys(prompt(seed, 4))) for seed in (1, 2, 3)] == [4, 0, 2]
    index = engine.store._core.transport.index
    index.end_keeps(engine.store._core.transport.volume.tier.now_ns() + 7201 * 10**9, 100)
    assert engine.store.stats().pinned_bytes == 0


@pytest.mark.parametrize("window", [None, CHUNK_TOKENS])
def test_lookup_counts_once_under_its_tenant_however_long_it_waits(start, window):
    def allow_early_loads(config):
        config.scheduler_config.max_num_inflight_kv_loads = 4

    fill(start, prompt(1, 3), window=window)
    engine = start(step_tokens=CHUNK_TOKENS, adjust=allow_early_loads, window=window)
    engine.add(prompt(2, 8), params={"tenant": ["no text"]})
    engine.add(prompt(3, 2), params={"tenant": "a"})
    engine.add(prompt(1, 5), params={"tenant": "b"})
    engine.settle()
    stats = engine.store.stats()
    rows = {row["labels"].get("tenant"): list(row.values())[1:] for row in stats.lookups_by_labels}
    assert rows == {None: [8, 0], "a": [2, 0], "b": [5, 3]}
    assert (stats.miss_causes["new"], stats.loaded_tokens) == (12, 3 * CHUNK_TOKENS)


def test_chunks_that_were_passed_over_are_written_while_the_engine_has_them(start):
    engine = start({"write_budget": 2 * CHUNK_BYTES, "compress": False})
    engine.serve(prompt(1, 4))
    assert engine.store.match(engine.keys(prompt(1, 4))) == 2
    budget = engine.store._core.transport.volume.budget
    budget._bytes_per_day *= 100
    assert engine.serve(prompt(1, 5)) == 4
    assert engine.store.match(engine.keys(prompt(1, 5))) == 5


def test_changed_dtype_is_named_after_a_restart(start):
    causes = []
    for dtype in ("bfloat16", "bfloat16", "float16"):
        with start(dtype=dtype) as engine:
            engine.serve(prompt(1, 3))
            causes.append(findings_of(engine.store._core.transport.history.evidence()))
    assert [[each.cause for each in run] for run in causes] == [
        ["never_repeats"],
        [],
        ["identity_changed"],
    ]
    assert '"dtype"' in causes[2][0].reason
