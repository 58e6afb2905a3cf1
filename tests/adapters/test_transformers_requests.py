"""What a request may ask of the store, and what a call does when not all can be written."""

import pytest

import kvflash
from kvflash.adapters.transformers import CachedModel, UncachedWarning, writer
from kvflash.client.interface import Offer
from kvflash.paged import stager
from tests.adapters.models import assert_close, left_padded, run, small, tiny, tokens
from tests.adapters.test_transformers_generate import Faulty
from tests.support import MIB, Clock, eventually, fill

pytestmark = pytest.mark.filterwarnings("error::kvflash.adapters.transformers.UncachedWarning")
each_kind = pytest.mark.parametrize("kind", ["llama", "gemma3_text", "falcon_h1"])
NOTHING = {"kv_transfer_params": {"store": False, "keep": "1h"}}


def noting_puts(store, puts):
    """The store, which also appends the keys and the start of each put to `puts`."""

    def noted(call):
        def put(keys, blocks, start, labels):
            puts.append((keys, start))
            return call(keys, blocks, start, labels)

        return put

    return Faulty(store, put=noted(store.put), submit_put=noted(store.submit_put))


@each_kind
def test_call_that_stores_nothing_hits_and_changes_no_block(kv, kind, monkeypatch):
    monkeypatch.setattr(writer, "SPARED_CHECKPOINT_BYTES", 0)  # A next turn would delete some.
    model, prompt = small(kind), tokens(100)
    cached = CachedModel(model, kv, block_tokens=8)
    run(cached, prompt[:, :41], 12, **NOTHING)
    assert len(kv) == 0
    for length in (41, 60):
        run(cached, prompt[:, :length])
    before = kv.stats()
    assert_close(run(cached, prompt, 12, **NOTHING), run(model, prompt, 12))
    assert (cached.report.cached_tokens, cached.report.stored_tokens) == (56, 0)
    for name in ("blocks", "stored_blocks", "duplicate_blocks", "dropped_blocks", "pinned_bytes"):
        assert getattr(kv.stats(), name) == getattr(before, name)


@each_kind
def test_kept_turn_outlasts_other_traffic_for_as_long_as_the_operator_allows(tmp_path, kind):
    clock, hits = Clock(), []
    with kvflash.open_sync(tmp_path / "kv", "8MiB", clock=clock, compress=False) as store:
        cached = CachedModel(small(kind), store, block_tokens=8, max_keep="10m")
        turn = run(cached, tokens(41), 10, kv_transfer_params={"keep": "1d"}).sequences
        for pause_s, first in (590, 0), (20, 1000):
            clock.now += pause_s
            eventually(lambda first=first: bool(store.stats().pinned_bytes) != bool(first))
            fill(store, range(first, first + 200))
            run(cached, turn, kv_transfer_params={"store": False})
            hits.append(cached.report.cached_tokens)
    assert hits == [48, 0]


def test_requests_cannot_keep_more_than_their_share(tmp_path):
    with kvflash.open_sync(tmp_path / "kv", "4MiB", compress=False) as store:
        cached = CachedModel(tiny(), store, keep_share=0.1)
        for seed in range(8):
            run(cached, tokens(330, seed), kv_transfer_params={"keep": 60})
        assert 0.05 * 4 * MIB < store.stats().pinned_bytes <= 0.1 * 4 * MIB


def test_tenant_replaces_the_wrappers_label_but_not_the_callers(kv):
    cached = CachedModel(tiny(), kv, labels={"tenant": "wrapper"})
    for seed, labels in enumerate([None, {"tenant": "caller"}]):
        run(cached, tokens(70, seed), labels=labels, kv_transfer_params={"tenant": "client"})
    assert {each.labels["tenant"] for each in kv.usage()} == {"client", "caller"}


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ("store=false", "must be an object"),
        ({"Store": False}, "not 'Store'"),
        ({"keep": "soon"}, "keep must be a time"),
        ({"keep": 10**400}, "too large"),
        ({"tenant": 7}, "label"),
    ],
)
def test_params_that_would_be_ignored_are_refused(kv, params, message):
    with pytest.raises(ValueError, match=f"bad kv_transfer_params.*{message}"):
        run(CachedModel(tiny(), kv), tokens(70), kv_transfer_params=params)
    assert len(kv) == 0


def test_every_batch_of_a_prompt_is_offered_with_the_whole_chain(kv, monkeypatch):
    monkeypatch.setattr(stager, "BATCH_BYTES", MIB // 2)
    model, prompt, puts = tiny(head_dim=128), tokens(330), []
    cached = CachedModel(model, noting_puts(kv, puts))
    run(cached, prompt)
    assert puts == [(cached.block_keys(prompt), start) for start in (0, 4, 8)]
    assert cached.report.stored_tokens == 320
    assert_close(run(cached, prompt), run(model, prompt))
    assert cached.report.cached_tokens == 320


@pytest.mark.parametrize(
    ("kind", "wholes"),
    [("llama", [False]), ("gemma3_text", [False, True]), ("falcon_h1", [True, True])],
)
def test_put_whose_head_cannot_hit_is_offered_whole(kv, kind, wholes):
    puts = []
    run(CachedModel(small(kind), noting_puts(kv, puts), block_tokens=8), tokens(41))
    assert [type(keys) is Offer and keys.whole for keys, _ in puts] == wholes


@pytest.mark.parametrize("shared", [False, True])
def test_budget_drops_quietly_and_counts_all_that_follows_the_gap(tmp_path, shared, monkeypatch):
    monkeypatch.setattr(stager, "BATCH_BYTES", MIB // 2)
    options = {"write_budget": "1MiB", "shared": shared, "compress": False}
    with kvflash.open_sync(tmp_path / "kv", "64MiB", **options) as store:
        cached = CachedModel(tiny(head_dim=128), store)
        run(cached, tokens(650), 30)
        stats, stored = store.stats(), cached.report.stored_tokens // 32
        assert 0 < stored <= 8
        assert stats.drop_causes["write_budget"] == stats.dropped_blocks == 21 - stored
        run(cached, tokens(650))
        assert store.stats().miss_causes["not_written"] == 20 - stored
        with pytest.warns(UncachedWarning, match="not warmed: the store's write budget"):
            cached.warm(tokens(650))


def test_row_that_is_dropped_does_not_stop_the_others(kv):
    rows = [tokens(70, seed) for seed in range(2)]
    refused = CachedModel(tiny(), None).block_keys(rows[0])

    def put(keys, blocks, start, labels):
        is_refused = keys[0] == refused[0]
        return [kvflash.PutStatus.DROPPED] * len(blocks) if is_refused else kv.put(keys, blocks)

    cached, (batch, mask) = CachedModel(tiny(), Faulty(kv, put=put)), left_padded(rows)
    with pytest.warns(UncachedWarning, match="dropped"):
        run(cached, batch, **mask)
    assert [row.stored_tokens for row in cached.report.rows] == [0, 64]
