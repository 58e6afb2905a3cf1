"""The text and the measure of the benchmarks that trade quality for memory.

A passage is a context, whose KV is made smaller, and a continuation, which the model then reads in
one teacher-forced pass. Imports nothing of kvflash, so that a peer's environment can use it too.
"""

import argparse
import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers


@dataclass(frozen=True)
class Passage:
    """Token ids, each of one dimension."""

    context: torch.Tensor
    continuation: torch.Tensor
    targets: torch.Tensor
    """The token that follows each of the continuation's."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder")
    add("--device", default="cpu", help="where the model runs")
    add("--text", type=Path, help="a UTF-8 file, in place of Python's language reference")
    add("--passages", type=int, default=16, help="spread evenly over the text")
    add("--context-tokens", type=int, default=1024, help="of a passage: their KV is made smaller")
    add("--continuation-tokens", type=int, default=128, help="of a passage: these are scored")
    add("--tuning", action="store_true", help="use the half of the text that is never reported")


def load(args: argparse.Namespace) -> tuple[Any, list[Passage]]:
    """The model, in float32, and the passages."""
    model, tokenizer = load_model(args.model, args.device)
    tokens = torch.tensor(tokenizer.encode(read_text(args.text)), device=args.device)
    split, size = args.context_tokens, args.context_tokens + args.continuation_tokens + 1
    starts = range(0, len(tokens) - size + 1, size)[int(args.tuning) :: 2]
    if not 0 < args.passages <= len(starts):
        raise SystemExit(f"--passages must be from 1 to {len(starts)}, as many as the text has")
    chosen = (starts[n * len(starts) // args.passages] for n in range(args.passages))
    runs = (tokens[start : start + size] for start in chosen)
    return model, [Passage(run[:split], run[split:-1], run[split + 1 :]) for run in runs]


def load_model(name: str, device: str) -> tuple[Any, Any]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.to(device), transformers.AutoTokenizer.from_pretrained(name)


def read_text(path: Path | None) -> str:
    if path is not None:
        return path.read_text(encoding="utf-8")
    # Topics overlap, and a paragraph that came twice could be both tuned on and reported.
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


class Tally:
    """One method's predictions, against those from the whole and exact KV."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        """The mean for each passage, in nats."""
        self._exact_losses: list[float] = []
        self._agreements: list[float] = []
        self._divergences: list[float] = []

    def add(self, passage: Passage, logits: torch.Tensor, exact_logits: torch.Tensor) -> None:
        """Both are `[token, vocabulary]`, for the passage's continuation."""
        own, exact = logits.float().log_softmax(-1), exact_logits.float().log_softmax(-1)
        self.losses.append(torch.nn.functional.nll_loss(own, passage.targets).item())
        self._exact_losses.append(torch.nn.functional.nll_loss(exact, passage.targets).item())
        self._agreements.append((own.argmax(-1) == exact.argmax(-1)).float().mean().item())
        self._divergences.append((exact.exp() * (exact - own)).sum(-1).mean().item())

    def result(self) -> dict[str, float]:
        rises = [own - exact for own, exact in zip(self.losses, self._exact_losses, strict=True)]
        error = statistics.stdev(rises) / math.sqrt(len(rises)) if len(rises) > 1 else 0.0
        factor = math.exp(statistics.mean(rises))
        return {
            "perplexity": math.exp(statistics.mean(self.losses)),
            "more_perplexity_percent": 100 * (factor - 1),
            "standard_error_percent": 100 * factor * error,
            "top1_agreement_percent": 100 * statistics.mean(self._agreements),
            "kl_divergence_nats": statistics.mean(self._divergences),
        }
