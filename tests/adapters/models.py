"""Small models of real architectures, and ways to compare their output."""

import pytest
import torch
import transformers

from kvflash.adapters.transformers.prefill import CACHE_NAME

NOT_ON_OLDEST = pytest.mark.skipif(
    transformers.__version__.startswith("5.17."), reason="runs uncached on transformers 5.17"
)
MAMBA, MAMBA2, JAMBA = (pytest.param(k, marks=NOT_ON_OLDEST) for k in ("mamba", "mamba2", "jamba"))
SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": None,
    "initializer_range": 0.2,
}


def tiny(kind="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tokens(count, seed=0):
    return torch.randint(3, 128, (1, count), generator=torch.Generator().manual_seed(seed))


def run(model, prompt, new_tokens=4, **kwargs):
    options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": new_tokens}
    return model.generate(prompt, **options | kwargs)


def run_from_ram(model, prompt, split, new_tokens=4, **kwargs):
    """transformers alone, with the prompt's first `split` tokens already in a cache."""
    with torch.no_grad():
        cache = model(prompt[:, :split], use_cache=True)[CACHE_NAME]
    return run(model, prompt, new_tokens, **{CACHE_NAME: cache}, **kwargs)


def assert_identical(output, expected):
    assert torch.equal(output.sequences, expected.sequences)
    assert torch.equal(torch.stack(output.logits), torch.stack(expected.logits))


def assert_close(output, expected):
    """For runs that split prefill at different places, and so round differently."""
    assert torch.equal(output.sequences, expected.sequences)
    torch.testing.assert_close(output.logits, expected.logits, atol=1e-3, rtol=1e-3)


def left_padded(rows):
    """The inputs of a batch, from `[1, tokens]` prompts."""
    width = max(row.shape[1] for row in rows)
    batch = torch.cat([torch.nn.functional.pad(row, (width - row.shape[1], 0)) for row in rows])
    return batch, {"attention_mask": (batch != 0).long()}


# Small values for whichever of these settings an architecture has.
_SMALL = SIZES | {
    "num_hidden_layers": 4,
    "max_position_embeddings": 1024,
    "sliding_window": 12,
    "attention_chunk_size": 12,
    "local_attention": 12,
    "vocab_size_per_layer_input": 128,
    "hidden_size_per_layer_input": 8,
    "first_k_dense_replace": 1,
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "attn_layer_indices": [1],
    "is_decoder": True,
    "expand": 2,
    "mamba_expand": 2,
    "mamba_d_ssm": 64,
}
for _size, _names in {
    1: "n_groups mamba_n_groups mamba_ngroups n_group topk_group",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts num_experts_per_token",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts n_head n_heads num_layers "
    "n_layer n_layers decoder_layers encoder_layers decoder_attention_heads rotary_dim "
    "encoder_attention_heads linear_num_key_heads linear_num_value_heads zero_expert_num",
    8: "head_dim global_head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim kv_lora_rank "
    "q_lora_rank linear_head_dim linear_num_heads "
    "linear_key_head_dim linear_value_head_dim state_size mamba_d_state ssm_state_size "
    "mamba_n_heads mamba_d_head mamba_num_heads mamba_head_dim num_heads mamba_chunk_size "
    "chunk_size time_step_rank mamba_dt_rank kv_channels",
    32: "d_model n_embd embedding_size emb_dim word_embed_proj_dim ffn_dim decoder_ffn_dim dff "
    "encoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp "
    "shared_intermediate_size moe_shared_expert_intermediate_size ffn_hidden_size lru_width "
    "expert_ffn_hidden_size dim_ff input_embedding_size output_embedding_size",
}.items():
    _SMALL |= dict.fromkeys(_names.split(), _size)
_SHARED_KV = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_CHANGES = {
    "dots1": {"n_shared_experts": 1},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma3n_text": _SHARED_KV,
    "gemma4_text": _SHARED_KV,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 12},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mpt": {"use_cache": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 7},
    # It clamps its time step in prefill but not in decoding, so the two differ without a store.
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "time_step_min": 1e-9},
    "zaya": {"num_experts_per_tok": 1},
}


def small_config(kind, **changes):
    """The architecture's own config, with its sizes cut down."""
    return _shrunk(transformers.CONFIG_MAPPING[kind], changes)


def _shrunk(config_class, changes, default=None):
    default = default or config_class()
    settings = {name: value for name, value in _SMALL.items() if name in vars(default)}
    if not getattr(default, "sliding_window", None):
        settings.pop("sliding_window", None)
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = 4
    if getattr(default, "pad_token_id", None) is not None:
        settings["pad_token_id"] = 0
    settings |= _CHANGES.get(default.model_type, {})
    for name in config_class.sub_configs:
        if isinstance(part := getattr(default, name, None), transformers.PreTrainedConfig):
            settings[name] = _shrunk(type(part), {}, part)
    return config_class(**settings | changes)


def small(kind, **changes):
    """Any causal architecture. Raises `MemoryError` if its config could not be cut down."""
    config = small_config(kind, **changes)
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(config)
    if sum(each.numel() for each in (*outline.parameters(), *outline.buffers())) > 30_000_000:
        raise MemoryError(f"{kind} is still large")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.generation_config.pad_token_id = None
    return model
