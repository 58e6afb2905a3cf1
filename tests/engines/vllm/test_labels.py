"""Whose chunks are whose."""

from vllm.v1.kv_offload.base import make_offload_key

from tests.engines.vllm.rig import prompt
from tests.engines.vllm.test_reports import DESCRIBED, hashes, routed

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
    monkeypatch.setattr("kvflash.volume.placement.MAX_LABEL_SETS", 1)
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
