import json
import multiprocessing
import os
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers

import kvflash
from kvflash.adapters.transformers import CachedModel, PagedModel
from kvflash.bench import recovery
from kvflash.bench.isolation import in_new_process
from kvflash.bench.recovery_report import FirstVisit, Measured, ReturnVisit, Served, describe
from kvflash.bench.recovery_visits import conversation
from kvflash.bench.serving import serve
from kvflash.cli.bench import main
from tests.adapters.models import tiny, tokens
from tests.compat.surface import assert_json_pinned


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=2, max_position_embeddings=256, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def bench(tmp_path, capsys):
    def call(*more):
        try:
            status = main(["recovery", f"--directory={tmp_path}", *more])
        except SystemExit as stop:
            status = stop.code
        assert not list(tmp_path.iterdir())
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def on_a_drive(tmp_path):
    try:
        recovery._check_drive(tmp_path, tmp_path)
    except ValueError:
        pytest.skip("the temporary directory is not on a drive")


def test_each_mode_gets_its_kv_from_where_it_should(bench, model, on_a_drive):
    sizes = ["--conversations=3", "--prompt-tokens=128", "--max-new-tokens=3"]
    status, out, _ = bench(f"--model={model}", "--device=cpu", "--output-format=json", *sizes)
    result = json.loads(out)
    assert_json_pinned("kvflash-bench recovery", result)
    checks, modes = result["checks"], result["modes"]
    # So small a model may well recompute sooner than it reads.
    assert checks.pop("gate") == result["passed"] == (status == 0)
    assert checks == {"same_tokens": True, "flash_from_drive": True, "ram_from_ram": True}
    assert [modes[m]["cached_tokens"] for m in ("recompute", "flash", "ram")] == [0, 288, 288]
    token_bytes = 2 * 2 * 32 * 4
    assert result["written_bytes"] == 3 * 128 * token_bytes
    assert modes["flash"]["drive_read_bytes"] >= 288 * token_bytes
    assert result["device"] == "cpu"
    # The pool has room for one conversation: four full blocks, and one for the answer.
    assert result["pool_bytes"] == 5 * 32 * token_bytes
    assert [modes[m]["evicted_blocks"] for m in ("recompute", "flash", "ram")] == [8, 8, 8]


@pytest.mark.parametrize("new_tokens", [1, 5])
def test_loop_serves_the_stored_prompt_first_and_answers_as_the_model_does(tmp_path, new_tokens):
    model, prompts = tiny(), [tokens(n, seed=n) for n in (40, 45, 70, 50, 62)]
    with kvflash.open_sync(tmp_path / "kv", "64MiB") as store:
        CachedModel(model, store).generate(prompts[2], max_new_tokens=1)
        paged = PagedModel(model, store, capacity=5 * 32 * 256)
        served = serve(paged, store, [p[0].tolist() for p in prompts], new_tokens, lambda: None)
    assert (served.cached_tokens, min(served.ttft_s)) == (64, served.ttft_s[2])
    assert served.answers == [
        model.generate(prompt, max_new_tokens=new_tokens)[0, -new_tokens:].tolist()
        for prompt in prompts
    ]
    assert paged.pool.stats().held_bytes == 0


def test_failure_in_the_new_process_is_one_line(bench, model, on_a_drive):
    status, out, err = bench(f"--model={model}", "--prompt-tokens=250")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "context of 256" in err


@pytest.mark.parametrize(
    ("option", "status", "words"),
    [("--prompt-tokens=32", 2, "over a block"), ("--directory=absent", 1, "not a directory")],
)
def test_bad_option_is_one_line(bench, option, status, words):
    found, out, err = bench(option)
    assert (found, out, err.count("\n")) == (status, "", 1)
    assert words in err


def test_directory_with_no_drive_behind_it_is_refused(bench, monkeypatch):
    monkeypatch.setattr(recovery, "drive_read_bytes", lambda: 0)
    status, _, err = bench()
    assert status == 1
    assert "do not come from a drive" in err


def test_sigterm_ends_the_process_and_removes_the_store(bench, model, on_a_drive, monkeypatch):
    # The first step of progress comes from a process that has the store open.
    monkeypatch.setattr(recovery.tqdm, "update", lambda _: signal.raise_signal(signal.SIGTERM))
    status, out, err = bench(f"--model={model}", "--prompt-tokens=200")
    assert (status, out, err) == (130, "", "kvflash-bench recovery: interrupted\n")
    assert not multiprocessing.active_children()


def test_process_that_dies_is_an_error():
    class Exit:
        def __reduce__(self):
            return os._exit, (7,)

    with pytest.raises(ChildProcessError, match="status 7"):
        in_new_process(Exit(), lambda: None)


def test_conversations_differ_from_their_first_block(tokenizer):
    prompts = [conversation(tokenizer, number, 500) for number in range(16)]
    assert {len(prompt) for prompt in prompts} == {500}
    assert len({tuple(prompt[:32]) for prompt in prompts}) == 16


def measured(sink_s=1.0, answer=2, **flash):
    """Two conversations of five blocks."""

    def run(step_s, last_token, *counts):
        served = Served([step_s, 2 * step_s], 4 * step_s, [[0, 1], [1, last_token]], 0, 0.0)
        return ReturnVisit(served, 0.0, *counts, stored_bytes=counts[-1], evicted_blocks=5)

    stats = SimpleNamespace(ioengine="threads", direct_io=True, written_bytes=1000)
    returns = {
        "recompute": [run(10, 2, 0, 0, 0)],
        "flash": [replace(run(2, answer, 0, 10, 1000), **flash)],
        "ram": [run(step_s, 2, 10, 0, 0) for step_s in (3, 0.5, 1)],
    }
    return Measured(FirstVisit([sink_s] * 2, 100, "cpu", 1, stats), returns, 10, 5)


def test_sinking_is_charged_to_the_whole_queue():
    result = describe(measured())
    assert result["modes"]["flash_with_sinking"] == {
        "ttft_s": pytest.approx({"p50": 4.5, "p99": 5.97}),
        "tokens_per_s": 0.4,
    }
    assert result["ttft_reduction"] == pytest.approx({"p50": 0.7, "p99": 0.7})
    assert result["recompute_over_flash"] == pytest.approx({"p50": 5, "p99": 5})
    assert result["flash_over_ram"] == pytest.approx({"p50": 2, "p99": 2})


def test_sinking_is_charged_in_the_order_of_serving():
    found = measured(served=Served([4.0, 2.0], 8.0, [[0, 1], [1, 2]], 0, 0.0))
    found.first.sink_s[:] = 3.0, 1.0
    ttft_s = describe(found)["modes"]["flash_with_sinking"]["ttft_s"]
    assert ttft_s == pytest.approx({"p50": 5.5, "p99": 7.95})


@pytest.mark.parametrize(
    ("fault", "failed"),
    [
        ({"sink_s": 5.4}, None),
        ({"sink_s": 5.6}, "25% less"),
        ({"answer": 3}, "different tokens"),
        ({"drive_read_bytes": 999}, "from the drive"),
        ({"drive_read_bytes": 700, "stored_bytes": 700}, None),
        ({"drive_read_bytes": 600, "stored_bytes": 700}, "from the drive"),
        ({"flash_hits": 9}, "from the drive"),
    ],
)
def test_verdict_sets_the_exit_status(bench, monkeypatch, fault, failed):
    monkeypatch.setattr("kvflash.cli.models.recovery.measure", lambda *_: measured(**fault))
    status, out, err = bench()
    assert (status, out.split()[-1]) == ((1, "FAIL") if failed else (0, "PASS"))
    assert failed in err if failed else not err
    assert "prefill ran on cpu" in out
