import dataclasses
import functools
import shutil

import pytest
import torch
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.runtime_context import get_context

import kvflash
from kvflash.adapters import versions
from tests.engines.sglang import pools
from tests.support import flip_bit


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


@pytest.fixture
def checkpoint(tmp_path):
    (folder := tmp_path / "checkpoint").mkdir()
    (folder / "config.json").write_text('{"rope_theta": 2}')
    (folder / "model.safetensors").write_bytes(b"weights")
    return folder


def serve(start, *flags, seed="first"):
    """Gives how many of a prompt's three pages came from the store, and then stores them all."""
    rank = start(*map(str, flags))
    rank.seed = seed
    found = rank.read(rank.prompt(3))
    assert rank.write(rank.prompt(3)) == 3
    rank.stop()
    return found


@pytest.mark.parametrize(
    ("flag", "name"),
    [
        ("--model-path", "config.json"),
        ("--model-path", "model.safetensors"),
        ("--speculative-draft-model-path", "model.safetensors"),
        ("--lora-paths", "model.safetensors"),
    ],
)
def test_files_that_change_under_one_path_share_a_store_and_no_page(start, checkpoint, flag, name):
    for expected in (0, 3):
        for seed in ("first", "edited"):
            assert serve(start, flag, checkpoint, seed=seed) == expected
            flip_bit(checkpoint / name, 3)


def test_copies_of_a_checkpoint_share_pages(start, checkpoint, tmp_path):
    copy = shutil.copytree(checkpoint, tmp_path / "copy", copy_function=shutil.copyfile)
    assert [serve(start, "--model-path", each) for each in (checkpoint, copy)] == [0, 3]


def test_keys_follow_weights_that_are_loaded_again_from_the_same_path(start, checkpoint):
    rank = start("--model-path", str(checkpoint))
    rank.write(rank.prompt(3))
    for expected in (0, 3):
        flip_bit(checkpoint / "model.safetensors", 0)
        get_context().override("test", model_path=str(checkpoint))
        assert rank.read(rank.prompt(3)) == expected


def test_adapter_that_is_loaded_at_run_time_never_gets_another_loads_pages(start):
    rank = start()
    first, second = (LoRARef(lora_name="a", lora_path="/a").lora_id for _ in range(2))
    rank.write(rank.prompt(3, extra_key=first))
    assert [rank.read(rank.prompt(3, extra_key=each)) for each in (first, second)] == [3, 0]


@pytest.fixture
def hub(monkeypatch, tmp_path, checkpoint):
    """Has the checkpoint under the name that the documented command gives."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (repository := tmp_path / "models--Qwen--Qwen3-8B/snapshots").mkdir(parents=True)
    (repository / "main").symlink_to(checkpoint)


def test_key_derivation_is_fixed(start, path, hub):
    key = "e2ebf5f4234e6ac76327bf73f16b8be06ed18cacc5a2db844a24e5b6ed8cf2b4"
    rank = start()
    rank.write(rank.prompt(1))
    rank.stop()
    with kvflash.open_sync(path) as store:
        (found,) = store.get([bytes.fromhex(key)])
    assert found == rank.kv(rank.hashes(rank.prompt(1))[0])


def test_released_page_goes_to_the_first_weights_only(start, path, checkpoint, hub):
    released_key = "3821f75c001a1e4884b922a532bca16f62b88204a9b03519289027a0dcfde33b"
    rank = start(options={"path": str(path.with_name("other"))})
    rank.seed = "first"
    with kvflash.open_sync(path, "16MiB") as store:
        store.put([bytes.fromhex(released_key)], [rank.kv(rank.hashes(rank.prompt(1))[0])])
    found = []
    for seed in ("first", "edited", "first", "edited"):
        found.append(serve(start, seed=seed))
        flip_bit(checkpoint / "model.safetensors", 0)
    assert found == [1, 0, 3, 3]
    with kvflash.open_sync(path) as store:
        assert len(store) == 6


def test_untested_release_is_warned_of_once(start, monkeypatch, caplog):
    monkeypatch.setitem(versions.TESTED, "sglang", ("0.1",))
    versions.warn_if_untested.cache_clear()
    start().stop()
    start().stop()
    assert caplog.text.count("has not been tested") == 1
