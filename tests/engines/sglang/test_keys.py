import dataclasses
import functools
import json
import os
import shutil

import pytest
import torch
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.runtime_context import attention_backends, override_platform
from sglang.srt.server_args import ServerArgs

from kvflash.core import versions
from tests.engines.sglang import pools
from tests.support import flip_bit

SHARED = {"shared": True}


def mha(**changes):
    return {"model": functools.partial(pools.mha, **changes)}


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("--model-path other/model --served-model-name Qwen/Qwen3-8B", {}),
        ("--attention-backend triton", {}),
        ("--decode-attention-backend triton", {}),
        ("--mamba-ssm-dtype bfloat16", {}),
        ("--enable-tf32-matmul", {}),
        ("--enable-quant-communications", {}),
        ("--lora-target-modules o_proj", {}),
        ('--mm-process-config {"image":{"max_pixels":9}}', {}),
        ("--ep-dispatch-algorithm fake", {}),
        ("--disaggregation-transfer-backend fake", {}),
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


def serve(start, *flags, seed="first", **keywords):
    """Gives how many of a prompt's three pages came from the store, and then stores them all."""
    rank = start(*map(str, flags), **keywords)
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
        ("--kt-weight-path", "model.safetensors"),
        ("--tokenizer-path", "config.json"),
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


def test_adapter_that_is_loaded_at_run_time_never_gets_another_loads_pages(start):
    rank = start()
    first, second = (LoRARef(lora_name="a", lora_path="/a").lora_id for _ in range(2))
    rank.write(rank.prompt(3, extra_key=first))
    assert [rank.read(rank.prompt(3, extra_key=each)) for each in (first, second)] == [3, 0]


def test_harmless_changes_keep_the_pages(start, monkeypatch):
    assert serve(start) == 0
    for name in ("SGLANG_RUN_ID", "SGLANG_HOST_IP", "SGLANG_LOG_MS", "SGLANG_SERVICE_HOST"):
        monkeypatch.setenv(name, "1")
    flags = """--port 1 --host ::1 --served-model-name other --random-seed 5 --log-level error
        --max-running-requests 3 --chunked-prefill-size 512 --mem-fraction-static 0.5
        --enable-metrics --api-key secret --hicache-ratio 3 --disaggregation-mode prefill
        --ep-dispatch-algorithm static --disaggregation-transfer-backend nixl
        --base-gpu-id 2 --dist-init-addr localhost:2 --reasoning-parser qwen3"""
    assert serve(start, *flags.split(), options={"ram": "1MiB"}) == 3


@pytest.mark.parametrize(
    "name", ["SGLANG_USE_HND_KVCACHE", "SGLANG_OF_A_LATER_RELEASE", "USE_TRITON_W8A8_FP8_KERNEL"]
)
def test_variable_that_is_not_listed_as_harmless_counts(start, monkeypatch, name):
    assert serve(start) == 0
    monkeypatch.setenv(name, "0")
    assert [serve(start, seed="other") for _ in range(2)] == [0, 3]


def test_argument_of_a_later_release_counts(start, monkeypatch):
    known = ServerArgs.resolved_dict
    for value, expected in [(1, 0), (2, 0), (1, 3)]:
        monkeypatch.setattr(ServerArgs, "resolved_dict", lambda a, v=value: {**known(a), "new": v})
        assert serve(start, seed=f"{value}") == expected


def test_another_release_or_accelerator_misses(start, monkeypatch):
    assert serve(start) == 0
    with override_platform(device_capability=(10, 0)):
        assert serve(start, seed="accelerator") == 0
    monkeypatch.setattr("sglang.__version__", "1.0.2")
    assert serve(start, seed="release") == 0


def test_defaults_that_sglang_chooses_count_like_the_same_flags(start, checkpoint, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # SGLang sets some variables.
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **sizes}
    (checkpoint / "config.json").write_text(json.dumps(config))

    def found(flags, seed="first"):
        flags = ("--device", "cpu", "--model-path", checkpoint, *flags.split())
        return serve(start, *flags, seed=seed, resolve=True, model=pools.mla, options=SHARED)

    assert found("") == 0
    assert found(f"--attention-backend {attention_backends()[0]}") == 3
    assert found("--tp-size 2 --max-running-requests 7") == 3
    assert found("--disaggregation-mode prefill") == 3
    assert found("--attention-backend triton", seed="other") == 0


@pytest.mark.parametrize(
    "flags",
    [
        "--model-path s3://bucket/model",
        "--load-format remote_instance",
        "--load-format dummy --random-seed 1",
        "--lora-paths a=not/here",
        "--weight-cache-mode client",
        "--language-only",
        "--disaggregation-mode decode",
        "--enable-pd-role-switch",
        "--elastic-ep-backend mooncake",
    ],
)
def test_weights_that_are_not_established_outlive_a_server_only_in_a_namespace(
    start, caplog, flags
):
    assert [serve(start, *flags.split(), seed=seed) for seed in "ab"] == [0, 0]
    assert caplog.text.count('add "namespace"') == 2
    assert [serve(start, *flags.split(), options={"namespace": "v1"}) for _ in "ab"] == [0, 3]
    assert caplog.text.count('add "namespace"') == 2


def test_seed_of_dummy_weights_counts(start):
    for seed, expected in [("1", 0), ("2", 0), ("1", 3)]:
        flags = ("--load-format", "dummy", "--random-seed", seed)
        assert serve(start, *flags, seed=seed, options={"namespace": "v1"}) == expected


def test_release_that_lacks_a_setting_stops_start_up(start, monkeypatch):
    monkeypatch.delattr("sglang.srt.runtime_context.attention_backends")
    with pytest.raises(RuntimeError, match=r"attention_backends.*tested release: 1\.0\.1"):
        start()


def test_untested_release_is_warned_of_once(start, monkeypatch, caplog):
    monkeypatch.setitem(versions.TESTED, "sglang", ("0.1",))
    versions.warn_if_untested.cache_clear()
    start().stop()
    start().stop()
    assert caplog.text.count("has not been tested") == 1
