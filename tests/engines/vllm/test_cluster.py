"""The tier on a cluster's stores."""

import uuid

import pytest

from kvflash.adapters import ray as cluster
from tests.engines.pacing import Gate
from tests.engines.vllm.rig import CHUNK_TOKENS, prompt
from tests.engines.vllm.test_reports import flash_events
from tests.engines.vllm.test_tier import fill


@pytest.fixture(scope="module")
def tier(tmp_path_factory):
    name = f"vllm-{uuid.uuid4().hex}"
    cluster.start(tmp_path_factory.mktemp("cluster"), "32MiB", name=name)
    yield {"cluster": name, "path": None, "capacity": None}
    cluster.stop(name)


def test_engines_of_a_cluster_load_what_another_has_stored(start, tier):
    first, second = start(tier, events=True), start(tier | {"min_tokens": 3 * CHUNK_TOKENS})
    assert first.serve(prompt(1, 4)) == first.serve(prompt(2, 2)) == 0
    assert (second.serve(prompt(1, 6)), second.serve(prompt(2, 2))) == (4, 0)
    assert first.serve(prompt(1, 6)) == 6
    assert not flash_events(first)


def test_chunks_on_a_cluster_have_their_tenant(start, tier):
    engine = start(tier)
    engine.serve(prompt(6, 2), params={"tenant": "acme"})
    engine.serve(prompt(7, 1), params={"tenant": 7})
    assert not any(engine.store.sizes(engine.keys(prompt(7, 1))))
    assert engine.store.purge({"tenant": "acme", "engine": "vllm"}).blocks == 2


def test_scheduler_does_not_wait_for_the_clusters_answer(start, tier, monkeypatch):
    fill(start, prompt(3, 3), tier=tier)
    engine = start(tier)
    with Gate(monkeypatch, engine.store, "submit_lease") as gate:
        waiting = engine.add(prompt(3, 3))
        engine.run_until(gate.reached.is_set)
        engine.run_until(engine.add([1, 2, 3]).is_finished)
        assert not waiting.is_finished()
    engine.settle()
    assert engine.cached_chunks(waiting) == 3


def test_chunk_that_left_after_the_clusters_answer_is_recomputed(start, tier, monkeypatch):
    fill(start, tokens := prompt(4, 3), tier=tier)
    engine = start(tier)
    with Gate(monkeypatch, engine.store, "submit_get_into") as gate:
        request = engine.add(tokens)
        engine.run_until(gate.reached.is_set)
        engine.store.delete(engine.keys(tokens)[1:2])
    engine.settle()
    assert engine.cached_chunks(request) == 1
