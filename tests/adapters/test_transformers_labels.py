"""Salts and labels for each call, and `warm`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvflash
from kvflash.adapters.backend import Jobs, Writer
from kvflash.adapters.transformers import CachedModel, PagedModel, UncachedWarning
from tests.adapters.models import assert_identical, run, tiny, tokens

pytestmark = pytest.mark.filterwarnings("error::kvflash.adapters.transformers.UncachedWarning")
OWN = {"engine": "transformers", "model": "LlamaForCausalLM"}


def blocks_by(store, name):
    return {each.labels.get(name): each.blocks for each in store.usage()}


def test_one_wrapper_serves_tenants_from_many_threads(kv):
    model, prompt, tenants = tiny(), tokens(70), "abcd"
    shared = CachedModel(model, kv, salt="unused", labels={"team": "x", "tenant": "nobody"})

    def serve(tenant):
        run(shared, prompt, salt=f"secret {tenant}", labels={"tenant": tenant})

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(serve, tenants * 2))
    usage = sorted(kv.usage(), key=lambda each: each.labels["tenant"])
    expected = [(OWN | {"team": "x", "tenant": tenant}, 2) for tenant in tenants]
    assert [(each.labels, each.blocks) for each in usage] == expected

    kv.purge({"tenant": "a"})
    for salt, cached_tokens in ("secret a", 0), ("secret b", 64), ("unused", 0):
        run(own := CachedModel(model, kv, salt=salt), prompt)
        assert own.report.cached_tokens == cached_tokens


def test_model_names_past_the_limit_are_shortened_and_stay_apart(kv):
    model = tiny()
    for first in "ab":
        model.config.name_or_path = f"/{first}/{'é' * 600}/llama"
        CachedModel(model, kv).warm(tokens(32), salt=first)
    assert [name[-7:] for name in blocks_by(kv, "model")] == ["é/llama"] * 2


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"labels": {"tenant": 7}}, TypeError),
        ({"labels": "acme"}, TypeError),
        ({"labels": {"tenant": "x" * 513}}, ValueError),
        ({"labels": {f"n{n}": "" for n in range(15)}}, ValueError),
        ({"salt": b"hunter2"}, TypeError),
    ],
)
def test_bad_salt_or_labels_raise_before_the_model_runs(kv, options, error):
    model, prompt = tiny(), tokens(70)
    cached, paged = CachedModel(model, kv), PagedModel(model, kv, capacity="1MiB")
    model.register_forward_hook(lambda *_: pytest.fail("the model ran"))
    for call in (
        lambda: CachedModel(model, kv, **options),
        lambda: PagedModel(model, kv, capacity="1MiB", **options),
        lambda: cached.generate(prompt, **options),
        lambda: cached.generate(prompt, num_beams=2, **options),
        lambda: cached.warm(prompt, **options),
        lambda: paged.open(prompt, **options),
    ):
        with pytest.raises(error) as raised:
            call()
        assert "hunter2" not in str(raised.value)


def test_uncached_call_gives_the_model_only_its_own_arguments(kv):
    model, prompt = tiny(), tokens(40)
    cached, expected = CachedModel(model, kv), run(model, prompt, use_cache=False)
    with pytest.warns(UncachedWarning, match="use_cache"):
        output = run(cached, prompt, use_cache=False, salt="s", labels={"tenant": "a"})
    assert_identical(output, expected)
    with pytest.warns(UncachedWarning, match="labels was passed"):
        assert_identical(run(cached, prompt, 1, labels=prompt), run(model, prompt, 1))


@pytest.mark.parametrize("length", [20, 32, 96, 100])
def test_warmed_prompt_hits_with_the_logits_of_a_miss(kv, length):
    model, longer = tiny(), tokens(130)
    cached, prompt, whole = CachedModel(model, kv), longer[:, :length], length // 32 * 32
    report = cached.warm({"input_ids": prompt, "attention_mask": torch.ones_like(prompt)})
    assert (report.stored_tokens, kv.match(cached.block_keys(prompt)) * 32) == (whole, whole)
    again = cached.warm(prompt[0].tolist())
    assert (again.cached_tokens, again.stored_tokens) == (whole, 0)
    assert_identical(run(cached, prompt, 1), run(CachedModel(model, None), prompt, 1))
    assert cached.report.cached_tokens == (length - 1) // 32 * 32
    run(cached, longer)
    assert cached.report.cached_tokens == whole


def test_kept_prompt_outlasts_a_restart_and_pressure_until_it_is_released(tmp_path):
    model, prompt, selector = tiny(), tokens(64), {"engine": "transformers"}
    with kvflash.open_sync(tmp_path / "kv", "8MiB") as store:
        cached = CachedModel(model, store)
        cached.warm(prompt, 3600, salt="s", labels={"tenant": "kept"})
        cached.warm(prompt)
    with kvflash.open_sync(tmp_path / "kv") as store:
        store.set_quota(selector, "4KiB")
        assert blocks_by(store, "tenant") == {"kept": 2}
        CachedModel(model, store).warm(prompt, 0, salt="s")
        store.set_quota(selector, "5KiB")
        assert len(store) == 0


def test_prompt_that_does_not_fit_warns_and_is_not_kept(kv):
    cached = CachedModel(tiny(), kv)
    kv.set_quota(OWN, "16KiB")
    with pytest.warns(UncachedWarning, match="not warmed.*quota"):
        assert cached.warm(tokens(100), "1h").stored_tokens == 64
    assert cached.warm(tokens(64, seed=1)).stored_tokens == 64


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["some text"], "tokenize it"),
        ([[]], "empty"),
        ([[5, 128]], "from 0 to 127"),
        ([tokens(4000)], "context"),
        ([tokens(40).repeat(2, 1)], "shape"),
        ([{"input_ids": [5, 6], "attention_mask": [0, 1]}], "padded"),
        ([{"input_ids": [5, 6], "pixel_values": [0]}], "pixel_values"),
        ([tokens(40), -1], "keep_s"),
    ],
)
def test_warm_refuses_bad_input_and_stores_nothing(kv, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CachedModel(tiny(), kv).warm(*arguments)
    assert len(kv) == 0


def test_warm_says_why_a_model_cannot_be_cached(kv):
    with pytest.warns(UncachedWarning, match="training mode"):
        assert CachedModel(tiny().train(), kv).warm(tokens(40)).uncached_reason


@pytest.mark.parametrize("policy", ["lru", "arc", "adaptive"])
def test_purge_reaches_a_tenants_pages_and_they_are_not_offloaded_again(kv, policy):
    model, prompt = tiny(), tokens(70)[0]
    paged = PagedModel(model, kv, capacity="64KiB", policy=policy, labels={"team": "x"})

    def serve(tenant):
        with paged.open(prompt, salt=tenant, labels={"tenant": tenant}) as sequence:
            found = sequence.tokens
            with sequence.fork() as child:
                paged.step([child], [prompt[found:]])
        return found

    assert [serve(tenant) for tenant in "abcdefa"] == [0] * 6 + [64]
    paged.pool.flush()
    assert blocks_by(kv, "tenant") == dict.fromkeys("abcdef", 2)
    assert all(each.labels.items() > (OWN | {"team": "x"}).items() for each in kv.usage())
    assert CachedModel(model, kv).warm(prompt, salt="b").cached_tokens == 64

    with paged.open(prompt, salt="a", labels={"tenant": "a"}) as running:
        assert paged.pool.purge({"tenant": "a"}, erase=True).blocks == 2
        logits = paged.step([running], [prompt[64:]])
    torch.testing.assert_close(logits, model(prompt[None]).logits[:, -1], atol=1e-3, rtol=1e-3)
    paged.pool.flush()
    assert blocks_by(kv, "tenant") == dict.fromkeys("bcdef", 2)
    assert [serve(tenant) for tenant in "ab"] == [0, 64]
    paged.pool.purge({"team": "x", "absent": None})
    assert (len(kv), paged.pool.stats().idle_bytes, paged.pool.stats().held_bytes) == (0, 0, 0)


def test_keep_ends_even_if_the_rest_of_the_prompt_does_not_fit(kv):
    cached, prompt = CachedModel(tiny(), kv), tokens(100)
    kv.set_quota(OWN, "16KiB")
    cached.warm(prompt[:, :64], "1h")
    with pytest.warns(UncachedWarning, match="not warmed"):
        cached.warm(prompt, 0)
    assert cached.warm(tokens(64, seed=1)).stored_tokens == 64


def test_labels_that_the_store_refuses_do_not_stop_a_pool(kv, monkeypatch, caplog):
    monkeypatch.setattr("kvflash.volume.placement.MAX_LABEL_SETS", 1)
    paged, prompt = PagedModel(tiny(), kv, capacity="64KiB"), tokens(70)[0]
    for tenant in "abcdefgh":
        with paged.open(salt=tenant, labels={"tenant": tenant}) as sequence:
            paged.step([sequence], [prompt])
    paged.pool.flush()
    assert blocks_by(kv, "tenant") == {"a": 2}
    assert caplog.text.count("were not stored: a store may have 1 distinct") == 1


def test_long_model_name_gives_the_same_label_as_under_an_engine(kv):
    model = tiny()
    model.config.name_or_path = name = "/models" * 100
    CachedModel(model, kv).warm(tokens(32))
    Jobs().start(Writer(kv, "vllm", {}).put([bytes(32)], [b"x"], name)).result()
    assert len({each.labels["model"] for each in kv.usage()}) == 1 < len(kv.usage())
