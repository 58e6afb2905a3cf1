"""What a request may ask for, and what the store learns of it through LMCache."""

from kvflash.sizing.findings import findings_of
from tests.engines.lmcache_vllm.rig import CHUNK_TOKENS
from tests.engines.lmcache_vllm.test_load import CHUNK_BYTES


def store_of(site):
    site.server.wait_for_flash()
    return site.server.manager.l2_adapters()[0][1]._backend.store


def test_request_may_leave_nothing_or_be_kept_and_its_hit_is_counted(site):
    engine = site.start()
    engine.serve(2, params={"keep": "1h"})
    engine.serve(2, seed=2)
    assert store_of(site).stats().pinned_bytes == 2 * CHUNK_BYTES
    assert site.restart().serve(4, params={"store": False, "lmcache.tenant": "acme"}) == 2
    stats = store_of(site).stats()
    assert (stats.blocks, stats.loaded_tokens) == (4, 2 * CHUNK_TOKENS)
    (row,) = stats.lookups_by_labels
    assert (row["labels"]["tenant"], row["looked_up_blocks"], row["found_blocks"]) == ("acme", 4, 2)


def test_changed_setting_is_named(site):
    site.start().serve()
    site.start(hf_overrides={"rms_norm_eps": 0.1}).serve()
    history = store_of(site)._core.transport.history
    reasons = {each.cause: each.reason for each in findings_of(history.evidence())}
    assert "rms_norm_eps" in reasons["identity_changed"]
