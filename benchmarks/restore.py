"""A prompt's first token by recompute, from flash and from the store's RAM tier.

The model has a real one's shape and random weights, so nothing is downloaded. It also sets the
bandwidth of each restore beside a plain copy of as many bytes to the device, from pinned memory on
a GPU. The three ways take turns, and each figure is a median. Prints one JSON object.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from typing import Any

import torch
import transformers
from generation import BLOCK_TOKENS, Clock, generate

import kvflash
from kvflash.adapters.transformers import CachedModel
from kvflash.adapters.transformers.support import probe_layout
from kvflash.cli.arguments import positive_int
from kvflash.core.units import MIB
from kvflash.paged.host_buffers import host_buffer

FIELDS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"
SHAPES = {"8b": (32, 4096, 14336, 32, 8, 128256), "tiny": (4, 256, 512, 4, 2, 1024)}
"""The fields above, and the vocabulary. `8b` is Llama 3.1's, with 128 KiB of KV for each token."""


def random_model(shape: str, tokens: int, device: torch.device) -> Any:
    *sizes, vocabulary = SHAPES[shape]
    fields = dict(zip(FIELDS.split(), sizes, strict=True))
    config = transformers.LlamaConfig(
        **fields, vocab_size=vocabulary, max_position_embeddings=tokens + 1
    )
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def synchronized_time(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def copy_gb_s(nbytes: int, device: torch.device, rounds: int) -> float:
    source = host_buffer(device, 1, nbytes).fill_(1)
    target, times = torch.zeros_like(source, device=device), []
    for _ in range(rounds):
        started = synchronized_time(device)
        target.copy_(source, non_blocking=True)
        times.append(synchronized_time(device) - started)
    return nbytes / statistics.median(times) / 1e9


def first_token(model: Any, prompt: torch.Tensor) -> tuple[float, torch.Tensor]:
    """The seconds that it took, and its logits."""
    clock, started = Clock(), synchronized_time(prompt.device)
    options = {"streamer": clock, "output_logits": True, "return_dict_in_generate": True}
    logits = generate(model, prompt, 1, **options).logits[0]
    return clock.times[1] - started, logits


def measure(args: argparse.Namespace) -> dict[str, Any]:
    device = torch.device(args.device)
    model = random_model(args.shape, args.tokens, device)
    prompt = torch.randint(3, model.config.vocab_size, (1, args.tokens), device=device)
    blocks = (args.tokens - 1) // BLOCK_TOKENS
    nbytes = blocks * probe_layout(model, BLOCK_TOKENS).block_bytes
    room = nbytes * 3 // 2 + 64 * MIB
    result = {"kv_bytes": nbytes, "copy_gb_s": copy_gb_s(nbytes, device, args.rounds)}
    with (
        tempfile.TemporaryDirectory(dir=args.dir) as path,
        kvflash.open_sync(f"{path}/flash", room) as flash,
        kvflash.open_sync(f"{path}/ram", room, ram=room) as ram,
    ):
        stores = {"flash": flash, "ram": ram}
        cached = {n: CachedModel(model, s, block_tokens=BLOCK_TOKENS) for n, s in stores.items()}
        missed = {name: first_token(each, prompt)[1] for name, each in cached.items()}
        for name, store in stores.items():
            store.flush()
            first_token(cached[name], prompt)  # It makes the host buffers, and fills a RAM tier.
        before = {name: store.stats() for name, store in stores.items()}
        runs = []
        for _ in range(args.rounds):
            runs.append(run := {"recompute_s": first_token(model, prompt)[0]})
            for name, each in cached.items():
                run[f"{name}_s"], logits = first_token(each, prompt)
                if each.report.cached_bytes != nbytes or not torch.equal(logits, missed[name]):
                    sys.exit(f"{name} did not give the whole prompt and the logits of its miss")
                run[f"{name}_restore_gb_s"] = nbytes / each.report.restore_s / 1e9
        for name, store in stores.items():
            hits = getattr(store.stats(), f"{name}_hits") - getattr(before[name], f"{name}_hits")
            if hits < args.rounds * blocks:
                sys.exit(f"only {hits} of {args.rounds * blocks} blocks came from {name}")
        result |= {"ioengine": flash.stats().ioengine, "direct_io": flash.stats().direct_io}
    result |= {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    for name in stores:
        result[f"{name}_times_sooner"] = result["recompute_s"] / result[f"{name}_s"]
        result[f"{name}_share_of_copy"] = result[f"{name}_restore_gb_s"] / result["copy_gb_s"]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--shape", choices=SHAPES, default="8b", help="of the model")
    add("--device", default="cuda", help="where the model runs")
    add("--dir", default=".", help="a folder on the drive to measure, with room for 3 times the KV")
    add("--tokens", type=positive_int, default=32768, help="of the prompt")
    add("--rounds", type=positive_int, default=5, help="of each way")
    args = parser.parse_args()
    if args.tokens <= BLOCK_TOKENS:
        parser.error(f"--tokens must be more than one block of {BLOCK_TOKENS}")
    transformers.logging.set_verbosity_error()
    print(json.dumps(vars(args) | measure(args), indent=2))


if __name__ == "__main__":
    main()
