"""Batches, beams and several returned sequences, and the figures of a call."""

import prometheus_client
import pytest
import torch

from kvflash.adapters.prometheus import Exporter
from kvflash.adapters.transformers import CachedModel, UncachedWarning
from tests.adapters.models import JAMBA, MAMBA, assert_close, left_padded, run, small, tiny, tokens
from tests.adapters.test_transformers_layers import hit, joined

pytestmark = pytest.mark.filterwarnings("error::kvflash.adapters.transformers.UncachedWarning")
KINDS = ["llama", "gemma3_text", "qwen3_next", MAMBA, JAMBA]


def run_batch(cached, rows, new_tokens=4, **options):
    batch, mask = left_padded(rows)
    outputs = []
    for generator in (cached, cached._model):
        torch.manual_seed(0)
        outputs.append(run(generator, batch, new_tokens, **mask, **options))
    assert_close(*outputs)
    return outputs[0].sequences[:, batch.shape[1] :]


def each(cached, field):
    return [getattr(row, field) for row in cached.report.rows]


@pytest.mark.parametrize("kind", KINDS)
def test_rows_hit_their_own_lengths_and_store_what_they_would_alone(kv, kind):
    cached = CachedModel(small(kind), kv, block_tokens=8)
    rows = [tokens(43), tokens(24, seed=1), tokens(30, seed=2), tokens(3, seed=3)]
    run(cached, rows[0], 1)
    run(cached, rows[1][:, :12], 1)
    answers = run_batch(cached, rows, 11)
    assert each(cached, "prompt_tokens") == [43, 24, 30, 3]
    assert each(cached, "cached_tokens") == [40, 8, 0, 0]
    assert each(cached, "stored_tokens") == [8, 24, 40, 8]
    assert (cached.report.prompt_tokens, cached.report.cached_tokens) == (100, 48)
    chats = [joined(row, answer[None]) for row, answer in zip(rows, answers, strict=True)]
    assert [hit(cached, chat) for chat in chats] == [48, 32, 40, 8]


@pytest.mark.parametrize("kind", KINDS[:4])
def test_prefix_that_rows_share_is_computed_once_and_read_once(kv, kind):
    model, lengths = small(kind), []
    cached = CachedModel(model, kv, block_tokens=8)
    rows = [joined(tokens(64), tokens(5, seed)) for seed in (1, 2, 3)]
    model.register_forward_hook(
        lambda _, args, kwargs, out: lengths.append(kwargs["input_ids"].numel()), with_kwargs=True
    )
    run(cached, torch.cat(rows), 1)
    assert sum(lengths) == 64 + 3 * 5
    run(cached, rows[0], 1)
    alone, before = cached.report.cached_bytes, kv.stats().flash_hits
    run(cached, rows[0], 1)
    blocks = kv.stats().flash_hits - before
    run_batch(cached, [joined(tokens(64), tokens(9 * seed, seed)) for seed in (4, 5, 6)])
    assert each(cached, "cached_tokens") == [64] * 3
    assert each(cached, "cached_bytes") == [alone, 0, 0]
    assert kv.stats().flash_hits == before + 2 * blocks


def test_returning_chats_read_their_system_prompt_once(kv):
    cached = CachedModel(tiny(), kv, block_tokens=8)
    rows = [joined(tokens(64), tokens(9 * seed, seed)) for seed in (1, 2, 3)]
    for _ in range(2):
        run_batch(cached, rows, 1)
    assert each(cached, "cached_tokens") == [72, 80, 88]
    assert cached.report.cached_bytes == kv.stats().stored_bytes


def test_padding_after_a_rows_end_is_not_stored(kv):
    cached, rows = CachedModel(tiny(), kv, block_tokens=4), [tokens(9), tokens(14, seed=1)]
    answers = run_batch(CachedModel(tiny(), None), rows, 16)
    eos = next(int(token) for token in answers[0, 3:] if token not in answers[1])
    run_batch(cached, rows, 16, eos_token_id=eos, pad_token_id=0)
    kept = answers[0].tolist().index(eos)
    assert kept < 11
    assert each(cached, "stored_tokens") == [(9 + kept) // 4 * 4, 28]


def test_padding_is_inferred_without_a_mask_and_may_be_in_every_row(kv):
    cached = CachedModel(small("gemma3_text"), kv, block_tokens=8)
    batch = torch.nn.functional.pad(tokens(20), (5, 0))
    for expected in (0, 16):
        assert_close(run(cached, batch, pad_token_id=0), run(cached._model, batch, pad_token_id=0))
        assert (cached.report.prompt_tokens, cached.report.cached_tokens) == (20, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_model_whose_positions_count_the_padding_runs_batches_uncached(kv, dtype):
    cached = CachedModel(small("marian", is_encoder_decoder=False).to(dtype), kv)
    with pytest.warns(UncachedWarning, match="padded row"):
        run_batch(cached, [tokens(40), tokens(35)])
    assert (each(cached, "prompt_tokens"), len(kv)) == ([40, 35], 0)


def test_padded_batch_runs_uncached_once_llama_4_would_scale_its_attention(kv):
    model = small("llama4_text", floor_scale=32, attn_scale=4.0, no_rope_layer_interval=2)
    cached, rows = CachedModel(model, kv, block_tokens=8), [tokens(28), tokens(10, seed=1)]
    run_batch(cached, rows, 4)
    assert each(cached, "stored_tokens") == [24, 8]
    with pytest.warns(UncachedWarning, match="past 32 tokens"):
        answers = run_batch(cached, rows, 16)
    assert hit(cached, joined(rows[1], answers[1:])) == 8
    assert [hit(cached, tokens(50, seed=2)) for _ in range(2)] == [0, 48]


@pytest.mark.parametrize("kind", KINDS[:4])
@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}]
)
def test_beams_and_samples_hit_on_the_prompt_and_store_no_answer(kv, kind, options):
    cached, rows = CachedModel(small(kind), kv, block_tokens=8), [tokens(24), tokens(19, seed=1)]
    run_batch(cached, rows, 7, **options)
    assert each(cached, "stored_tokens") == [24, 16]
    run_batch(cached, rows, 2, **options)
    assert each(cached, "cached_tokens") == [16, 16]
    assert hit(cached, joined(rows[0], tokens(2))) == 24


@pytest.mark.parametrize("kind", KINDS)
def test_each_block_of_a_prompt_is_looked_up_once_whatever_the_layers(kv, kind):
    cached = CachedModel(small(kind), kv, block_tokens=8)
    for _ in range(2):
        run(cached, tokens(43), 1)
    assert (kv.stats().looked_up_blocks, kv.stats().found_blocks) == (10, 5)


def test_cold_prompt_lowers_the_hit_ratios(kv):
    cached, registry = CachedModel(tiny(), kv), prometheus_client.CollectorRegistry()
    with Exporter(kv, registry=registry, model=cached):
        for _ in range(2):
            run(cached, tokens(70))
        with pytest.warns(UncachedWarning):
            run(cached, tokens(10), use_cache=False)
    names = ("prompt_tokens", "cached_tokens", "misses", "flash_hits")
    values = [registry.get_sample_value(f"kvflash_{n}_total", {"store": "kvflash"}) for n in names]
    assert values == [150, 64, 2, 2]
    assert cached.totals == (150, 64)
    with pytest.raises(TypeError, match="CachedModel"):
        Exporter(kv, registry=registry, model=tiny())
