"""Conversations that take turns in a pool too small for them: sinking against dropping.

The same loop runs three times: with a pool that holds everything, and with a smaller one whose
evicted pages sink to flash or are dropped. The clock covers all of it, the first prefill too.
Prints one JSON object, and fails if sinking changes a token.
"""

import argparse
import json
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import quality
import torch
from tqdm import tqdm

import kvflash
from kvflash.adapters.transformers import PagedModel
from kvflash.adapters.transformers.support import probe_layout

BLOCK_TOKENS = 32


class Run:
    """One pool's conversations. A script is a conversation's start, then each turn's input."""

    def __init__(
        self, paged: PagedModel, store: Any, scripts: torch.Tensor, args: argparse.Namespace
    ) -> None:
        self.paged = paged
        self._store = store
        self.chats: list[list[int]] = scripts[:, : args.start_tokens].tolist()
        self._inputs = scripts[:, args.start_tokens :].view(len(scripts), args.turns, -1).tolist()
        self._answer_tokens = args.turn_tokens
        self._seconds = {"open_s": 0.0, "prefill_s": 0.0, "decode_s": 0.0, "flush_s": 0.0}
        self._answered = self._prefilled = 0

    def serve(self, turn: int, batch: range) -> None:
        sequences, logits = [], []
        for number in batch:
            chat = self.chats[number]
            chat += self._inputs[number][turn]
            started = time.perf_counter()
            sequences.append(sequence := self.paged.open(chat))
            started = self._count("open_s", started)
            self._prefilled += len(chat) - sequence.tokens
            logits.append(self.paged.step([sequence], [chat[sequence.tokens :]]))
            self._count("prefill_s", started)
        started = time.perf_counter()
        chosen = [torch.cat(logits).argmax(1, keepdim=True)]
        while len(chosen) < self._answer_tokens:
            chosen.append(self.paged.step(sequences, chosen[-1]).argmax(1, keepdim=True))
        for number, sequence, answer in zip(batch, sequences, torch.cat(chosen, 1), strict=True):
            self.chats[number] += answer.tolist()
            self._answered += len(answer)
            sequence.close()
        started = self._count("decode_s", started)
        if self._store:  # Or its writes would go on in the next run's time.
            self._store.flush()
            self._count("flush_s", started)

    def result(self) -> dict[str, Any]:
        rate = self._answered / sum(self._seconds.values())
        counts = {"tokens_per_s": rate, "prefilled_tokens": self._prefilled}
        return counts | self._seconds | asdict(self.paged.pool.stats())

    def _count(self, name: str, started: float) -> float:
        if (device := self.paged.pool.layout.device).type == "cuda":
            torch.cuda.synchronize(device)
        now = time.perf_counter()
        self._seconds[name] += now - started
        return now


def load(args: argparse.Namespace) -> tuple[Any, torch.Tensor]:
    model, tokenizer = quality.load_model(args.model, args.device)
    tokens = torch.tensor(tokenizer.encode(quality.read_text(args.text)))
    needed = args.conversations * (args.start_tokens + args.turns * args.turn_tokens)
    if len(tokens) < needed:
        sys.exit(f"the text has {len(tokens)} tokens, and the conversations need {needed}")
    with torch.no_grad():
        model(tokens[None, :64].to(args.device))
    return model, tokens[:needed].view(args.conversations, -1)


def measure(args: argparse.Namespace) -> dict[str, Any]:
    model, scripts = load(args)
    blocks = -(-(args.start_tokens + 2 * args.turns * args.turn_tokens) // BLOCK_TOKENS)
    chat_bytes = blocks * probe_layout(model, BLOCK_TOKENS).block_bytes
    working_bytes, pool_bytes = args.conversations * chat_bytes, args.batch * chat_bytes
    with (
        tempfile.TemporaryDirectory(dir=args.dir) as path,
        kvflash.open_sync(path, 2 * working_bytes + 2**26) as store,
    ):
        pools = {
            "unbounded": PagedModel(model, None, capacity=working_bytes),
            "sinking": PagedModel(model, store, capacity=pool_bytes),
            "dropping": PagedModel(model, None, capacity=pool_bytes),
        }
        runs = {
            name: Run(paged, store if name == "sinking" else None, scripts, args)
            for name, paged in pools.items()
        }
        everyone = range(args.conversations)
        batches = [everyone[first : first + args.batch] for first in everyone[:: args.batch]]
        visits = [(turn, batch) for turn in range(args.turns) for batch in batches]
        # The runs take turns batch by batch, so that a host whose speed drifts slows all alike.
        for turn, batch in tqdm(visits, disable=None, leave=False):
            for run in runs.values():
                run.serve(turn, batch)
        stats = store.stats()
    results = {name: run.result() for name, run in runs.items()}
    gain = results["sinking"]["tokens_per_s"] / results["dropping"]["tokens_per_s"] - 1
    return results | {
        "working_set_bytes": working_bytes,
        "store": {name: getattr(stats, name) for name in ("flash_hits", "dropped_blocks")},
        "same_tokens": runs["sinking"].chats == runs["unbounded"].chats,
        "same_tokens_when_dropping": runs["dropping"].chats == runs["unbounded"].chats,
        "more_tokens_per_s_percent": 100 * gain,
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
    add("--conversations", type=int, default=16, help="all of them make the working set")
    add("--batch", type=int, default=4, help="conversations that decode together, and fill a pool")
    add("--start-tokens", type=int, default=1024, help="before a conversation's first turn")
    add("--turns", type=int, default=3, help="of each conversation")
    add("--turn-tokens", type=int, default=32, help="in, and as many out")
    args = parser.parse_args()
    results = measure(args)
    print(json.dumps({"model": args.model, "device": args.device} | results, indent=2))
    if not results["same_tokens"]:
        sys.exit("sinking gave other tokens than the unbounded pool")


if __name__ == "__main__":
    main()
