"""Continue a prompt with a transformers model, keeping its KV cache in a store.

The longest prefix of the prompt that the store holds is read back and not computed. The text goes
to stdout as it comes, and then what was restored, and how fast, to stderr.
"""

import argparse
import contextlib
import json
import sys
from typing import TYPE_CHECKING

import kvflash
from kvflash.cli import arguments
from kvflash.cli.failures import CommandError
from kvflash.cli.prompt import MOST_PROMPT_BYTES, read_prompt
from kvflash.core.units import format_size
from kvflash.volume.paths import parse_path

if TYPE_CHECKING:
    from kvflash.cli.checkpoint import Answer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="NAME_OR_DIR", help="a Hugging Face model, or its folder")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--store", metavar="DIR", help="the store, made if missing")
    where("--cluster", metavar="NAME", help="in place of --store: a store that runs on Ray")
    add(
        "--prompt-file",
        required=True,
        metavar="FILE",
        help=f"raw text of at most {format_size(MOST_PROMPT_BYTES)}; - reads standard input",
    )
    add("--chat", action="store_true", help="send the text as a user's turn of the chat template")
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
    add(
        "--dtype",
        choices=arguments.MODEL_DTYPES,
        default="auto",
        help="of the weights and the KV (default: the checkpoint's)",
    )
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    add(
        "--capacity",
        type=arguments.size,
        metavar="SIZE",
        help="of the store, such as 50GiB (default: the store's own, or 10GiB for a new one)",
    )
    add(
        "--codec",
        choices=("fp8", "int8", "int4"),
        help="store smaller, lossy blocks, apart from the exact ones (default: exact)",
    )
    add("--no-cache", action="store_true", help="compute everything, and leave the store alone")
    add("--json", action="store_true", help="print one JSON object in place of the text")


def run(args: argparse.Namespace) -> int:
    if not (args.store or args.cluster or args.no_cache):
        raise CommandError("generate needs --store DIR, --cluster NAME or --no-cache")
    if args.cluster and args.capacity is not None:
        raise CommandError("a cluster has its own capacity; leave out --capacity")
    if args.store and not args.no_cache:
        parse_path(args.store)  # Before the model is loaded.
    prompt = read_prompt(args.prompt_file)

    from kvflash.cli.checkpoint import Checkpoint

    checkpoint = Checkpoint(args.model)
    token_ids = checkpoint.encode(prompt, chat=args.chat)
    checkpoint.load_weights(args.dtype, args.device)
    # Opened last, so that no other bad input leaves a new store behind.
    with _open(args) as store:
        answer = checkpoint.answer(
            token_ids, store, args.max_new_tokens, args.temperature, not args.json, args.codec
        )
    if args.json:
        print(json.dumps(_fields(len(token_ids), answer)))
    else:
        print(_summary(len(token_ids), answer), file=sys.stderr)
    return 0


def _open(args: argparse.Namespace) -> contextlib.AbstractContextManager[kvflash.BlockStore | None]:
    if args.no_cache:
        return contextlib.nullcontext()
    if args.cluster:
        from kvflash.adapters.ray import connect_sync

        return connect_sync(args.cluster)
    return kvflash.open_sync(args.store, args.capacity)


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
