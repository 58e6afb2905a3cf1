"""Time to first token of a restarted `vllm serve`: recompute, vLLM's `fs` tier, and kvflash.

For each tier, one server answers the prompts and is stopped, and a second answers them from the
drive. The script fails unless those were loaded, read from the drive by the kernel's count, and
gave the same tokens. Arguments after `--` go to `vllm serve`. Prints one JSON object.
"""

import argparse
import contextlib
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from kvflash.bench.document import QUESTION, logbook

CHUNK_TOKENS = 256
TAIL_TOKENS = 16
NEW_TOKENS = 16
START_PATIENCE_S = 600
SETTLE_S = 2  # For the writes to become durable, in case vLLM kills its engine.
CPU_OPTIONS = {
    "--dtype": "float32",
    "--max-model-len": "4096",
    "--kv-cache-memory-bytes": str(512 << 20),
    "--kernel-config": '{"enable_jit_warmup": false}',
    "--compilation-config": '{"custom_ops": ["none"]}',
}


def make_command(tier, folder, serve, arguments):
    """`serve` are the arguments of `vllm serve`."""
    extra = {"cpu_bytes_to_use": arguments.cpu_bytes, "block_size": CHUNK_TOKENS}
    if arguments.cpu:
        extra |= {"spec_name": "CopyingSpec", "spec_module_path": "vllm_cpu_worker"}
    if tier == "kvflash":
        own = [str(folder), "--capacity", arguments.capacity, "--extra-config", json.dumps(extra)]
        own.append("--no-compress")  # So that the kernel's count of reads must cover every byte.
        return [sys.executable, "-m", "kvflash", "vllm", *own, "--", *serve]
    tiers = {"secondary_tiers": [{"type": "fs", "root_dir": str(folder)}]}
    transfer = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"spec_name": "TieringOffloadingSpec"} | extra | tiers,
    }
    more = ["--shutdown-timeout", "20", "--kv-transfer-config", json.dumps(transfer)]
    return ["vllm", "serve", *serve, *more]


class Server:
    def __init__(self, process, url):
        self._process, self._url = process, url
        self.stopping = threading.Event()

    def complete(self, prompt, on_first_token=lambda: None):
        """Gives the seconds to the first token, and the tokens."""
        body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        request = urllib.request.Request(
            f"{self._url}/v1/completions",
            json.dumps(body | {"stream": True, "return_token_ids": True}).encode(),
            {"Content-Type": "application/json"},
        )
        started, times_s, tokens = time.perf_counter(), [], []
        with urllib.request.urlopen(request) as stream:
            for line in stream:
                if line.startswith(b"data: {"):
                    times_s.append(time.perf_counter() - started)
                    if len(times_s) == 1:
                        on_first_token()
                    tokens += json.loads(line.removeprefix(b"data: "))["choices"][0]["token_ids"]
        assert len(tokens) == NEW_TOKENS
        return times_s[0], tokens

    def post(self, path, body=None):
        data, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(self._url + path, data, headers)).close()

    def metric(self, name):
        with urllib.request.urlopen(f"{self._url}/metrics") as page:
            families = text_string_to_metric_families(page.read().decode())
        return sum(s.value for family in families for s in family.samples if s.name == name)

    def hit_tokens(self):
        return int(self.metric("vllm:external_prefix_cache_hits_total"))

    def wait_for_stores(self):
        while self.metric("vllm:kv_offload_tiering_active_cascade_jobs"):
            time.sleep(0.1)

    def stop(self):
        self._process.terminate()
        self.stopping.set()

    def wait_until_stopped(self):
        self._process.wait()

    def drive_bytes(self):
        family = psutil.Process(self._process.pid).children(recursive=True)
        return sum(process.io_counters().read_bytes for process in family)

    def wait_until_up(self):
        give_up = time.monotonic() + START_PATIENCE_S
        while self._process.poll() is None and time.monotonic() < give_up:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{self._url}/health"):
                return
            time.sleep(0.2)
        sys.exit("vllm serve did not start; its log is above")


@contextlib.contextmanager
def serving(tier, folder, arguments, more=()):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve = [arguments.model, "--host", "127.0.0.1", "--port", str(port)]
    if arguments.cpu:
        serve += ["--enforce-eager", *itertools.chain(*CPU_OPTIONS.items())]
    # In bfloat16 the tokens depend on where a prompt is split, so both servers split it alike.
    serve += ["--max-num-batched-tokens", str(CHUNK_TOKENS), *arguments.serve, *more]
    command = make_command(tier, folder, serve, arguments)
    programs = [str(Path(sys.executable).parent), os.environ["PATH"]]
    if arguments.cpu:
        programs.insert(0, str(Path(__file__).with_name("cpu_bin")))
    search = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(search),
        "PATH": os.pathsep.join(programs),
        "VLLM_SERVER_DEV_MODE": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with subprocess.Popen(command, env=environment, stdout=sys.stderr) as process:
        try:
            server = Server(process, f"http://127.0.0.1:{port}")
            server.wait_until_up()
            yield server
        finally:
            process.terminate()


def make_prompts(arguments):
    """Yields prompts that share no chunk, without end."""
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tail = tokenizer(f"\n\n{QUESTION}\n\nThe logbook records")["input_ids"][-TAIL_TOKENS:]
    length = arguments.chunks * CHUNK_TOKENS
    for seed in itertools.count():
        text = f"Volume {seed}. {logbook(length // 30, seed)}"
        yield tokenizer(text)["input_ids"][:length] + tail


def check_weight_updates(server, prompt, tokens):
    """A reset or a reload of the same weights keeps the hits, and other weights get none."""

    def after(method):
        if method:
            server.post("/collective_rpc", {"method": method})
        server.post("/reset_prefix_cache?reset_external=true")
        before = server.hit_tokens()
        answer = server.complete(prompt)[1]
        return answer == tokens, server.hit_tokens() - before

    found = [after(method) for method in (None, "reload_weights", "reset_weights")]
    assert found == [(True, CHUNK_TOKENS), (True, CHUNK_TOKENS), (False, 0)], found


def measure(tier, folder, prompts, arguments):
    with serving(tier, folder, arguments) as server:
        computed = [server.complete(prompt) for prompt in prompts]
        server.wait_for_stores()
        written_bytes = server.metric("vllm:kv_offload_tiering_write_bytes_total")
        time.sleep(SETTLE_S)
    with serving(tier, folder, arguments, ["--max-num-seqs", "7"]) as server:  # A harmless change.
        before = server.drive_bytes()
        loaded = [server.complete(prompt) for prompt in prompts]
        drive_bytes = server.drive_bytes() - before
        hit_tokens = server.hit_tokens()
        read_s = server.metric("vllm:kv_offload_tiering_read_time_total")
        if tier == "kvflash":
            check_weight_updates(server, prompts[0], computed[0][1])
    assert hit_tokens == sum(len(prompt) - TAIL_TOKENS for prompt in prompts), hit_tokens
    assert drive_bytes >= written_bytes > 0, (drive_bytes, written_bytes)
    assert [tokens for _, tokens in loaded] == [tokens for _, tokens in computed]
    times_s = [ttft_s for ttft_s, _ in loaded[1:]]
    return {
        "hit_tokens": hit_tokens,
        "recompute_ttft_s": statistics.median(ttft_s for ttft_s, _ in computed[1:]),
        "ttft_s": statistics.median(times_s),
        "each_ttft_s": times_s,
        "read_bytes_per_s": written_bytes / read_s,
    }


def make_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--dir", required=True, help="a folder on the drive to measure")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chunks", type=int, default=4, help="of 256 tokens, in each prompt")
    parser.add_argument("--prompts", type=int, default=3)
    parser.add_argument("--capacity", default="2GiB")
    parser.add_argument("--cpu-bytes", type=int, default=1 << 30, help="of vLLM's buffer")
    parser.add_argument("--cpu", action="store_true", help="no GPU: use vllm_cpu_*.py")
    parser.add_argument("serve", nargs="*", help="arguments for vllm serve")
    return parser


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--tiers", nargs="+", choices=["fs", "kvflash"], default=["fs", "kvflash"])
    arguments = parser.parse_args()
    warm_up, *prompts = itertools.islice(make_prompts(arguments), 1 + arguments.prompts)
    prompts.insert(0, warm_up[:CHUNK_TOKENS] + warm_up[-TAIL_TOKENS:])
    results = {"prompt_tokens": len(prompts[-1])}
    for tier in arguments.tiers:
        with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
            results[tier] = measure(tier, folder, prompts, arguments)
        print(f"{tier}: {results[tier]}", file=sys.stderr)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
