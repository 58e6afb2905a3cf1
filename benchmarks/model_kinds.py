"""What a store does for windowed and hybrid models, and for a batch of returning chats.

The baseline is transformers' own `generate`. Runs alternate, the store is opened anew for each
hit, and ratios are medians over the rounds. Prints one JSON object.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from generation import BLOCK_TOKENS, Clock, generate, rounds, spread

import kvflash
from kvflash.adapters.transformers import CachedModel, UncachedWarning
from kvflash.adapters.transformers.prefill import CACHE_NAME, settle_allocator

# Random weights at the published widths. Each keeps its model's mix of layers.
SHAPES: dict[str, dict[str, Any]] = {
    "gemma-3-270m": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 18,
        "vocab_size": 262144,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
    },
    "LFM2-350M": {
        "model_type": "lfm2",
        "num_hidden_layers": 8,  # Of 16.
        "full_attn_idxs": [2, 5, 7],
        "vocab_size": 65536,
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,  # Of 24.
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}
HYBRIDS = ("LFM2-350M", "Qwen3.5-0.8B")
VOCABULARY = 1024
QUESTION_TOKENS = 16
ANSWER_TOKENS = 64


def build(name: str, **changes: Any) -> Any:
    common = {"max_position_embeddings": 32768, "tie_word_embeddings": True, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(**SHAPES[name] | common | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def tokens(count: int) -> torch.Tensor:
    return torch.randint(3, VOCABULARY, (count,))


@contextlib.contextmanager
def reopened(model: Any, path: str) -> Iterator[tuple[CachedModel, kvflash.SyncStore]]:
    with kvflash.open_sync(path, "2GiB") as store:
        yield CachedModel(model, store, block_tokens=BLOCK_TOKENS), store


def first_token(model: Any, rows: list[torch.Tensor]) -> tuple[float, torch.Tensor]:
    """Seconds until every row has its first token, and the logits of those."""
    batch = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    clock, started = Clock(), time.perf_counter()
    output = model.generate(
        batch,
        attention_mask=(batch != 0).long(),
        max_new_tokens=1,
        do_sample=False,
        streamer=clock,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return clock.times[1] - started, output.logits[0]


def compare(
    args: argparse.Namespace, model: Any, stored: list[torch.Tensor], new_tokens: int
) -> dict[str, Any]:
    """Stores the rows one by one. In each round they return together, with new tokens each."""
    runs = []
    with tempfile.TemporaryDirectory(dir=args.dir) as path:
        with reopened(model, path) as (cached, _):
            for row in stored:
                first_token(cached, [row])
        for _ in rounds(args.rounds):
            rows = [torch.cat([row, tokens(new_tokens)]) for row in stored]
            recompute_s, expected = first_token(model, rows)
            with reopened(model, path) as (cached, _):
                hit_s, logits = first_token(cached, rows)
            error = float(torch.dist(logits, expected) / torch.linalg.vector_norm(expected))
            runs.append((recompute_s, hit_s, error, cached.report))
    recomputes, hits, errors, reports = zip(*runs, strict=True)
    return {
        "prompt_tokens": sum(map(len, rows)),
        "cached_tokens": min(report.cached_tokens for report in reports),
        "cached_bytes": min(report.cached_bytes for report in reports),
        "recompute_s": statistics.median(recomputes),
        "hit_s": statistics.median(hits),
        "restore_s": statistics.median(report.restore_s for report in reports),
        "times_sooner": spread([cold / hit for cold, hit in zip(recomputes, hits, strict=True)]),
        "relative_logit_error": max(errors),
    }


def measure_ttft(args: argparse.Namespace) -> dict[str, Any]:
    return {name: compare(args, build(name), [tokens(args.tokens)], 0) for name in SHAPES}


def measure_batch(args: argparse.Namespace) -> dict[str, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(args.batch_model)
    lengths = torch.linspace(0.75, 1, args.chats) * args.chat_tokens
    return compare(args, model, [tokens(int(length)) for length in lengths], QUESTION_TOKENS)


def chat_bytes(args: argparse.Namespace, name: str) -> dict[str, Any]:
    # None of these changes the size of the cache, and at full size the chat takes minutes.
    shape = SHAPES[name]
    model = build(
        name,
        vocab_size=VOCABULARY,
        intermediate_size=64,
        num_attention_heads=shape["num_key_value_heads"],
        head_dim=shape.get("head_dim", shape["hidden_size"] // shape["num_attention_heads"]),
    )
    chat, found = tokens(0), []
    with (
        tempfile.TemporaryDirectory(dir=args.dir) as path,
        reopened(model, path) as (cached, store),
    ):
        for _ in rounds(args.turns):
            prompt = torch.cat([chat, tokens(args.turn_tokens - ANSWER_TOKENS)])
            chat = generate(cached, prompt[None], ANSWER_TOKENS)[0]
            found.append(cached.report.cached_tokens)
        store.flush()
        stats = store.stats()
    kv_bytes = (len(chat) - 1) // BLOCK_TOKENS * BLOCK_TOKENS * kv_bytes_per_token(model)
    return {
        "cached_tokens_by_turn": found,
        "kv_bytes": kv_bytes,
        "checkpoints_add_to_stored": stats.stored_bytes / kv_bytes - 1,
        "checkpoints_add_to_written": stats.written_bytes / kv_bytes - 1,
    }


def kv_bytes_per_token(model: Any) -> int:
    with torch.no_grad():
        layers = model(tokens(1)[None], use_cache=True)[CACHE_NAME].layers
    planes = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
    return sum(plane.nbytes for plane in planes if plane is not None)


def measure_bytes(args: argparse.Namespace) -> dict[str, Any]:
    return {name: chat_bytes(args, name) for name in HYBRIDS}


def main() -> None:
    measures = {"ttft": measure_ttft, "batch": measure_batch, "bytes": measure_bytes}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--only", choices=measures, action="append", help="without it, ttft and batch")
    add("--dir", default=".", help="a folder on the drive to measure")
    add("--rounds", type=int, default=2, help="pairs of a recompute and a hit")
    add("--tokens", type=int, default=6000, help="the prompt of ttft")
    add("--batch-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder")
    add("--chats", type=int, default=8, help="rows of the batch")
    add("--chat-tokens", type=int, default=2000, help="the longest; the shortest has 3/4 of it")
    add("--turns", type=int, default=10, help="of the chat whose bytes are counted")
    add("--turn-tokens", type=int, default=2000, help=f"with an answer of {ANSWER_TOKENS}")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("error", UncachedWarning)
    settle_allocator()
    results = {}
    for name in args.only or ("ttft", "batch"):
        torch.manual_seed(0)
        started = time.perf_counter()
        results[name] = measures[name](args)
        print(f"{name} took {time.perf_counter() - started:.0f} s", file=sys.stderr)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
