"""No KV of other weights comes back through LMCache, from its L1 or from flash."""

import sys

import pytest
import torch
from lmcache.integration.vllm import lmcache_mp_connector

from kvflash.adapters import lmcache
from tests.engines.lmcache_vllm.rig import CHUNK_TOKENS, write_model
from tests.support import eventually

EAGER = {"lmcache.mp.eager_prefetch": True}


def update(engine, weight):
    engine.executor.collective_rpc("update_weights", args=(weight,))


def test_restart_with_harmless_changes_hits(site, monkeypatch):
    assert site.start().serve() == 0
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")
    monkeypatch.setenv("LMCACHE_LOG_LEVEL", "INFO")
    extra = EAGER | {"lmcache.mp.mq_timeout": 99}
    engine = site.restart(extra, step_tokens=512, served_model_name="other", seed=5)
    assert engine.serve(3) == 2
    assert type(engine.scheduler.connector).__name__ == "LMCacheMPConnector"
    assert not engine.scheduler.connector._origins


def test_new_revision_under_the_same_name_misses_and_the_first_still_hits(site):
    assert site.start().serve() == 0
    write_model(site.model, 1.0)
    assert site.start().serve() == 0
    write_model(site.model, 0.0)
    assert site.restart().serve() == 2


def test_settings_layout_and_namespace_count(site, monkeypatch):
    def divide(**sizes):
        return {"adjust": lambda config: vars(config.parallel_config).update(sizes)}

    changes = [{}, {"hf_overrides": {"rms_norm_eps": 0.1}}, {"extra": {"namespace": "v2"}}]
    changes += [divide(tensor_parallel_size=2), {"extra": {"lmcache.mp.new_layout": True}}, {}]
    assert [site.start(**change).serve() for change in changes] == [0, 0, 0, 0, 0, 2]
    monkeypatch.setenv("LMCACHE_NEW_LAYOUT", "1")
    assert site.start().serve() == 0


def test_each_adapter_and_each_version_of_one_hits_only_on_its_own_kv(site, lora):
    engine = site.start()
    adapters = [None, lora("a"), lora("other", 2)]
    assert [engine.serve(lora_request=each) for each in adapters] == [0, 0, 0]
    assert site.start().serve(lora_request=lora("retrained")) == 0
    engine = site.restart()
    assert [engine.serve(lora_request=each) for each in (None, lora("a"))] == [2, 2]
    engine.executor.add_lora(lora("a third", load_inplace=True))
    assert engine.serve(lora_request=adapters[1]) == 0  # The GPU still has the first one's KV.


@pytest.mark.parametrize("extra", [{}, EAGER])
def test_live_update_neither_reads_nor_writes_the_checkpoints_kv(site, extra):
    engine = site.start(extra)
    assert engine.serve() == 0
    site.server.wait_for_flash()
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    assert engine.serve() == 2  # A reset alone keeps the hits.
    update(engine, 1.0)
    assert engine.scheduler.reset_prefix_cache()
    assert (engine.serve(), engine.serve(seed=2)) == (0, 0)
    engine = site.restart()
    assert (engine.serve(), engine.serve(seed=2)) == (2, 0)


@pytest.mark.parametrize("changed", ["weights", "adapter"])
def test_request_that_runs_across_a_change_stores_no_more(site, lora, changed):
    engine = site.start(step_tokens=CHUNK_TOKENS)
    request = engine.add(5, lora_request=lora("a"))
    engine.run_until(lambda: request.num_computed_tokens == 2 * CHUNK_TOKENS)
    if changed == "weights":
        update(engine, 1.0)
    else:
        engine.executor.add_lora(lora("retrained", load_inplace=True))
    engine.finish(request)
    assert site.restart().serve(5, lora_request=lora("a")) == 2


def test_request_that_was_looked_up_before_an_update_loads_nothing_and_leaves_no_lock(site):
    site.start().serve()
    engine = site.start(EAGER)
    request = engine.add()
    update(engine, 1.0)
    assert engine.finish(request) == 0
    site.server.wait_for_flash()


def test_lazy_store_that_waited_through_an_update_is_not_stored_for_the_checkpoint(site):
    lazy = {"lmcache.mp.lazy_offload": True, "lmcache.mp.lazy_offload_policy": "FIFO"}
    engine = site.start(lazy | {"lmcache.mp.lazy_offload_threshold": 2})
    engine.serve()
    update(engine, 1.0)
    for seed in (2, 3):
        engine.serve(seed=seed)
    eventually(site.server.manager.get_usage_bytes_by_cache_salt)
    assert site.restart().serve() == 0


def test_clients_salt_reaches_no_other_kv_and_names_its_quota(site, lora):
    engine = site.start()
    request = engine.add(lora_request=lora("a"), cache_salt="acme")
    engine.step()
    copied = engine.scheduler.connector.request_trackers[request.request_id].cache_salt
    engine.finish(request)
    salts = ["acme", copied, None, "a/b@c", "x" * 300, "x" * 301]
    assert [engine.serve(cache_salt=salt) for salt in salts] == [0] * 6
    engine = site.restart()
    by_salt = site.server.manager.get_usage_bytes_by_cache_salt()
    assert len(by_salt) == 6 and by_salt["acme"] == 2 * by_salt[""]
    assert [engine.serve(cache_salt=salt) for salt in salts] == [2] * 6


def test_prompts_given_as_embeddings_do_not_get_each_others_kv(site):
    engine = site.start(enable_prompt_embeds=True)
    for value in (1.0, 2.0):
        assert engine.serve(prompt_embeds=torch.full((CHUNK_TOKENS + 1, 4), value)) == 0
        site.server.wait_for_flash()


def test_kv_from_lmcaches_own_connector_does_not_outlive_the_server(site, caplog):
    plain = {"kv_connector_module_path": None}
    assert site.start(transfer=plain).serve() == 0
    assert site.restart(transfer=plain).serve() == 0
    assert '"kv_connector_module_path": "kvflash.adapters.lmcache"' in caplog.text


@pytest.mark.parametrize(
    ("extra", "message"),
    [({"namespace": 1}, "must be text"), ({"namspace": "v1"}, "did you mean namespace")],
)
def test_mistyped_option_stops_start_up(site, extra, message):
    with pytest.raises(TypeError, match=f"kvflash: .*{message}"):
        site.start(extra)


def test_release_that_lacks_a_hook_stops_start_up(site, monkeypatch):
    monkeypatch.delattr(lmcache_mp_connector.LMCacheMPConnector, "_get_or_create_request_tracker")
    with pytest.raises(RuntimeError, match=r"lacks .*_get_or_create_request_tracker.*0\.5\.7"):
        site.start()


def test_vllm_that_lmcache_cannot_import_stops_start_up_and_names_one_that_works(monkeypatch):
    monkeypatch.delitem(sys.modules, "kvflash.adapters.lmcache.connector", raising=False)
    monkeypatch.delattr("vllm.v1.kv_cache_interface.KVCacheConfig")
    with pytest.raises(RuntimeError, match=r"KVCacheConfig.*vLLM 0\.33"):
        _ = lmcache.LMCacheMPConnector
