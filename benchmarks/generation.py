"""What a store does to a real model: time to first token, exactness, and the cost of sinking.

The baseline is always transformers' own `generate`. Runs alternate, and ratios are medians over
the rounds. Prints one JSON object.
"""

import argparse
import contextlib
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
from typing import Any

import numpy as np
import torch
import transformers
from document import logbook
from tqdm import trange

import kvflash
from kvflash.adapters.transformers import CachedModel
from kvflash.adapters.transformers.prefill import settle_allocator

BLOCK_TOKENS = 32
LOAD_BLOCK_BYTES = 1 << 20
LOAD_BATCH = 8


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
    """Puts new blocks at a steady rate, as the KV of a large model would come."""

    def __init__(self, store: kvflash.SyncStore, bytes_per_s: float) -> None:
        super().__init__(daemon=True)
        self._store = store
        self._period_s = LOAD_BATCH * LOAD_BLOCK_BYTES / bytes_per_s
        self._blocks = [os.urandom(LOAD_BLOCK_BYTES) for _ in range(LOAD_BATCH)]
        self._done = threading.Event()
        self._stored_bytes_per_s = 0.0

    def run(self) -> None:
        started = due = time.perf_counter()
        stored = 0
        while not self._done.wait(max(0, due - time.perf_counter())):
            statuses = self._store.put([os.urandom(32) for _ in self._blocks], self._blocks)
            stored += statuses.count(kvflash.PutStatus.STORED)
            due += self._period_s
        self._stored_bytes_per_s = stored * LOAD_BLOCK_BYTES / (time.perf_counter() - started)

    def finish(self) -> float:
        """The rate that the store really took."""
        self._done.set()
        self.join()
        return self._stored_bytes_per_s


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


def measure_ttft(args: argparse.Namespace) -> dict[str, Any]:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(dir=args.dir) as path:

        def in_new_process(mode: str) -> dict[str, Any]:
            with ProcessPoolExecutor(1, spawn) as pool:
                return pool.submit(first_token, args, mode, path).result()

        miss, ram = in_new_process("store"), in_new_process("ram")
        pairs = [
            (in_new_process("stock"), in_new_process("store")) for _ in rounds(args.ttft_rounds)
        ]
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


def decode(args: argparse.Namespace, model: Any, prompt: Any, mode: str) -> tuple[float, float]:
    """Seconds from the first token until `generate` returns, and the load's bytes a second."""
    with contextlib.ExitStack() as stack:
        load = None
        if mode != "stock":
            path = stack.enter_context(tempfile.TemporaryDirectory(dir=args.dir))
            store = stack.enter_context(kvflash.open_sync(path, args.capacity))
            model = CachedModel(model, store, block_tokens=BLOCK_TOKENS)
            load = Load(store, args.load_gb_s * 1e9) if mode == "loaded" else None
        clock = Clock(load.start) if load else Clock()
        generate(model, prompt, args.new_tokens, streamer=clock)
        seconds = time.perf_counter() - clock.times[1]
        rate = load.finish() if load else 0.0
    if mode != "stock" and model.report.stored_tokens < prompt.shape[1]:
        sys.exit("the store filled up; pass a larger --capacity")
    return seconds, rate


def measure_decode(args: argparse.Namespace) -> dict[str, Any]:
    model, prompt = load_model(args, args.decode_prompt_tokens)
    generate(model, prompt, args.new_tokens)
    modes = ["stock", "sinking", "loaded"]
    runs = []
    for number in rounds(args.decode_rounds):
        order = modes[number % 3 :] + modes[: number % 3]
        runs.append({mode: decode(args, model, prompt, mode) for mode in order})

    def slowdown(mode: str) -> dict[str, float]:
        return spread([100 * (run[mode][0] / run["stock"][0] - 1) for run in runs])

    stock_s = statistics.median(run["stock"][0] for run in runs)
    return {
        "torch_threads": torch.get_num_threads(),
        "stock_ms_per_token": 1000 * stock_s / (args.new_tokens - 1),
        "sinking_slowdown_percent": slowdown("sinking"),
        "loaded_slowdown_percent": slowdown("loaded"),
        "loaded_gb_s": statistics.median(run["loaded"][1] for run in runs) / 1e9,
    }


def rounds(count: int) -> Any:
    return trange(count, disable=None, leave=False)


def spread(values: list[float]) -> dict[str, float]:
    return dict(zip(("q1", "median", "q3"), np.percentile(values, (25, 50, 75)), strict=True))


def main() -> None:
    measures = {"ttft": measure_ttft, "decode": measure_decode}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--only", choices=measures, help="take one of the two measurements")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder")
    add("--device", default="cpu", help="where the model runs")
    add("--threads", type=int, help="torch's threads, if not all the cores")
    add("--dir", default=".", help="a folder on the drive to measure")
    add("--capacity", default="6GiB", help="of each scratch store; it must hold a run's load")
    add("--ttft-rounds", type=int, default=5, help="pairs of new processes")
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
