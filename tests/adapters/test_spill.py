"""Contexts larger than the page pool."""

import gc
import random
import signal
import subprocess
import sys
import weakref

import pytest
import torch

import kvflash
from kvflash.adapters.transformers import CachedModel, PagedModel
from kvflash.paged import PoolFullError, compress
from kvflash.paged.owners import OWNER_LABEL
from kvflash.paged.pool import pages_of
from tests.adapters.models import tiny, tokens
from tests.adapters.test_paged import CUDA, assert_close

TOKEN_BYTES, POOL_TOKENS = 256, 64
PROMPT = tokens(8 * POOL_TOKENS + 3)[0]


@pytest.fixture(autouse=True)
def no_grad_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy host, thousands of tiny kernels would wait for each other.
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def model():
    return tiny()


def spilling(model, store, pool_tokens=POOL_TOKENS, **options):
    capacity = pool_tokens * TOKEN_BYTES
    return PagedModel(model, store, capacity=capacity, block_tokens=8, spill=True, **options)


def prefill(paged, prompt, **options):
    sequence = paged.open(prompt, **options)
    paged.step([sequence], [prompt[sequence.tokens :]])
    return sequence


def assert_continues(paged, model, sequence, new=(5,)):
    logits = paged.step([sequence], [new])
    assert_close(logits, model(torch.tensor([sequence.token_ids])).logits[:, -1])


def spilled_bytes(store):
    return sum(usage.stored_bytes for usage in store.usage() if OWNER_LABEL in usage.labels)


def assert_all_freed(paged, store):
    assert (paged.pool.stats().held_bytes, paged.pool.stats().spilled_bytes) == (0, 0)
    assert (spilled_bytes(store), store.stats().pinned_bytes) == (0, 0)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_context_of_eight_times_the_pool_gives_the_stock_logits(kv, kind, device):
    model, prompt = tiny(kind).to(device), PROMPT.to(device)
    paged = spilling(model, kv, POOL_TOKENS * (2 if kind == "gpt2" else 1))
    with paged.open() as sequence:
        parts = prompt.split([500, *[1] * 10, 5])
        logits = [paged.step([sequence], [part], all_logits=True) for part in parts]
        assert_close(torch.cat(logits), model(prompt[None]).logits[0])
        stats = paged.pool.stats()
        assert stats.spilled_bytes == spilled_bytes(kv) >= 7 * stats.capacity_bytes
        assert (stats.recomputed_tokens, kv.stats().pinned_bytes > 0) == (0, True)
    assert_all_freed(paged, kv)


def test_smollm_in_bfloat16_gives_nearly_the_stock_logits(kv, smollm):
    paged = PagedModel(smollm, kv, capacity=16 * 23040, block_tokens=4, spill=True)
    prompt = tokens(40)
    with prefill(paged, prompt[0, :39]) as sequence:
        logits, expected = paged.step([sequence], prompt[:, 39:]), smollm(prompt).logits[:, -1]
    assert (logits.float().softmax(1) - expected.float().softmax(1)).abs().sum() < 0.2


def test_without_spill_a_long_context_is_refused(kv, model):
    paged = PagedModel(model, kv, capacity=POOL_TOKENS * TOKEN_BYTES)
    with pytest.raises(PoolFullError):
        paged.step([paged.open()], [PROMPT])


def test_a_step_reads_each_spilled_byte_once_and_the_next_layer_ahead(kv, model, monkeypatch):
    paged = spilling(model, kv)
    sequence, events, read = prefill(paged, PROMPT), [], kv.submit_get_into
    layer_of = {key: n for extent in sequence.extents for n, key in enumerate(extent.keys)}

    def note_read(keys, buffers):
        events.extend(layer_of[key] for key in keys)
        return read(keys, buffers)

    monkeypatch.setattr(kv, "submit_get_into", note_read)
    kv.flush()  # A read from staging is not counted.
    before = kv.stats().read_bytes
    with model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: events.append("mlp")):
        paged.step([sequence], [[5]])
    assert kv.stats().read_bytes - before == paged.pool.stats().spilled_bytes
    assert 0 < events[: events.index("mlp")].count(1) < events.count(1)


@pytest.mark.parametrize("seed", range(3))
def test_batches_forks_and_shared_prefixes_give_the_stock_logits(kv, model, seed):
    paged, choose = spilling(model, kv, 12 * 8), random.Random(seed)
    sequences = [prefill(paged, PROMPT[:110])]
    for turn in range(24):
        action, some = choose.random(), choose.choice(sequences)
        if len(sequences) == 4:
            sequences.remove(some)
            some.close()
        elif action < 0.4:
            sequences.append(some.fork())
        elif action < 0.6:
            sequences.append(paged.open(some.token_ids[: choose.randrange(200)]))
        batch = choose.sample(sequences, choose.randint(1, len(sequences)))
        new = [tokens(choose.choice([1, 1, 1, 7, 20, 100]), turn + n)[0] for n in range(len(batch))]
        expected = [
            model(torch.tensor([s.token_ids + more.tolist()])).logits[0, -len(more) :]
            for s, more in zip(batch, new, strict=True)
        ]
        all_logits = choose.random() < 0.5
        logits = paged.step(batch, new, all_logits=all_logits)
        assert_close(logits, torch.cat([e if all_logits else e[-1:] for e in expected]))
        held = {page for s in sequences for page in pages_of(s.table).tolist()}
        assert paged.pool.stats().held_bytes == len(held) * paged.pool.page_bytes
        assert paged.pool.stats().spilled_bytes == spilled_bytes(kv)
    assert paged.pool.stats().recomputed_tokens == 0
    for sequence in sequences:
        sequence.close()
    assert_all_freed(paged, kv)


def test_forks_share_spilled_pages_and_other_sequences_do_not(kv, model):
    paged = spilling(model, kv)
    first = prefill(paged, PROMPT)
    alone, fork = spilled_bytes(kv), first.fork()
    first.close()
    assert spilled_bytes(kv) == alone
    with prefill(paged, PROMPT) as other:
        keys = [{key for extent in s.extents for key in extent.keys} for s in (fork, other)]
        assert keys[0].isdisjoint(keys[1])
    assert_continues(paged, model, fork)
    assert paged.pool.stats().recomputed_tokens == 0


def test_a_long_prompts_blocks_reach_the_store_and_hit_after_a_restart(tmp_path, model):
    with kvflash.open_sync(tmp_path, "64MiB", staging="1MiB") as store:
        paged = spilling(model, store)
        prefill(paged, PROMPT).close()
        paged.pool.flush()
    with kvflash.open_sync(tmp_path) as store:
        paged = spilling(model, store)
        with paged.open(PROMPT) as sequence:
            assert sequence.tokens == 512
            assert_continues(paged, model, sequence, PROMPT[512:])
        cached = CachedModel(model, store, block_tokens=8)
        cached.generate(PROMPT[None], max_new_tokens=1)
        assert cached.report.cached_tokens == 512


def test_spilled_pages_are_exact_under_a_lossy_codec(kv, model):
    paged = spilling(model, kv, codec="int4")
    assert_continues(paged, model, prefill(paged, PROMPT[:200]))


def test_other_puts_do_not_evict_spilled_pages(tmp_path, model):
    with kvflash.open_sync(tmp_path, "4MiB") as store:
        paged = spilling(model, store)
        sequence = prefill(paged, PROMPT)
        for number in range(100):
            store.put([bytes([number]) * 32], [bytes(1 << 17)])
        store.flush()
        assert store.stats().evicted_blocks
        assert_continues(paged, model, sequence)
        assert paged.pool.stats().recomputed_tokens == 0


@pytest.mark.parametrize("fault", ["damaged", "deleted", "purged", "closed", "never readable"])
def test_pages_that_cannot_be_read_are_recomputed(tmp_path, model, fault, monkeypatch):
    with kvflash.open_sync(tmp_path, "8MiB") as store:
        paged = spilling(model, store)
        sequence = prefill(paged, PROMPT[:200], labels={"tenant": "acme"})
        fork, lost_tokens = sequence.fork(), sequence.spilled_tokens
        if fault == "damaged":
            store.flush()
            file = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
            for block in store.get([*sequence.extents[2].keys, sequence.extents[5].keys[1]]):
                at = file.read_bytes().index(block)
                with file.open("r+b") as opened:
                    opened.seek(at)
                    opened.write(bytes([block[0] ^ 1]))
            lost_tokens = 32
        elif fault == "deleted":
            store.delete(sequence.extents[-1].keys[1:])
            lost_tokens = 16
        elif fault == "purged":
            store.purge({"tenant": "acme"})
            assert spilled_bytes(store) == 0
        elif fault == "closed":
            store.close()
        else:
            read = store.submit_get_into
            monkeypatch.setattr(
                store, "submit_get_into", lambda k, b: read([bytes(32)] * len(k), b)
            )
        assert_continues(paged, model, sequence)
        assert_continues(paged, model, fork)
        if fault == "never readable":
            lost_tokens = 2 * sequence.spilled_tokens  # Once to the store, and once to RAM.
        assert paged.pool.stats().recomputed_tokens == lost_tokens
        assert any(e.in_ram for e in sequence.extents) == (fault in ("closed", "never readable"))
        assert_continues(paged, model, sequence, PROMPT[:80])
        sequence.close()
        fork.close()
        if fault != "closed":
            assert_all_freed(paged, store)


def test_without_a_store_pages_spill_to_bounded_ram(model):
    paged = spilling(model, None, spill_ram=200 * TOKEN_BYTES)
    for _ in range(2):
        with prefill(paged, PROMPT[:101]) as sequence:
            with pytest.raises(PoolFullError, match=r"spill_ram.*pass a store"):
                paged.step([sequence], [PROMPT])
            assert sequence.tokens == 101
            assert paged.pool.stats().spilled_bytes <= 101 * TOKEN_BYTES
            assert_continues(paged, model, sequence, PROMPT[:130])


def test_pages_past_a_tenants_quota_stay_in_ram(kv, model, caplog):
    kv.set_quota({"tenant": "acme"}, "64KiB")
    paged = spilling(model, kv, labels={"tenant": "acme"})
    assert_continues(paged, model, sequence := prefill(paged, PROMPT))
    assert 0 < spilled_bytes(kv) <= 65536
    assert caplog.text.count("stay in RAM") == 1
    paged = spilling(model, kv, labels={"tenant": "acme"}, spill_ram=0)
    with pytest.raises(PoolFullError, match="the store does not take them"):
        prefill(paged, tokens(100, seed=1)[0])
    sequence.close()


def test_an_error_in_a_later_pass_leaves_the_sequences_as_they_were(kv, model):
    paged, passes = spilling(model, kv), iter(range(5, -1, -1))
    sequences = [prefill(paged, PROMPT[:count]) for count in (101, 5)]
    hook = model.model.norm.register_forward_pre_hook(lambda *_: 1 / next(passes) and None)
    with hook, pytest.raises(ZeroDivisionError):
        paged.step(sequences, [PROMPT[:90], PROMPT])
    assert [sequence.tokens for sequence in sequences] == [101, 5]
    assert spilled_bytes(kv) == paged.pool.stats().spilled_bytes <= 101 * TOKEN_BYTES
    for sequence in sequences:
        assert_continues(paged, model, sequence)
        sequence.close()
    assert_all_freed(paged, kv)


@pytest.mark.parametrize("uniform", [False, True])
def test_a_spilled_sequence_is_compressed_as_one_that_fits(kv, model, uniform):
    pools = spilling(model, kv, 128), PagedModel(model, None, capacity="1MiB", block_tokens=8)
    spilled, fitting = (prefill(paged, PROMPT) for paged in pools)
    with pytest.raises(PoolFullError, match="raise the ratio"):
        compress(spilled, 2)
    other = prefill(pools[0], PROMPT[100:200])
    kv.delete(spilled.extents[3].keys)
    for sequence in (spilled, fitting):
        compress(sequence, 6, uniform=uniform)
    assert (spilled.lengths == fitting.lengths).all()
    assert_continues(pools[0], model, other, PROMPT[:100])  # It spills around the compressed one.
    other.close()
    assert spilled_bytes(kv) == 0
    assert_close(pools[0].step([spilled], [[5, 6]]), pools[1].step([fitting], [[5, 6]]))
    with pytest.raises(PoolFullError):
        pools[0].step([spilled], [PROMPT[:100]])
    assert_close(pools[0].step([spilled], [[7]]), pools[1].step([fitting], [[7]]))


def test_closing_a_sequence_does_not_cost_an_absent_drive_its_blocks(tmp_path, model):
    paths, keys = [tmp_path / "a", tmp_path / "b"], [bytes([n]) * 32 for n in range(16)]
    with kvflash.open_sync(paths, "64MiB") as store:
        store.put(keys, [bytes(1 << 20)] * 16)
    away = paths[1].rename(tmp_path / "away")
    with kvflash.open_sync(paths[0]) as store:
        assert len(store) < 16
        paged = spilling(model, store)
        prefill(paged, PROMPT[:200]).close()
        assert_all_freed(paged, store)
    away.rename(paths[1])
    with kvflash.open_sync(paths) as store:
        assert store.match(keys) == 16


_DIES = """
import os, sys, torch, kvflash
from kvflash.paged import Layout, Plane, Step
from kvflash.paged.spill import SpillingPool

layout = Layout((Plane(2, 8, torch.float32),) * 2, 32, "cpu")
for path, shared in zip(sys.argv[1:], (False, True)):
    store = kvflash.open_sync(path, "64MiB", shared=shared)
    options = {"capacity": 4096, "policy": "lru", "labels": None, "spill_ram": 0, "run": None}
    sequence = SpillingPool(layout, layout.namespace("m"), store, **options).open()
    for _ in range(3):
        with Step([sequence], [range(32)]) as step:
            step.attend(0, *torch.ones(3, 2, 32, 8))
    store.flush()
print(flush=True)
sys.stdin.read()
"""


def test_the_pages_of_a_killed_process_are_purged_and_those_of_a_live_one_are_not(tmp_path, model):
    paths = [tmp_path / "local", tmp_path / "shared"]
    with kvflash.open_sync(paths[1], "64MiB", shared=True) as shared:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", _DIES, *paths], **pipes) as child:
            child.stdout.readline()
            paged = spilling(model, shared)
            assert spilled_bytes(shared) == 8192
            sequence = prefill(paged, PROMPT[:200])
            child.send_signal(signal.SIGKILL)
        spilling(model, shared)
        assert spilled_bytes(shared) == paged.pool.stats().spilled_bytes
        assert_continues(paged, model, sequence)
        assert paged.pool.stats().recomputed_tokens == 0
    with kvflash.open_sync(paths[0]) as local:
        assert spilled_bytes(local) == 8192
        spilling(model, local)
        assert (spilled_bytes(local), len(local)) == (0, 2)  # Its public blocks stay.


def test_pages_of_another_container_are_purged_once_they_are_not_pinned(kv, model):
    kv.put([bytes(32)], [bytes(4096)], labels={OWNER_LABEL: "elsewhere-1-2-3"})
    with kv.pin([bytes(32)]):
        spilling(model, kv)
        assert spilled_bytes(kv) == 4096
    spilling(model, kv)
    assert spilled_bytes(kv) == 0


def test_a_dropped_pool_gives_back_its_memory_without_a_collection(kv, model):
    paged = spilling(model, kv)
    gc.disable()
    try:
        prefill(paged, PROMPT[:100]).close()
        pool = weakref.ref(paged.pool)
        del paged
        assert pool() is None
    finally:
        gc.enable()


def test_bad_options_and_too_many_open_sequences_are_refused(kv, model):
    with pytest.raises(TypeError, match="spill must be"):
        PagedModel(model, kv, capacity="1MiB", spill="no")
    with pytest.raises(ValueError, match="spill_ram"):
        spilling(model, kv, spill_ram="plenty")
    paged = spilling(model, kv, 16)
    with pytest.raises(ValueError, match="may have 16"):
        paged.open(labels={f"label{n}": "" for n in range(13)})
    sequences = [paged.open() for _ in range(3)]
    with pytest.raises(PoolFullError):
        paged.step(sequences, [[3], [4], [5]])
    assert [sequence.tokens for sequence in sequences] == [0, 0, 0]
    assert_all_freed(paged, kv)


def test_a_decode_step_allocates_no_more_for_a_longer_context(kv, model):
    paged, largest = spilling(model, kv), []
    for count in (128 + 3, 512 + 3):
        with prefill(paged, PROMPT[:count]) as sequence:
            with torch.profiler.profile(profile_memory=True) as profile:
                paged.step([sequence], [[5]])
            largest.append(max(event.self_cpu_memory_usage for event in profile.events()))
    assert 0 < largest[1] <= largest[0] < POOL_TOKENS * TOKEN_BYTES
