"""Whose chunks are whose, and the names of an earlier release's."""

import pytest
from vllm.v1.kv_offload.base import make_offload_key

import kvflash
from tests.engines.released import put_as_released
from tests.engines.vllm.rig import BLOCK_TOKENS, CHUNK_TOKENS, prompt
from tests.engines.vllm.test_reports import DESCRIBED, hashes, routed
from tests.engines.vllm.test_tier import fill

SALT = "a secret of acme"


def usage(store):
    return {each.labels.get("tenant"): each.blocks for each in store.usage()}


def test_purge_takes_one_tenants_chunks_and_routers_hear_of_it(start, model, path):
    with start({"labels": {"team": "search"}}, **DESCRIBED) as engine:
        engine.serve(prompt(1, 3), params={"tenant": "acme"}, cache_salt=SALT)
        engine.serve(prompt(2, 2), params={"tenant": "other"})
        engine.serve(prompt(3, 1))
    assert not any(SALT.encode() in file.read_bytes() for file in path.iterdir())
    engine = start(**DESCRIBED)
    engine.settle()
    common = {"engine": "vllm", "model": model, "team": "search"}
    assert all(each.labels.items() >= common.items() for each in engine.store.usage())
    assert (usage(engine.store), len(routed(engine))) == ({"acme": 3, "other": 2, None: 1}, 6)
    assert engine.store.purge({"tenant": "acme"}, erase=True).blocks == 3
    engine.run_until(lambda: len(routed(engine)) == 3)
    assert (engine.serve(prompt(1, 3), cache_salt=SALT), engine.serve(prompt(2, 2))) == (0, 2)


def test_chunks_that_cannot_be_labelled_are_not_stored(start, monkeypatch, caplog):
    engine = start()
    engine.serve(prompt(0, 1), params={"tenant": "acme"})
    for seed, tenant in enumerate(["x" * 513, 7, False, ["acme"]], 1):
        assert engine.serve(prompt(seed, 1), params={"tenant": tenant}) == 0
    monkeypatch.setattr("kvflash.store.puts.MOST_LABEL_SETS", 1)
    assert engine.serve(prompt(8, 1), params={"tenant": "one too many"}) == 0
    engine.serve(prompt(9, 1), params={"tenant": "acme"})
    assert usage(engine.store) == {"acme": 2}
    assert caplog.text.count("were not stored") == 1 and "'tenant' has 513 bytes" in caplog.text


def test_router_hears_of_chunks_that_another_writer_stores(start):
    engine = start(events=True)
    names = [make_offload_key(last, 0) for last in engine.hashes(prompt(1, 1))[:2]]
    scope = engine.tier._scope
    engine.store.submit_put(scope.keys(names), [b"a", b"b"], names=scope.stored_names(names))
    engine.run_until(lambda: routed(engine) == set(hashes(engine, prompt(1, 1))[:2]))


@pytest.mark.parametrize("listed", [True, False])
def test_released_chunks_are_announced_at_once_if_listed_or_else_when_loaded(start, path, listed):
    fill(start, tokens := prompt(1, 2))
    with start() as engine:
        earlier, step = engine.tier._lookup._adoption.adopted, CHUNK_TOKENS // BLOCK_TOKENS
        names = [make_offload_key(last, 0) for last in engine.hashes(tokens)[step - 1 :: step]]
        chunks = dict(zip(names, map(bytes, engine.store.get(engine.keys(tokens))), strict=True))
    with kvflash.open_sync(path) as store:
        store.purge({"engine": "vllm"})
        put_as_released(store, earlier, chunks, 0 if listed else None)
    engine = start(**DESCRIBED)
    engine.settle()
    assert routed(engine) == set(hashes(engine, tokens)[step - 1 :: step] if listed else ())
    assert engine.serve(tokens) == 2
    assert routed(engine) == set(hashes(engine, tokens))
    engine.store.purge({"engine": None})
    engine.run_until(lambda: not routed(engine))
