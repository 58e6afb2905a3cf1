import dataclasses
import functools

import pytest
import torch
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.runtime_context import get_context

import kvflash
from tests.engines.sglang import pools


def mha(**changes):
    return {"model": functools.partial(pools.mha, **changes)}


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("--model-path other/model --served-model-name Qwen/Qwen3-8B", {}),
        ("--served-model-name other", {}),
        ("--revision v2", {}),
        ("--weight-version 7", {}),
        ("--quantization fp8", {}),
        ("--load-format dummy", {}),
        ('--json-model-override-args {"rope_theta":1}', {}),
        ("--speculative-draft-model-path other/draft", {}),
        ("--hicache-mem-layout layer_first", {}),
        ("--hicache-mem-layout page_first_direct", {}),
        ("", mha(dtype=torch.float16)),
        ("", mha(head_num=1, head_dim=32)),
        ("", mha(start_layer=2, end_layer=4)),
        ("", {"options": {"namespace": "retrained"}}),
    ],
)
def test_server_whose_bytes_differ_misses_and_spoils_nothing(start, flags, keywords):
    first = start()
    prompt = first.prompt(3)
    first.write(prompt)
    first.stop()
    other = start(*flags.split(), **keywords)
    other.seed = "other"
    assert other.read(prompt) == 0
    other.write(prompt)
    assert other.read(prompt) == 3
    other.stop()
    assert start().read(prompt) == 3


def test_fp8_formats_that_share_a_storage_type_share_no_page(start):
    first = start(**mha(dtype=torch.float8_e4m3fn))
    assert first.write(first.prompt(3)) == 3
    first.stop()
    other = start(**mha(dtype=torch.float8_e5m2))
    assert other.hosts["kv"].dtype == first.hosts["kv"].dtype
    assert other.read(first.prompt(3)) == 0


@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_salts_and_adapters_share_no_page(start, field):
    rank = start()  # A request's LoRA id is part of its `extra_key`.
    rank.write(rank.prompt(3, **{field: "one"}))
    found = [rank.read(rank.prompt(3, **{field: value})) for value in ("one", "two", None)]
    assert found == [3, 0, 0]


@pytest.mark.parametrize("field", ["weight_version", "model_path"])
def test_keys_follow_weights_that_a_running_server_loads(start, field):
    rank = start()
    prompt = rank.prompt(3)
    rank.write(prompt)
    get_context().override("test", **{field: "updated"})
    rank.seed = "updated"
    assert rank.read(prompt) == 0
    rank.write(prompt)
    assert rank.read(prompt) == 3
    rank.stop()
    assert start().read(prompt) == 3


@pytest.mark.parametrize(
    "place", [{"tp_rank": 1}, {"tp_size": 4}, {"pp_rank": 1}, {"attn_cp_rank": 1}, {"dp_rank": 1}]
)
def test_shards_share_no_page_even_in_one_store_but_replicas_do(start, place):
    rank = start()
    rank.stop()
    base = dataclasses.replace(rank.controller.storage_config, tp_size=2, pp_size=2, attn_cp_size=2)
    found = []
    for config in (base, dataclasses.replace(base, **place)):
        storage = StorageBackendFactory.create_backend("dynamic", config, rank.hosts["kv"])
        storage.register_mem_pool_host(rank.hosts["kv"])
        found.append(storage.exists("a"))
        assert storage.batch_set_v1(["a"], torch.arange(rank.page)) == [True]
        storage.close()
    assert found == [False, "dp_rank" in place]


def test_key_derivation_is_fixed(start, path):
    key = "3821f75c001a1e4884b922a532bca16f62b88204a9b03519289027a0dcfde33b"
    rank = start()
    rank.write(rank.prompt(1))
    rank.stop()
    with kvflash.open_sync(path) as store:
        (found,) = store.get([bytes.fromhex(key)])
    assert found == rank.kv(rank.hashes(rank.prompt(1))[0])
