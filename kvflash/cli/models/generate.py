"""Continue a prompt with a transformers model, keeping its KV cache in a store.

The longest prefix of the prompt that the store holds is read back and not computed. The text goes
to stdout as it comes, and then what was restored, and how fast, to stderr.
"""

import argparse
import contextlib
import json
import sys
from typing import TYPE_CHECKING

from kvflash.cli import arguments
from kvflash.cli.failures import CommandError
from kvflash.cli.models.model_options import add_model_options, check_model_options, open_store
from kvflash.cli.models.prompt import MAX_PROMPT_BYTES, read_prompt
from kvflash.core.units import format_size

if TYPE_CHECKING:
    from kvflash.cli.models.checkpoint import Answer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_options(parser)
    add(
        "--prompt-file",
        required=True,
        metavar="FILE",
        help=f"raw text of at most {format_size(MAX_PROMPT_BYTES)}; - reads standard input",
    )
    add("--chat", action="store_true", help="send the text as a user's turn of the chat template")
    add("--system-file", metavar="FILE", help="the chat template's system prompt; implies --chat")
    add(
        "--max-new-tokens",
        type=arguments.positive_int,
        default=64,
        metavar="N",
        help="the longest answer (default: %(default)s)",
    )
    add(
        "--temperature",
        type=arguments.non_negative_float,
        default=0.0,
        metavar="T",
        help="sample at this temperature (default: 0, greedy)",
    )
    add("--no-cache", action="store_true", help="compute everything, and leave the store alone")
    add("--json", action="store_true", help="print one JSON object in place of the text")


def run(args: argparse.Namespace) -> int:
    if not (args.store or args.cluster or args.no_cache):
        raise CommandError("generate needs --store DIR, --cluster NAME or --no-cache")
    check_model_options(args, uses_store=not args.no_cache)
    prompt = read_prompt(args.prompt_file)
    system = None if args.system_file is None else read_prompt(args.system_file)

    from kvflash.cli.models.checkpoint import Checkpoint

    checkpoint = Checkpoint(args.model)
    token_ids = checkpoint.encode(prompt, args.chat, system)
    checkpoint.load_weights(args.dtype, args.device)
    checkpoint.check_labels(args.labels)
    # Opened last, so that no other bad input leaves a new store behind.
    with contextlib.nullcontext() if args.no_cache else open_store(args) as store:
        model = checkpoint.cached(store, args.codec, args.salt, args.labels)
        answer = checkpoint.answer(
            model, token_ids, args.max_new_tokens, args.temperature, not args.json
        )
    if args.json:
        print(json.dumps(_fields(len(token_ids), answer)))
    else:
        print(_summary(len(token_ids), answer), file=sys.stderr)
    return 0


def _fields(prompt_tokens: int, answer: "Answer") -> dict[str, object]:
    return {
        "prompt_tokens": prompt_tokens,
        "cached_tokens": answer.report.cached_tokens,
        "stored_tokens": answer.report.stored_tokens,
        "ttft_s": answer.ttft_s,
        "restore_s": answer.report.restore_s,
        "device": answer.device,
        "token_ids": answer.token_ids,
        "text": answer.text,
    }


def _summary(prompt_tokens: int, answer: "Answer") -> str:
    report = answer.report
    restored = f"restored {report.cached_tokens:,} of {prompt_tokens:,} prompt tokens"
    if report.cached_tokens:
        restored += f" ({format_size(report.cached_bytes)} in {report.restore_s * 1000:.0f} ms)"
    return (
        f"kvflash: {restored}; first token after {answer.ttft_s:.3f} s on {answer.device}; "
        f"stored {report.stored_tokens:,} tokens"
    )
