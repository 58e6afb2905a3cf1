import json
import sys

import pytest

from kvflash.sizing.models.model_config import kv_shape, load_config

SMOL = {
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "hidden_size": 576,
    "torch_dtype": "bfloat16",
}
# One layer keeps 2 heads x 16 x K and V x 2 bytes = 128 bytes a token.
TINY = {
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 64,
}
TINY |= {"dtype": "float16"}
MIXED = TINY | {"layer_types": ["sliding_attention"] * 6 + ["full_attention"] * 2}

SIZES = {
    "grouped": (SMOL, 23_040, None),
    "multi-head": (SMOL | {"num_key_value_heads": None}, 69_120, None),
    "head_dim": (TINY | {"head_dim": 32}, 2048, None),
    "narrow values": (TINY | {"v_head_dim": 8}, 768, None),
    "float32": (TINY | {"dtype": "float32"}, 2048, None),
    "gpt-2": ({"n_layer": 12, "n_head": 12, "n_embd": 768}, 36_864, "bfloat16 is assumed"),
    "multi-query": (TINY | {"multi_query": True}, 512, None),
    "new falcon": (TINY | {"multi_query": True, "new_decoder_architecture": True}, 1024, None),
    "chatglm": (TINY | {"multi_query_attention": True, "multi_query_group_num": 1}, 512, None),
    "dbrx": (TINY | {"attn_config": {"kv_n_heads": 1}}, 512, None),
    "latent": (
        SMOL | {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64},
        70_272,
        "compressed",
    ),
    "nested": (
        {"dtype": "float32", "hidden_size": 1, "text_config": SMOL | {"torch_dtype": None}},
        46_080,
        None,
    ),
    "window": (TINY | {"sliding_window": 16}, 1024, "in full"),
    "window turned off": (TINY | {"sliding_window": 16, "use_sliding_window": False}, 1024, None),
    "shared layers": (MIXED | {"num_kv_shared_layers": 3}, 640, "in full"),
    "wider global layers": (MIXED | {"global_head_dim": 32}, 1280, "in full"),
    "layer override": (TINY | {"per_layer_config": {"05": {"head_dim": 32}}}, 1152, None),
    "cross-attention": (TINY | {"cross_attention_layers": [3]}, 896, None),
    "linear": (
        TINY | {"layer_types": ["linear_attention", "full_attention"] * 4},
        512,
        "recurrent",
    ),
    "period": (TINY | {"attn_layer_period": 8, "attn_layer_offset": 4}, 128, "recurrent"),
    "interval": (TINY | {"full_attention_interval": 4}, 256, "recurrent"),
    "indices": (TINY | {"attn_layer_indices": [0, 2, 5]}, 384, "recurrent"),
    "pattern": (TINY | {"hybrid_override_pattern": "M-M*-ME*"}, 256, "recurrent"),
    "listed from 1": (
        TINY | {"linear_attn_config": {"full_attn_layers": [4, 8]}},
        256,
        "recurrent",
    ),
    "lightning": (TINY | {"attn_type_list": [0, 0, 0, 1] * 2}, 256, "recurrent"),
    "wider windowed layers": (
        TINY | {"hybrid_layer_pattern": [0] + [1] * 7, "swa_num_key_value_heads": 4},
        1920,
        "in full",
    ),
    "other setting": (MIXED | {"attention_other_setting": {"head_dim": 32}}, 1792, "in full"),
    "groups": (TINY | {"num_key_value_heads": None, "num_attention_groups": 1}, 512, None),
    "searched": (
        TINY
        | {
            "block_configs": [
                {"attention": {"n_heads_in_group": 4}},
                {"attention": {"no_op": True}},
                {"attention": {"replace_with_linear": True}},
                {"attention": {"n_heads_in_group": 1}},
            ]
            * 2
        },
        640,
        None,
    ),
    "index": (TINY | {"index_head_dim": 8, "indexer_types": ["full", "shared"] * 4}, 1088, "Index"),
    "draft layers": (TINY | {"layer_types": ["full_attention"] * 10}, 1024, None),
    "harmless fields": (
        TINY | {"attention_bias": True, "moe_layer_freq": [0, 1] * 4, "kv_reuse": None},
        1024,
        None,
    ),
    "quantized": (TINY | {"quantization_config": {"kv_cache_scheme": {"bits": 8}}}, 1024, "dtype"),
}


@pytest.mark.parametrize(("config", "nbytes", "note"), SIZES.values(), ids=SIZES)
def test_bytes_per_token_and_caveat(config, nbytes, note):
    shape = kv_shape(config)
    assert shape.bytes_per_token == nbytes
    assert [note in text for text in shape.notes] == ([True] if note else [])


def test_windows_and_state_are_given_or_marked_unknown():
    def extras(config):
        shape = kv_shape(config)
        return shape.window_bytes_per_token, shape.window_tokens, shape.state_bytes

    assert extras(TINY) == (0, 0, 0)
    assert extras(MIXED | {"sliding_window": 16}) == (768, 16, 0)
    assert extras(TINY | {"sliding_window": 16}) == (None, None, 0)
    assert extras(TINY | {"full_attention_interval": 4}) == (0, 0, None)


def test_without_transformers_defaults_are_known_or_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34}
    assert kv_shape({"text_config": text}).bytes_per_token == 139_264
    text |= {"model_type": "mistral", "num_attention_heads": 32}
    with pytest.raises(ValueError, match=r"left to a default.*not installed"):
        kv_shape({"text_config": text})


def test_dtype_overrides_the_config():
    assert kv_shape(SMOL | {"torch_dtype": "odd"}, "float8").bytes_per_token == 11_520


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_hidden_layers": None}, "num_hidden_layers is missing"),
        ({"num_key_value_heads": 0}, "num_key_value_heads is missing or zero"),
        ({"num_key_value_heads": [1, 2]}, "whole number"),
        ({"head_dim": -4}, "whole number"),
        ({"hidden_size": 65}, "do not divide"),
        ({"dtype": "odd"}, "'odd'"),
        ({"multi_query": "false"}, "true or false"),
        ({"is_encoder_decoder": True}, "encoder-decoder"),
        ({"architectures": ["BertForMaskedLM"]}, "an encoder"),
        ({"layer_types": ["novel"]}, "'novel'"),
        ({"layer_types": ["full_attention"]}, "8 layers, and gives the types of 1"),
        ({"compress_ratios": [4, 128] * 4, "kv_reuse": 2}, "'compress_ratios', 'kv_reuse'"),
        ({"num_query_groups": 1}, "num_query_groups"),
        ({"attn_config": {"latent_size": 8}}, "attn_config.latent_size"),
        ({"per_layer_config": {"1": {"kv_source": 1}}}, "kv_source"),
        ({"rope_kv_heads": 1}, "rope_kv_heads"),
        ({"schedule": [0, 1] * 4}, "schedule"),
        ({"linear_attn_config": {"full_attn_layers": [0, 4]}}, "from 1 to 8"),
        ({"layer_types": ["mamba"] * 8}, "no layer keeps KV"),
        ({"state_size": 16}, "recurrent"),
        ({"block_configs": [{}]}, "block_configs"),
    ],
)
def test_what_would_be_a_guess_is_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        kv_shape(TINY | change)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_loads_from_file_or_folder(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(SMOL), encoding)
    assert load_config(str(tmp_path)) == load_config(f"{tmp_path}/config.json") == SMOL


@pytest.mark.parametrize(("text", "cause"), [("{\n,", "line 2"), ("[]", "no JSON object")])
def test_bad_file_is_named(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=f"config.json.*{cause}"):
        load_config(str(tmp_path))


def test_hub_name_without_the_client_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ValueError, match="pip install huggingface_hub"):
        load_config("org/model")


def test_config_past_a_limit_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"/dev/zero is too large.* 16 MiB"):
        load_config("/dev/zero")
    (tmp_path / "config.json").write_text('{"text_config":' * 101 + "1" + "}" * 101)
    with pytest.raises(ValueError, match=r"config\.json.* the limit is 100 levels"):
        load_config(str(tmp_path))
    with pytest.raises(ValueError, match="10001 layers"):
        kv_shape({"layer_types": ["full_attention"] * 10_001})
