"""Models with sliding windows and recurrent layers."""

import threading

import pytest
import torch
import transformers

import kvflash
from kvflash.adapters.transformers import CachedModel, UncachedWarning, call, writer
from kvflash.adapters.transformers.prefill import CACHE_NAME
from kvflash.paged.codecs import Codec
from tests.adapters.models import (
    JAMBA,
    MAMBA,
    MAMBA2,
    assert_close,
    assert_identical,
    run,
    small,
    tokens,
)
from tests.adapters.test_transformers_generate import DEVICES, Faulty
from tests.support import fill, readable

pytestmark = pytest.mark.filterwarnings("error::kvflash.adapters.transformers.UncachedWarning")
WINDOWED = ["mistral", "gemma3_text", "gpt_oss", "llama4_text"]
RECURRENT = ["qwen3_next", "lfm2", "falcon_h1", MAMBA, MAMBA2, JAMBA]


def joined(*parts):
    return torch.cat(parts, dim=1)


def hit(cached, prompt, new_tokens=1):
    """The tokens that were read back. Also checks the output."""
    assert_close(run(cached, prompt, new_tokens), run(cached._model, prompt, new_tokens))
    return cached.report.cached_tokens


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", WINDOWED + RECURRENT)
def test_prompt_and_answer_hit_after_a_restart(path, kind, device):
    model, prompt = small(kind).to(device), tokens(27).to(device)
    with kvflash.open_sync(path, "64MiB") as store:
        cached = CachedModel(model, store, block_tokens=8)
        miss = run(cached, prompt, 15)
        assert cached.report.stored_tokens == 40
    with kvflash.open_sync(path) as store:
        cached = CachedModel(model, store, block_tokens=8)
        assert_identical(run(cached, prompt, 15), miss)
        assert (cached.report.cached_tokens, cached.report.stored_tokens) == (24, 0)
        assert hit(cached, joined(miss.sequences, tokens(20, seed=1).to(device)), 2) == 40


@pytest.mark.parametrize("window", [2, 8, 9, 20, 200])
def test_window_hits_at_any_block_and_reads_only_what_it_sees(kv, window):
    cached = CachedModel(small("mistral", sliding_window=window), kv, block_tokens=8)
    stored = run(cached, tokens(43), 24, prefill_chunk_size=13).sequences
    block_bytes = kv.stats().stored_bytes // 8
    for end in (8, 32, 48, 64):
        assert hit(cached, joined(stored[:, :end], tokens(3, seed=1)), 2) == end
        assert cached.report.cached_bytes == -(-min(end, window - 1) // 8) * block_bytes


def test_missing_block_of_a_window_costs_only_the_ends_that_need_it(kv):
    cached = CachedModel(small("gemma3_text"), kv, block_tokens=8)
    cached.warm(tokens(65))
    window = cached.block_keys(tokens(65))[8:]
    kv.delete(window[:3])
    assert hit(cached, tokens(65)) == 64
    kv.delete([window[6]])
    assert hit(cached, tokens(65)) == 48
    assert hit(cached, tokens(65)) == 64


def test_window_outlives_the_blocks_before_it(path):
    with kvflash.open_sync(path, "2MiB") as store:
        cached = CachedModel(small("mistral"), store)
        run(cached, tokens(1000), 1)
        for seed in range(1, 100):
            run(cached, tokens(97, seed), 1)
            if store.stats().evicted_blocks:
                break
        assert store.match(cached.block_keys(tokens(1000))) < 30
        assert hit(cached, tokens(1000)) == 992


@pytest.mark.parametrize("kind", ["gemma3_text", "lfm2"])
def test_returned_cache_goes_on_like_a_stock_one(kv, kind):
    model = small(kind)
    outputs = []
    for generator in (model, CachedModel(model, kv, block_tokens=8)):
        first = run(generator, tokens(27))
        assert not any("update" in vars(layer) for layer in first[CACHE_NAME].layers)
        longer = joined(first.sequences, tokens(9, seed=1))
        outputs.append(run(model, longer, **{CACHE_NAME: first[CACHE_NAME]}))
    assert_close(*outputs)


def test_stalled_store_costs_a_window_its_blocks_but_no_wait(kv, monkeypatch):
    monkeypatch.setattr(writer, "BACKLOG_BYTES", 10_000)
    decoded = threading.Event()

    def put(*args):
        assert decoded.wait(60)
        return kv.put(*args)

    def at_last_token(token_ids, scores):
        if token_ids.shape[1] == 69:
            decoded.set()
        return scores

    cached = CachedModel(small("mistral"), Faulty(kv, put=put), block_tokens=8)
    with pytest.warns(UncachedWarning, match="more slowly"):
        run(cached, tokens(10), 60, logits_processor=[at_last_token])
    assert cached.report.stored_tokens <= 8


def test_chunked_prefill_writes_a_windows_blocks_as_it_goes(kv, monkeypatch):
    monkeypatch.setattr(writer, "BACKLOG_BYTES", 10_000)
    model, seen = small("gemma3_text"), []
    cached = CachedModel(model, kv, block_tokens=8)
    model.register_forward_hook(lambda *_: seen.append(len(kv)))
    run(cached, tokens(203), 1, prefill_chunk_size=20)
    assert seen[-1] > 30
    assert hit(cached, tokens(203)) == 200


@pytest.mark.parametrize("kind", ["qwen3_next", MAMBA])
def test_second_user_of_a_system_prompt_pays_and_the_third_hits(kv, kind):
    cached = CachedModel(small(kind), kv, block_tokens=8)
    prompts = [joined(tokens(35), tokens(20, seed)) for seed in (1, 2, 3)]
    assert [hit(cached, prompt) for prompt in prompts] == [0, 0, 32]


@pytest.mark.parametrize("fault", ["evicted", "unreadable"])
def test_lost_checkpoint_falls_back_to_an_earlier_one(kv, monkeypatch, fault):
    monkeypatch.setattr(call, "PART_BYTES", 4096)
    lost = set()

    def get_into(keys, buffers):
        return [key not in lost and read for key, read in zip(keys, kv.get_into(keys, buffers))]  # noqa: B905

    cached = CachedModel(small("falcon_h1"), Faulty(kv, get_into=get_into), block_tokens=8)
    cached.warm(tokens(65)[:, :20])
    cached.warm(tokens(65))
    last_part = cached.block_keys(tokens(65))[-2]
    (kv.delete if fault == "evicted" else lost.update)([last_part])
    assert hit(cached, tokens(65)) == 16
    lost.clear()
    assert hit(cached, tokens(65)) == 64


def test_chat_costs_a_drive_that_is_away_none_of_its_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SPARED_CHECKPOINT_BYTES", 0)
    pair = [tmp_path / "a", tmp_path / "b"]
    with kvflash.open_sync(pair, "64MiB") as store:
        fill(store, range(100))
    with kvflash.open_sync(pair[0]) as store:
        cached, chat = CachedModel(small("falcon_h1"), store, block_tokens=8), tokens(20)
        for turn in range(4):
            chat = run(cached, joined(chat, tokens(40, seed=turn + 1)), 10).sequences
    with kvflash.open_sync(pair) as store:
        assert readable(store, range(100)) == list(range(100))


def test_chat_discards_its_old_checkpoints_but_not_shared_ones(kv, monkeypatch):
    monkeypatch.setattr(writer, "SPARED_CHECKPOINT_BYTES", 0)
    cached, chat = CachedModel(small("falcon_h1"), kv, block_tokens=8), tokens(20)
    cached.warm(chat)
    for turn in range(10):
        before = chat.shape[1]
        chat = run(cached, joined(chat, tokens(40, seed=turn + 1)), 10).sequences
        assert cached.report.cached_tokens == (before - 1) // 8 * 8
    schema, _ = cached._identity.schema()
    blocks = (chat.shape[1] - 1) // 8 * schema.groups[0].layout.block_bytes
    assert 20 * schema.checkpoint_bytes(0) > blocks
    assert kv.stats().stored_bytes <= 1.5 * blocks
    assert hit(cached, joined(tokens(20), tokens(9, seed=99))) == 16


@pytest.mark.parametrize("kind", ["gemma3_text", "lfm2", MAMBA2])
def test_warm_keeps_labels_and_salts_all_that_a_hit_needs(kv, kind):
    cached = CachedModel(small(kind), kv, block_tokens=8)
    assert cached.warm(tokens(32), "1h", salt="s", labels={"tenant": "a"}).stored_tokens == 32
    keys = cached.block_keys(tokens(32), salt="s")
    kv.set_quota({"tenant": "a"}, "4KiB")
    assert kv.match(keys) == len(keys) == len(kv)
    for prompt, expected in [(tokens(32), 24), (joined(tokens(32), tokens(3)), 32)]:
        run(cached, prompt, 1, salt="s")
        assert cached.report.cached_tokens == expected
    assert kv.purge({"tenant": "a"}).blocks == len(keys)
    cached.warm(tokens(32), salt="s")
    assert hit(cached, tokens(32)) == 0


def test_codec_packs_the_layers_that_it_names_and_shares_no_block(kv):
    model, read = small("gemma3_text"), []
    for codec in (None, Codec("int8", [3]), "int8"):
        cached = CachedModel(model, kv, codec=codec)
        miss, again = run(cached, tokens(70), 1), run(cached, tokens(70), 1)
        assert torch.dist(miss.logits[0], again.logits[0]) < 0.1 * miss.logits[0].norm()
        read.append(cached.report.cached_bytes)
    assert read[0] > read[1] > read[2] > 0
    assert len(kv) == 3 * 4
    with pytest.raises(ValueError, match="name 0, which has no keys"):
        CachedModel(small("lfm2"), kv, codec=Codec("int8", [0]))


def test_default_generation_config_of_gemma_3_hits(kv):
    model = small("gemma3_text")
    model.generation_config = transformers.GenerationConfig(cache_implementation="hybrid")
    cached = CachedModel(model, kv)
    assert [hit(cached, tokens(40)) for _ in range(2)] == [0, 32]
