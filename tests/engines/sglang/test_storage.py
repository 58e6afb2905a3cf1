import functools
import logging
import os

import pytest
import torch
from prometheus_client import REGISTRY
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer

import kvflash
from kvflash.adapters.sglang import KVFlashStorage
from tests.engines.sglang import pools
from tests.support import MIB, corrupt_block, disk_bytes

MODELS = {
    "mha": pools.mha,
    "narrow_v": functools.partial(pools.mha, v_head_dim=8),
    "mla": pools.mla,
    "sliding_window": pools.sliding_window,
    "mamba": pools.mamba,
    "mamba_side_state": functools.partial(pools.mamba, side_state=True),
    "sparse_attention": pools.sparse_attention,
    "compressed": pools.compressed,
}


def metric(name, path):
    return REGISTRY.get_sample_value(f"kvflash_{name}", {"store": str(path)})


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        *((model, "page_first") for model in MODELS if model != "narrow_v"),
        *(
            (model, layout)
            for model in ("mha", "mla", "sparse_attention", "compressed")
            for layout in ("layer_first", "page_first_direct")
        ),
        ("mha", "page_head"),
    ],
)
def test_pages_come_back_after_a_restart(start, model, layout):
    first = start("--hicache-mem-layout", layout, model=MODELS[model])
    prompt = first.prompt(5)
    assert isinstance(first.storage, KVFlashStorage)
    assert first.read(prompt) == 0
    assert first.write(prompt) == 5
    first.stop()
    second = start("--hicache-mem-layout", layout, model=MODELS[model])
    assert second.read(prompt) == 5
    assert second.read(second.prompt(8)) == 5
    assert second.read(prompt, start=2) == 3
    assert second.read(second.prompt(5, number=1)) == 0


def test_k_and_v_of_different_widths_come_back(start):
    rank = start(model=MODELS["narrow_v"])
    host, page = rank.hosts["kv"], rank.page
    slots, buffers = torch.arange(4 * page), (host.k_buffer, host.v_buffer)
    written = [buffer[: 2 * page].normal_().clone() for buffer in buffers]
    assert rank.storage.batch_set_v1(["a", "b"], slots[: 2 * page]) == [True, True]
    assert rank.storage.batch_get_v1(["a", "b"], slots[2 * page :]) == [True, True]
    for buffer, expected in zip(buffers, written, strict=True):
        assert torch.equal(buffer[2 * page : 4 * page], expected)


def test_prompt_of_several_batches_comes_back_and_shows_in_the_metrics(start, path):
    rank = start()
    assert rank.write(rank.prompt(150)) == 150
    assert rank.read(rank.prompt(150)) == 150
    rank.stop()
    counts = [metric(f"{name}_total", path) for name in ("stored_blocks", "flash_hits", "misses")]
    assert counts == [150, 150, 0]


@pytest.mark.parametrize(
    ("model", "pool", "page", "usable"),
    [
        ("mha", "kv", 3, 3),
        ("sparse_attention", "indexer", 3, 3),
        ("sliding_window", "swa", 5, 0),
        ("mamba_side_state", "mamba", 5, 0),
    ],
)
def test_corrupted_page_is_recomputed_and_stored_again(start, path, model, pool, page, usable):
    first = start(model=MODELS[model])
    prompt = first.prompt(6)
    first.write(prompt)
    first.stop()
    corrupt_block(path, first.kv(first.hashes(prompt)[page], pool), at=100)
    second = start(model=MODELS[model])
    assert len(second.look_up(prompt).hash_value) == 6
    assert second.read(prompt) == usable
    assert len(second.look_up(prompt).hash_value) == usable
    assert second.write(prompt, start=usable) == 6 - usable
    assert second.read(prompt) == 6
    second.stop()
    assert metric("corrupt_blocks_total", path) == 1


@pytest.mark.parametrize("model", ["sliding_window", "mamba"])
def test_hybrid_prefix_ends_only_where_its_state_was_stored(start, model):
    rank = start(model=MODELS[model])
    rank.write(rank.prompt(3))
    rank.write(rank.prompt(8), start=3)
    assert rank.look_up(rank.prompt(9)).pool_storage_result.restorable_prefix_pages == [3, 8]
    stats = rank.storage._backend.store.stats()
    assert (stats.looked_up_blocks, stats.found_blocks) == (9, 8)
    rank.storage.kvflash_pace.request = "a request that waits"
    assert [rank.storage.batch_exists(["absent"]) for _ in range(3)] == [0] * 3
    assert rank.storage._backend.store.stats().looked_up_blocks == 10
    assert [rank.read(rank.prompt(pages)) for pages in (2, 3, 7, 9)] == [0, 3, 3, 8]


def test_grouped_pool_restores_its_leading_whole_groups(start):
    rank = start(model=pools.sliding_window)
    rank.write(rank.prompt(9))
    hashes = rank.hashes(rank.prompt(9))
    ends = PoolTransfer("swa", torch.arange(2 * rank.page), keys=[hashes[1], hashes[3]])
    assert rank.storage.batch_set_v2([ends]) == {"swa": [True, True]}
    groups = PoolTransfer("swa", hit_policy=PoolHitPolicy.BLOCK_GROUPS, block_pages=2)
    found = rank.storage.batch_exists_v2(hashes, [groups])
    assert (found.kv_hit_pages, found.restorable_prefix_pages) == (4, [2, 4])
    assert found.extra_pool_hit_pages == {"kv": 9, "swa": 4}


def test_slots_that_do_not_match_the_keys_move_nothing(start):
    rank = start()
    assert rank.storage.batch_set_v1(["a", "b"], torch.arange(rank.page)) == [False, False]
    assert not rank.storage.exists("a")
    assert rank.storage.batch_set_v1(["a"], torch.arange(rank.page)) == [True]
    assert rank.storage.exists("a")
    assert rank.storage.batch_get_v1(["a"], torch.arange(rank.page - 1)) == [False]


def test_dropped_pages_are_not_acknowledged(start):
    rank = start(options={"write_budget": 1})
    assert rank.write(rank.prompt(5)) == 0
    assert rank.read(rank.prompt(5)) == 0


@pytest.mark.parametrize(
    "model",
    [
        pools.mha,
        pools.mla,
        functools.partial(pools.mha, dtype=torch.float16),
        functools.partial(pools.mha, dtype=torch.float8_e4m3fn),
        functools.partial(pools.mha, dtype=torch.float8_e5m2),
    ],
)
def test_page_with_nan_is_not_stored_nor_those_after_it_until_it_is_computed_well(start, model):
    rank = start(model=model)
    rank.spoiled = {("kv", rank.hashes(rank.prompt(3))[2])}
    rank.write(rank.prompt(4))
    rank.write(rank.prompt(6), start=4)
    assert len(rank.storage._backend.store) == 2
    rank.spoiled = set()
    assert rank.read(rank.prompt(6)) == 2
    assert rank.write(rank.prompt(4), start=2) == rank.write(rank.prompt(6), start=4) == 2
    assert rank.read(rank.prompt(6)) == 6


@pytest.mark.parametrize(
    ("model", "spoiled"),
    [("mamba", ["mamba"]), ("sliding_window", ["swa"]), ("sparse_attention", ["kv", "indexer"])],
)
def test_side_pool_keeps_nothing_of_a_request_that_turned_to_nan(start, model, spoiled):
    rank = start(model=MODELS[model])
    prompt = rank.prompt(3)
    rank.spoiled = {(pool, rank.hashes(prompt)[2]) for pool in spoiled}
    rank.write(prompt)
    rank.spoiled = set()
    rank.write(prompt)
    assert rank.read(prompt) == 3


@pytest.mark.parametrize("last_use", ["write", "read"])
def test_tail_is_evicted_before_the_head(start, last_use):
    rank = start(options={"capacity": "4MiB", "staging": "4KiB"})  # Eviction keeps up with writes.
    for end in range(20, 101, 20):
        rank.write(rank.prompt(end), start=end - 20)
    if last_use == "read":
        assert rank.read(rank.prompt(100), start=60) == 40
    hashes = rank.hashes(rank.prompt(100))
    for number in range(1, 60):
        rank.write(rank.prompt(5, number))
        if sum(map(rank.storage.exists, hashes)) < 70:
            break
    assert 30 < rank.read(rank.prompt(100)) < 70


def test_missing_prefixes_are_warned_of_once(start, caplog):
    for passed, warnings in [(True, 0), (None, 1)]:
        rank = start(options={"hicache_storage_pass_prefix_keys": passed})
        with caplog.at_level(logging.WARNING, "kvflash"):
            assert [rank.write(rank.prompt(2, number)) for number in range(2)] == [2, 2]
        assert caplog.text.count("hicache_storage_pass_prefix_keys") == warnings
        rank.stop()


def test_decode_offloading_writes_what_a_prefill_server_reads(start):
    tuning = {"prefetch_threshold": 64, "prefetch_timeout_base": 2, "tp_lcm_size": 8}
    tuning |= {"namespace": "v1"}
    decode = start("--disaggregation-mode", "decode", options=tuning, offload=True)
    assert decode.write(decode.prompt(4)) == 4
    decode.stop()
    assert start(options=tuning).read(decode.prompt(4)) == 4


def test_cleared_pages_stay_gone_and_the_capacity_stays(start, path):
    start().stop()
    rank = start(options={"capacity": None})
    rank.write(rank.prompt(4))
    assert rank.controller.clear_storage_backend()
    assert rank.read(rank.prompt(4)) == 0
    rank.write(rank.prompt(4, number=1))
    rank.stop()
    again = start()
    assert [again.read(again.prompt(4, number)) for number in range(2)] == [0, 4]
    assert disk_bytes(path) <= 16 * MIB


def test_clear_deletes_the_blocks_of_any_writer_in_place(start, path):
    with kvflash.open_sync(path, "128MiB") as store:  # More than one batch of events.
        keys = [number.to_bytes(32, "little") for number in range(20_000)]
        store.put(keys, [b"x"] * len(keys))
        assert len(store) == len(keys)
    rank = start(options={"capacity": None})
    rank.write(rank.prompt(4))
    (log,) = (file for file in path.iterdir() if file.stat().st_size > MIB)
    with log.open("rb") as held:
        rank.storage.clear()
        assert os.fstat(held.fileno()).st_nlink == 1
    rank.stop()
    with kvflash.open_sync(path) as store:
        assert len(store) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacty": "1GiB"}, "kvflash: unknown option 'capacty'; did you mean capacity"),
        ({"prefetch_treshold": 64}, "did you mean prefetch_threshold"),
        ({"capacity": "lots"}, "kvflash: capacity"),
        ({"path": None}, "kvflash: path is required"),
        ({"interface_v1": None}, 'kvflash: add "interface_v1": 1'),
    ],
)
def test_mistyped_option_stops_start_up_and_makes_nothing(start, path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        start(options=options)
    assert not path.exists()


def test_page_too_large_for_the_store_stops_start_up_and_releases_it(start, path):
    with pytest.raises(ValueError, match=r"a page .* has 256 KiB.*lower --page-size"):
        start(options={"capacity": "1MiB"}, model=functools.partial(pools.mha, head_num=32))
    kvflash.open_sync(path).close()


def test_second_server_on_a_path_is_refused(start):
    start()
    with pytest.raises(kvflash.StoreInUseError, match=r"^kvflash: "):
        start()


def test_pages_of_every_pool_are_labelled_and_can_be_purged(start, path):
    first = start(options={"labels": {"tenant": "acme"}}, model=MODELS["sliding_window"])
    assert first.write(first.prompt(4, cache_salt="a secret")) == 4
    first.stop()
    with kvflash.open_sync(path) as store:
        labels = {"engine": "sglang", "model": "Qwen/Qwen3-8B", "tenant": "acme"}
        assert sorted(each.blocks for each in store.usage()) == [2, 4]
        for each in store.usage():
            assert each.labels == {**labels, "kvflash_scope": each.labels["kvflash_scope"]}
        store.purge({"tenant": "acme"})
    second = start(model=MODELS["sliding_window"])
    assert second.read(second.prompt(4, cache_salt="a secret")) == 0
