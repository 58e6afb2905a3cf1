import copy
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import eager_attention_forward

from kvflash.adapters.transformers import CachedModel, PagedModel
from kvflash.paged import compress
from tests.adapters.models import tiny, tokens

CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def smollm32(smollm):
    return copy.deepcopy(smollm).float()


@pytest.fixture(scope="module")
def text(smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm.name_or_path)
    return torch.tensor(tokenizer.encode(topics["execmodel"])[:200])


def assert_close(logits, expected):
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)


def answer(paged, prompt, count):
    with paged.open(prompt) as sequence:
        new, chosen = prompt[sequence.tokens :], []
        for _ in range(count):
            new = [int(paged.step([sequence], [new]).argmax())]
            chosen += new
    return chosen


def kept_positions(whole, compressed):
    """`[layer, head, position]`, found by comparing the keys, not by asking the compression."""
    pool = whole.pool
    old, new = (pool.read(0, pool.on_device(each.table)) for each in (whole, compressed))
    pairs = zip(old[:, :, : whole.tokens], new, strict=True)
    return torch.stack([(a[:, :, None] == b[:, None]).all(3).any(2) for a, b in pairs])


def dense_logits(model, token_ids, kept):
    """The stock model's, but that tokens after the compression do not see what it evicted."""
    split, total = kept.shape[2], len(token_ids)

    def attend(module, queries, keys, values, mask, **options):
        seen = torch.ones(keys.shape[1], total, total, device=keys.device).tril().bool()
        seen[:, split:, :split] &= kept[module.layer_idx, :, None]
        mask = torch.where(seen, 0, -torch.inf).repeat_interleave(module.num_key_value_groups, 0)
        return eager_attention_forward(module, queries, keys, values, mask[None], **options)

    transformers.AttentionInterface.register("masked", attend)
    model.set_attn_implementation("masked")
    try:
        return model(token_ids[None]).logits[0, split:]
    finally:
        model.set_attn_implementation("sdpa")


def test_with_nothing_evicted_smollm_gives_the_stock_logits(smollm32, text):
    paged = PagedModel(smollm32, None, capacity="16MiB")
    sequence, logits = paged.open(), []
    for part in text[:80].split([40, 38, 1, 1]):
        logits.append(paged.step([sequence], [part], all_logits=True))
        compress(sequence, 1)
    assert_close(torch.cat(logits), smollm32(text[None, :80]).logits[0])


def check_against_masked_attention(model, token_ids, uniform):
    paged = PagedModel(model, None, capacity="24MiB", block_tokens=8)
    whole = paged.open()
    paged.step([whole], [token_ids[:192]])
    sequence = whole.fork()
    compress(sequence, 3, uniform=uniform)
    kept = kept_positions(whole, sequence)
    assert kept.float().mean() == pytest.approx(1 / 3)
    parts = token_ids[192:].split([1, 6, 1])
    logits = torch.cat([paged.step([sequence], [part], all_logits=True) for part in parts])
    assert_close(logits, dense_logits(model, token_ids, kept))
    assert (logits[:1] - paged.step([whole], parts[:1])).abs().max() > 0.05


def test_compressed_smollm_gives_the_logits_of_dense_attention_with_those_kvs_masked(
    smollm32, text
):
    check_against_masked_attention(smollm32, text, uniform=False)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("uniform", [False, True])
def test_a_compressed_cache_gives_the_logits_of_masked_attention(device, uniform):
    check_against_masked_attention(tiny().to(device), tokens(200)[0].to(device), uniform)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gpt2", "gpt_neox", "phi3", "opt"])
def test_a_ragged_batch_gives_each_sequence_its_stock_logits(kind, device):
    model = tiny(kind).to(device)
    paged = PagedModel(model, None, capacity="4MiB", block_tokens=4)
    prompts = [tokens(count, seed=count)[0].to(device) for count in (9, 30, 6, 310, 12)]
    sequences, splits = [paged.open() for _ in prompts], (8, 29, 1, 10, 7)
    paged.step(sequences, [p[:split] for p, split in zip(prompts, splits, strict=True)])
    logits = paged.step(sequences, [p[split:] for p, split in zip(prompts, splits, strict=True)])
    assert_close(logits, torch.stack([model(p[None]).logits[0, -1] for p in prompts]))


def test_bfloat16_gives_nearly_the_stock_logits(smollm, text):
    paged = PagedModel(smollm, None, capacity="4MiB")
    sequence = paged.open()
    paged.step([sequence], [text[:20]])
    logits, expected = (
        paged.step([sequence], [text[20:21]])[0],
        smollm(text[None, :21]).logits[0, -1],
    )
    assert (logits.float().softmax(0) - expected.float().softmax(0)).abs().sum() < 0.2


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_quarter_pool_that_offloads_gives_the_tokens_of_an_unbounded_one(kv, device):
    model, token_bytes = tiny().to(device), 256
    working_bytes = 8 * (64 + 3 * 16) * token_bytes

    def converse(store, capacity):
        paged = PagedModel(model, store, capacity=capacity, block_tokens=8)
        chats = [tokens(64, seed)[0].tolist() for seed in range(8)]
        for turn in range(3):
            for chat in chats:
                chat += tokens(8, 100 + turn)[0].tolist()
                chat += answer(paged, chat, 8)
        return chats, paged.pool.stats()

    (expected, unbounded), (chats, quarter) = (
        converse(None, "1MiB"),
        converse(kv, working_bytes // 4),
    )
    assert chats == expected
    assert unbounded.evicted_blocks == 0
    assert quarter.store_hits == unbounded.pool_hits > 0


@pytest.mark.parametrize("codec", [None, "int8"])
def test_a_pool_and_a_cached_model_read_each_others_blocks(kv, codec):
    model, first, second = tiny(), tokens(70), tokens(70, seed=1)
    cached = CachedModel(model, kv, codec=codec)
    paged = PagedModel(model, kv, capacity="1MiB", codec=codec)
    expected = cached.generate(first, max_new_tokens=1)[0, 70:].tolist()
    assert answer(paged, first[0], 1) == expected
    assert paged.pool.stats().store_hits == 2
    expected = answer(paged, second[0], 1)
    paged.pool.flush()
    assert cached.generate(second, max_new_tokens=1)[0, 70:].tolist() == expected
    assert cached.report.cached_tokens == 64


def test_a_failed_forward_pass_leaves_the_sequence_and_the_model_as_they_were(monkeypatch):
    model, prompt = tiny(), tokens(40)
    paged = PagedModel(model, None, capacity="1MiB")
    sequence = paged.open()
    paged.step([sequence], prompt[:, :5])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(model.model.norm, "forward", lambda hidden: 1 / 0)
        paged.step([sequence], tokens(50, seed=1))
    assert_close(paged.step([sequence], prompt[:, 5:]), model(prompt).logits[:, -1])


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("mistral", {"sliding_window": 16}, "sliding-window"),
        ("gemma2", {"layer_types": ["full_attention"] * 2}, "softcap"),
        ("bloom", {}, "cannot run from pages"),
        ("diffllama", {}, "other keys or values"),
    ],
)
def test_a_model_that_pages_cannot_serve_exactly_is_refused(kind, changes, reason):
    with pytest.raises(ValueError, match=reason):
        PagedModel(tiny(kind, **changes), None, capacity="1MiB")


def test_a_model_that_counts_positions_from_the_caches_length_is_refused(monkeypatch):
    model = tiny()
    forward = model.model.forward
    monkeypatch.setattr(model.model, "forward", lambda **kw: forward(**kw | {"position_ids": None}))
    with pytest.raises(ValueError, match="more than positions"):
        PagedModel(model, None, capacity="1MiB")


def test_a_model_that_has_changed_gets_none_of_its_old_kv():
    model = tiny()
    paged = PagedModel(model, None, capacity="1MiB")
    model.model.layers[0].self_attn.k_proj.weight.mul_(2)
    with pytest.raises(ValueError, match="make a new PagedModel"):
        paged.open()


def test_bad_steps_are_refused():
    model = tiny(max_position_embeddings=16)
    paged, other = (PagedModel(model, None, capacity="1MiB") for _ in range(2))
    sequence = paged.open()
    for new, message in [([128], "from 0 to 127"), ([-1], "from 0"), ([3] * 17, "context is 16")]:
        with pytest.raises(ValueError, match=message):
            paged.step([sequence], [new])
    with pytest.raises(ValueError, match="another pool"):
        other.step([sequence], [[3]])
    with torch.autocast("cpu"), pytest.raises(ValueError, match="autocast"):
        paged.step([sequence], [[3]])
    assert paged.pool.stats().held_bytes == 0
