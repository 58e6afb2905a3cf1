"""A `CachedModel` where transformers' own helpers expect a model."""

import logging.handlers

import pytest
import torch
import transformers

from kvflash.adapters.transformers import CachedModel, UncachedWarning
from tests.adapters.models import tiny, tokens

TEXTS = [
    " ".join(f"On day {day} {who} lit the lamp." for day in range(days))
    for who, days in (("Ann", 8), ("Bob", 13), ("Eve", 5))
]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
GREEDY = {"max_new_tokens": 4, "do_sample": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder)
    tiny(vocab_size=len(tokenizer)).save_pretrained(folder)
    return folder


@pytest.fixture
def model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture
def make_pipeline(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return lambda model: transformers.pipeline(
        "text-generation", model=model, tokenizer=tokenizer, device="cpu"
    )


@pytest.fixture
def logged():
    """transformers' records do not reach `caplog`."""
    handler = logging.handlers.BufferingHandler(1000)
    transformers.logging.add_handler(handler)
    yield lambda: "\n".join(record.getMessage() for record in handler.buffer)
    transformers.logging.remove_handler(handler)


@pytest.mark.filterwarnings("error::kvflash.adapters.transformers.UncachedWarning")
@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("prompts", [TEXTS, CHATS], ids=["text", "chat"])
def test_pipeline_hits_and_answers_as_without_the_store(
    model, kv, make_pipeline, logged, prompts, batch_size
):
    expected = make_pipeline(model)(prompts, batch_size=batch_size, **GREEDY)
    cached = CachedModel(model, kv)
    pipe = make_pipeline(cached)
    assert pipe(prompts, batch_size=batch_size, **GREEDY) == expected
    assert pipe(prompts, batch_size=batch_size, **GREEDY) == expected
    assert cached.report.cached_tokens >= 32 * batch_size
    assert cached.report.stored_tokens == 0
    assert "not supported" not in logged()


def test_pipeline_still_names_a_model_that_it_does_not_support(kv, make_pipeline, logged):
    config = transformers.T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    make_pipeline(CachedModel(transformers.T5ForConditionalGeneration(config).eval(), kv))
    assert "'T5ForConditionalGeneration' is not supported" in logged()


def test_wrapper_is_not_taken_for_the_model(kv):
    cached = CachedModel(tiny(), kv)
    assert type(cached) is CachedModel
    assert not isinstance(cached, torch.nn.Module)


def test_continuous_batching_warns_that_it_bypasses_the_store(kv):
    cached = CachedModel(tiny(), kv)
    options = {
        "generation_config": transformers.GenerationConfig(eos_token_id=-1, **GREEDY),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            num_blocks=16, max_batch_tokens=64
        ),
    }
    expected = cached.generate(tokens(40), **GREEDY)[0, 40:].tolist()
    with pytest.warns(UncachedWarning, match="generate_batch keeps a cache of its own"):
        (output,) = cached.generate_batch(tokens(40).tolist(), **options).values()
    assert output.generated_tokens == expected
    assert "generate_batch" in cached.report.uncached_reason
    with pytest.warns(UncachedWarning, match="init_continuous_batching"):
        cached.init_continuous_batching(**options).destroy()
    with pytest.warns(UncachedWarning, match="continuous_batching_context_manager"):
        cached.continuous_batching_context_manager(**options)
