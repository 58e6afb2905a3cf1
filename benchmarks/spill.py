"""A decode step of a context that is several times the page pool, against its two parts.

Three things take turns: a step that streams spilled pages from flash, the same step in a pool that
holds the whole context, and the store's reads of the spilled pages alone, all at once into memory
that is ready. Prints one JSON object with the medians, and fails if the logits differ.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import quality
import torch

import kvflash
from kvflash.adapters.transformers import PagedModel
from kvflash.adapters.transformers.support import probe_layout

BLOCK_TOKENS = 32


def resident_bytes(field: str) -> int:
    """`VmRSS`, or its peak, `VmHWM`."""
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    result = work(*arguments)
    if isinstance(result, torch.Tensor):
        result = result.cpu()  # Waits for the device.
    return result, time.perf_counter() - started


def measure(args: argparse.Namespace) -> dict[str, Any]:
    model, tokenizer = quality.load_model(args.model, args.device)
    tokens = tokenizer.encode(quality.read_text(args.text))[: args.tokens]
    if len(tokens) < args.tokens:
        sys.exit(f"the text has only {len(tokens)} tokens")
    prompt, decoded = tokens[: -args.steps], tokens[-args.steps :]
    context_bytes = -(-args.tokens // BLOCK_TOKENS) * probe_layout(model, BLOCK_TOKENS).block_bytes
    with (
        tempfile.TemporaryDirectory(dir=args.dir) as path,
        kvflash.open_sync(path, 3 * context_bytes + 2**26) as store,
    ):
        small = PagedModel(
            model, store, capacity=context_bytes // args.times, spill=True, spill_ram=0
        )
        spilled = small.open()
        _, spilled_prefill_s = timed(small.step, [spilled], [prompt])
        store.flush()
        large = PagedModel(model, None, capacity=context_bytes)
        fitting = large.open()
        _, fitting_prefill_s = timed(large.step, [fitting], [prompt])
        memory = kvflash.allocate(context_bytes)
        seconds: dict[str, list[float]] = {"spilled": [], "fitting": [], "reads": []}
        difference, growth_bytes = 0.0, 0
        for token in decoded:
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            before_bytes = resident_bytes("VmRSS")
            logits, spilled_s = timed(small.step, [spilled], [[token]])
            growth_bytes = max(growth_bytes, resident_bytes("VmHWM") - before_bytes)
            expected, fitting_s = timed(large.step, [fitting], [[token]])
            difference = max(difference, float((logits - expected).abs().max()))
            store.flush()
            keys, buffers, at = [key for e in spilled.extents for key in e.keys], [], 0
            for size in store.sizes(keys):
                buffers.append(memory[at : (at := at + (size or 0))])
            time.sleep(0.02)  # Or torch's idle threads, which spin, would slow the reads.
            hits, reads_s = timed(store.get_into, keys, buffers)
            if not all(hits):
                sys.exit("a spilled page could not be read")
            for name, taken in zip(seconds, (spilled_s, fitting_s, reads_s), strict=True):
                seconds[name].append(taken)
        stats = small.pool.stats()
    step_s = {name: statistics.median(each) for name, each in seconds.items()}
    return {
        "context_bytes": context_bytes,
        "pool_bytes": stats.capacity_bytes,
        "spilled_bytes": stats.spilled_bytes,
        "most_memory_added_in_a_step_bytes": growth_bytes,
        "largest_logit_difference": difference,
        "prefill_s": {"spilled": spilled_prefill_s, "fitting": fitting_prefill_s},
        "step_s": step_s,
        "step_over_longer_of_reads_and_compute": step_s["spilled"]
        / max(step_s["fitting"], step_s["reads"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder")
    add("--device", default="cpu", help="where the model runs")
    add("--text", type=Path, help="a UTF-8 file, in place of Python's language reference")
    add("--dir", default=".", help="a folder on the drive to measure")
    add("--tokens", type=int, default=8192, help="of the context, at its end")
    add("--times", type=int, default=8, help="the context's bytes over the pool's")
    add("--steps", type=int, default=48, help="how many of the last tokens are timed, one by one")
    args = parser.parse_args()
    if not 0 < args.steps < args.tokens or args.times < 2:
        parser.error("--steps must be from 1 to below --tokens, and --times at least 2")
    results = measure(args)
    print(json.dumps({"model": args.model, "device": args.device} | results, indent=2))
    if results["largest_logit_difference"] > 1e-2:
        sys.exit("spilling gave other logits than the pool that holds the context")


if __name__ == "__main__":
    main()
