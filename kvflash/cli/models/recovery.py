"""Measures cold recovery on a real model: long conversations return at once to a new process.

It compares recompute, read-back from flash and a hit in RAM. It passes, with status 0, if flash
takes 25 percent less time to first token than recompute, the cost of sinking included. On a CPU it
takes minutes. It works in a new directory of its own and removes that afterwards.
"""

import argparse
import functools
import json
from typing import Any

from kvflash.bench import recovery_report
from kvflash.bench.recovery import measure
from kvflash.bench.recovery_scenario import BLOCK_TOKENS, Scenario
from kvflash.cli import arguments
from kvflash.cli.failures import CommandError
from kvflash.cli.models.model_options import add_device_options
from kvflash.volume.paths import parse_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, arguments.positive_int
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        metavar="NAME_OR_DIR",
        help="a Hugging Face model, or its folder (%(default)s)",
    )
    add("--directory", default=".", metavar="DIR", help="on the drive to measure (.)")
    add("--conversations", type=count, default=16, metavar="N", help="that return at once (16)")
    add("--prompt-tokens", type=_prompt_tokens, default=6000, metavar="N", help="in each (6000)")
    add("--max-new-tokens", type=count, default=8, metavar="N", help="in each answer (8)")
    add_device_options(parser)
    add("--rounds", type=count, default=1, metavar="N", help="report the median of N runs (1)")
    add("--output-format", choices=("normal", "json"), default="normal", help="(normal)")


def _prompt_tokens(text: str) -> int:
    if (tokens := arguments.positive_int(text)) <= BLOCK_TOKENS:
        raise argparse.ArgumentTypeError(f"it must be over a block of {BLOCK_TOKENS}, not {text}")
    return tokens


def run(args: argparse.Namespace) -> int:
    directory = parse_path(args.directory)
    if not directory.is_dir():
        raise CommandError(f"{directory} is not a directory")
    load = functools.partial(_load, args.model, args.dtype, args.device)
    scenario = Scenario(load, args.conversations, args.prompt_tokens, args.max_new_tokens)
    echoed = ("model", "conversations", "prompt_tokens", "max_new_tokens", "rounds")
    result = {name: getattr(args, name) for name in echoed}
    result |= recovery_report.describe(measure(scenario, directory, args.rounds))
    as_json = args.output_format == "json"
    print(json.dumps(result) if as_json else "\n".join(recovery_report.as_text(result)))
    if failures := recovery_report.failures(result):
        raise CommandError("; ".join(failures))
    return 0


def _load(name: str, dtype: str, device: str | None) -> tuple[Any, Any]:
    from kvflash.cli.models.checkpoint import Checkpoint

    checkpoint = Checkpoint(name)
    checkpoint.load_weights(dtype, device)
    return checkpoint.model, checkpoint.tokenizer
