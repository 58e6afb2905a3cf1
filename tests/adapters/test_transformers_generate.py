"""Restoring and storing through `CachedModel.generate`."""

import subprocess
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch
import transformers

import kvflash
from kvflash.adapters.transformers import CachedModel, UncachedWarning, host_planes
from kvflash.adapters.transformers.prefill import CACHE_NAME
from kvflash.core import versions
from kvflash.paged import Layout, stager
from tests.adapters.models import assert_close, assert_identical, run, run_from_ram, tiny, tokens
from tests.support import python_command

pytestmark = pytest.mark.filterwarnings("error::kvflash.adapters.transformers.UncachedWarning")
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=NO_GPU)]


class Faulty:
    """A real store with some of its calls replaced."""

    def __init__(self, store, **calls):
        self._store = store
        vars(self).update(calls)

    def __getattr__(self, name):
        return getattr(self._store, name)


@pytest.fixture
def small_batches(monkeypatch):
    """Three blocks of the tiny model to a batch, and their planes are prefaulted."""
    monkeypatch.setattr(host_planes, "_MIN_PREFAULT_BYTES", 0)
    monkeypatch.setattr(stager, "BATCH_BYTES", 3 * 32 * 256)


@pytest.mark.parametrize("name", ["smollm", "gpt2"])
def test_reopened_store_gives_the_logits_of_a_cache_kept_in_ram(name, request, tmp_path):
    model, prompt = request.getfixturevalue(name), tokens(140)
    expected = run_from_ram(model, prompt, 128)
    for cached_tokens in (0, 128):
        with kvflash.open_sync(tmp_path / "kv", "256MiB") as store:
            cached = CachedModel(model, store)
            assert_identical(run(cached, prompt), expected)
        assert cached.report.cached_tokens == cached_tokens
        assert cached.report.stored_tokens == 128 - cached_tokens


def test_next_chat_turn_hits_on_the_previous_answer(smollm, kv):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm.name_or_path)
    cached = CachedModel(smollm, kv, block_tokens=8)
    chat = [{"role": "user", "content": "Describe a lighthouse."}]
    first = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    asked = first["input_ids"].shape[1]
    answer = cached.generate(**first, max_new_tokens=24)[0, asked:]

    chat.append({"role": "assistant", "content": tokenizer.decode(answer)})
    chat.append({"role": "user", "content": "Shorter, please."})
    second = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    cached.generate(**second, max_new_tokens=1)
    assert cached.report.cached_tokens == (asked + 23) // 8 * 8


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_many_batches_come_back_exactly(kv, small_batches, device, dtype):
    model, prompt = tiny().to(device, dtype), tokens(650).to(device)
    cached = CachedModel(model, kv)
    expected = run_from_ram(model, prompt, 640)
    assert_identical(run(cached, prompt), expected)
    assert_identical(run(cached, prompt), expected)
    assert cached.report.cached_tokens == 640


@pytest.mark.parametrize("device", DEVICES)
def test_blocks_written_while_decoding_hold_the_models_own_kv(kv, device):
    cached = CachedModel(tiny().to(device), kv, block_tokens=4)
    first = run(cached, tokens(6).to(device), 63)
    second = run(cached, first.sequences, 1)
    assert cached.report.cached_tokens == 68
    for made, restored in zip(first[CACHE_NAME].layers, second[CACHE_NAME].layers, strict=True):
        assert torch.equal(made.keys, restored.keys[:, :, :68])
        assert torch.equal(made.values, restored.values[:, :, :68])


@pytest.mark.parametrize("device", DEVICES)
def test_restore_reads_further_ahead_for_a_faster_device(kv, device, monkeypatch):
    started, at_decode, decode = [], [], Layout.decode
    store = Faulty(kv, submit_get_into=lambda *a: started.append(1) or kv.submit_get_into(*a))
    cached, prompt = CachedModel(tiny().to(device), store, codec="int8"), tokens(200).to(device)
    monkeypatch.setattr(stager, "BATCH_BYTES", 1)
    run(cached, prompt)
    monkeypatch.setattr(Layout, "decode", lambda *a: at_decode.append(len(started)) or decode(*a))
    run(cached, prompt)
    assert (at_decode[0], len(started)) == ({"cpu": 2, "cuda": 6}[device], 6)


@NO_GPU
def test_writing_follows_the_callers_cuda_stream(kv):
    model, prompt = tiny().cuda(), tokens(200).cuda()
    cached = CachedModel(model, kv)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_identical(run(cached, prompt, 40), run(cached, prompt, 40))
    assert cached.report.cached_tokens == 192


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_no_thread_makes_a_context_on_another_gpu_than_the_models(path):
    source = """
        import kvflash, torch
        from kvflash.adapters.transformers import CachedModel
        from tests.adapters.models import run, tiny, tokens
        torch.cuda.set_device(1)
        with kvflash.open_sync(sys.argv[1], "64MiB") as store:
            cached = CachedModel(tiny().cuda(), store)
            for _ in range(2):
                run(cached, tokens(70).cuda())
        assert cached.report.cached_tokens == 64
        assert not torch._C._cuda_hasPrimaryContext(0)
    """
    subprocess.run(python_command(source, path), check=True)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3", {"head_dim": 6}),
        ("mixtral", {"num_local_experts": 4}),
        ("gpt_neox", {}),
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32}),
        ("bloom", {}),
        ("gpt_bigcode", {}),
        ("deepseek_v3", {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 16}),
    ],
)
def test_other_architectures_hit_and_match_stock_generate(kv, kind, changes):
    model, prompt = tiny(kind, **changes), tokens(70)
    cached = CachedModel(model, kv)
    miss = run(cached, prompt)
    assert_identical(run(cached, prompt), miss)
    assert cached.report.cached_tokens == 64
    assert_close(miss, run(model, prompt))


@pytest.mark.parametrize(("length", "restored"), [(1, 0), (32, 0), (33, 32), (64, 32), (65, 64)])
def test_a_token_is_always_left_to_compute(kv, length, restored):
    cached = CachedModel(tiny(), kv)
    miss = run(cached, tokens(length))
    assert_identical(run(cached, tokens(length)), miss)
    assert cached.report.cached_tokens == restored


def test_prompt_that_parts_ways_restores_only_what_is_shared(kv):
    model = tiny()
    cached = CachedModel(model, kv)
    run(cached, tokens(200))
    other = torch.cat([tokens(200)[:, :100], tokens(100, seed=1)], dim=1)
    partial = run(cached, other)
    assert cached.report.cached_tokens == 96
    assert_close(partial, run(model, other))
    assert_identical(run(cached, other), partial)


def test_hit_computes_only_the_last_block(kv):
    model, lengths = tiny(), []
    cached = CachedModel(model, kv)
    run(cached, tokens(100))
    model.register_forward_hook(
        lambda _, args, out: lengths.append(out[CACHE_NAME].get_seq_length())
    )
    run(cached, tokens(100), 2)
    assert lengths == [100, 101]


def test_no_store_computes_what_a_miss_does(kv):
    model, lengths = tiny().bfloat16(), []
    storeless, cached = CachedModel(model, None), CachedModel(model, kv)
    # A model this small may round the same wherever its prefill is split.
    model.register_forward_hook(
        lambda _, args, out: lengths.append(out[CACHE_NAME].get_seq_length())
    )
    assert_identical(run(storeless, tokens(99), 1), run(cached, tokens(99), 1))
    assert lengths == [96, 99] * 2


def test_prefix_below_min_tokens_is_recomputed(kv):
    cached = CachedModel(tiny(), kv, min_tokens=64)
    for length, restored in [(40, 0), (40, 0), (70, 0), (70, 64)]:
        run(cached, tokens(70)[:, :length])
        assert cached.report.cached_tokens == restored


def test_sampling_options_and_callers_criteria_still_apply(kv):
    model, prompt = tiny(), tokens(70)
    criteria = transformers.StoppingCriteriaList([transformers.MaxLengthCriteria(75)])
    options = {"do_sample": True, "repetition_penalty": 1.5, "stopping_criteria": criteria}
    cached = CachedModel(model, kv)
    outputs = []
    for generator in (model, cached, cached):
        torch.manual_seed(1)
        outputs.append(run(generator, prompt, 20, prefill_chunk_size=24, **options))
    assert outputs[0].sequences.shape == (1, 75)
    assert_close(outputs[1], outputs[0])
    assert_identical(outputs[2], outputs[1])
    assert (cached.report.cached_tokens, len(criteria)) == (64, 1)


@pytest.mark.parametrize("place", ["argument", "config", "model"])
def test_chunked_prefill_computes_each_token_once(kv, place):
    model, lengths, chunked = tiny(), [], {"prefill_chunk_size": 24}
    options = {
        "argument": chunked,
        "config": {"generation_config": transformers.GenerationConfig(**chunked)},
        "model": {},
    }[place]
    if place == "model":
        model.generation_config.update(**chunked)
    cached = CachedModel(model, kv)
    model.register_forward_hook(
        lambda _, args, out: lengths.append(out[CACHE_NAME].get_seq_length())
    )
    for _ in range(2):
        run(cached, tokens(70), 1, **options)
    assert lengths == [24, 48, 64, 70, 70]


def test_restored_chain_is_evicted_from_its_tail(path, small_batches):
    with kvflash.open_sync(path, "1MiB") as store:
        cached = CachedModel(tiny(), store)
        for _ in range(2):
            run(cached, tokens(1921), 1)
        assert (cached.report.cached_tokens, store.stats().evicted_blocks) == (1920, 0)
        for seed in range(1, 100):
            run(cached, tokens(97, seed), 1)
            if store.stats().evicted_blocks:
                break
        run(cached, tokens(1921), 1)
    assert 960 < cached.report.cached_tokens < 1920


def test_untested_release_gets_one_warning(kv, monkeypatch, caplog):
    monkeypatch.setitem(versions.TESTED, "transformers", ("0.0.1",))
    versions.warn_if_untested.cache_clear()
    for _ in range(2):
        CachedModel(tiny(), kv)
    assert caplog.text.count(f"transformers {transformers.__version__} has not been tested") == 1


def test_works_in_inference_mode(kv):
    with torch.inference_mode():
        cached = CachedModel(tiny(), kv)
        assert_identical(run(cached, tokens(70)), run(cached, tokens(70)))
    assert cached.report.cached_tokens == 64


def test_threads_share_a_wrapper(kv):
    model = tiny()
    cached = CachedModel(model, kv)
    prompts = [tokens(100, seed % 3) for seed in range(9)]
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda prompt: run(cached, prompt), prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_close(output, run(model, prompt))
    assert len(kv) == 9


def test_blocks_reach_the_store_while_decoding_goes_on(kv):
    arrived = threading.Semaphore(0)

    def put(*args):
        statuses = kv.put(*args)
        arrived.release()
        return statuses

    def after_first_block(token_ids, scores):
        if token_ids.shape[1] == 34:
            assert arrived.acquire(timeout=60)
            assert len(kv) == 1
        return scores

    cached = CachedModel(tiny(), Faulty(kv, put=put))
    run(cached, tokens(10), 60, logits_processor=[after_first_block])
    assert len(kv) == 2


def test_decoding_does_not_wait_for_a_stalled_store(kv):
    decoded = threading.Event()

    def put(*args):
        assert decoded.wait(60)
        return kv.put(*args)

    def at_last_token(token_ids, scores):
        if token_ids.shape[1] == 139:
            decoded.set()
        return scores

    cached = CachedModel(tiny(), Faulty(kv, put=put))
    run(cached, tokens(40), 100, logits_processor=[at_last_token])
    assert cached.report.stored_tokens == 128


@pytest.mark.parametrize("bad", [0, 3, 7])
def test_block_that_fails_its_read_ends_the_prefix(kv, small_batches, bad):
    model, prompt, chain = tiny(), tokens(330), []

    def sizes(keys):
        chain[:] = keys
        return kv.sizes(keys)

    def submit_get_into(keys, buffers):
        buffers, index, read = list(buffers), keys.index(chain[bad]), Future()
        results = kv.get_into(keys, buffers)
        if buffers[index] is not None:
            buffers[index][:] = b"\xff" * len(buffers[index])
            results[index] = False
        read.set_result(results)
        return read

    cached = CachedModel(model, Faulty(kv, sizes=sizes, submit_get_into=submit_get_into))
    run(cached, prompt)
    assert_close(run(cached, prompt), run(model, prompt))
    assert cached.report.cached_tokens == 32 * bad


def test_nothing_is_put_after_a_dropped_block(kv, small_batches):
    def put(keys, blocks, start, labels):
        return kv.put(keys, blocks, start) if start != 3 else [kvflash.PutStatus.DROPPED] * 3

    cached = CachedModel(tiny(), Faulty(kv, put=put))
    with pytest.warns(UncachedWarning, match="dropped"):
        run(cached, tokens(330), 40)
    assert (cached.report.stored_tokens, len(kv)) == (96, 3)


def test_block_too_large_for_the_store_warns_and_keeps_the_answer(tmp_path):
    model, prompt = tiny(head_dim=512, num_hidden_layers=8), tokens(200)
    with (
        kvflash.open_sync(tmp_path / "kv", "64MiB") as store,
        pytest.warns(UncachedWarning, match="not stored"),
    ):
        output = run(CachedModel(model, store, block_tokens=160), prompt)
    assert_identical(output, run_from_ram(model, prompt, 160))


def test_failed_generate_leaves_no_thread_behind(kv):
    threads = []

    def fail(token_ids, scores):
        if token_ids.shape[1] > 72:
            threads.extend(each for each in threading.enumerate() if "kvflash-writer" in each.name)
            raise KeyboardInterrupt
        return scores

    # The traceback is kept, or collecting the writer would end its thread too.
    with pytest.raises(KeyboardInterrupt) as _kept:
        run(CachedModel(tiny(), kv), tokens(70), 10, logits_processor=[fail])
    assert [thread.is_alive() for thread in threads] == [False]


def test_closed_store_raises(kv):
    cached = CachedModel(tiny(), kv)
    kv.close()
    with pytest.raises(kvflash.Error, match="closed"):
        run(cached, tokens(70))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model": "gpt2"}, TypeError, "model must be"),
        ({"store": "/mnt/kv"}, TypeError, "open_sync"),
        ({"block_tokens": 0}, ValueError, "block_tokens"),
        ({"min_tokens": -1}, ValueError, "min_tokens"),
        ({"salt": b"x"}, TypeError, "salt"),
    ],
)
def test_bad_arguments_are_refused(kv, changes, error, message):
    with pytest.raises(error, match=message):
        CachedModel(**{"model": tiny(), "store": kv} | changes)


async def test_asyncio_store_is_refused(tmp_path):
    async with kvflash.open(tmp_path / "kv", "64MiB") as store:
        with pytest.raises(TypeError, match="open_sync"):
            CachedModel(tiny(), store)


def test_prompt_longer_than_the_store_keeps_its_head_and_warns(tmp_path):
    model, prompt = tiny(head_dim=64), tokens(600)
    with kvflash.open_sync(tmp_path / "kv", "1MiB") as store:
        cached = CachedModel(model, store)
        for _ in range(2):
            with pytest.warns(UncachedWarning, match="dropped"):
                assert_close(run(cached, prompt), run(model, prompt))
    assert 0 < cached.report.cached_tokens < 576


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError])
def test_writer_out_of_memory_keeps_the_answer(kv, monkeypatch, error):
    def encode(*args):
        raise error

    monkeypatch.setattr(Layout, "encode", encode)
    model, prompt = tiny(), tokens(70)
    with pytest.warns(UncachedWarning, match="MemoryError"):
        assert_identical(run(CachedModel(model, kv), prompt), run_from_ram(model, prompt, 64))


@NO_GPU
def test_writing_many_blocks_reserves_little_gpu_memory(kv):
    cached, prompt = CachedModel(tiny().cuda(), kv, block_tokens=4), tokens(6).cuda()
    run(cached, prompt, 8)
    before = torch.cuda.memory_reserved()
    run(cached, prompt, 200)
    assert torch.cuda.memory_reserved() - before < 16 * 2**20


def test_wrapper_survives_chained_calls_and_passes_settings_on(kv):
    cached = CachedModel(tiny(), kv).to("cpu").eval()
    cached.generation_config = transformers.GenerationConfig(max_new_tokens=3)
    assert cached.generate(tokens(70)).shape == (1, 73)
    assert cached.report.stored_tokens == 64


def test_arguments_may_be_positional(kv):
    cached, config = CachedModel(tiny(), kv), transformers.GenerationConfig(max_new_tokens=9)
    criteria = [transformers.StoppingCriteriaList([lambda ids, _: ids[:, 71:].any(dim=1)])]
    assert cached.generate(tokens(70), config, None, *criteria).shape == (1, 72)
    assert cached.report.stored_tokens == 64


def test_report_without_a_store_is_of_the_last_call():
    cached = CachedModel(tiny(), None)
    run(cached, tokens(8), use_cache=False)
    run(cached, tokens(8))
    assert cached.report.uncached_reason is None


@pytest.mark.parametrize(("length", "message"), [(0, "is empty"), (65, "context is 64")])
def test_prompt_of_impossible_length_is_refused(kv, length, message):
    with pytest.raises(ValueError, match=message):
        run(CachedModel(tiny("gpt2", n_positions=64), kv), tokens(length))
    assert len(kv) == 0
