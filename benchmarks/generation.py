"""What a store does to a real model: time to first token, exactness, and the cost of sinking.

The baseline is always transformers' own `generate`. Runs alternate, and ratios are medians over
the rounds. Prints one JSON object.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from document import logbook
from tqdm import trange

import kvflash
from kvflash.adapters.transformers import CachedModel, call
from kvflash.adapters.transformers.prefill import CACHE_NAME, new_cache, settle_allocator
from kvflash.core.units import parse_size

BLOCK_TOKENS = 32
LOAD_BLOCK_BYTES = 1 << 20
LOAD_BATCH = 8
SYNC_INTERVAL_S = 0.5


class Clock:
    """A streamer that notes when the prompt, and then each token, came."""

    def __init__(self, at_first_token: Callable[[], None] = lambda: None) -> None:
        self.times: list[float] = []
        self._at_first_token = at_first_token

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) == 2:
            self._at_first_token()

    def end(self) -> None:
        pass


class Load(threading.Thread):
    """Writes new blocks at a steady rate, as the KV of a large model would come."""

    def __init__(self, write: Callable[[list[Any]], int], bytes_per_s: float, aligned: bool):
        """`write` gives the number of blocks that it stored."""
        super().__init__(daemon=True)
        self._write = write
        self._period_s = LOAD_BATCH * LOAD_BLOCK_BYTES / bytes_per_s
        self._blocks: list[Any] = [os.urandom(LOAD_BLOCK_BYTES) for _ in range(LOAD_BATCH)]
        for number in range(LOAD_BATCH if aligned else 0):
            buffer = kvflash.allocate(LOAD_BLOCK_BYTES)
            buffer[:], self._blocks[number] = self._blocks[number], buffer
        self._done = threading.Event()
        self._stored_bytes_per_s = 0.0

    def run(self) -> None:
        started = due = time.perf_counter()
        stored = 0
        while not self._done.wait(max(0, due - time.perf_counter())):
            stored += self._write(self._blocks)
            due += self._period_s
        self._stored_bytes_per_s = stored * LOAD_BLOCK_BYTES / (time.perf_counter() - started)

    def finish(self) -> float:
        """The rate that the drive really took."""
        self._done.set()
        self.join()
        return self._stored_bytes_per_s


def put_new(store: kvflash.SyncStore, blocks: list[Any]) -> int:
    return store.put([os.urandom(32) for _ in blocks], blocks).count(kvflash.PutStatus.STORED)


class PlainFile:
    """The least that a store could cost: O_DIRECT writes, no checksum, a sync for each commit."""

    def __init__(self, directory: str, size: int) -> None:
        self._fd = os.open(f"{directory}/plain", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        os.posix_fallocate(self._fd, 0, size)
        self._synced = time.perf_counter()

    def write(self, blocks: list[Any]) -> int:
        written = os.writev(self._fd, blocks)
        if (now := time.perf_counter()) - self._synced > SYNC_INTERVAL_S:
            self._synced = now
            os.fdatasync(self._fd)
        return written // LOAD_BLOCK_BYTES

    def close(self) -> None:
        os.fdatasync(self._fd)
        os.close(self._fd)


def load_model(args: argparse.Namespace, tokens: int) -> tuple[Any, torch.Tensor]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if args.threads:
        torch.set_num_threads(args.threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model).to(args.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    token_ids = tokenizer.encode(logbook(tokens // 30 + 1))
    length = min(tokens, model.config.max_position_embeddings)
    prompt = torch.tensor([token_ids[:length]], device=args.device)
    # The baseline gets all the warming that wrapping a model gives.
    settle_allocator()
    with torch.no_grad():
        model(prompt[:, :5])
    return model, prompt


def generate(model: Any, prompt: torch.Tensor, tokens: int, **kwargs: Any) -> Any:
    mask = torch.ones_like(prompt)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return model.generate(prompt, attention_mask=mask, do_sample=False, **lengths, **kwargs)


def first_token(args: argparse.Namespace, mode: str, path: str) -> dict[str, Any]:
    """One run: `stock`, `ram` (the prompt's blocks are already in a cache), or `store`."""
    model, prompt = load_model(args, args.tokens)
    clock, options, result = Clock(), {}, {"prompt_tokens": prompt.shape[1]}
    with contextlib.ExitStack() as stack:
        started = time.perf_counter()
        if mode == "store":
            store = stack.enter_context(kvflash.open_sync(path, args.capacity))
            model = CachedModel(model, store, block_tokens=BLOCK_TOKENS)
            result["open_and_wrap_s"] = time.perf_counter() - started
        elif mode == "ram":
            with torch.no_grad():
                head = prompt[:, : (prompt.shape[1] - 1) // BLOCK_TOKENS * BLOCK_TOKENS]
                options["cache"] = model(head, use_cache=True, logits_to_keep=1).cache
        options.update(streamer=clock, output_logits=True, return_dict_in_generate=True)
        started = time.perf_counter()
        output = generate(model, prompt, 1, **options)
    result.update(ttft_s=clock.times[1] - started, logits=output.logits[0].cpu().numpy().tobytes())
    return result | (vars(model.report) if mode == "store" else {})


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_ttft(args: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=args.dir) as path:
        run = functools.partial(in_new_process, first_token, args)
        miss, ram = run("store", path), run("ram", path)
        pairs = [(run("stock", path), run("store", path)) for _ in rounds(args.ttft_rounds)]
    stock, hits = zip(*pairs, strict=True)
    return {
        "prompt_tokens": miss["prompt_tokens"],
        "cached_tokens": min(hit["cached_tokens"] for hit in hits),
        "recompute_s": statistics.median(run["ttft_s"] for run in stock),
        "miss_s": miss["ttft_s"],
        "hit_s": statistics.median(hit["ttft_s"] for hit in hits),
        "restore_s": statistics.median(hit["restore_s"] for hit in hits),
        "ram_hit_s": ram["ttft_s"],
        "open_and_wrap_s": statistics.median(hit["open_and_wrap_s"] for hit in hits),
        "times_sooner": spread([cold["ttft_s"] / hit["ttft_s"] for cold, hit in pairs]),
        "logits_equal_ram": all(run["logits"] == ram["logits"] for run in (miss, *hits)),
    }


@torch.no_grad()
def repeat_first_block(model: Any, token_ids: torch.Tensor, tokens: int, cache: Any) -> Any:
    """Stands in for a long prefill: real KV, but that of one block over and over."""
    block = model(token_ids[:, :BLOCK_TOKENS], use_cache=True, logits_to_keep=1)[CACHE_NAME]
    times = 1, 1, tokens // BLOCK_TOKENS, 1
    for number, layer in enumerate(block.layers):
        cache.update(layer.keys.repeat(times), layer.values.repeat(times), number)
    return cache


def hits_in_one_process(args: argparse.Namespace, path: str, fill: bool) -> dict[str, Any]:
    """Times the process's first hit on flash, a later one, and the faster of two in RAM."""
    model, prompt = load_model(args, args.tokens)
    head = (prompt.shape[1] - 1) // BLOCK_TOKENS * BLOCK_TOKENS

    def timed(model: Any, **options: Any) -> tuple[float, torch.Tensor]:
        clock, started = Clock(), time.perf_counter()
        options.update(streamer=clock, output_logits=True, return_dict_in_generate=True)
        logits = generate(model, prompt, 1, **options).logits[0]
        return clock.times[1] - started, logits

    def prefill(model: Any, _: Any, start: int, stop: int, cache: Any) -> None:
        repeat_first_block(model, prompt, stop - start, cache)

    with kvflash.open_sync(path, args.capacity) as store:
        cached, result = CachedModel(model, store, block_tokens=BLOCK_TOKENS), {}
        if fill:
            with mock.patch.object(call, "run_prompt", prefill):
                timed(cached)
            return result
        for name in ("first", "later"):
            result[f"{name}_hit_s"], logits = timed(cached)
            result[f"{name}_restore_s"] = cached.report.restore_s
    in_ram = [
        timed(model, **{CACHE_NAME: repeat_first_block(model, prompt, head, new_cache(model))})
        for _ in range(2)
    ]
    if cached.report.cached_tokens != head or not torch.equal(logits, in_ram[0][1]):
        sys.exit("the store did not give the logits of a cache in RAM")
    return result | {"ram_hit_s": min(seconds for seconds, _ in in_ram)}


def measure_flash(args: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=args.dir) as path:
        run = functools.partial(in_new_process, hits_in_one_process, args, path)
        run(True)
        runs = [run(False) for _ in rounds(args.ttft_rounds)]
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]} | {
        f"{name}_times_ram": spread([run[f"{name}_hit_s"] / run["ram_hit_s"] for run in runs])
        for name in ("first", "later")
    }


def stolen_s() -> float:
    """For how long a hypervisor has kept this machine's cores from running, on average."""
    ticks = int(Path("/proc/stat").read_text().split()[8])
    return ticks / os.sysconf("SC_CLK_TCK") / (os.cpu_count() or 1)


def decode(args: argparse.Namespace, model: Any, prompt: Any, mode: str) -> tuple[float, ...]:
    """Seconds from the first token until `generate` returns, the load's bytes a second, and the
    seconds of steal time since the call."""
    with contextlib.ExitStack() as stack:
        path, load = stack.enter_context(tempfile.TemporaryDirectory(dir=args.dir)), None
        if mode == "plain_file":
            file = PlainFile(path, parse_size(args.capacity, "--capacity"))
            stack.callback(file.close)
            load = Load(file.write, args.load_gb_s * 1e9, aligned=True)
        elif mode != "stock":
            store = stack.enter_context(kvflash.open_sync(path, args.capacity))
            model = CachedModel(model, store, block_tokens=BLOCK_TOKENS)
            if mode != "sinking":
                write = functools.partial(put_new, store)
                load = Load(write, args.load_gb_s * 1e9, aligned=mode == "loaded_aligned")
        clock = Clock(load.start) if load else Clock()
        before_s = stolen_s()
        generate(model, prompt, args.new_tokens, streamer=clock)
        seconds, stolen = time.perf_counter() - clock.times[1], stolen_s() - before_s
        rate = load.finish() if load else 0.0
    if isinstance(model, CachedModel) and model.report.stored_tokens < prompt.shape[1]:
        sys.exit("the store filled up; pass a larger --capacity")
    return seconds, rate, stolen


def measure_decode(args: argparse.Namespace) -> dict[str, Any]:
    model, prompt = load_model(args, args.decode_prompt_tokens)
    generate(model, prompt, args.new_tokens)
    loads = ["loaded", "loaded_aligned", "plain_file"]
    modes, runs = ["stock", "sinking", *loads], []
    for number in rounds(args.decode_rounds):
        order = modes[number % len(modes) :] + modes[: number % len(modes)]
        runs.append({mode: decode(args, model, prompt, mode) for mode in order})
    stock_s = statistics.median(run["stock"][0] for run in runs)
    result: dict[str, Any] = {
        "torch_threads": torch.get_num_threads(),
        "stock_ms_per_token": 1000 * stock_s / (args.new_tokens - 1),
    }
    for mode in modes[1:]:
        percents = [100 * (run[mode][0] / run["stock"][0] - 1) for run in runs]
        result[f"{mode}_slowdown_percent"] = spread(percents)
        stolen = statistics.median(run[mode][2] - run["stock"][2] for run in runs)
        result[f"{mode}_stolen_percent"] = 100 * stolen / stock_s
        if mode in loads:
            result[f"{mode}_gb_s"] = statistics.median(run[mode][1] for run in runs) / 1e9
    return result


def rounds(count: int) -> Any:
    return trange(count, disable=None, leave=False)


def spread(values: list[float]) -> dict[str, float]:
    return dict(zip(("q1", "median", "q3"), np.percentile(values, (25, 50, 75)), strict=True))


def main() -> None:
    measures = {"ttft": measure_ttft, "flash": measure_flash, "decode": measure_decode}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--only", choices=measures, help="take one of the measurements")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder")
    add("--device", default="cpu", help="where the model runs")
    add("--threads", type=int, help="torch's threads, if not all the cores")
    add("--dir", default=".", help="a folder on the drive to measure")
    add("--capacity", default="6GiB", help="of each scratch store; it must hold a run's load")
    add("--ttft-rounds", type=int, default=5, help="new processes, or pairs of them")
    add("--decode-rounds", type=int, default=30, help="many short runs average out a noisy host")
    add("--tokens", type=int, default=6000, help="the prompt of ttft, cut to the model's context")
    add("--decode-prompt-tokens", type=int, default=128, help="the prompt of decode")
    add("--new-tokens", type=int, default=64, help="the answer of decode")
    add("--load-gb-s", type=float, default=1.0, help="the extra sinking of the loaded runs")
    args = parser.parse_args()
    results = {name: run(args) for name, run in measures.items() if args.only in (None, name)}
    print(json.dumps({"model": args.model, "device": args.device} | results, indent=2))
    if "ttft" in results and not results["ttft"]["logits_equal_ram"]:
        sys.exit("the logits from the store differ from those of a cache in RAM")


if __name__ == "__main__":
    main()
