"""Options and keys."""

import dataclasses

import pytest
from vllm.v1.kv_offload.base import make_offload_key
from vllm.v1.kv_offload.config import (
    OffloadingCacheConfig,
    OffloadingConfig,
    OffloadingGroupConfig,
    OffloadingModelConfig,
    OffloadingParallelConfig,
)

import kvflash
from kvflash.adapters.vllm.opening import make_scope
from kvflash.core import versions
from tests.engines.vllm.rig import CHUNK_BYTES, prompt
from tests.engines.vllm.test_tier import fill
from tests.support import MIB

CONFIG = OffloadingConfig(
    groups=(OffloadingGroupConfig(16, ("layers.0", "layers.1"), 0),),
    worker_kv_bytes_per_block=4096,
    enable_kv_cache_events=False,
    extra_config={},
    engine_id="one",
    model=OffloadingModelConfig("org/name", "bfloat16", 8192),
    cache=OffloadingCacheConfig(16, 4),
    parallel=OffloadingParallelConfig(0, 1, 1, 1, 1, 1, 1, 0, 1, None, False),
    kv_cache_layout="LBHNC",
)


def root(part=None, **changes):
    if part:
        changes = {part: dataclasses.replace(getattr(CONFIG, part), **changes)}
    return make_scope(dataclasses.replace(CONFIG, **changes), 16384, "", {}).root


def test_key_derivation_is_fixed():
    key = make_scope(CONFIG, 16384, "tenant", {}).key(make_offload_key(bytes(range(32)), 0))
    assert key.hex() == "39d178b2eade973b03c0f08469ee523bce0027f82546057e1cd92b5493967519"


def test_all_that_changes_a_chunks_bytes_changes_its_key():
    roots = [
        root(),
        make_scope(CONFIG, 32768, "", {}).root,
        root(kv_cache_layout="LBNHC"),
        root(canonical_layout=True),
        root(replicated_layout=True),
        root(groups=(OffloadingGroupConfig(32, ("layers.0", "layers.1"), 0),)),
        root(groups=(OffloadingGroupConfig(16, ("layers.1", "layers.0"), 0),)),
        root(groups=(dataclasses.replace(CONFIG.groups[0], sliding_window_size_in_chunks=2),)),
        root("model", dtype="fp8"),
        root("cache", tokens_per_hash=8),
        root("cache", blocks_per_chunk=2),
        *(root("parallel", **{f"{kind}_size": 2}) for kind in ("tp", "pp", "pcp", "dcp")),
    ]
    assert len(set(roots)) == len(roots)


def test_replicas_share_keys():
    assert root(engine_id="two") == root("parallel", data_parallel_index=3) == root()


def test_engines_that_differ_share_a_store_and_no_chunk(start):
    variants = [
        {},
        {"dtype": "float16"},
        {"max_model_len": 2048},
        {"tier": {"namespace": "revision-2"}},
    ]
    for expected in (0, 2):
        for variant in variants:
            with start(**variant) as engine:
                assert engine.serve(prompt(1, 2)) == expected, variant


@pytest.mark.parametrize(
    ("tier", "message"),
    [
        ({"capacty": "1GiB"}, "unknown option 'capacty'; did you mean capacity?"),
        ({"min_token": 5}, "did you mean min_tokens?"),
        ({"path": None}, "path is required"),
        ({"capacity": "lots"}, "capacity"),
        ({"min_tokens": "512"}, "min_tokens must be a whole number from 0 up, not '512'"),
        ({"min_tokens": -1}, "min_tokens must be"),
        ({"replicas": 2}, "unknown option 'replicas'"),
        ({"locality": "near"}, 'locality must be "LOCAL" or "REMOTE"'),
        ({"access_mode": "append"}, "Invalid access_mode"),
        ({"capacity": 8 * CHUNK_BYTES - 1}, "the largest block that this store takes"),
        ({"cluster": "kvflash"}, "cannot go with cluster"),
    ],
)
def test_bad_option_stops_start_up_and_leaves_no_store(start, path, tier, message):
    with pytest.raises((TypeError, ValueError), match=message):
        start(tier)
    assert not path.exists()


def test_existing_store_that_is_too_small_is_refused_and_released(start, path):
    kvflash.open_sync(path, MIB).close()
    with pytest.raises(ValueError, match="raise capacity"):
        start({"capacity": None})
    kvflash.open_sync(path).close()


def test_untested_release_is_warned_of_once(start, monkeypatch, caplog):
    monkeypatch.setitem(versions.TESTED, "vllm", ("0.1",))
    versions.warn_if_untested.cache_clear()
    fill(start)
    fill(start)
    assert caplog.text.count("has not been tested") == 1
