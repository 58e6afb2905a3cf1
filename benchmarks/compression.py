"""Memory saved against perplexity and top-1 agreement, for each way to evict KVs.

Each context is prefilled once, and compressed before its continuation is seen. With `--snapkv`, in
an environment that has kvpress, it scores that peer in place of kvflash. Prints one JSON object.
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import quality
import torch
from tqdm import tqdm

RATIOS = (2, 4, 8)
Outcomes = Iterator[tuple[str, float, torch.Tensor]]
"""A method, the share of the context's KV bytes that it holds, and its logits. `whole` is first."""


def own(model: Any, args: argparse.Namespace) -> Any:
    # Imported here, as kvpress needs an older transformers than kvflash does.
    from kvflash.adapters.transformers import PagedModel
    from kvflash.adapters.transformers.support import probe_layout
    from kvflash.paged import compress
    from kvflash.paged.compression import FIRST_TOKENS, evict

    def keep_recent(sequence: Any, ratio: int, first: int) -> None:
        end, size = sequence.tokens, sequence.pool.block_tokens
        slots = torch.arange(-(-end // size) * size)
        keep = (slots < first) | (slots >= end - end // ratio + first) & (slots < end)
        evict(sequence, keep.expand(*sequence.pool.grid, -1))

    methods = {
        "variable": compress,
        "uniform": lambda sequence, ratio: compress(sequence, ratio, uniform=True),
        "recent": lambda sequence, ratio: keep_recent(sequence, ratio, 0),
        "recent and first": lambda sequence, ratio: keep_recent(sequence, ratio, FIRST_TOKENS),
    }
    tokens = 2 * (args.context_tokens + args.continuation_tokens) + 128
    paged = PagedModel(model, None, capacity=tokens * probe_layout(model, 1).block_bytes)

    def outcomes(passage: quality.Passage) -> Outcomes:
        def outcome(name: str, sequence: Any) -> tuple[str, float, torch.Tensor]:
            share = sequence.held_bytes / whole.held_bytes
            return name, share, paged.step([sequence], [passage.continuation], all_logits=True)

        with paged.open() as whole:
            paged.step([whole], [passage.context])
            with whole.fork() as sequence:
                yield outcome("whole", sequence)
            for ratio in RATIOS:
                for name, method in methods.items():
                    with whole.fork() as sequence:
                        method(sequence, ratio)
                        yield outcome(f"{name} {ratio}x", sequence)

    return outcomes


def snapkv(model: Any, args: argparse.Namespace) -> Any:
    from kvpress import BasePress, SnapKVPress
    from transformers import DynamicCache

    class EveryRatio(BasePress):
        """Has SnapKV, with its defaults, press each layer of one prefill at every ratio."""

        def __init__(self) -> None:
            self.caches = {ratio: DynamicCache() for ratio in RATIOS}

        def compress(self, module: Any, hidden: Any, keys: Any, values: Any, *rest: Any) -> Any:
            for ratio, cache in self.caches.items():
                press = SnapKVPress(compression_ratio=1 - 1 / ratio)
                cache.update(*press.compress(module, hidden, keys, values, *rest), module.layer_idx)
            return keys, values

    def outcomes(passage: quality.Passage) -> Outcomes:
        press, whole, start = EveryRatio(), DynamicCache(), len(passage.context)
        with press(model):
            model(passage.context[None], past_key_values=whole, logits_to_keep=1)
        positions = torch.arange(start, start + len(passage.continuation), device=model.device)
        caches = {"whole": whole} | {f"snapkv {r}x": cache for r, cache in press.caches.items()}
        for name, cache in caches.items():
            share = cache.get_seq_length() / start
            output = model(
                passage.continuation[None], past_key_values=cache, position_ids=positions[None]
            )
            yield name, share, output.logits[0]

    return outcomes


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    quality.add_arguments(parser)
    parser.add_argument("--snapkv", action="store_true", help="score kvpress's SnapKV")
    parser.add_argument("--tokens", type=Path, help="the passages: written, or read by --snapkv")
    args = parser.parse_args()
    if args.snapkv and not args.tokens:
        # Another version of transformers may cut the same text into other tokens.
        parser.error("--snapkv needs the --tokens file that a run without it wrote")
    model, passages = quality.load(args)
    if args.snapkv:
        passages = [quality.Passage(**each) for each in torch.load(args.tokens)]
    elif args.tokens:
        torch.save([vars(passage) for passage in passages], args.tokens)
    outcomes = (snapkv if args.snapkv else own)(model, args)
    tallies, shares = defaultdict(quality.Tally), defaultdict(list)
    for passage in tqdm(passages, disable=None, leave=False):
        for name, share, logits in outcomes(passage):
            if name == "whole":
                exact = logits
            tallies[name].add(passage, logits, exact)
            shares[name].append(share)
    results = {
        name: {"memory_saved_percent": 100 * (1 - statistics.mean(shares[name]))}
        | tally.result()
        | {"passage_losses_nats": [round(loss, 5) for loss in tally.losses]}
        for name, tally in tallies.items()
    }
    print(json.dumps({"model": args.model} | results, indent=2))


if __name__ == "__main__":
    main()
