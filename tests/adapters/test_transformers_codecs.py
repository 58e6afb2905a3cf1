"""`CachedModel` with a codec."""

import threading

import pytest
import torch

from kvflash.adapters.transformers import CachedModel
from kvflash.adapters.transformers.prefill import CACHE_NAME
from kvflash.paged.codecs import Codec, Quantizer
from tests.adapters.models import assert_identical, run, run_from_ram, tiny, tokens

pytestmark = pytest.mark.filterwarnings("error::kvflash.adapters.transformers.UncachedWarning")


@pytest.mark.parametrize(
    ("codec", "bits", "error"), [("fp8", 8.375, 0.04), ("int8", 8.75, 0.01), ("int4", 4.75, 0.2)]
)
def test_hit_reads_fewer_bytes_and_gets_nearly_the_models_kv(smollm, kv, codec, bits, error):
    cached = CachedModel(smollm, kv, codec=codec)
    miss, hit = run(cached, tokens(70), 1), run(cached, tokens(70), 1)
    assert cached.report.cached_tokens == 64
    kv.flush()
    stats = kv.stats()  # The store may compress what the codec gives it.
    as_put_bytes = round(stats.stored_bytes * stats.compression_ratio)
    assert cached.report.cached_bytes == as_put_bytes == 64 * 60 * 3 * 64 * bits / 8
    for made, restored in zip(miss[CACHE_NAME].layers, hit[CACHE_NAME].layers, strict=True):
        for exact, lossy in ((made.keys, restored.keys), (made.values, restored.values)):
            exact, lossy = exact[:, :, :64].float(), lossy[:, :, :64].float()
            assert 0 < torch.dist(exact, lossy) / exact.norm() < error


def test_kv_computed_on_a_lossy_prefix_never_serves_an_exact_model(kv):
    model, prompt = tiny(), tokens(140)
    lossy, exact = CachedModel(model, kv, codec=Codec("int4", [0])), CachedModel(model, kv)
    run(exact, prompt[:, :40])
    run(lossy, prompt[:, :70])
    assert lossy.report.cached_tokens == 0
    run(lossy, prompt)
    assert (lossy.report.cached_tokens, lossy.report.stored_tokens) == (64, 64)
    run(exact, prompt)
    assert exact.report.cached_tokens == 32


def test_miss_answers_from_exact_kv_and_hits_agree_with_each_other(kv):
    model, prompt = tiny(), tokens(70)
    cached = CachedModel(model, kv, codec="int4")
    assert_identical(run(cached, prompt), run_from_ram(model, prompt, 64))
    assert_identical(run(cached, prompt), run(cached, prompt))


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="torch has no OpenMP")
def test_encoding_takes_one_thread_and_leaves_the_others_theirs(kv, monkeypatch):
    encode, seen, before = Quantizer.encode, set(), torch.get_num_threads()
    monkeypatch.setattr(
        Quantizer, "encode", lambda *args: (seen.add(torch.get_num_threads()), encode(*args))
    )
    torch.set_num_threads(2)
    try:
        run(CachedModel(tiny(), kv, codec="int8"), tokens(70))
        counts = [torch.get_num_threads()]
        later = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
        later.start()
        later.join()
    finally:
        torch.set_num_threads(before)
    assert (seen, counts) == ({1}, [2, 2])


@pytest.mark.parametrize(
    ("codec", "error", "message"),
    [
        ("zip", ValueError, "no codec 'zip'"),
        (True, TypeError, "such as 'int8'"),
        (Codec("int8", [2]), ValueError, "from 0 to 1"),
    ],
)
def test_bad_codec_is_refused_at_once(kv, codec, error, message):
    with pytest.raises(error, match=message):
        CachedModel(tiny(), kv, codec=codec)
