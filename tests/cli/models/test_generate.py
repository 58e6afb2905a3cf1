import json
import subprocess
import sys

import pytest
import transformers

import kvflash
from kvflash.cli.main import main
from tests.compat.surface import assert_json_pinned

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
PROMPT = " ".join(f"On day {day} the keeper lit the lamp." for day in range(8))


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    """Later options override these."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompt.txt").write_text(PROMPT)
    paths = ["--store=kv", "--capacity=256MiB", "--prompt-file=prompt.txt"]
    return ["generate", f"--model={SMOLLM}", "--max-new-tokens=6", *paths]


@pytest.fixture
def generate(arguments, capsys):
    def call(*more):
        try:
            status = main([*arguments, *more])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call


def test_new_process_restores_the_prompt_and_gives_the_same_answer(arguments, generate, tmp_path):
    uncached = json.loads(generate("--json", "--no-cache")[1])
    assert not (tmp_path / "kv").exists()
    miss = json.loads(generate("--json")[1])
    command = [sys.executable, "-m", "kvflash", *arguments, "--json"]
    hit = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert_json_pinned("kvflash generate", hit)

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    assert hit["prompt_tokens"] == len(tokenizer.encode(PROMPT)) == 80
    assert [run["cached_tokens"] for run in (uncached, miss, hit)] == [0, 0, 64]
    assert uncached["token_ids"] == miss["token_ids"] == hit["token_ids"]
    assert len(hit["token_ids"]) == 6
    assert hit["text"] == tokenizer.decode(hit["token_ids"])
    assert 0 < hit["restore_s"] < hit["ttft_s"]


def test_text_goes_to_stdout_and_the_summary_to_stderr(generate):
    miss = json.loads(generate("--chat", "--json")[1])
    status, out, err = generate("--chat")
    assert miss["prompt_tokens"] > 96
    assert (status, out) == (0, miss["text"] + "\n")
    assert f"restored 96 of {miss['prompt_tokens']} prompt tokens" in err


def test_codec_hits_only_on_blocks_of_its_own(generate):
    assert "restored 0 of 80" in generate("--codec=int4")[2]
    assert "restored 64 of 80 prompt tokens (427.5 KiB" in generate("--codec=int4")[2]
    assert "restored 0 of 80" in generate()[2]


def test_capacity_does_not_go_with_a_cluster(arguments, generate):
    arguments.remove("--store=kv")
    status, out, err = generate("--cluster=kv")
    assert (status, out) == (1, "")
    assert "leave out --capacity" in err


def test_answer_stops_at_the_end_of_the_context(generate, tmp_path):
    (tmp_path / "prompt.txt").write_text(" lamp" * 1023)
    status, out, err = generate(f"--model={GPT2}", "--json")
    assert (status, len(json.loads(out)["token_ids"])) == (0, 2)
    assert "context ends the answer" in err


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--prompt-file=empty.txt"], "is empty"),
        (["--prompt-file=absent.txt"], "No such file"),
        (["--prompt-file=other"], "Is a directory"),
        (["--prompt-file=long.txt", f"--model={GPT2}"], "1025 tokens but the context"),
        (["--prompt-file=book.txt", f"--model={GPT2}"], "far more tokens than the context"),
        (["--model=huge"], "tokenizer.json is over the limit of 256 MiB"),
        (["--model=./absent"], "cannot find the model"),
        (["--model=not a/valid/name"], "cannot find the model"),
        (["--model=other"], "no config.json"),
        (["--model=broken"], "cannot"),
        (["--chat", f"--model={GPT2}"], "no chat template"),
        (["--device=cuda:99"], "no device cuda:99"),
        (["--max-new-tokens=0"], "above zero"),
        (["--temperature=nan"], "must be a number"),
        (["--capacity=lots"], "must be a size"),
        (["--capacity=0"], "capacity"),
        (["--capacity=900TiB"], "capacity"),
        (["--store="], "needs --store"),
        (["--codec=int2"], "invalid choice"),
        (["--cluster=kv"], "not allowed with argument --store"),
        (["--store=long.txt"], "long.txt"),
    ],
)
def test_bad_input_is_one_line_and_changes_nothing(generate, tmp_path, options, message):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "long.txt").write_text(" lamp" * 1025)
    (tmp_path / "other").mkdir()
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/config.json").write_text("{")
    (tmp_path / "book.txt").write_text(" lamp" * 100_000)
    (tmp_path / "huge").mkdir()
    (tmp_path / "huge/config.json").write_text('{"model_type": "gpt2"}')
    with open(tmp_path / "huge/tokenizer.json", "wb") as sparse:
        sparse.truncate(1 << 30)
    before = snapshot(tmp_path)
    status, out, err = generate(*options)
    (line,) = err.splitlines()
    assert message in line
    assert (bool(status), out, snapshot(tmp_path)) == (True, "", before)


def test_store_in_use_is_one_line(generate):
    with kvflash.open_sync("kv", "256MiB"):
        status, out, err = generate()
    assert (status, out) == (1, "")
    assert "in use" in err.splitlines()[-1]


def test_vanishing_temperature_is_greedy(generate):
    greedy, cold = (generate("--no-cache", f"--temperature={t}")[:2] for t in (0, 1e-60))
    assert cold == greedy
