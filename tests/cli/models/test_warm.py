"""`kvflash warm`, and what `kvflash generate` then finds."""

import json
import os
from pathlib import Path

import pytest
import transformers

import kvflash
from kvflash.cli.main import main
from tests.adapters.models import tiny

SECRET = "secret of acme"
TEXT = "".join(f"Rule {number}: keep the café's lamp lit.\n" for number in range(8))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Small models with a real tokenizer and chat template, and blocks of 128 KiB."""
    folder = tmp_path_factory.mktemp("models")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 1024, "head_dim": 128}
    for name, model in ("llama", tiny(**sizes)), ("rwkv", tiny("rwkv", **sizes)):
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    tiny(**sizes).save_pretrained(folder / "roleless")
    tokenizer.chat_template = "{{ messages[-1].content }}"
    tokenizer.save_pretrained(folder / "roleless")
    return folder


@pytest.fixture
def prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompts").mkdir()
    Path("prompts/rules.txt").write_text(TEXT)
    return Path("prompts")


@pytest.fixture
def command(models, prompts, capsys):
    def call(name, *more):
        capsys.readouterr()
        try:
            status = main([name, f"--model={models}/llama", "--store=kv", "--capacity=8MiB", *more])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def cached_tokens(command):
    def generate(text, *more):
        Path("question.txt").write_text(text)
        options = ["--prompt-file=question.txt", "--max-new-tokens=1", "--json"]
        return json.loads(command("generate", *options, *more)[1])["cached_tokens"]

    return generate


@pytest.mark.parametrize(
    ("warm", "text", "generate"),
    [
        ([], TEXT + "Why?", []),
        (["--chat", "--codec=int8"], TEXT + "Why?", ["--chat", "--codec=int8"]),
        (["--system"], "Why?", ["--system-file=prompts/rules.txt"]),
    ],
)
def test_generate_hits_on_what_was_warmed(command, cached_tokens, warm, text, generate):
    done = "warmed 1 of 1 prompts: 96 tokens, {} of them new\n"
    assert command("warm", "prompts", *warm) == (0, done.format(96), "")
    assert command("warm", "prompts/rules.txt", *warm) == (0, done.format(0), "")
    assert cached_tokens(text, *generate) == 96


def test_salt_and_labels_reach_the_store_and_the_salt_stays_secret(
    command, cached_tokens, models, monkeypatch
):
    result = command("warm", "prompts", f"--salt={SECRET}", "--label=tenant=acme", "--keep=1h")
    assert cached_tokens(TEXT, "--label=tenant=other") == 0
    monkeypatch.setenv("KVFLASH_SALT", SECRET)
    assert cached_tokens(TEXT + "Why?") == 96
    assert SECRET not in str([result, command("warm", "--help")])
    assert not any(SECRET.encode() in file.read_bytes() for file in Path("kv").iterdir())
    with kvflash.open_sync("kv") as store:
        own = {"engine": "transformers", "model": f"{models}/llama"}
        usage = sorted(store.usage(), key=lambda each: each.labels["tenant"])
        assert [each.labels for each in usage] == [own | {"tenant": t} for t in ("acme", "other")]
        store.set_quota(own, "4KiB")
        assert [(each.labels["tenant"], each.blocks) for each in store.usage()] == [("acme", 3)]
    assert command("warm", "prompts", "--keep=0")[0] == 0
    with kvflash.open_sync("kv") as store:
        store.set_quota(own, "5KiB")
        assert len(store) == 0


def test_each_bad_file_is_named_and_the_others_are_warmed(command, prompts):
    (prompts / "sub").mkdir()
    (prompts / "sub/windows.txt").write_text(TEXT, "utf-16", newline="\r\n")
    (prompts / "sub/loop").symlink_to("..")
    (prompts / ".git").mkdir()
    for ignored in (".git/index", ".DS_Store", "rules.txt~", "Thumbs.db"):
        (prompts / ignored).write_bytes(b"\0")
    (prompts / "empty").touch()
    (prompts / "latin").write_text(TEXT, "latin-1")
    (prompts / "image\n\x1b[2J").write_bytes(b"GIF89a\0\0")
    (prompts / "long").write_text(" lamp" * 1025)
    (prompts / "short").write_text("Be brief.")
    (prompts / "link").symlink_to("absent")
    os.mkfifo(prompts / "pipe")
    with open(prompts / "huge", "wb") as sparse:
        sparse.truncate(1 << 40)
    kvflash.open_sync(prompts / "kv", "8MiB").close()

    status, out, err = command("warm", "prompts", "--store=prompts/kv")
    assert (status, out) == (1, "warmed 2 of 10 prompts: 192 tokens, 96 of them new\n")
    causes = [
        "prompts/link: No such file",
        "prompts/pipe is not a regular file",
        "prompts/empty is empty",
        "prompts/huge is over the limit",
        r"prompts/image\n\x1b[2J is binary",
        "prompts/latin is not",
        "prompts/long: the prompt has 1025 tokens",
        "prompts/short is shorter than one block",
    ]
    for line, cause in zip(err.splitlines(), causes, strict=True):
        assert cause in line


@pytest.mark.parametrize("keep", [[], ["--keep=1h"]])
def test_prompt_that_does_not_fit_costs_no_other_its_place(command, cached_tokens, prompts, keep):
    texts = {"a": " lamp" * 1000, "b": " ship" * 1000, "rules.txt": TEXT}
    for name, text in texts.items():
        (prompts / name).write_text(text)
    status, out, err = command("warm", "prompts", *keep)
    assert (status, out) == (1, "warmed 2 of 3 prompts: 1,088 tokens, 1,088 of them new\n")
    (line,) = err.splitlines()
    assert "prompts/b was not warmed: the store dropped it; it may be too small" in line
    assert [cached_tokens(texts[name] + "?") for name in ("a", "rules.txt")] == [992, 96]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["absent"], "cannot read absent: No such file"),
        (["nothing"], "no prompt files in nothing"),
        (["prompts", "--store="], "needs --store"),
        (["prompts", "--keep=soon"], "must be a time"),
        (["prompts", "--salt="], "it is empty"),
        (["prompts", "--label=tenant=" + "x" * 513], "may have 512"),
        (["prompts", *(f"--label=n{n}=v" for n in range(15))], "counts 'engine', 'model' too"),
        (["prompts", "--model={}/rwkv"], "cache of its own"),
        (["prompts", "--model={}/roleless", "--system"], "takes no system prompt"),
    ],
)
def test_bad_input_is_one_line_and_makes_no_store(command, models, options, message):
    Path("nothing").mkdir()
    status, out, err = command("warm", *(option.format(models) for option in options))
    (line,) = err.splitlines()
    assert message in line
    assert (bool(status), out, Path("kv").exists()) == (True, "", False)


def test_warm_joins_a_running_server_and_generate_shares(command, cached_tokens):
    with kvflash.open_sync("kv", "8MiB", shared=True) as engine:
        assert command("warm", "prompts")[0] == 0
        assert len(engine) > 0
    assert cached_tokens(TEXT, "--shared") > 0
