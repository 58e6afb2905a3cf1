"""Small models of real architectures, and ways to compare their output."""

import torch
import transformers

from kvflash.adapters.transformers.prefill import CACHE_NAME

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
