"""Store the KV of a folder of prompts, so that later requests which start with one of them hit.

Each file is one prompt. A file that cannot be warmed is named on stderr, the others are warmed all
the same, and the exit status is 1.
"""

import argparse
import contextlib
import sys
import warnings
from array import array
from typing import TYPE_CHECKING

from tqdm import tqdm

import kvflash
from kvflash.cli import arguments
from kvflash.cli.failures import FAILED, CommandError
from kvflash.cli.models.model_options import add_model_options, check_model_options, open_store
from kvflash.cli.models.prompt import find_prompts, read_prompt

if TYPE_CHECKING:
    from kvflash.cli.models.checkpoint import Checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="FOLDER", help="text files, in subfolders too; or one file")
    add_model_options(parser)
    role = parser.add_mutually_exclusive_group().add_argument
    role("--system", action="store_true", help="each text is the chat template's system prompt")
    role("--chat", action="store_true", help="each text is a user's turn of the chat template")
    add(
        "--keep",
        type=lambda text: 0 if text in ("0", "0s") else arguments.duration(text),
        metavar="DURATION",
        help="protect the prompts from eviction for this long, such as 12h or 30d; 0 ends that",
    )


def run(args: argparse.Namespace) -> int:
    if not (args.store or args.cluster):
        raise CommandError("warm needs --store DIR or --cluster NAME")
    check_model_options(args)
    paths, problems = find_prompts(args.folder, leave_out=args.store)
    for problem in problems:
        _say(problem)
    if not paths:
        raise CommandError(f"there are no prompt files in {args.folder}")

    from kvflash.cli.models.checkpoint import Checkpoint

    checkpoint = Checkpoint(args.model)
    if args.system or args.chat:
        checkpoint.check_template(system=args.system)
    if not (prompts := _encode(checkpoint, paths, args)):
        raise CommandError(f"no file in {args.folder} can be warmed")
    checkpoint.load_weights(args.dtype, args.device)
    checkpoint.check_labels(args.labels)
    checkpoint.check_cacheable()
    # Opened last, so that no other bad input leaves a new store behind.
    with open_store(args) as store:
        warmed, short, tokens, new_tokens = _warm(checkpoint, store, prompts, args)
    total = len(paths) + len(problems)
    print(f"warmed {warmed:,} of {total:,} prompts: {tokens:,} tokens, {new_tokens:,} of them new")
    return 0 if warmed + short == total else FAILED


def _encode(
    checkpoint: "Checkpoint", paths: list[str], args: argparse.Namespace
) -> dict[str, "array[int]"]:
    prompts = {}
    for path in tqdm(paths, desc="reading", unit="file", leave=False, disable=None, delay=0.5):
        try:
            text = read_prompt(path)
        except CommandError as error:
            _say(str(error))
            continue
        try:
            tokens = (
                checkpoint.encode_system(text)
                if args.system
                else checkpoint.encode(text, args.chat)
            )
        except CommandError as error:
            _say(f"{path}: {error}")
        else:
            prompts[path] = array("i", tokens)  # A list takes up to ten times the memory.
    return prompts


def _warm(
    checkpoint: "Checkpoint",
    store: kvflash.BlockStore,
    prompts: dict[str, "array[int]"],
    args: argparse.Namespace,
) -> tuple[int, int, int, int]:
    """The prompts that were warmed, those shorter than a block, their tokens, and the new ones."""
    import torch

    from kvflash.adapters.transformers import UncachedWarning

    model = checkpoint.cached(store, args.codec, args.salt, args.labels)
    warmed = short = tokens = new_tokens = 0
    total = sum(map(len, prompts.values()))
    with (
        contextlib.ExitStack() as pins,
        warnings.catch_warnings(action="ignore", category=UncachedWarning),
        tqdm(total=total, desc="warming", unit="token", leave=False, disable=None) as bar,
    ):
        for path, token_ids in prompts.items():
            try:
                report = model.warm(token_ids, args.keep)
            except (MemoryError, torch.OutOfMemoryError):
                _say(f"{path} was not warmed: its {len(token_ids):,} tokens do not fit in memory")
                continue
            finally:
                bar.update(len(token_ids))
            if report.uncached_reason:
                _say(f"{path} was not warmed: {report.uncached_reason}")
            elif keys := model.block_keys(token_ids):
                # Unpinned, later prompts could silently evict this one from a small store.
                pins.enter_context(store.pin(keys))
                warmed += 1
                tokens += report.cached_tokens + report.stored_tokens
                new_tokens += report.stored_tokens
            else:
                _say(f"{path} is shorter than one block, so there is nothing to store")
                short += 1
    return warmed, short, tokens, new_tokens


def _say(message: str) -> None:
    """A file's name may hold line ends and a terminal's escape codes."""
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in message)
    tqdm.write(f"kvflash: {text}", file=sys.stderr)
