"""`kvflash transformers-serve`, as a real server on loopback."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest
import transformers

import kvflash
from kvflash.cli.main import main
from tests.adapters.models import tiny
from tests.support import eventually

PROMPT = " ".join(f"On day {day} the keeper lit the lamp." for day in range(8))
CHAT = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 4, "temperature": 0}
ENDPOINTS = {
    "chat/completions": CHAT,
    "completions": {"prompt": PROMPT, "max_tokens": 4},
    "responses": {"input": PROMPT, "max_output_tokens": 4},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder)
    tiny(vocab_size=len(tokenizer)).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def long_only(request):
    if not request.config.getoption("--long"):
        pytest.skip("each server takes seconds to start; pass --long")


class Server:
    def __init__(self, folder, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._url, self._log = f"http://127.0.0.1:{port}", folder / f"{port}.log"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        command = [sys.executable, "-m", "kvflash", "transformers-serve", *arguments]
        command += [f"--store={folder / 'kv'}", "--capacity=64MiB"]
        command += ["--host", "127.0.0.1", "--port", str(port)]
        offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | offline, start_new_session=True
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def restored(self):
        return list(map(int, re.findall(r"kvflash: restored (\d+) of", self.log)))

    @property
    def stored(self):
        return list(map(int, re.findall(r"stored (\d+) tokens", self.log)))

    def wait_for(self, text):
        while text not in self.log:
            assert self.process.poll() is None, self.log
            time.sleep(0.05)

    def post(self, endpoint, **fields):
        self.wait_for("Uvicorn running")
        body = json.dumps(ENDPOINTS[endpoint] | fields).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._url}/v1/{endpoint}", body, headers)
        with self._opener.open(request) as response:
            return response.read().decode()

    def post_everywhere(self, **params):
        for endpoint in ENDPOINTS:
            for stream in (False, True):
                self.post(endpoint, stream=stream, kv_transfer_params=params)

    def chat(self, **fields):
        text = self.post("chat/completions", **fields)
        if not fields.get("stream"):
            return json.loads(text)["choices"][0]["message"]["content"]
        events = map(json.loads, re.findall(r"^data: (\{.*)", text, re.MULTILINE))
        return "".join(c["delta"].get("content") or "" for e in events for c in e["choices"])

    def stop(self):
        self.process.terminate()
        assert self.process.wait() == 0, self.log
        assert "Traceback" not in self.log


def test_second_request_hits_and_so_does_one_after_sigterm(model, tmp_path):
    with Server(tmp_path, "--model", model, "--label=tenant=acme") as server:
        server.post_everywhere(store=False)
        assert server.stored == [0] * 6
        for endpoint in ENDPOINTS:
            with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
                server.post(endpoint, stream=True, kv_transfer_params={"keep": "soon"})
            with refusal.value as response:
                assert "keep must be a time" in response.read().decode()
        answer = server.chat()
        assert server.chat(stream=True) == answer != ""
        assert server.restored[6:] == [0, 96]
        server.chat(messages=[{"role": "user", "content": PROMPT[::-1]}])
        server.stop()  # At once, before the store would commit by itself.
    stored = sum(server.stored)
    with kvflash.open_sync(tmp_path / "kv") as store:
        (usage,) = store.usage()
        assert (usage.blocks * 32, usage.labels["tenant"]) == (stored, "acme")

    # Here requests name the model, and its process is started for them.
    with Server(tmp_path, "--max-keep=10m") as server:
        assert server.chat(model=model, kv_transfer_params={"store": False}) == answer
        assert server.restored == [96]
        server.post("completions", model=model, kv_transfer_params={"keep": "1d", "tenant": "b"})
        server.stop()
    with kvflash.open_sync(tmp_path / "kv") as store:
        (usage,) = (each for each in store.usage() if each.labels["tenant"] == "b")
        assert (usage.blocks, store.stats().pinned_bytes > 0) == (2, True)
    with kvflash.open_sync(tmp_path / "kv", clock=lambda: time.time() + 660) as store:
        eventually(lambda: store.stats().pinned_bytes == 0)


@pytest.mark.usefixtures("long_only")
def test_models_share_the_store_and_hit_after_they_were_unloaded(model, tmp_path):
    (twin := tmp_path / "twin").symlink_to(model)
    with Server(tmp_path, "--model-timeout=1") as server:
        answer = server.chat(model=model)
        server.wait_for("Stopping a model's process")
        assert server.chat(model=model) == server.chat(model=str(twin)) == answer
        assert server.restored == [0, 96, 96]
        server.stop()


@pytest.mark.usefixtures("long_only")
def test_several_api_processes_hit_and_flush(model, tmp_path):
    with Server(tmp_path, model, "--api-server-count=2") as server:
        server.wait_for("Application startup complete")
        server.post_everywhere(store=False)
        assert server.chat() == server.chat()
        assert server.restored == [0] * 7 + [96]
        server.stop()
    with kvflash.open_sync(tmp_path / "kv") as store:
        assert store.stats().blocks == 3


@pytest.mark.usefixtures("long_only")
def test_continuous_batching_still_answers(model, tmp_path):
    with Server(tmp_path, model, "--continuous-batching", "--cb-num-blocks=16") as server:
        assert server.chat()
        assert "run without the KV store" in server.log
        server.stop()


@pytest.mark.parametrize("flag", ["--continuous-batching", "--compile"])
@pytest.mark.filterwarnings("default")
def test_mode_that_bypasses_the_store_is_warned_of_before_the_start(flag, tmp_path, capsys):
    assert main(["transformers-serve", f"--store={tmp_path}/kv", flag, str(tmp_path)]) == 1
    assert re.search(f"warning: {flag} .* without the KV store", capsys.readouterr().err)


def test_bad_input_ends_the_start_and_leaves_no_store(model, tmp_path, capsys):
    command = ["transformers-serve", f"--store={tmp_path}/kv"]
    with pytest.raises(SystemExit, match="2"):
        main([*command, "--prot=1"])
    assert "No such option" in capsys.readouterr().err
    assert main([*command, f"--model={tmp_path}"]) == 1
    assert str(tmp_path) in capsys.readouterr().err
    assert main(["transformers-serve", model]) == 1
    assert "needs --store" in capsys.readouterr().err
    for flag in ("--keep-share=2", "--max-keep=soon"):
        with pytest.raises(SystemExit, match="2"):
            main([*command, model, flag])
        assert "it must be a" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []

    with kvflash.open_sync(tmp_path / "kv", "64MiB"):
        assert main([*command, model]) == 1
    assert f"{tmp_path}/kv" in capsys.readouterr().err
