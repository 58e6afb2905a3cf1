"""What cannot be restored exactly runs as stock transformers does, with a warning."""

import peft
import pytest
import torch
import transformers

from kvflash.adapters.transformers import CachedModel, UncachedWarning
from kvflash.adapters.transformers.prefill import CACHE_NAME
from tests.adapters.models import assert_identical, run, tiny, tokens

PROMPT = tokens(70)


def assert_uncached(model, store, reason, prompt=PROMPT, options=dict):
    blocks = len(store)
    cached = CachedModel(model, store)
    torch.manual_seed(0)
    with pytest.warns(UncachedWarning, match=reason):
        output = run(cached, prompt, **options())
    torch.manual_seed(0)
    assert_identical(output, run(model, prompt, **options()))
    assert reason in cached.report.uncached_reason
    assert (cached.report.cached_tokens, len(store)) == (0, blocks)


CALLS = [
    ("padded", PROMPT, lambda: {"attention_mask": (torch.arange(70) < 68).long()[None]}),
    ("padded", PROMPT, lambda: {"pad_token_id": int(PROMPT[0, 5])}),
    ("assisted", PROMPT, lambda: {"prompt_lookup_num_tokens": 2}),
    ("assistant_model", PROMPT, lambda: {"assistant_model": tiny()}),
    ("inputs_embeds", None, lambda: {"inputs_embeds": torch.randn(1, 70, 32)}),
    ("position_ids", PROMPT, lambda: {"position_ids": torch.arange(70)[None] * 2}),
    (f"{CACHE_NAME} was passed", PROMPT, lambda: {CACHE_NAME: transformers.DynamicCache()}),
    ("cache_implementation", PROMPT, lambda: {"cache_implementation": "static"}),
    ("use_cache", PROMPT, lambda: {"use_cache": False}),
    ("output_hidden_states", PROMPT, lambda: {"output_hidden_states": True}),
    ("shape", None, dict),
]


@pytest.mark.parametrize(("reason", "prompt", "options"), CALLS, ids=[call[0] for call in CALLS])
def test_call_runs_uncached_though_its_prompt_is_stored(kv, reason, prompt, options):
    model = tiny()
    run(CachedModel(model, kv), PROMPT)
    assert_uncached(model, kv, reason, prompt, options)


def test_mode_set_in_the_models_generation_config_is_seen(kv):
    model = tiny()
    model.generation_config.prompt_lookup_num_tokens = 2
    assert_uncached(model, kv, "assisted")


def test_autocast_runs_uncached(kv):
    with torch.autocast("cpu"):
        assert_uncached(tiny(), kv, "autocast")


def t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=128, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config).eval()


def forgetful():
    """Ignores its convolution's state in a step of several tokens, where rounding is coarse."""
    model = tiny("lfm2", layer_types=["conv", "full_attention"]).bfloat16()
    conv = model.model.layers[0].conv
    conv.out_proj.weight.data *= 0.02
    forward = conv.forward

    def forget(hidden_states, *args, **kwargs):
        for cache in (*args, *kwargs.values()):
            if isinstance(cache, transformers.Cache) and hidden_states.shape[1] > 1:
                cache.layers[0].has_previous_state[0] = False
        return forward(hidden_states, *args, **kwargs)

    conv.forward = forget
    return model


def stateful():
    """Keeps state outside its cache."""
    model, seen = tiny(), [0]
    forward = model.model.embed_tokens.forward

    def count(token_ids):
        seen[0] = token_ids.shape[1] if token_ids.shape[1] > 2 else seen[0] + token_ids.shape[1]
        return forward(token_ids) + torch.arange(seen[0] - token_ids.shape[1], seen[0])[:, None] / 9

    model.model.embed_tokens.forward = count
    return model


def steered():
    model = tiny()
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output + 1)
    return model


def prompt_tuned():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    return peft.get_peft_model(tiny(), config).eval()


def rope(kind, **parameters):
    parameters |= {"rope_type": kind, "rope_theta": 10000.0, "factor": 2.0}
    return tiny(rope_parameters=parameters, max_position_embeddings=128)


LONG_ROPE = {
    "short_factor": [1.0] * 4,
    "long_factor": [2.0] * 4,
    "original_max_position_embeddings": 64,
}
MODELS = {
    "window that its attention does not have": lambda: tiny(sliding_window=100),
    "recurrent state": lambda: tiny("rwkv"),
    "ignores its conv state": forgetful,
    "other logits": stateful,
    "encoder-decoder": t5,
    "dynamic RoPE": lambda: rope("dynamic"),
    "longrope": lambda: rope("longrope", **LONG_ROPE),
    "not causal": lambda: tiny(is_causal=False),
    "training mode": lambda: tiny(attention_dropout=0.5).train(),
    "forward hook": steered,
    "PEFT adapter": prompt_tuned,
}


@pytest.mark.parametrize("reason", MODELS)
def test_model_runs_uncached(kv, reason):
    assert_uncached(MODELS[reason](), kv, reason)


def test_asking_for_hidden_states_once_does_not_spoil_later_hits(kv):
    model = tiny()
    cached = CachedModel(model, kv)
    run(cached, PROMPT)
    run(model, PROMPT, output_hidden_states=True)
    run(cached, PROMPT)
    assert cached.report.cached_tokens == 64


def test_hook_that_rewrites_the_models_input_stores_nothing(kv):
    def halve(module, args, kwargs):
        return args, kwargs | {"input_ids": kwargs["input_ids"] // 2}

    model = tiny()
    model.register_forward_pre_hook(halve, with_kwargs=True)
    assert_uncached(model, kv, "forward hook")


def test_global_hook_stores_nothing(kv):
    def steer(module, args, output):
        return output + 1 if isinstance(module, torch.nn.Linear) else None

    with torch.nn.modules.module.register_module_forward_hook(steer):
        assert_uncached(tiny(), kv, "global forward hook")
