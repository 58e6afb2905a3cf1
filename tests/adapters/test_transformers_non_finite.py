"""KV with NaN or infinity is neither stored nor used, and its blocks can be put again."""

import pytest
import torch

import kvflash
from kvflash.adapters.transformers import CachedModel, PagedModel, UncachedWarning
from kvflash.paged import Layout, Plane
from tests.adapters.models import MAMBA, assert_close, left_padded, run, small, tiny, tokens

pytestmark = pytest.mark.filterwarnings("error::kvflash.adapters.transformers.UncachedWarning")
KINDS = ["llama", "gemma3_text", "qwen3_next", MAMBA]
CODECS = [None, "fp8", "int8", "int4"]
BAD_TOKEN = 127
SYSTEM = tokens(16) % 100 + 3
GOOD = torch.cat([SYSTEM, tokens(3, seed=1) % 100 + 3], 1)
BAD = torch.cat([SYSTEM, torch.tensor([[BAD_TOKEN]]), tokens(10, seed=2) % 100 + 3], 1)


def with_bad_token(model):
    embeddings = model.get_input_embeddings()
    embeddings.weight = torch.nn.Parameter(embeddings.weight.clone())  # Not the output layer's too.
    embeddings.weight.data[BAD_TOKEN] = torch.nan
    return model


def spoil(store, keys):
    """Replaces the blocks with ones in which every value, of any dtype, is NaN."""
    sizes = {key: size for key, size in zip(keys, store.sizes(keys), strict=True) if size}
    store.delete(sizes)
    store.put(sizes, [b"\xff" * size for size in sizes.values()])
    store.flush()


def next_logits(paged, prompt):
    with paged.open(prompt) as sequence:
        cached_tokens = sequence.tokens
        return cached_tokens, paged.step([sequence], [prompt[0, cached_tokens:]])[0]


def assert_right(logits, model, prompt):
    torch.testing.assert_close(logits, model(prompt).logits[0, -1], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_one_bad_value_shows_in_any_plane(dtype, codec):
    kinds = [Plane(2, 3, dtype)] * 2 + [Plane(2, 3, torch.float32)] * 2
    layout = Layout(kinds, 5, "cpu", codec=codec)

    def is_finite(number, value):
        planes = [torch.ones(1, 2, 5, 3, dtype=kind.dtype) for kind in kinds]
        planes[number][0, 1, 4, 2] = value
        rows = torch.empty(1, layout.block_bytes, dtype=torch.uint8)
        layout.encode(planes, rows)
        return layout.is_finite(rows[0].numpy().data)

    for number in range(4):
        assert is_finite(number, torch.finfo(dtype).max)
        assert not any(is_finite(number, bad) for bad in (torch.nan, torch.inf, -torch.inf))


@pytest.mark.parametrize("kind", KINDS)
def test_request_that_turns_to_nan_stores_none_and_spares_the_shared_prefix(kv, kind):
    cached = CachedModel(model := with_bad_token(small(kind)), kv, block_tokens=8)
    with pytest.warns(UncachedWarning, match="NaN or infinity"):
        run(cached, BAD)
    for block in kv.get(cached.block_keys(BAD)):
        if block is not None and len(block) > 1:
            assert torch.frombuffer(bytearray(block), dtype=torch.float32).isfinite().all()
    for _ in range(2):
        assert_close(run(cached, GOOD), run(model, GOOD))
    assert cached.report.cached_tokens == 16


def test_other_rows_of_its_batch_are_stored(kv):
    cached = CachedModel(model := with_bad_token(tiny()), kv, block_tokens=8)
    other = tokens(27, seed=3) % 100 + 3
    batch, mask = left_padded([BAD, other])
    with pytest.warns(UncachedWarning, match="NaN or infinity"):
        run(cached, batch, **mask)
    assert [row.stored_tokens for row in cached.report.rows] == [0, 24]
    assert_close(run(cached, other), run(model, other))


def test_prompt_that_turns_to_nan_is_not_warmed(kv):
    cached = CachedModel(with_bad_token(tiny()), kv, block_tokens=8)
    with pytest.warns(UncachedWarning):
        assert "NaN" in cached.warm(BAD, keep_s="1h").uncached_reason
    assert (len(kv), kv.stats().pinned_bytes) == (0, 0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kept", [False, True])
def test_one_call_replaces_all_nan_on_flash(kv, kind, kept):
    cached, prompt = CachedModel(model := small(kind), kv, block_tokens=8), tokens(83)
    cached.warm(prompt)
    spoil(kv, keys := cached.block_keys(prompt))
    kv.keep(keys, 3600 * kept)
    for expected in 0, 80:
        assert_close(run(cached, prompt), run(model, prompt))
        assert cached.report.cached_tokens == expected


@pytest.mark.parametrize("codec", CODECS)
def test_hit_ends_before_a_bad_block_and_only_that_is_replaced(kv, codec):
    cached, prompt = CachedModel(tiny(), kv, block_tokens=8, codec=codec), tokens(43)
    cached.warm(prompt)
    spoil(kv, cached.block_keys(prompt)[2:3])
    for expected in (16, 8), (40, 0):
        assert torch.stack(run(cached, prompt).logits).isfinite().all()
        assert (cached.report.cached_tokens, cached.report.stored_tokens) == expected


def test_nan_is_replaced_in_a_shared_store(path):
    with kvflash.open_sync(path, "64MiB", shared=True) as store:
        cached = CachedModel(tiny(), store, block_tokens=8)
        cached.warm(GOOD)
        spoil(store, cached.block_keys(GOOD))
        assert [cached.warm(GOOD).cached_tokens for _ in range(2)] == [0, 16]


@pytest.mark.parametrize("opened_before", [False, True])
def test_pool_shares_no_nan(opened_before):
    paged = PagedModel(model := with_bad_token(tiny()), None, capacity="1MiB", block_tokens=8)
    with paged.open() as early:
        assert next_logits(paged, BAD)[1].isnan().all()
        if opened_before:  # It fills the same blocks, and must not swap its own for the pool's.
            paged.step([early], [GOOD[0, :-1]])
            assert_right(paged.step([early], [GOOD[0, -1:]])[0], model, GOOD)
    for expected in 16 * opened_before, 16:
        cached_tokens, logits = next_logits(paged, GOOD)
        assert cached_tokens == expected
        assert_right(logits, model, GOOD)


@pytest.mark.parametrize("codec", [None, "int8"])
def test_pool_offloads_no_nan(kv, codec):
    paged = PagedModel(with_bad_token(tiny()), kv, capacity="1MiB", block_tokens=8, codec=codec)
    next_logits(paged, BAD)
    paged.pool.flush()
    assert len(kv) == 0


@pytest.mark.parametrize("spill", [False, True])
def test_pool_replaces_nan_on_flash(kv, spill):
    cached, prompt = CachedModel(model := tiny(), kv, block_tokens=8), tokens(83)
    cached.warm(prompt)
    spoil(kv, cached.block_keys(prompt)[1:])
    for expected in 8, 80:
        capacity = "16KiB" if spill else "1MiB"
        paged = PagedModel(model, kv, capacity=capacity, block_tokens=8, spill=spill)
        cached_tokens, logits = next_logits(paged, prompt)
        assert cached_tokens == expected
        assert_right(logits, model, prompt)
        paged.pool.flush()
